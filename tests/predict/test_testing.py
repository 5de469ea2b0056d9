"""--test_file scores the delivered model as its user would, and never steers the training."""

import json
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from htctune.settings import Settings
from htctune.tasks import TASKS
from tests.cli.test_command import htctune
from tests.harness import KIT, TWO, At, Job
from tests.predict.rows import BATCH, ROWS, near_copy, predictions, read_table, write_csv, write_jsonl

FLAGS = {
    "classification": "--max_length 12",
    "multi_label": "--lora_rank 8 --num_train_epochs 16",
    "regression": "",
    "token_classification": "--num_train_epochs 5",
    "seq2seq": "--max_target_length 30",
    "causal": "--lora_rank 8 --lora_modules q_proj,v_proj,up_proj,down_proj --system_prompt Sort. --max_new_tokens 40",
}
together = pytest.mark.xdist_group("tested")


def _text(row):
    return next(iter(row.values()))


@pytest.fixture(scope="module")
def tested(tmp_path_factory, bert, t5, decoder):
    """For each task, the process that trained and tested, and the answers and scores from outside the kit."""
    root, runs, questions = tmp_path_factory.mktemp("tested"), {}, []
    for task, rows in ROWS.items():
        train = write_jsonl(root / f"{task}.jsonl", [row for row in rows if _text(row) not in map(_text, rows[::5])])
        test = write_jsonl(root / f"{task}-test.jsonl", rows[::5])
        model = {"seq2seq": t5, "causal": decoder}.get(task, bert)
        flags = f"--task {task} --model_name_or_path {model} --train_file {train} --test_file {test}"
        flags += f" --learning_rate 0.01 --num_train_epochs 8 --eval_strategy no --bf16 false {FLAGS[task]}"
        runs[task] = Job(root / task, flags).finish()
        questions.append([task, str(runs[task].results / "model"), rows[::5]])
    script = Path(__file__).with_name("outside.py")
    answers = json.loads(subprocess.check_output([sys.executable, "-P", script], input=json.dumps(questions).encode()))
    return {task: (runs[task], *answer) for task, answer in zip(ROWS, answers, strict=True)}


@together
@pytest.mark.parametrize("task", TASKS)
def test_the_scores_are_those_computed_outside_the_kit(tested, task):
    process, guesses, scores = tested[task]
    metrics = process.record["metrics"]
    assert {name: metrics[f"test_{name}"] for name in scores} == pytest.approx(scores, rel=1e-4)
    assert all(
        metrics[f"test_{name}_low"] <= metrics[f"test_{name}"] <= metrics[f"test_{name}_high"] for name in scores
    )
    assert any(scores.values()), "a model that has learnt nothing proves little"

    rows = read_table(process.results / "test_predictions.csv")
    assert len(rows) == len(ROWS[task][::5]) and rows[0].keys() > ROWS[task][0].keys()
    parse = {"multi_label": json.loads, "regression": lambda cell: pytest.approx(float(cell), rel=1e-4)}.get(task, str)
    assert guesses is None or [parse(row["prediction"].removeprefix("'")) for row in rows] == guesses

    assert (process.record["test"]["scored"], process.record["test"]["left_out"]) == (len(rows), 0)


@together
@pytest.mark.parametrize("task", TASKS)
def test_predict_treats_text_as_the_test_did(tested, tmp_path, task):
    trained = tested[task][0]
    model = shutil.copytree(trained.results / "model", tmp_path / "copy")  # without the record beside it
    flags = f"--model_name_or_path {model}" + " --max_new_tokens 40" * (task == "causal")
    answer_columns = ("label", "tags", "completion")
    bare = [{name: cell for name, cell in row.items() if name not in answer_columns} for row in ROWS[task][::5]]
    job = Job(tmp_path / "job", flags, script=KIT / "predict.py")
    process = job.finish(f"--input_file {write_jsonl(tmp_path / 'bare.jsonl', bare)}")
    expected = read_table(trained.results / "test_predictions.csv")
    names = [*TASKS[task](Settings("")).prediction_types(), "truncated"]
    assert predictions(process.results) == [
        {"file": f"{tmp_path}/bare.jsonl", "line": str(line)} | {name: row[name] for name in names}
        for line, row in enumerate(expected, 1)
    ]
    assert process.record["test"]["truncated"] == trained.record["test"]["truncated"]
    assert process.record["metrics"] == {}


@together
@pytest.mark.parametrize("task", TASKS)
def test_the_validation_rows_get_predictions_unless_they_would_be_generated(tested, task):
    process = tested[task][0]
    path = process.results / "validation_predictions.csv"
    assert path.exists() != TASKS[task].generates
    if path.exists():
        rows = read_table(path)
        assert len(rows) == process.record["data"]["held_out"]
        assert rows[0].keys() == read_table(process.results / "test_predictions.csv")[0].keys()
    if task == "classification":
        right = [row["label"] == row["prediction"] for row in rows]
        assert sum(right) / len(right) == pytest.approx(process.record["metrics"]["eval_accuracy"])


@together
@pytest.mark.parametrize("task", TASKS)
def test_classes_labels_and_numbers_get_a_baseline(tested, task):
    metrics = tested[task][0].record["metrics"]
    own, baseline = ({name.removeprefix(x) for name in metrics if name.startswith(x)} for x in ("test_", "baseline_"))
    assert baseline == (own if task in ("classification", "multi_label", "regression") else set())


@together
def test_the_report_shows_each_test(tested, kit):
    for task, (process, _, _) in tested.items():
        record = process.record | {"run": task, "staging": ""}
        record["test"]["mistakes"][:1] = [record["test"]["mistakes"][0] | {"text": "<script>"}]
        (kit / "results" / task).mkdir(parents=True)
        (kit / "results" / task / "run.json").write_text(json.dumps(record))
    htctune(kit, "report")
    page = (kit / "results/report.html").read_text()
    assert page.count("Confusion matrix") == page.count("&lt;script&gt;") == len(TASKS)
    assert page.count("TF-IDF baseline for") == 3
    assert re.search(r"0\.\d+</span> <small>\(0\.\d+ to [01]\.\d+\)", page) and "Always predicting" in page
    assert "no longer tested fairly" in htctune(kit, "report", "--sort", "test_accuracy", code=2)


def test_an_evicted_test_goes_on_and_the_model_is_that_of_an_untested_run(job, unbroken, tmp_path):
    test = write_csv(tmp_path / "test.csv", ROWS["classification"])
    job.flags += f" --test_file {test}"
    small = At("htctune.predict.predictor:Predictor._tokens_that_fit", 1, _in_small_batches)
    first = job.start("", small, At(BATCH, 3)).wait(143)
    (saved,) = map(int, re.findall(r"Saved the predictions to (\d+) rows", first.output))
    assert 0 < saved < 120 and not (first.results / "test_predictions.csv").exists()
    second = job.start("--checkpoint_minutes 0", small, At(BATCH, 3, signal.SIGKILL)).wait(-9)
    assert f"Resuming from row {saved} of 120" in second.output
    last = job.finish("", small)
    assert int(re.findall(r"Resuming from row (\d+)", last.output)[0]) > saved
    assert last.outcome == unbroken.outcome and job.items() == ["checkpoint-21.tar", "run.json"]

    again = job.finish("", small)  # in an empty sandbox, so all of it is done in one go
    assert "Starting from row 0" in again.output and again.record["test"] == last.record["test"]
    assert read_table(again.results / "test_predictions.csv") == read_table(last.results / "test_predictions.csv")


def _in_small_batches(_):
    sys.modules["htctune.predict.predictor"].CPU_TOKENS = 100


def test_a_finished_run_can_be_tested_later_and_is_tested_once(classify, tmp_path):
    job = Job(tmp_path, f"{classify} --max_steps 2", staging=False)
    job.finish()
    flags = f"--test_file {KIT}/data/sample.csv"
    metrics = job.finish(flags).record["metrics"]
    assert {"eval_accuracy", "test_accuracy"} < metrics.keys()
    assert "tested on this data already" in job.finish(flags).output
    assert job.finish().record["metrics"] == metrics


def test_with_two_processes_one_tests_and_both_leave_to_spool(classify, tmp_path):
    (tmp_path / "job.ad").write_text("")
    flags = (
        f"{classify} --max_steps 1 --test_file {near_copy(KIT / 'data/sample.csv', tmp_path)} --checkpoint_minutes 0"
    )
    job = Job(
        tmp_path, flags, staging=False, _CONDOR_SCRATCH_DIR=str(tmp_path), _CONDOR_JOB_AD=str(tmp_path / "job.ad")
    )
    first = job.start(**TWO).wait(85)
    assert "Saved the predictions" in first.output and "Traceback" not in first.output
    last = job.finish("--checkpoint_minutes 60", **TWO)
    assert "Resuming from row" in last.output and last.record["test"]["scored"] == 120


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "test_file: there is no file"),
        ("text,label\nfine,queue\nodd,weather\n", "line 3: the label 'weather' is in the test data but not in"),
        ('text,label\nfine,queue\n"open,queue\n', "line 3: a quoted cell does not end"),
        ("text,topic\nfine,queue\n", "has no labels to score. Expected them in 'text' and 'label'"),
        ("text,label\n", "has no row with a text"),
    ],
)
def test_a_mistake_in_the_test_file_shows_before_training(job, tmp_path, content, message):
    if content:
        (tmp_path / "test.csv").write_text(content)
    output = job.start(f"--test_file {tmp_path}/test.csv").wait(2).output
    assert message in output and "Starting from step" not in output


def test_check_reads_the_test_file(kit):
    write_csv(kit / "test.csv", [{"text": "odd", "label": "weather"}])
    flags = ["--model_name_or_path", "data/model", "--test_file", "test.csv", "image=run.sh"]
    output = htctune(kit, "check", *flags, code=2)
    assert "'weather' is in the test data" in output and "test.csv would not reach the job" in output


def test_a_data_sets_test_split_travels_in_a_pack(kit, classify, tmp_path):
    (tmp_path / "set").mkdir()
    rows = [row | {"id": f"{index}x"} for index, row in enumerate(ROWS["classification"])]
    write_csv(tmp_path / "set/train.csv", rows[:100]), write_csv(tmp_path / "set/test.csv", rows[100:])
    flags = f"{classify} --max_steps 1 --dataset_name ../set --test_split test"
    htctune(kit, "pack", *flags.split(), "--to", tmp_path, HF_DATASETS_CACHE=str(tmp_path / "cache"))
    (pack,) = tmp_path.glob("htctune-pack-*")
    process = Job(tmp_path / "job", flags).finish(prepare=lambda folder: shutil.copy(pack, folder))
    assert [row["id"] for row in read_table(process.results / "test_predictions.csv")] == [r["id"] for r in rows[100:]]
    assert process.record["test"]["also_in_train"] == 0
