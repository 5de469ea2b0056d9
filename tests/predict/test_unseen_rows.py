"""No score counts a row that the model has trained on, in this run or in one that made its base."""

import json
import shutil

import pytest

from htctune.data.splits.trained_texts import FILE
from tests.harness import KIT, Job
from tests.lives import Queue
from tests.predict.rows import ROWS, read_table, write_jsonl

SAMPLE = ROWS["classification"]
NEW = [row | {"text": f"Hello. {row['text']}"} for row in SAMPLE]


def predicted(folder, model, rows):
    folder.mkdir(exist_ok=True)
    flags = f"--model_name_or_path {model} --input_file {write_jsonl(folder / 'rows.jsonl', rows)}"
    return Job(folder, flags, script=KIT / "predict.py").finish()


def test_trained_rows_are_left_out_and_their_score_stands_beside(unbroken, tmp_path):
    model = shutil.copytree(unbroken.results / "model", tmp_path / "copy")
    shouted = [row | {"text": f" {row['text'].upper()}"} for row in SAMPLE]
    process = predicted(tmp_path, model, shouted + NEW)
    test, rows = process.record["test"], read_table(next((process.results / "predictions").iterdir()))
    assert (test["scored"], test["left_out"]) == (132, 108)
    assert test["with_left_out"]["accuracy"] == sum(row["label"] == row["prediction"] for row in rows) / 240
    assert "132 rows are scored, and 108 that the model has trained on are left out" in process.output


def test_a_test_file_marks_its_trained_rows_and_can_lack_a_score(job, tmp_path):
    process = job.finish(f"--test_file {write_jsonl(tmp_path / 'test.jsonl', SAMPLE + NEW)}")
    unseen = [row for row in read_table(process.results / "test_predictions.csv") if row["trained_on"] == "false"]
    assert len(unseen) == 132
    assert process.record["metrics"]["test_accuracy"] == sum(row["label"] == row["prediction"] for row in unseen) / 132

    seen = [row for row in SAMPLE if row["text"] not in {each["text"] for each in unseen}]
    process = job.finish(f"--test_file {write_jsonl(tmp_path / 'seen.jsonl', seen)}")
    assert "There is no test score" in process.output
    assert not [name for name in process.record["metrics"] if name.startswith("test_")]


@pytest.mark.parametrize("flags", ["--data_seed 1", "--folds 3 --fold 1", "--lora_rank 2"])
def test_a_run_that_starts_from_a_model_knows_what_that_has_seen(unbroken, tmp_path, flags):
    train = write_jsonl(tmp_path / "more.jsonl", SAMPLE[:60] + NEW[:6])
    base = f"--model_name_or_path {unbroken.results}/model --max_steps 1 --train_file {train} --validation_share"
    process = Job(tmp_path / "job", f"{base} {0.1 if 'fold' in flags else 0.9} {flags}").finish()
    data = process.record["data"]
    assert 0 < data["held_out"] - data.get("left_out", 0) <= 12 + 6
    assert predicted(tmp_path / "predict", process.results / "model", SAMPLE).record["test"]["left_out"] >= 108


def test_without_checksums_the_kit_says_that_it_cannot_tell(unbroken, tmp_path):
    model = shutil.copytree(unbroken.results / "model", tmp_path / "copy")
    (model / FILE).unlink()
    assert "cannot tell" in predicted(tmp_path / "first", model, SAMPLE).output
    process = Job(tmp_path / "job", f"--model_name_or_path {model} --max_steps 1").finish()
    assert "the kit has no checksums of those texts" in process.output
    assert "cannot tell" in predicted(tmp_path / "second", process.results / "model", NEW).output


@pytest.mark.parametrize("task", ["classification", "seq2seq"])
def test_shards_get_the_score_that_one_job_gets(bert, t5, tmp_path, task):
    queue = Queue(tmp_path / "queue", t5 if task == "seq2seq" else bert)
    text = "prompt" if task == "seq2seq" else "text"
    rows = [*ROWS[task][:20], *(row | {text: f"Hello. {row[text]}"} for row in ROWS[task][::2] + ROWS[task][1::2])]
    flags = f"--task {task} --model_name_or_path data/model --max_steps 9" + " --max_target_length 8" * (text != "text")
    model = Job(queue.root, flags, staging=False, run="model").finish().results / "model"
    write_jsonl(queue.home / "corpus.jsonl", rows)
    queue.htctune("predict model corpus.jsonl --jobs 3 run=all pool=local image=run.sh --no-check")
    assert [(process.code, process.record["metrics"]) for process in queue.drain()] == [(0, {})] * 3

    single = predicted(tmp_path / "single", model, rows).record
    assert "that the model has trained on are left" in " ".join(queue.htctune("status").split())
    output = queue.htctune("report all --format json")
    (row,), _ = json.JSONDecoder().raw_decode(output[output.index("[") :])
    assert {name: row[name] for name in single["metrics"]} == pytest.approx(single["metrics"])
    assert (row["run"], row["n_test"]) == ("all", single["test"]["scored"])
