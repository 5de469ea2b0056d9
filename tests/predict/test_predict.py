"""predict.py gives each row its answer exactly once, whatever happens to the job."""

import json
import re
import shutil
import signal
import sys

import pytest
import torch
import transformers

from htctune.models.generation import TOKENS_PER_CALL
from tests.harness import KIT, At, Job
from tests.predict.rows import BATCH, ROWS, corpus, predictions, write_csv, write_jsonl

CORPUS = corpus(300)
FORWARD = "htctune.tasks.classification:Classification.predict"


def _in_small_windows(*_):
    sys.modules["htctune.predict.loop"].WINDOW_ROWS = 70


SMALL = At("htctune.predict.loop:PredictionLoop.predicted", 1, _in_small_windows)


@pytest.fixture
def job(unbroken, tmp_path):
    for number in range(3):
        write_csv(tmp_path / f"in-{number}.csv", CORPUS[100 * number : 100 * number + 100])
    flags = f"--model_name_or_path {unbroken.results}/model --input_file '{tmp_path}/in-*.csv' --token_budget 300"
    return Job(tmp_path / "job", flags, script=KIT / "predict.py")


def in_one_go(job, flags=""):
    return predictions(Job(job.root / "whole", job.flags, script=job.script).finish(flags, SMALL).results)


def rows_saved(process):
    return int(re.findall(r"Saved ([\d,]+) rows", process.output)[-1].replace(",", ""))


def test_each_row_comes_out_once_through_evictions_kills_and_a_second_job(job, unbroken):
    evicted = job.start("", SMALL, At(BATCH, 3)).wait(143)
    assert not (evicted.results / "predictions").exists()
    killed = job.start("--checkpoint_minutes 0", SMALL, At(BATCH, 12, signal.SIGKILL)).wait(-9)
    assert f"Resuming from row {rows_saved(evicted)} of 300" in killed.output
    frozen = job.start("", SMALL, At(BATCH, 2, signal.SIGSTOP))
    frozen.wait_until_frozen()
    last = job.finish("", SMALL)
    assert last.record["starts"][-1]["from_step"] > rows_saved(evicted)
    frozen.send(signal.SIGCONT)
    assert "A newer job has taken over" in frozen.wait(2).output

    rows = predictions(last.results)
    assert rows == in_one_go(job)
    assert [row["id"] for row in rows] == [row["id"] for row in CORPUS]
    classify = transformers.pipeline("text-classification", model=str(unbroken.results / "model"))
    for row, asked in zip(rows, CORPUS, strict=True):
        (answer,) = classify(asked["text"]) if asked["text"] else [{"label": "", "score": 0}]
        assert (row["prediction"], float(row["score"] or 0)) == (answer["label"], pytest.approx(answer["score"], 1e-4))


def test_a_changed_model_or_input_is_refused_and_the_work_is_kept(job, unbroken, tmp_path):
    saved = rows_saved(job.start("", At(BATCH, 3)).wait(143))
    other = shutil.copytree(unbroken.results / "model", tmp_path / "other")
    (other / "config.json").write_text((other / "config.json").read_text().replace("queue", "line"))
    assert "model: was content" in job.start(f"--model_name_or_path {other}").wait(2).output
    output = job.start("--max_length 8 --bf16 false").wait(2).output
    assert "max_length: was the default" in output and "bf16: was the default" in output
    (tmp_path / "in-3.csv").write_text("id,text\n1,x\n")
    assert "input: was content" in job.start().wait(2).output
    (tmp_path / "in-3.csv").unlink()
    last = job.finish("--output_format parquet --keep_columns text,id")
    assert f"Resuming from row {saved}" in last.output
    assert [{"id": row["id"], "text": row["text"]} for row in predictions(last.results)] == CORPUS


def test_a_bad_row_shows_before_any_work_and_can_be_mended(job, tmp_path):
    (tmp_path / "in-3.csv").write_text("id,text\n1,x\n2,y,z\n")
    assert "in-3.csv, line 3: found 3 cells" in job.start("", At(BATCH, 1, signal.SIGKILL)).wait(2).output
    (tmp_path / "in-3.csv").write_text("id,text\n1,x\n2,y\n")
    assert len(predictions(job.finish().results)) == 302


def test_running_out_of_memory_shrinks_the_batch(job):
    process = job.finish("", At(FORWARD, [2, 3], torch.OutOfMemoryError("CUDA out of memory")))
    assert process.output.count("Out of GPU memory. Going on in batches of") == 2
    assert [row["prediction"] for row in predictions(process.results)] == [row["prediction"] for row in in_one_go(job)]


def test_answers_in_the_input_are_scored_and_long_rows_are_counted(job, unbroken):
    process = job.finish(f"--input_file {KIT}/data/sample.csv --max_length 16")
    right = [row["label"] == row["prediction"] for row in predictions(process.results)]
    assert process.record["metrics"]["test_accuracy"] == pytest.approx(sum(right) / 120)
    tokenizer = transformers.AutoTokenizer.from_pretrained(unbroken.results / "model")
    cut = sum(len(tokenizer(row["text"])["input_ids"]) > 16 for row in ROWS["classification"])
    assert 0 < cut < 120 and f"{cut} of 120 rows were cut short to fit 16 tokens" in process.output


def test_a_result_is_replaced_only_by_its_successor(job, unbroken, tmp_path):
    job = Job(tmp_path / "home", job.flags, staging=False, script=job.script)
    before = predictions(job.finish().results)
    assert "would lie beside the new part-0001.jsonl" in job.start("--output_format jsonl").wait(2).output
    shutil.copytree(unbroken.results / "model", job.store / "model")
    assert "a run name of its own" in job.start("--model_name_or_path results/run/model --start_over").wait(2).output
    shutil.rmtree(job.store / "model")
    assert predictions(job.finish("--max_length 4 --start_over").results) != before
    assert [predictions(folder) for folder in job.store.parent.glob(".replaced/*")] == [before]


def test_a_model_that_would_answer_at_random_is_refused(job, bert, tmp_path):
    assert "has not been trained for any task" in job.start(f"--model_name_or_path {bert}").wait(2).output
    config = shutil.copytree(bert, tmp_path / "headless") / "config.json"
    config.write_text(config.read_text().replace("ForMaskedLM", "ForSequenceClassification"))
    assert "so it would predict at random" in job.start(f"--model_name_or_path {config.parent}").wait(2).output
    assert "is a model for --task classification" in job.start("--task regression").wait(2).output


def test_no_word_of_a_long_text_is_lost_through_an_eviction(bert, tmp_path):
    trained = Job(tmp_path / "ner", f"--task token_classification --model_name_or_path {bert} --max_length 16")
    model = trained.finish("--learning_rate 0.01 --num_train_epochs 4").results / "model"
    words = [word for row in ROWS["token_classification"] for word in row["tokens"]]
    rows = [{"tokens": words}, {"tokens": ["a", "", "b"]}, {"tokens": words[:40]}]
    flags = f"--model_name_or_path {model} --input_file {write_jsonl(tmp_path / 'in.jsonl', rows)}"
    job = Job(tmp_path / "job", f"{flags} --output_format jsonl --token_budget 64", script=KIT / "predict.py")
    job.start("", At(BATCH, 17)).wait(143)
    found = predictions(job.finish().results)
    assert [len(row["prediction"]) for row in found] == [len(words), 3, 40] and found == in_one_go(job)
    assert set(found[0]["prediction"][-100:]) != {"O"} and found[0]["entities"]


def test_a_signal_cuts_into_a_long_answer_and_a_long_prompt_keeps_its_end(decoder, tmp_path):
    rows = [{"text": "Short?"}, {"text": "Is it long? " * 200}]
    flags = f"--model_name_or_path {decoder} --input_file {write_jsonl(tmp_path / 'in.jsonl', rows)} --token_budget 1"
    job = Job(tmp_path / "job", flags, script=KIT / "predict.py")
    in_the_second_row = At("htctune.models.generation:_rows_going_on", 128 // TOKENS_PER_CALL + 2)
    assert rows_saved(job.start("", At(BATCH, 1, _show_prompts), in_the_second_row).wait(143)) == 1
    assert (tmp_path / "job/0.log").read_text().count("?<|im_end|>\n<|im_start|>assistant\n|128 tokens") == 1
    last = job.finish()
    assert last.record["test"]["truncated"] == 1 and "had not ended after 128 tokens" in last.output


def _show_prompts(predictor, rows):
    ids = rows[0]["input_ids"]
    print(f"{predictor.tokenization.tokenizer.decode(ids).replace(' <', '<')}|{len(ids)} tokens", flush=True)


def test_a_model_from_the_hub_needs_no_flags(job, hub, unbroken, tmp_path):
    config = shutil.copytree(unbroken.results / "model", tmp_path / "plain") / "tokenizer_config.json"
    config.write_text(json.dumps({k: v for k, v in json.loads(config.read_text()).items() if k != "htctune"}))
    hub.push(config.parent)
    process = job.finish("--model_name_or_path lab/model", through_run_sh=True, **hub.environment)
    assert [row["prediction"] for row in predictions(process.results)] == [row["prediction"] for row in in_one_go(job)]
