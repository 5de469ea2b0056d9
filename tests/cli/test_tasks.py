"""The command knows each task."""

import json

import pytest

from htctune.tasks import TASKS
from tests.cli.test_command import htctune
from tests.harness import Job


@pytest.mark.parametrize(
    ("recipe", "model", "shown"),
    [
        ("multi-label", "bert", "labels: ["),
        ("regression", "bert", "number: "),
        ("entities", "bert", "tag follows its slash"),
        ("seq2seq", "t5", "answer: 'Job"),
    ],
)
def test_check_takes_each_recipe_and_shows_a_row(kit, request, recipe, model, shown):
    (kit / "data/other").symlink_to(request.getfixturevalue(model))
    flags = [f"recipe=recipes/{recipe}.yaml", "--model_name_or_path", "data/other", "image=run.sh"]
    assert shown in htctune(kit, "check", *flags)


def test_check_refuses_a_code_among_numbers_until_it_is_explained(kit, bert):
    (kit / "data/rated.csv").write_text("text,label\n" + "held,1\nidle,3\ndone,5\n" * 9 + "running,-999\n")
    flags = "--task regression --model_name_or_path data/other --train_file data/rated.csv --test_file data/rated.csv"
    (kit / "data/other").symlink_to(bert)
    assert "--missing_values -999" in " ".join(htctune(kit, "check", "image=run.sh", *flags.split(), code=2).split())
    htctune(kit, "check", "image=run.sh", *flags.split(), "--missing_values=-999")


def test_the_report_ranks_by_the_tasks_main_metric(kit, tmp_path, bert):
    first = Job(tmp_path / "job", f"--task regression --model_name_or_path {bert} --max_steps 2").finish()
    for name, mse, loss in [("a", 3e-6, 0.1), ("b", 1e-6, 0.3), ("c", 2e-6, 0.2)]:
        (kit / "results" / name).mkdir(parents=True)
        record = first.record | {"run": name, "metrics": {"eval_loss": loss, "eval_mse": mse}}
        (kit / "results" / name / "run.json").write_text(json.dumps(record))
    report = htctune(kit, "report")
    assert report.index("1.000e-06") < report.index("2.000e-06") < report.index("3.000e-06")


def test_each_main_metric_has_a_direction():
    assert all({task.main_metric(), task.watched_metric()} <= task.directions().keys() for task in TASKS.values())
