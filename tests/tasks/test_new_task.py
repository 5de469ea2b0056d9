"""A task that a user adds, in one file and one line of TASKS, has all that the others have."""

import csv

import pytest

from tests.changes import NEW_TASK, TASK_FILE, changed
from tests.cli.test_command import htctune
from tests.harness import KIT, Job, ask_pipeline, events

with (KIT / "data/sample.csv").open() as file:
    TEXTS = [row["text"] for row in csv.DictReader(file)]
RATINGS = [len(text) / 50 for text in TEXTS]
FLAGS = "--task rating --model_name_or_path {0}/data/model --train_file {0}/data/rated.csv"


@pytest.fixture
def kit(kit):
    (kit / "htctune/tasks/rating.py").write_text(TASK_FILE)
    table = kit / "htctune/tasks/__init__.py"
    table.write_text(changed(table.read_text(), NEW_TASK))
    with (kit / "data/rated.csv").open("w") as file:
        csv.writer(file).writerows([("text", "label"), *zip(TEXTS, RATINGS, strict=True)])
    return kit


def test_it_trains_is_evicted_and_resumes(kit, tmp_path):
    flags = f"{FLAGS.format(kit)} --validation_file {kit}/data/rated.csv --learning_rate 0.003 --max_steps 150"
    job, whole = (
        Job(tmp_path / name, f"{flags} --bf16 false", script=kit / "train.py", HTCTUNE_CODE=str(kit))
        for name in ("evicted", "whole")
    )
    first = job.start(through_run_sh=True).wait_for("Step 10/")
    first.process.terminate()
    assert 10 <= first.wait(143).record["step"] < 150
    last = job.finish(through_run_sh=True)
    assert last.record["starts"][1]["from_step"] == first.record["step"]
    assert last.outcome == whole.finish(through_run_sh=True).outcome

    errors = [event["eval_mae"] for event in events(last.results) if "eval_mae" in event]
    answers = ask_pipeline("text-classification", last.results / "model", TEXTS)
    error = sum(abs(answer["score"] - rating) for answer, rating in zip(answers, RATINGS, strict=True)) / len(TEXTS)
    assert error == pytest.approx(last.record["metrics"]["eval_mae"], rel=1e-3)
    assert error < errors[0] / 2


def test_check_knows_it(kit):
    flags = [*FLAGS.format(".").split(), "image=run.sh"]
    assert f"{len(TEXTS)} rows read" in htctune(kit, "check", *flags)
    assert "sample.csv, line 2: " in htctune(kit, "check", *flags, "--train_file", "data/sample.csv", code=2)
    output = htctune(kit, "check", *flags, "--metric_for_best_model=accuracy", "--label_smoothing_factor=0.1", code=2)
    assert "must be one of loss, mae" in output and "label_smoothing_factor needs --task" in output
