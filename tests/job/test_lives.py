"""Random lives of one run name. Whatever is done to it, no model is lost or mixed, and each exit 0 is right."""

import os
import random
import shutil
import signal
from collections import Counter

import pytest

from htctune.access import stop
from htctune.access.clean import find_usage
from htctune.access.export import request_for_export
from htctune.access.request import parse_request
from htctune.errors import UserError
from tests.harness import STEP, At, Job, read_record
from tests.lives import AccessPoint

STEPS = 12
# Each delivers other files, or other bytes in the same files.
VARIANTS = ["", "--seed 1", "--lora_rank 2", "--lora_rank 2 --merge_lora"]


def files_of(model):
    """Less the model card, whose tags peft writes in a changing order."""
    paths = [path for path in sorted(model.rglob("*")) if path.is_file() and path.name != "README.md"]
    return {str(path.relative_to(model)): path.read_bytes() for path in paths}


@pytest.fixture(scope="module")
def flags(decoder):
    return f"--task causal --model_name_or_path {decoder} --batch_size 4 --max_steps {STEPS} --save_steps 3"


@pytest.fixture(scope="module")
def unbroken_models(flags, tmp_path_factory):
    jobs = {variant: Job(tmp_path_factory.mktemp("unbroken"), f"{flags} {variant}") for variant in VARIANTS}
    return {variant: files_of(job.finish().results / "model") for variant, job in jobs.items()}


class Life:
    def __init__(self, root, seed, flags, models):
        self.point, self.chance, self.flags, self.models = AccessPoint(root), random.Random(seed), flags, models
        self.variant, self.staging = self.chance.choice(VARIANTS), self.chance.choice(["", "staging"])
        self.delivered, self.seen = [], Counter()
        self.saved_step = 0  # which the next start of these settings must not fall behind
        self.furthest_step = 0  # beyond which a checkpoint can only be one that was discarded

    def go_on(self):
        in_queue = [self.evict, self.evict, self.kill, self.finish, self.finish, self.stop]
        out_of_it = [self.submit, self.change, self.move, self.move, self.start_over, self.clean, self.export]
        action = self.chance.choice(in_queue if self.point.flags else out_of_it)
        action()
        self.seen[action.__name__] += 1
        kept = [files_of(model) for model in self.point.home.glob("results/**/model") if "-step-" not in str(model)]
        assert all(model in self.models.values() for model in kept), "a model is mixed"
        assert all(model in kept for model in self.delivered), "a model is lost"

    def submit(self, variant=None, extra=""):
        self.asked = self.variant if variant is None else variant
        self.point.submit(f"{self.flags} {self.asked} {extra}", self.staging)

    def change(self):
        self.submit(self.chance.choice(VARIANTS))

    def move(self):
        self.staging = self.chance.choice([place for place in ("", "staging", "other") if place != self.staging])
        self.submit()

    def start_over(self):
        self.variant, self.saved_step = self.chance.choice([self.variant, *VARIANTS]), 0
        self.staging = self.chance.choice([self.staging, "", "staging"])
        self.furthest_step = 0
        self.submit(extra="--start_over")
        self.evict()  # until it has struck, the earlier run's steps still count

    def evict(self):
        self._start(At(STEP, self.chance.randint(1, 5)))

    def kill(self):
        self._start(At(STEP, self.chance.randint(1, 8), signal.SIGKILL))

    def finish(self):
        self._start()

    def stop(self):
        spool = self.point.root / "spooled"
        shutil.rmtree(spool, ignore_errors=True)
        if self.point.spool.exists():
            shutil.copytree(self.point.spool, spool / "results/run")
        stop._bring_home(spool, "run")
        self.point.remove()

    def clean(self):
        if self.point.results.exists():
            for usage in find_usage(None):
                if usage.is_spare:
                    usage.free()
                    self.seen["freed"] += 1

    def export(self):
        source = parse_request(["run", "pool=local"])
        steps = [checkpoint.step for checkpoint in source.account().checkpoints]
        if self.saved_step == STEPS and STEPS not in steps:  # finished and cleaned, though older ones may lie around
            with pytest.raises(UserError, match="has finished"):
                request_for_export(source, source.account(), best=None)
        elif steps and not list(self.point.home.glob("results/run-step-*")):
            request, step = request_for_export(source, source.account(), best=None)
            words = " ".join(f"--{name}={value}" for name, value in request.values.items())
            job = Job(self.point.root / "export", words, staging=False, run=request.run)
            shutil.copytree(request.store().folder, job.store)
            assert job.finish().record["step"] == step >= self.saved_step
            self.seen["exported"] += 1

    def _start(self, *hooks):
        process = self.point.start(*hooks)
        self.seen[process.code] += 1
        assert process.code in (0, 2, 143, -signal.SIGKILL), process.output
        if process.code == 2:
            is_done = "nothing left to train" in process.output or "of another form" in process.output
            assert is_done or (self.asked != self.variant and "other settings" in process.output), process.output
            return
        if self.asked.removesuffix(" --merge_lora") != self.variant.removesuffix(" --merge_lora"):
            assert not self.saved_step, "other settings were let in"
        self.variant = self.asked
        resumed = int(process.output.partition(" from step ")[2].split()[0])
        assert self.saved_step <= resumed <= self.furthest_step, process.output
        self.furthest_step = max(
            self.furthest_step, process.record["checkpoint_step"], resumed + 8 * (process.code < 0)
        )
        if process.code >= 0:
            self.saved_step = process.record["checkpoint_step"]
        if process.code == 0:
            assert files_of(self.point.results / "model") == self.models[self.asked]
            assert read_record(self.point.results)["state"] == "finished"
            self.delivered.append(self.models[self.asked])


def test_random_lives(tmp_path, flags, unbroken_models, monkeypatch):
    seen = Counter()
    for seed in range(int(os.environ.get("LIVES", 4))):
        (tmp_path / str(seed)).mkdir()
        life = Life(tmp_path / str(seed), seed, flags, unbroken_models)
        monkeypatch.chdir(life.point.home)
        for _ in range(24):
            life.go_on()
        seen += life.seen
    happened = [0, 2, 143, -signal.SIGKILL, "move", "stop", "start_over", "freed", "exported"]
    assert [event for event in happened if not seen[event]] == []
