"""One text from another: two lengths, an honest split, and a model that writes its whole answer."""

import json
import subprocess
import sys

import pytest
import transformers

from htctune.errors import UserError
from htctune.models import precision
from htctune.models.source import ModelSource
from htctune.trainer.micro_batches import Budget, split_into_micro_batches
from tests import tiny
from tests.harness import Job

LONG = "Job 12 is on hold, since it asked for more memory than any slot has. Ask for less, and submit it again."


def test_the_input_and_the_answer_have_a_limit_each(load, t5):
    rows = [{"source": LONG, "target": LONG}, {"source": "a", "target": "b"}]
    data, tokenizer = load(t5, rows, "--task seq2seq --max_length 8 --max_target_length 12")
    long, short = data.train
    assert (len(long["input_ids"]), len(long["answer_ids"])) == (8, 12)
    assert tokenizer.decode(short["answer_ids"]) == "b</s>" and tokenizer.eos_token_id not in long["answer_ids"]
    assert data.summary["train"]["truncated"] == 1 and "the answer is cut to 12" in data.summary["remarks"][0]


@pytest.mark.parametrize("prompts", [3, 20])
def test_the_answers_to_one_input_stay_on_one_side(load, t5, prompts):
    rows = [{"prompt": f"record {n % prompts}", "completion": f"answer {n}"} for n in range(60)]
    data, _ = load(t5, rows, "--task seq2seq --validation_share 0.1")
    train, validation = ({tuple(ids) for ids in side["input_ids"]} for side in (data.train, data.validation))
    assert validation and not train & validation


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": []}, "--task causal"),
        ({"text": "a", "label": "b"}, "--task classification"),
        ({"prompt": "a", "completion": ["b", "c"]}, "a row of its own"),
        ({"prompt": "a", "completion": "b", "context": "c"}, "'context'.*Join the two"),
    ],
)
def test_data_of_another_shape_is_refused(load, t5, row, message):
    with pytest.raises(UserError, match=message):
        load(t5, [row], "--task seq2seq")


def test_a_model_of_the_other_kind_gets_the_name_of_its_task(load, t5, decoder):
    for model, task, other in [(t5, "causal", "seq2seq"), (decoder, "seq2seq", "causal")]:
        with pytest.raises(UserError, match=f"is for --task {other}"):
            load(model, flags=f"--task {task}")


def test_the_padding_of_both_halves_counts():
    rows = [{"input_ids": [0] * n, "answer_ids": [0] * (100 - n)} for n in (90, 90, 10, 10)]
    assert split_into_micro_batches(rows, Budget(1000, 64)) == [rows[:2], rows[2:]]


@pytest.mark.parametrize(("has_bf16", "for_t5"), [(False, "fp32"), (True, "bf16")])
def test_t5_never_gets_fp16_on_a_simulated_card(monkeypatch, t5, bart, has_bf16, for_t5):
    monkeypatch.setattr(precision, "usable_gpu", lambda: True)
    monkeypatch.setattr(precision, "has_bf16", lambda: has_bf16)
    for arguments in ({}, {"fp16": True}):
        assert precision.detect_hardware(arguments, ModelSource("t5", None, t5, "")).precision == for_t5
    assert precision.detect_hardware({"fp16": True}, ModelSource("bart", None, bart, "")).precision == "fp16"


@pytest.mark.parametrize("family", ["T5", "Bart"])
def test_the_cards_lines_write_the_whole_answer_and_stop(tmp_path, family):
    """The base would write at least 60 tokens, and transformers at most 20."""
    base = tiny.make_encoder_decoder(tmp_path / "base", family)
    generation = transformers.GenerationConfig.from_pretrained(base)
    generation.update(min_length=60, max_length=70, no_repeat_ngram_size=1)
    generation.save_pretrained(base)
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "Your text", "completion": LONG}))
    flags = f"--task seq2seq --model_name_or_path {base} --train_file {tmp_path}/rows.jsonl --learning_rate 0.01"
    process = Job(tmp_path, f"{flags} --max_steps 150 --bf16 false --lr_scheduler_type constant").finish()
    code = (process.results / "model/README.md").read_text().split("```python")[1].split("```")[0]
    assert subprocess.check_output([sys.executable, "-c", code], cwd=process.folder, text=True).strip() == LONG
