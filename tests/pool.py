"""A real personal HTCondor pool, and copies of the kit to submit from."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from tests.harness import KIT, wait_until

POOL_SH = KIT / "scripts/pool.sh"
LINGERS = """
    import time, transformers

    class Linger(transformers.TrainerCallback):
        def on_train_begin(self, args, state, control, **_):
            self.is_chosen = state.global_step == {from_step} and {only_if}

        def on_step_end(self, args, state, control, **_):
            while self.is_chosen and state.global_step == {from_step} + 50 and not job.stop_signal:
                time.sleep(0.05)

    trainer.add_callback(Linger())
"""


def htcondor_folder():
    found = subprocess.run([KIT / "scripts/get-htcondor.sh"], capture_output=True, text=True)
    if found.returncode and not (os.environ.get("CI") and shutil.which("apt-get")):
        pytest.skip(found.stderr.strip())
    assert found.returncode == 0, found.stderr
    return Path(found.stdout.strip())


@contextmanager
def running_pool(**variables):
    """The variables are those of pool.sh, and settings of HTCondor with _CONDOR_ before their names."""
    htcondor_folder()
    # Not under pytest's folder, which the pool's user may not be able to enter.
    with tempfile.TemporaryDirectory(prefix="htctune-", dir="/tmp", ignore_cleanup_errors=True) as name:
        Path(name).chmod(0o755)
        pool = Pool(Path(name))
        try:
            pool.script("start", **variables)
            pool.python = pool.script("share", sys.prefix).strip()
            yield pool
        finally:
            pool.script("stop")


def copy_kit(folder):
    folder.mkdir(exist_ok=True)
    for name in ("train.sub", "run.sh", "train.py", "predict.py", "requirements.txt"):
        shutil.copy(KIT / name, folder)
    for name in ("htctune", "submit", "data", "recipes", "examples"):
        shutil.copytree(KIT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    return folder


class Pool:
    def __init__(self, root):
        self.root, self.folder, self.staging = root, root / "pool", root / "pool/staging"

    def script(self, action, *arguments, **variables):
        return subprocess.check_output(
            [POOL_SH, action, self.folder, *arguments], text=True, env=os.environ | variables
        )

    def new_desk(self, model=None):
        folder = copy_kit(Path(tempfile.mkdtemp(dir=self.root)))
        if model:
            shutil.copytree(model, folder / "data/model")
        return Desk(self, folder)


class Desk:
    """A user's folder on the access point."""

    def __init__(self, pool, folder):
        self.pool, self.folder = pool, folder

    def run(self, *command, code=0):
        if os.geteuid() == 0:
            subprocess.run(["chown", "-R", "nobody", self.folder], capture_output=True)
        command = [POOL_SH, "run", self.pool.folder, *command]
        done = subprocess.run(command, cwd=self.folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        assert code is None or done.returncode == code, done.stdout
        return done.stdout

    def submit(self, run, *macros, lines=()):
        """Returns the job's id."""
        software = [] if any(macro.startswith("image=") for macro in macros) else [f"python={self.pool.python}"]
        appended = [word for line in lines for word in ("-append", line)]
        arguments = ["train.sub", "pool=local", f"run={run}", *software, *macros, *appended]
        return re.search(r"^\d+\.\d+", self.run("condor_submit", "-terse", *arguments), re.MULTILINE)[0]

    def stand_in(self, code, name="script.py"):
        """The macro for a script in place of train.py, where only HTCondor's policy is at issue."""
        (self.folder / name).write_text(code)
        return f"script={name}"

    def htctune(self, *words, code=0):
        return self.run(self.pool.python, "-c", "from htctune.cli.main import main; main()", *words, code=code)

    def linger(self, from_step=0, only_if="True"):
        """A tiny model can finish before its eviction arrives. So the start from this step waits, 50 steps on."""
        self.before_training(LINGERS.format(from_step=from_step, only_if=only_if))

    def before_training(self, code):
        script, mark = self.folder / "train.py", "\n    # In place of trainer.train()"
        assert mark in script.read_text()
        script.write_text(script.read_text().replace(mark, code + mark))

    def log(self, run, kind="log"):
        path = self.folder / f"logs/{run}.{kind}"
        return path.read_text() if path.exists() else ""

    def wait_for(self, run, event, count=1):
        self._wait(run, lambda: self.log(run).count(event) >= count, may_be_held="held" in event or "released" in event)

    def wait_until_training(self, run, lines=1):
        def has_logged():
            with suppress(FileNotFoundError):  # a sandbox may go at any moment
                for path in self.pool.folder.glob(f"execute*/dir_*/scratch/results/{run}/metrics.jsonl"):
                    is_ours = str(self.folder) in (path.parents[2] / ".job.ad").read_text()  # tests share run names
                    if is_ours and path.read_text().count("\n") >= lines:
                        return True

        self._wait(run, has_logged)

    def _wait(self, run, condition, may_be_held=False):
        def all_logs():
            return "".join(self.log(run, kind) for kind in ("log", "out", "err"))

        def has_come():
            assert may_be_held or "Job was held" not in self.log(run).rpartition("Job submitted")[2], all_logs()
            return condition()

        wait_until(has_come, all_logs, pause=0.05)

    def attribute(self, job, name):
        return self.run("condor_q", job, "-af", name).strip()

    def results(self, run):
        return self.folder / "results" / run
