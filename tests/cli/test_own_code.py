"""The command looks at, and sends, the script that will run."""

import json
import shutil

import pytest
import transformers
from transformers.training_args import OptimizerNames

from htctune.cli.check.user_code import packages_for
from htctune.cli.kit import upgrade_kit
from htctune.storage.record import Record
from tests.changes import LOSS, METRIC, changed
from tests.cli.test_command import htctune, on_pool
from tests.harness import KIT, read_record

TRAIN_PY = (KIT / "train.py").read_text()
CHECK = ["check", "image=run.sh", "--model_name_or_path", "data/model"]


@pytest.mark.parametrize("broken", ["train.py", "mine.py", "helper.py"])
def test_check_finds_a_syntax_error(kit, broken):
    (kit / "mine.py").write_text(f"import helper\n{TRAIN_PY}")
    (kit / "helper.py").write_text("")
    (kit / broken).write_text("import htctune\ndef main(:\n")
    script = [] if broken == "train.py" else ["script=mine.py"]
    assert f"{broken}, line 2: " in htctune(kit, *CHECK, *script, code=2)


def test_check_holds_a_copy_to_the_settings_and_knows_its_hooks(kit):
    (kit / "mine.py").write_text(changed(TRAIN_PY, METRIC))
    flags = ["--metric_for_best_model", "auc", "--eval_accumulation_steps", "2"]
    output = htctune(kit, *CHECK, *flags, code=2)
    assert "metric_for_best_model must be one of" in output and "eval_accumulation_steps would do nothing" in output
    output = htctune(kit, *CHECK, "script=mine.py", *flags)
    assert "120 rows read" in output and "The highest auc will count as the best" in output
    assert "Did you mean learning_rate?" in htctune(kit, *CHECK, "script=mine.py", "--learning_rat", "1", code=2)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("import htctune\n", "import sys, argparse, htctune\nprint(sys.argv)\n"),
        ("job = htctune.start(htctune.Settings)", "from htctune import start, Settings as S; job = start(settings=S)"),
    ],
)
def test_other_words_in_a_script_change_no_check(kit, before, after):
    assert before in TRAIN_PY
    (kit / "mine.py").write_text(TRAIN_PY.replace(before, after))
    assert "120 rows read" in htctune(kit, *CHECK, "script=mine.py")


def test_check_and_upgrade_name_the_imports_of_an_earlier_copy(kit):
    (kit / "mine.py").write_text(f"from htctune.tasks import read_settings\nimport htctune.worker.model\n{TRAIN_PY}")
    for output in (htctune(kit, *CHECK, "script=mine.py", code=2), upgrade_kit(kit).describe()):
        assert "mine.py, line 1: the kit has no htctune.tasks.read_settings" in output
        assert "mine.py, line 2: the kit has no htctune.worker.model" in output and "CHANGELOG.md" in output


def test_check_warns_of_a_token_budget_that_a_hook_rules_out(kit):
    (kit / "train.py").write_text(changed(TRAIN_PY, LOSS))
    assert "the job will refuse token_budget" in htctune(kit, *CHECK, "--token_budget", "99")


def test_the_report_knows_the_direction_of_a_metric_that_runs_watched(kit):
    settings = {"metric_for_best_model": "error", "greater_is_better": False}
    for run, error in {"bad": 0.8, "good": 0.5}.items():
        record = Record(run, "id", {}, settings=settings, metrics={"eval_error": error})
        (kit / "results" / run).mkdir(parents=True)
        (kit / "results" / run / "run.json").write_bytes(record.to_json())
    assert [row["run"] for row in json.loads(htctune(kit, "report", "--format=json", "--sort=error"))] == [
        "good",
        "bad",
    ]


def test_check_finds_a_missing_optimizer_and_a_model_of_the_wrong_kind(kit):
    shutil.copytree(kit / "data/model", kit / "data/t5")
    transformers.T5Config().save_pretrained(kit / "data/t5")
    (kit / "image.sub").write_text("built_image = run.sh\n")
    output = htctune(kit, "check", "--task=causal", "--model_name_or_path=data/t5", "--optim=galore_adamw", code=2)
    problems = " ".join(line for line in output.splitlines() if line.startswith("problem"))
    assert "needs the package galore-torch" in problems and "which is for --task seq2seq" in problems


def test_check_knows_which_optimizers_need_no_package():
    built_in = {name.value for name in OptimizerNames if not packages_for(name.value)}
    assert built_in == {"adamw_torch", "adamw_torch_fused", "adafactor", "sgd", "adagrad", "rmsprop"}


def test_pack_follows_a_copy_and_refuses_to_guess(kit):
    (kit / "mine.py").write_text(TRAIN_PY)
    htctune(kit, "pack", "script=mine.py", "--model_name_or_path", "data/model")
    (pack,) = kit.glob("htctune-pack-*.tar")
    assert b'"data/model"' in pack.read_bytes()
    shutil.copy(KIT / "examples/trl_sft.py", kit)
    assert "Cannot tell which model and data" in htctune(kit, "pack", "script=trl_sft.py", code=2)


@pytest.mark.parametrize("inputs", [["inputs=helper.py"], []], ids=["named", "found"])
def test_a_helper_module_reaches_the_job(desk, inputs):
    (desk.folder / "helper.py").write_text("ANSWER = 42\n")
    script = "import htctune, helper\njob = htctune.start()\njob.begin({})\njob.finish(metrics={'n': helper.ANSWER})\n"
    (desk.folder / "mine.py").write_text(script)
    on_pool(desk, "submit", "mine", "script=mine.py", *inputs)
    desk.wait_for("mine", "Job terminated.")
    assert read_record(desk.results("mine"))["metrics"] == {"n": 42}
