"""The examples for `job.map` give what a plain forward pass gives."""

import json
import shutil

import pytest
import torch
import transformers

from tests import tiny
from tests.harness import KIT, Job
from tests.predict.rows import corpus, predictions, write_csv

ROWS = corpus(12)


def run(example, folder, flags):
    flags = f"--input_file {write_csv(folder / 'rows.csv', ROWS)} --output_format jsonl {flags}"
    return Job(folder, flags, script=KIT / "examples" / example).start()


@pytest.mark.parametrize("pooling", [None, {"pooling_mode_cls_token": True}, {"pooling_mode": "max"}])
def test_embeddings_are_pooled_as_the_model_says(bert, tmp_path, pooling):
    folder = shutil.copytree(bert, tmp_path / "model")
    if pooling:
        (folder / "1_Pooling").mkdir()
        (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
        (folder / "modules.json").write_text(json.dumps([{"type": f"st.{name}"} for name in ("Pooling", "Normalize")]))
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 30}')
    process = run("embed.py", tmp_path, f"--model_name_or_path {folder}")
    if pooling == {"pooling_mode": "max"}:
        assert "steps that this script lacks" in process.wait(2).output
        return
    model, tokenizer = transformers.AutoModel.from_pretrained(bert), transformers.AutoTokenizer.from_pretrained(bert)
    for row in predictions(process.wait().results):
        states = model(**tokenizer(row["text"], truncation=True, max_length=30, return_tensors="pt"))[0][0]
        expected = (states[0] / states[0].norm() if pooling else states.mean(0)).tolist()
        assert row["embedding"] == (pytest.approx(expected, abs=1e-5) if row["text"] else None)
        assert row["truncated"] == (len(tokenizer.encode(row["text"])) > 30)


@pytest.mark.parametrize(
    "options",
    [{}, {"template": None}, {"config_class": transformers.MistralConfig, "sliding_window": 16}],
    ids=["chat", "base", "sliding window"],
)
def test_the_probabilities_are_those_of_a_plain_forward_pass_for_each_choice(tmp_path, options):
    folder = tiny.make_decoder(tmp_path / "model", initializer_range=0.2, **options)
    template = 'Sort the request, and answer as in {"a": 1}.\nRequest: {text}\nNumber {id} is:'
    (tmp_path / "prompt.txt").write_text(f"{template}\n")
    choices = ["a", "a b", "the", "zq"]
    flags = f"--model_name_or_path {folder} --prompt_file {tmp_path}/prompt.txt --choices '{','.join(choices)}'"
    found = predictions(run("label_by_prompt.py", tmp_path, flags).wait().results)

    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    assert len(found) == len(ROWS)
    for row in found:
        prompt, space = template.replace("{text}", row["text"]).replace("{id}", row["id"]), " "
        if tokenizer.chat_template:
            prompt, space = f"<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n", ""
        scores = []
        for text in ("a<|im_end|>", *choices[1:]):
            ids, start = torch.tensor(tokenizer.encode(prompt + space + text)), len(tokenizer.encode(prompt))
            logits = model(ids[None]).logits[0, start - 1 : -1]
            scores.append(-torch.nn.functional.cross_entropy(logits, ids[start:], reduction="sum").item())
        expected = torch.tensor(scores).softmax(0)
        assert [row[f"score_{choice}"] for choice in choices] == pytest.approx(expected.tolist(), rel=1e-3)
        assert row["prediction"] == choices[expected.argmax()] and row["score"] == row[f"score_{row['prediction']}"]
