"""A decoder's answers do not depend on how its rows are batched."""

import pytest
import torch
import transformers

from htctune.models.generation import TOKENS_PER_CALL, generate_causal
from tests import tiny
from tests.predict.rows import ROWS

FAMILIES = {
    "Llama": {},
    "GPT2": {},
    "Mistral": {"sliding_window": 8},
    "Gemma2": {"sliding_window": 8, "head_dim": 16},
    "Lfm2": {"layer_types": ["conv", "full_attention"]},
    "Mamba": {},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_writing_in_legs_gives_what_generate_gives_each_row_alone(tmp_path, monkeypatch, family):
    monkeypatch.setattr("htctune.models.generation.READING_TOKENS", {"cpu": 100})
    config_class = getattr(transformers, f"{family}Config")
    options = {"initializer_range": 0.3, "tie_word_embeddings": False} | FAMILIES[family]
    folder = tiny.make_decoder(tmp_path, config_class=config_class, **options)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, pad_token="<|im_end|>")
    stops = list(range(0, len(tokenizer), 25))  # so that rows end at all sorts of places
    model.generation_config.update(eos_token_id=stops, repetition_penalty=1.3, do_sample=True, min_new_tokens=None)
    prompts = tokenizer([row["text"] for row in ROWS["classification"][:10]])["input_ids"]

    alone = [model.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=40)[0, len(ids) :] for ids in prompts]
    assert len({len(ids) // TOKENS_PER_CALL for ids in alone}) > 2
    texts = [
        tokenizer.decode([token for token in ids if token not in stops], skip_special_tokens=True) for ids in alone
    ]
    assert [answer["prediction"] for answer in generate_causal(model, tokenizer, prompts, 40)] == texts
