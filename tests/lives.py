"""An access point without HTCondor's daemons: it moves files as they do, and runs the real scripts and jobs."""

import itertools
import json
import os
import shutil
import subprocess

from tests.harness import KIT, Job
from tests.pool import copy_kit


def merge(source, target):
    """HTCondor overwrites files, and never deletes one."""
    if source.is_dir():
        shutil.copytree(source, target, dirs_exist_ok=True, copy_function=shutil.copyfile)
    elif source.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, target)


def start_in_slot(slot, home, spool, run, job_id, inputs, hooks, meanwhile=None, **options):
    """One start. Its files go to the spool if it is evicted, nowhere if it is killed, and else home."""
    sandbox, outputs = slot / "sandbox", [f"results/{run}", "results/.replaced"]
    for name in [f"results/{run}", *inputs]:
        merge(home / name, sandbox / name)
    merge(spool, sandbox)
    sandbox.mkdir(parents=True, exist_ok=True)
    (slot / "ad").write_text(f'GlobalJobId = "{job_id}"\nTransferOutput = "{",".join(outputs)}"\n')
    (slot / "began").touch()
    variables = {"_CONDOR_JOB_AD": str(slot / "ad"), "_CONDOR_SCRATCH_DIR": str(slot)}
    variables["HTCTUNE_BEGAN"] = str((slot / "began").stat().st_ctime + 0.005)  # as run.sh would
    process = Job(slot, staging=False, run=run, **variables, **options).start("", *hooks).wait(None)
    if meanwhile:
        meanwhile()
    if process.code >= 0:
        shutil.rmtree(spool, ignore_errors=True)
        for name in outputs:
            merge(sandbox / name, (spool if process.code == 143 else home) / name)
    return process


class AccessPoint:
    """For one run, as condor_submit queues it."""

    def __init__(self, root):
        self.root, self.home = root, copy_kit(root / "home")
        self.results, self.spool = self.home / "results/run", root / "spool"
        self.numbers = itertools.count()
        self.flags = None  # of the job in the queue

    def submit(self, flags, staging):
        self.flags, self.staging = flags, str(self.root / staging) if staging else ""
        self.job_id = f"access-point#{next(self.numbers)}.0#1"
        os.makedirs(self.staging or self.root, exist_ok=True)  # noqa: PTH103
        words = ["run", "recipe=", f"staging={self.staging}", *f"args={flags}".split()]
        for script in (["presubmit.sh", "local", "false", "run"], ["before-queue.sh", *words]):
            said = subprocess.check_output(["sh", f"htctune/access/{script[0]}", *script[1:]], cwd=self.home, text=True)
            assert "error" not in said, said

    def start(self, *hooks, meanwhile=None):
        slot, options = self.root / f"slot{next(self.numbers)}", {"flags": self.flags, "STAGING_DIR": self.staging}
        process = start_in_slot(slot, self.home, self.spool, "run", self.job_id, [], hooks, meanwhile, **options)
        if process.code >= 0 and process.code != 143:
            self.remove()
        return process

    def remove(self):
        self.flags = None
        shutil.rmtree(self.spool, ignore_errors=True)


class Queue:
    """For any number of runs, as the command queues them."""

    def __init__(self, root, model):
        root.mkdir(parents=True, exist_ok=True)
        self.root, self.home, self.numbers = root, copy_kit(root / "sandbox"), itertools.count()
        shutil.copytree(model, self.home / "data/model")
        for name in ("queue", "logs"):
            (self.home / name).mkdir()
        script = KIT / "tests/command_without_pool.py"
        self.commands = Job(root, staging=False, run="htctune", script=script, CONDOR_CONFIG=os.devnull)

    @property
    def runs(self):
        return sorted(path.name for path in (self.home / "queue").iterdir())

    def begin(self, words, *hooks):
        return self.commands.start(words, *hooks)

    def htctune(self, words, *hooks, code=0):
        output = self.begin(words, *hooks).wait(code).output
        assert "Traceback" not in output, output
        return output

    def step(self, words):
        self.commands.run = "step"
        process = self.begin(words)
        self.commands.run = "htctune"
        return process.wait(None)

    def start(self, run, *hooks):
        macros = json.loads((self.home / "queue" / run).read_text())
        inputs = [macros["recipe"], *filter(None, macros.get("inputs", "").split(","))]
        inputs += ["data"] * (macros.get("sends_data") != "false")
        options = {"flags": f"--config {macros['recipe']}", "script": self.home / macros["script"]}
        options["STAGING_DIR"] = macros.get("staging", "")
        slot, spool = self.root / f"slot{next(self.numbers)}", self.root / "spool" / macros["job"]
        process = start_in_slot(slot, self.home, spool, run, macros["job"], inputs, hooks, **options)
        if process.code >= 0 and process.code != 143:
            self.remove(run)
        return process

    def drain(self):
        return [self.start(run) for run in self.runs]

    def remove(self, run):
        (self.home / "queue" / run).unlink()

    def run_study(self, name, before_each_job=lambda: None):
        """As DAGMan would. Returns what its steps have said."""
        said, stages = "", self.home / "stages"
        for stage in stages.read_text().split() if stages.exists() else []:
            step = self.step(f"{name} {stage}")
            if step.code == 0:
                for run in self.runs:
                    before_each_job()
                    self.start(run)
                said, step = said + step.output, self.step(f"{name} {stage} 0")
            said += step.output
            if step.code not in (0, 3):
                break
        stages.unlink(missing_ok=True)
        return said
