"""The job refuses a Trainer that differs where the kit reaches into it."""

import functools
import inspect
import os
import re
import tomllib

import pytest
import transformers
from packaging.requirements import Requirement
from transformers import Trainer

from htctune.errors import UserError
from htctune.resume import guard
from htctune.resume.resumable import Resumable
from htctune.resume.saving import Saving
from htctune.trainer.token_budget import TokenBudgetTrainer
from tests.harness import KIT, At, Job


def test_every_private_name_that_the_kit_uses_is_guarded():
    overrides = {name for kind in (Resumable, Saving, TokenBudgetTrainer) for name in vars(kind)}
    source = "".join(map(inspect.getsource, (Resumable, Saving, TokenBudgetTrainer)))
    used = overrides | set(re.findall(r"self\.(_\w+)", source))
    trainers_own = set(re.findall(r"(?:self\.|def )(_[a-z]\w+)", inspect.getsource(transformers.trainer)))
    guarded = {*guard.METHODS, *(name.removeprefix("self.") for name in guard.ATTRIBUTES["trainer"])}
    assert used & trainers_own == guarded - {"save_model"}


@pytest.mark.parametrize("name", guard.METHODS)
def test_a_method_that_is_gone_or_changed_is_named_with_the_version(monkeypatch, name):
    guard.require_known_trainer()
    monkeypatch.setattr(Trainer, name, lambda self, something_new: None)
    with pytest.raises(UserError, match=f"transformers {transformers.__version__}: Trainer.{name} takes other"):
        guard.require_known_trainer()
    monkeypatch.undo()
    monkeypatch.delattr(Trainer, name)
    with pytest.raises(UserError, match=f"Trainer.{name} is gone"):
        guard.require_known_trainer()


@pytest.mark.parametrize("name", ["self._maybe_log_save_evaluate", "self._tr_loss", "self._n_gpu", "use_gqa_in_sdpa"])
def test_a_name_that_transformers_no_longer_uses_is_found(monkeypatch, name):
    read = guard.inspect.getsource
    monkeypatch.setattr(guard.inspect, "getsource", lambda module: read(module).replace(name, f"{name}_renamed"))
    with pytest.raises(UserError, match=name.removeprefix("self.")):
        guard.require_known_trainer()


def remove(name, *_):
    delattr(Trainer, name)


@pytest.mark.parametrize("script", ["train.py", "examples/image_classification.py"])
def test_the_job_refuses_before_it_touches_the_store(tmp_path, classify, script):
    job = Job(tmp_path, classify if script == "train.py" else "", script=KIT / script)
    hook = At("htctune:start", 1, functools.partial(remove, "_maybe_log_save_evaluate"))
    output = job.start("", hook).wait(2).output
    assert f"transformers {transformers.__version__}" in output and "Traceback" not in output
    assert not job.store.exists()


def test_the_allowed_versions_are_the_tested_ones():
    dependencies = tomllib.loads((KIT / "pyproject.toml").read_text())["project"]["dependencies"]
    (allowed,) = (need.specifier for need in map(Requirement, dependencies) if need.name == "transformers")
    oldest, newest = guard.TESTED_VERSIONS.split(" to ")
    major, minor = newest.split(".")
    assert allowed == f">={oldest},<{major}.{int(minor) + 1}"
    assert f"\ntransformers=={newest}." in (KIT / "requirements.txt").read_text()
    if "oldest" in os.environ.get("PYTHONPATH", ""):  # as `make test-oldest` sets it
        assert transformers.__version__.startswith(f"{oldest}.")
