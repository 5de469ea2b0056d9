"""What a user would write without the kit: python map_rivals.py WORK MODEL CORPUS OUTPUT [BATCH_SIZE]"""

import json
import sys
from pathlib import Path

work, model, corpus, output, *options = sys.argv[1:]
texts = [json.loads(line)["text"] for line in Path(corpus).read_text().splitlines()]
if work == "embed":
    import numpy
    from sentence_transformers import SentenceTransformer

    numpy.save(output, SentenceTransformer(model).encode(texts))
else:
    import torch
    from transformers import pipeline

    generate = pipeline("text-generation", model, dtype="auto" if torch.cuda.is_available() else "float32")
    generate.tokenizer.padding_side = "left"
    template = Path(corpus).with_name("codebook.txt").read_text()
    chats = [[{"role": "user", "content": template.replace("{text}", text)}] for text in texts]
    answers = generate(chats, batch_size=int(options[0]), max_new_tokens=3, do_sample=False, return_full_text=False)
    Path(output).write_text(json.dumps(answers))
