"""Random lives of runs, predictions and studies. No user's file is lost, and what is called whole is right."""

import json
import os
import random
import re
import shutil
import signal
from collections import Counter
from functools import cache

import pytest

from htctune.cli.runs import stop
from htctune.cli.runs.checkpoint_export import OF_TRAINING, request_for_export
from htctune.cli.runs.clean import find_usage
from htctune.cli.submit.recall import recall
from htctune.errors import UserError
from tests.harness import KIT, STEP, At, Job, read_record
from tests.lives import AccessPoint, Queue
from tests.predict.rows import BATCH, corpus, predictions, write_csv
from tests.predict.test_spread import same_rows

STEPS = 12
# Each delivers other files, or other bytes in the same files.
VARIANTS = ["", "--seed 1", "--lora_rank 2", "--lora_rank 2 --merge_lora"]


def files_of(model):
    """Less the model card, whose tags peft writes in a changing order, and less a user's own export."""
    paths = [path for path in sorted(model.rglob("*")) if path.is_file() and path.name not in ("README.md", "my.onnx")]
    return {str(path.relative_to(model)): path.read_bytes() for path in paths}


class Belongings:
    """What the user has written. Each text must stay somewhere, in its place or in results/.replaced."""

    def __init__(self, root):
        self.root, self.texts = root, {}

    def write(self, path):
        """Adds a line, as an edit does. What that overwrites of the user's own, the user has given up."""
        before = path.read_bytes() if path.exists() else b""
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text := before + f"mine {len(self.texts)}\n".encode())
        self.texts |= {before: False, text: True}

    def delete(self, folder):
        self.texts |= {path.read_bytes(): False for path in folder.rglob("*") if path.is_file()}
        shutil.rmtree(folder, ignore_errors=True)

    def check(self):
        present = {path.read_bytes() for path in self.root.rglob("*") if path.is_file()}
        assert [text[-12:] for text, is_kept in self.texts.items() if is_kept and text not in present] == []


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
        self.delivered, self.seen, self.own = [], Counter(), Belongings(self.point.home / "results")
        self.saved_step = 0  # which the next start of these settings must not fall behind
        self.furthest_step = 0  # beyond which a checkpoint can only be one that was discarded

    def go_on(self):
        in_queue = [self.evict, self.evict, self.kill, self.finish, self.finish, self.stop]
        out_of_it = [self.submit, self.change, self.move, self.move, self.start_over, self.clean, self.export]
        action = self.chance.choice(in_queue if self.point.flags else out_of_it)
        action()
        self.seen[action.__name__] += 1
        self.own.check()
        self.write(self.chance.choice(["notes.txt", "prepared-for-paper.csv", "checkpoint-1.tar", "model/my.onnx"]))
        kept = [files_of(model) for model in self.point.home.glob("results/**/model") if "-step-" not in str(model)]
        assert all(model in self.models.values() for model in kept if model), "a model is mixed"
        assert all(model in kept for model in self.delivered), "a model is lost"

    def write(self, name):
        if (path := self.point.results / name).parent.exists():
            self.own.write(path)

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
        stop._bring_home(self.point.spool, "run")
        self.point.remove()

    def clean(self):
        if self.point.results.exists():
            for usage in find_usage(None):
                if usage.is_spare:
                    usage.free()
                    self.seen["freed"] += 1

    def export(self):
        source = recall(["run", "pool=local"], leave_out=OF_TRAINING)
        steps = [checkpoint.step for checkpoint in source.inventory().checkpoints]
        if self.saved_step == STEPS and STEPS not in steps:  # finished and cleaned, though older ones may lie around
            with pytest.raises(UserError, match="has finished"):
                request_for_export(source, source.inventory(), best=None)
        elif steps and not list(self.point.home.glob("results/run-step-*")):
            request, step = request_for_export(source, source.inventory(), best=None)
            words = " ".join(f"--{name}={value}" for name, value in request.values.items())
            job = Job(self.point.root / "export", words, staging=False, run=request.run)
            shutil.copytree(request.store().folder, job.store)
            assert job.finish().record["step"] == step >= self.saved_step
            self.seen["exported"] += 1

    def _start(self, *hooks):
        process = self.point.start(*hooks, meanwhile=lambda: self.write("notes.txt"))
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


# Predictions and studies, through the command

CORPORA = {"january": corpus(24), "february": corpus(48)[24:], "reversed": corpus(24)[::-1]}
OPTIONS = ["", "--max_length 4"]
LABELS = ["", "More of the same.,queue\n", "A row that came late.,storage\n"]  # what is added to the training data
TRAINING = {"model_name_or_path": "data/model", "train_file": "data/mine.csv", "max_steps": 4}
STUDY = "".join(f"{name}: {value}\n" for name, value in TRAINING.items())
STUDY += "minimize: loss\ngrid:\n  learning_rate: [1e-7, 3e-3]\n"
SEND = "pool=local image=run.sh --no-check"


@pytest.fixture(scope="module")
def fresh(tmp_path_factory, bert, unbroken):
    """What a single job makes of the same input, in a folder of its own."""

    @cache
    def labels(name, options):
        path = write_csv(tmp_path_factory.mktemp("corpus") / "corpus.csv", CORPORA[name])
        flags = f"--model_name_or_path {unbroken.results}/model --input_file {path} {options}"
        return predictions(Job(path.parent, flags, script=KIT / "predict.py").finish().results)

    @cache
    def model(added):
        (path := tmp_path_factory.mktemp("data") / "mine.csv").write_text((KIT / "data/sample.csv").read_text() + added)
        flags = f"--model_name_or_path {bert} --train_file {path} --max_steps 4"
        runs = [Job(path.parent / rate, f"{flags} --learning_rate {rate}").finish() for rate in ("1e-7", "3e-3")]
        best = min(runs, key=lambda run: run.record["metrics"]["eval_loss"])
        return files_of(best.results / "model")["model.safetensors"]

    return labels, model


class Project:
    def __init__(self, root, seed, bert, unbroken, fresh):
        self.queue, self.chance, self.seen = Queue(root, bert), random.Random(seed), Counter()
        self.home, (self.fresh_labels, self.fresh_model) = self.queue.home, fresh
        self.results, self.own = self.home / "results", Belongings(self.home / "results")
        shutil.copytree(unbroken.results / "model", self.results / "topics/model")
        (self.home / "s.yaml").write_text(STUDY)
        self.staging = self.chance.choice(["", f"staging={root}/staging"])
        self.options, self.added, self.asked = "", None, None  # what the last accepted `predict` has asked for
        self.change_corpus(), self.change_data()

    def go_on(self):
        actions = [self.predict, self.predict, self.twice_at_once, self.change_corpus, self.delete, self.delete_a_share]
        actions += [self.edit, self.edit, self.clean, self.study]
        actions += [self.work] * 6 + [self.interrupt] * 6 if self.queue.runs else []
        action = self.chance.choice(actions)
        action()
        self.seen[action.__name__] += 1
        self.judge(self.queue.htctune("status", code=None))
        self.own.check()

    def judge(self, output):
        if "month is whole" in output:
            assert same_rows(predictions(self.results / "month"), self.fresh_labels(*self.asked))
            self.seen["whole"] += 1

    def change_corpus(self):
        """All have the same number of rows, and two the same size."""
        self.corpus, self.options = self.chance.choice(list(CORPORA)), self.chance.choice([self.options, *OPTIONS])
        write_csv(self.home / "corpus.csv", CORPORA[self.corpus])

    def change_data(self):
        self.added = self.chance.choice([added for added in LABELS if added != self.added])
        (self.home / "data/mine.csv").write_text((KIT / "data/sample.csv").read_text() + self.added)

    def predict(self, count=1):
        words = f"predict topics corpus.csv --jobs 2 run=month {SEND} {self.staging} {self.options}"
        for process in [process.wait(None) for process in [self.queue.begin(words) for _ in range(count)]]:
            assert process.code == 0 or re.search(r"was .*, is now", process.output), process.output
            self.seen["refused"] += bool(process.code)
            if process.code == 0:
                self.asked = self.corpus, self.options
                self.judge(process.output)

    def twice_at_once(self):
        self.predict(count=2)

    def work(self):
        self.queue.drain()

    def interrupt(self):
        run, ending = self.chance.choice(self.queue.runs), self.chance.choice([signal.SIGTERM, signal.SIGKILL])
        self.queue.start(run, At(BATCH, 1, ending))
        if run in self.queue.runs and self.chance.random() < 0.5:
            self.queue.remove(run)

    def delete(self):
        self.own.delete(self.results / "month")
        if self.chance.random() < 0.6:
            self.own.delete(self.results / "month-1of2"), self.own.delete(self.results / "month-2of2")
        self.change_corpus()

    def delete_a_share(self):
        self.own.delete(
            self.results / self.chance.choice(["month-1of2", "month-2of2/predictions", "month/predictions"])
        )

    def edit(self):
        paths = [*self.results.glob("month*/predictions/*"), *self.results.glob("studies/s/table.md")]
        self.own.write(self.chance.choice([*sorted(paths), self.results / "month/shares/mine.csv"]))

    def clean(self):
        self.queue.htctune("clean")

    def study(self):
        self.work()
        self.change_data()
        asked, changes_meanwhile = self.added, self.chance.random() < 0.5
        self.queue.htctune(f"sweep s.yaml {SEND} {self.staging}")
        self.queue.run_study("s", lambda: changes_meanwhile and self.queue.runs[1:] == [] and self.change_data())
        status = self.queue.htctune("status s")
        if chosen := re.search(r"It chose (\S+),", status):
            assert files_of(self.results / chosen[1] / "model")["model.safetensors"] == self.fresh_model(asked)
            assert len({read_record(self.results / run)["identity"]["train data"] for run in self.runs_of_study()}) == 1
            self.seen["chosen"] += 1
        else:
            assert "data/mine.csv has changed" in status and asked != self.added, status
            self.seen["study stopped"] += 1

    def runs_of_study(self):
        return json.loads((self.results / "studies/s/study.json").read_text())["values"]


def test_random_projects(tmp_path, bert, unbroken, fresh):
    seen = Counter()
    for seed in range(int(os.environ.get("LIVES", 3))):
        project = Project(tmp_path / str(seed), seed, bert, unbroken, fresh)
        for _ in range(20):
            project.go_on()
        seen += project.seen
    happened = ["whole", "refused", "chosen", "study stopped", "twice_at_once", "interrupt", "delete", "edit", "clean"]
    assert [event for event in happened if not seen[event]] == [], seen
