"""Programs that were written against the first release find every name that it had."""

import importlib
import subprocess
import sys
from operator import attrgetter

import pytest
import torch

from htctune.old_names import OLD_NAMES
from tests.harness import KIT, Job
from tests.test_promises import unpack

RELEASED = dict(line.split(":") for line in (KIT / "tests/released/names.txt").read_text().splitlines())


@pytest.mark.parametrize("module", RELEASED)
def test_each_released_name_is_there(module):
    for name in RELEASED[module].split():
        attrgetter(name)(importlib.import_module(module))


def test_each_line_of_the_table_leads_somewhere():
    for old in OLD_NAMES:
        module, _, name = old.partition(":")
        attrgetter(name or "__name__")(importlib.import_module(f"htctune.{module}"))


def test_the_old_forms_of_import_work_in_a_new_process():
    code = "import htctune; htctune.worker.job.Job; from htctune import flags; from htctune.record import *; Record"
    subprocess.run([sys.executable, "-c", f"{code}; import htctune.worker.run as run; run.Run"], check=True)


def test_a_constant_that_a_program_changes_takes_effect(monkeypatch):
    from htctune.job import prepared
    from htctune.worker import micro_batches

    monkeypatch.setattr("htctune.worker.run.WORTH_KEEPING_SECONDS", 0)
    monkeypatch.setattr("htctune.worker.batching.CPU_PIECE_COST", 7)
    assert prepared.WORTH_KEEPING_SECONDS == 0
    assert micro_batches.budget_for(None, torch.device("cpu"), False).piece_cost == 7


def test_the_released_train_py_gives_todays_bytes_and_its_changed_loss_counts(tmp_path, classify, unbroken):
    script = unpack(tmp_path / "released") / "train.py"
    assert Job(tmp_path / "same", classify, script=script).finish().outcome == unbroken.outcome

    change = """
from htctune.worker.tasks import Classification
usual = Classification._cross_entropy
Classification._cross_entropy = lambda self, logits, labels: 0 * usual(self, logits, labels)
"""
    script.write_text(change + script.read_text())
    assert Job(tmp_path / "changed", classify, script=script).finish().record["metrics"]["eval_loss"] == 0


def test_a_task_class_that_a_program_swaps_in_is_used(tmp_path, classify):
    script = unpack(tmp_path / "released") / "train.py"
    change = """
import htctune.worker.trainer as module
class Mine(module.Classification):
    def metrics(self, loss):
        return {"loss": loss, "mine": 1.0}
module.Classification = Mine
"""
    script.write_text(change + script.read_text())
    assert Job(tmp_path / "job", classify, script=script).finish("--max_steps 1").record["metrics"]["eval_mine"] == 1
