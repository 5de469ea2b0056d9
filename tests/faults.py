"""Puts seeded faults into real training runs. The tests run a few, and `make benchmark-faults` hundreds."""

import os
import random
import re
import signal
import time
from collections import Counter
from functools import partial

from htctune.storage.store import Store
from tests.harness import EVALUATION, STEP, At, Job

WORK = {
    "classifier": "--model_name_or_path {bert} --batch_size 8 --eval_steps 7 --early_stopping_patience 50",
    "chat": "--model_name_or_path {decoder} --task causal --lora_rank 2 --batch_size 2",
}
COMMON = " --num_train_epochs 4 --logging_steps 3 --learning_rate 0.01"
OFTEN = "--checkpoint_minutes 0.001"
# Where a fault can strike, and within how many calls.
MOMENTS = {
    "preparing": ("htctune.data.tokenization:Tokenization.tokenize", 1),
    "restoring": ("htctune.storage.archive:_unpack", 1),
    "training": (STEP, 15),
    "evaluating": (EVALUATION, 2),
    "saving": ("torch:save", 4),
    "publishing": ("htctune.storage.archive:_Checksummed.write", 40),
    "pruning": ("htctune.storage.store:Store.prune", 3),
    "recording": ("os:fsync", 12),
    "delivering": ("htctune.job.outputs.delivery:sync", 2),
}
KINDS = [f"{name} {moment}" for name in ("SIGKILL", "SIGTERM") for moment in [*MOMENTS, "at a random time"]]
KINDS += ["SIGTERM importing", "cut archive", "flipped bit"]
HARMS = ["wrong models", "wrong metrics files", "steps lost to SIGTERM", "leftovers"]


def strike(mark, number, *_):
    mark.touch()
    os.kill(os.getpid(), number)


class Trial:
    """One run, which suffers faults and must still end as the unbroken one did."""

    def __init__(self, root, flags, generator: random.Random, tally: Counter):
        self.job = Job(root, flags, staging=generator.random() < 0.5)
        self.generator, self.tally = generator, tally
        self.owed_step = 0  # where the next start must begin, because SIGTERM came there

    def inflict(self, kind):
        """A fault that misses, because the run ended first, is not counted."""
        name, _, moment = kind.partition(" ")
        if not name.startswith("SIG"):
            return self._damage(kind)
        number, mark = signal.Signals[name], self.job.root / "struck"
        mark.unlink(missing_ok=True)
        if moment in MOMENTS:
            function, calls = MOMENTS[moment]
            fault = At(function, self.generator.randint(1, calls), partial(strike, mark, number))
            process = self.job.start(OFTEN, fault)
        else:
            process = self.job.start(OFTEN, through_run_sh=moment == "importing")
            time.sleep(self.generator.uniform(0.3, 2.5) if moment == "importing" else self.generator.uniform(0.05, 0.7))
            process.send(number)
        self._account(process.wait(None), number)
        assert process.code in (0, -number, 128 + number), process.output
        # SIGTERM while the model is being written lets the run finish, so the exit code does not show it.
        self.tally[kind] += process.code != 0 or mark.exists()

    def finish(self, expected):
        process = self.job.finish(OFTEN)
        self._account(process)
        left = {path.name for path in process.results.parent.rglob("*") if path.name.startswith(".")}
        left -= {".written.jsonl"}
        left |= set(self.job.items()) - {
            "run.json",
            "metrics.jsonl",
            "validation_predictions.csv",
            ".written.jsonl",
            "model",
            f"checkpoint-{process.record['step']}.tar",
        }
        self.tally["runs"] += 1
        self.tally["wrong models"] += process.outcome[0] != expected[0]
        self.tally["wrong metrics files"] += process.outcome[1] != expected[1]
        self.tally["leftovers"] += len(left)

    def _account(self, process, number=None):
        if began := re.search(r"from step (\d+)", process.output):
            self.tally["steps lost to SIGTERM"] += max(0, self.owed_step - int(began[1]))
        if number == signal.SIGTERM:
            self.owed_step = max([self.owed_step, *map(int, re.findall(r"[Ss]tep (\d+)", process.output))])
        assert not self.job.has_staging or not self.job.store.exists() or len(self.job.items()) <= 8

    def _damage(self, kind):
        if len(Store(self.job.store).checkpoints()) < 2:
            self._account(self.job.start("--save_steps 1", At(STEP, 3)).wait(None), signal.SIGTERM)
        if len(archives := Store(self.job.store).checkpoints()) < 2:
            return
        content = bytearray(archives[0].read_bytes())
        place = self.generator.randrange(len(content))
        content[place] ^= 1 << self.generator.randrange(8)
        archives[0].write_bytes(content[:place] if kind == "cut archive" else content)
        self.owed_step = 0
        process = self.job.start("", At(STEP, 1)).wait(None)
        assert f"Skipping {archives[0]}" in process.output, process.output
        self._account(process, signal.SIGTERM)
        self.tally[kind] += 1


def run_trials(root, models, rounds, seed):
    """Each of `rounds` is the list of faults that one run suffers."""
    generator, tally = random.Random(seed), Counter()
    work = [flags.format(**models) + COMMON for flags in WORK.values()]
    unbroken = [Job(root / f"unbroken{index}", flags).finish().outcome for index, flags in enumerate(work)]
    for index, kinds in enumerate(rounds(generator, tally)):
        trial = Trial(root / str(index), work[index % 2], generator, tally)
        for kind in kinds:
            trial.inflict(kind)
        trial.finish(unbroken[index % 2])
    return tally
