"""A task that a user adds, in their own script, has all that the others have."""

import csv

import pytest
import torch

from htctune import TASKS, Example, PredictionSettings, UserError
from htctune.cli.submit.request import parse_request
from htctune.data.corpus.items import input_corpus
from tests.changes import NEW_TASK, OWN_SETTINGS, TASK_CLASSES, changed
from tests.cli.test_command import htctune
from tests.harness import KIT, Job, ask_pipeline, events
from tests.predict.rows import near_copy, predictions, write_csv
from tests.trainers import build

with (KIT / "data/sample.csv").open() as file:
    TEXTS = [row["text"] + "." for row in csv.DictReader(file)]
RATINGS = [len(text) / 50 for text in TEXTS]
FLAGS = "--model_name_or_path {0}/data/model --train_file {0}/data/rated.csv"


def with_task(script):
    return script.replace("def main", f"{TASK_CLASSES}\n\ndef main")


@pytest.fixture
def kit(kit):
    (kit / "train.py").write_text(with_task(changed((kit / "train.py").read_text(), NEW_TASK)))
    predicts = (kit / "predict.py").read_text().replace("PredictionSettings)", "PredictionSettings, task=Rating)")
    (kit / "mine.py").write_text(with_task(predicts))
    rows = [{"text": text[:-1], "label": rating} for text, rating in zip(TEXTS, RATINGS, strict=True)]
    near_copy(write_csv(kit / "data/rated.csv", rows), kit / "data")
    return kit


def test_it_trains_is_evicted_and_resumes(kit, tmp_path):
    flags = f"{FLAGS.format(kit)} --validation_file {kit}/data/near-rated.csv --learning_rate 0.003 --max_steps 150"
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


def test_validation_the_test_and_a_prediction_agree(kit, tmp_path):
    rated = kit / "data/near-rated.csv"
    flags = f"{FLAGS.format(kit)} --validation_file {rated} --test_file {rated} --max_steps 3"
    flags += " --lora_rank 2 --bf16 false"
    trained = Job(tmp_path / "train", flags, script=kit / "train.py").finish()
    metrics = trained.record["metrics"]
    assert metrics["test_mae_low"] < metrics["test_mae"] == pytest.approx(metrics["eval_mae"], rel=1e-4)

    flags = f"--model_name_or_path {trained.results}/model --input_file {rated}"
    rows = predictions(Job(tmp_path / "mine", flags, script=kit / "mine.py").finish().results)
    error = sum(abs(float(row["prediction"]) - float(row["label"])) for row in rows) / len(rows)
    assert error == pytest.approx(metrics["test_mae"], rel=1e-4)
    assert "your own task 'rating'" in Job(tmp_path / "kits", flags, script=kit / "predict.py").start().wait(2).output


def test_its_mistakes_are_named(kit, tmp_path):
    job = Job(tmp_path / "job", FLAGS.format(kit), script=kit / "train.py")
    assert "sample.csv, line 2: " in job.start(f"--train_file {kit}/data/sample.csv").wait(2).output
    assert "must be one of loss, mae" in job.start("--metric_for_best_model=accuracy").wait(2).output
    assert "label_smoothing_factor needs --task" in job.start("--label_smoothing_factor=0.1").wait(2).output


def test_check_says_what_it_cannot_check_and_the_recipe_travels(kit, monkeypatch):
    (kit / "mine.yaml").write_text("max_steps: 1\n")
    assert "Only train.py knows its flags" in htctune(kit, "check", *FLAGS.format(".").split(), "image=run.sh")
    monkeypatch.chdir(kit)
    assert parse_request(["recipe=mine.yaml"]).sent == ["data", "mine.yaml"]


def test_a_flag_of_ones_own_is_read_recorded_and_fixed(kit, tmp_path, bert):
    script = (KIT / "train.py").read_text().replace("start(htctune.Settings)", "start(MySettings)")
    (kit / "mine.py").write_text(script.replace("def main", f"{OWN_SETTINGS}\n\ndef main"))
    job = Job(tmp_path / "job", f"--model_name_or_path {bert} --gamma 0.5", script=kit / "mine.py")
    assert job.evict_at(2).record["settings"]["gamma"] == 0.5
    assert "gamma" in job.start("--gamma 1").wait(2).output


def test_its_own_input_is_used_for_rows_without_a_label_too(tmp_path):
    class Prefixed(TASKS["regression"]):
        def columns(self):
            return [{"text": "text", "topic": "topic", "label": "label"}]

        def parse_text(self, row):
            return Example(row.place, f"rate: {row.text('text')}", row.text("topic"))

    assert "needs a `name` of its own" in "".join(Prefixed.mistakes())
    files = {
        "with.csv": "text,topic,label\nheld,queue,1\n",
        "without.csv": "text,topic\nheld,queue\n",
    }
    for name, content in files.items():
        (tmp_path / name).write_text(content)
        (item,) = input_corpus(Prefixed(PredictionSettings("run")), [tmp_path / name], [])
        assert (item.example.text, item.example.pair) == ("rate: held", "queue")


@pytest.mark.parametrize(
    ("reduction", "flags", "message"),
    [
        ("mean", "", "not a mean"),
        ("none", "", "the sum over its rows"),
        ("sum", "--class_weights balanced", "class_weights would do nothing"),
        ("sum", "--label_smoothing_factor 0.1", "label_smoothing_factor would do nothing"),
    ],
)
def test_a_loss_that_would_train_a_wrong_model_is_refused(tmp_path, bert, monkeypatch, reduction, flags, message):
    class Mine(TASKS["classification"]):
        def summed_loss(self, logits, targets):
            return torch.nn.functional.cross_entropy(logits, targets, reduction=reduction)

    monkeypatch.setitem(TASKS, "classification", Mine)
    trainer, rows = build(tmp_path, bert, flags)
    with pytest.raises(UserError, match=message):
        trainer.training_step(trainer.model, {"rows": rows})


@pytest.mark.parametrize(
    ("sound", "broken", "message"),
    [
        ("    metrics = Errors\n", "", "Rating lacks `metrics`"),
        ("def decode", "def decoded", "Rating lacks `decode`"),
        ("    label_type = float\n", "", "The labels of Rating are texts"),
        ("    def decode", "    def parse(self, row): ...\n    def decode", "would not see rows to predict"),
        ("    def decode", "    def encode(self, *_): ...\n    def decode", "Define encode_inputs too"),
        ('{"mae": False}', '{"error": False}', "higher_is_better lists error, but compute gives mae"),
        (": number}", ": str(number)}", "decode gave '"),
    ],
)
def test_a_mistake_in_the_class_is_named(kit, tmp_path, sound, broken, message):
    (kit / "train.py").write_text((kit / "train.py").read_text().replace(sound, broken))
    output = Job(tmp_path / "job", FLAGS.format(kit), script=kit / "train.py").start("--max_steps 1").wait(2).output
    assert message in output and "Traceback" not in output
