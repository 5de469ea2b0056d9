"""Runs train.py as a real process in a sandbox of its own, and sends it real signals at chosen moments."""

import atexit
import importlib
import itertools
import json
import multiprocessing
import os
import pkgutil
import runpy
import shlex
import signal
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

KIT = Path(__file__).parent.parent.resolve()
FORK_SERVER = multiprocessing.get_context("forkserver")
PRELOADED = [] if os.environ.get("HTCTUNE_NO_PRELOAD") else ["tests.preload", "tests.harness"]
FORK_SERVER.set_forkserver_preload(PRELOADED)
TIMEOUT = 300
# Opens a short script. Looking for garbage among the libraries' objects would take a third of its time.
QUICK_START = "import atexit, gc; gc.disable(); atexit.register(gc.freeze)\n"
TWO = {"HTCTUNE_GPUS": "2", "HTCTUNE_ALLOW_CPU": "1", "through_run_sh": True}  # processes

STEP = "htctune.resume.reporting:Reporter.on_step_end"
EVALUATION = "htctune.resume.resumable:_Hooks.on_prediction_step"


@dataclass
class At:
    """Before the given calls of a function, send the process a signal, raise an error, or run a function."""

    function: str
    calls: object
    action: object = signal.SIGTERM

    def install(self):
        owner, _, name = self.function.replace(":", ".").rpartition(".")
        owner, counter = pkgutil.resolve_name(owner), itertools.count(1)
        original = getattr(owner, name)

        def interrupted(*args, **kwargs):
            if next(counter) in ([self.calls] if isinstance(self.calls, int) else self.calls):
                if isinstance(self.action, BaseException):
                    raise self.action
                self.action(*args) if callable(self.action) else os.kill(os.getpid(), self.action)
            return original(*args, **kwargs)

        setattr(owner, name, interrupted)


def _run_script(script, arguments, folder, environment, log, hooks):
    os.chdir(folder)
    os.environ.update(environment)
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
    _require_preload()
    for hook in hooks:
        hook.install()
    sys.argv = [str(script), *arguments]
    atexit._clear()  # those of the fork server
    try:
        runpy.run_path(str(script), run_name="__main__")
    except Exception:
        sys.excepthook(*sys.exc_info())  # as the interpreter does
        raise
    finally:
        atexit._run_exitfuncs()  # likewise, and multiprocessing does not


def _require_preload():
    """The fork server swallows an ImportError, and every test would only be slow."""
    for name in set(PRELOADED) - sys.modules.keys():
        importlib.import_module(name)  # which raises it again
        raise RuntimeError(f"The fork server did not find {name}. Run pytest in {KIT}.")


class Process:
    def __init__(self, process, folder, log, run):
        self.process, self.folder, self.log, self.results = process, folder, log, folder / "results" / run

    @property
    def code(self):
        return self.process.poll() if isinstance(self.process, subprocess.Popen) else self.process.exitcode

    @property
    def output(self):
        return self.log.read_text() if self.log.exists() else ""

    def send(self, number):
        if self.code is None:
            os.kill(self.process.pid, number)

    def wait(self, expected=0):
        try:
            wait_until(lambda: self.code is not None, lambda: self.output)
        finally:
            self.send(signal.SIGKILL)
        assert expected is None or self.code == expected, f"exit code {self.code}:\n{self.output}"
        return self

    def wait_for(self, text):
        wait_until(lambda: text in self.output or self.code is not None, lambda: self.output)
        assert text in self.output, self.output
        return self

    def wait_until_frozen(self):
        wait_until(lambda: psutil.Process(self.process.pid).status() == psutil.STATUS_STOPPED, lambda: self.output)

    @property
    def record(self):
        return read_record(self.results)

    @property
    def outcome(self):
        return outcome(self.results)


class Job:
    """One run. With staging, each start gets an empty sandbox. Without, results/RUN stays, as the spool keeps it."""

    def __init__(self, root, flags="", staging=True, run="run", script=KIT / "train.py", **environment):
        self.root, self.flags, self.run, self.script, self.has_staging = root, flags, run, script, staging
        self.store = root / ("staging" if staging else "sandbox") / "results" / run
        self.environment = {"STAGING_DIR": str(root / "staging") if staging else "", "OMP_NUM_THREADS": "1"}
        self.environment |= {"HF_DATASETS_CACHE": str(root / "datasets")} | environment
        self.starts = itertools.count()
        root.mkdir(parents=True, exist_ok=True)

    def start(self, flags="", *hooks, through_run_sh=False, prepare=None, **environment):
        number = next(self.starts)
        folder, log = self.root / f"sandbox{number if self.has_staging else ''}", self.root / f"{number}.log"
        folder.mkdir(exist_ok=True)
        if prepare:
            prepare(folder)
        arguments = [self.run, *shlex.split(self.flags), *shlex.split(flags)]
        environment = self.environment | environment
        if through_run_sh:
            environment = (
                os.environ | {"HTCTUNE_PYTHON": sys.executable, "HTCTUNE_SCRIPT": str(self.script)} | environment
            )
            with log.open("w") as file:
                options = {"cwd": folder, "env": environment, "stdout": file, "stderr": file, "process_group": 0}
                process = subprocess.Popen([KIT / "run.sh", *arguments], **options)
        else:
            process = FORK_SERVER.Process(
                target=_run_script, args=(self.script, arguments, folder, environment, log, hooks)
            )
            process.start()
        return Process(process, folder, log, self.run)

    def finish(self, flags="", *hooks, **options):
        return self.start(flags, *hooks, **options).wait()

    def run_ranks(self, count, flags="", *hooks, only_in=None, expected=0):
        """Several processes, as the launcher starts them but far sooner. They share a sandbox, so no staging."""
        with socket.create_server(("127.0.0.1", 0)) as free:
            meeting = {
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": str(free.getsockname()[1]),
                "GLOO_SOCKET_IFNAME": "lo",
            }
        processes = []
        for rank in range(count):
            own = {"WORLD_SIZE": str(count), "RANK": str(rank), "LOCAL_RANK": str(rank)} if count > 1 else {}
            processes.append(self.start(flags, *hooks if only_in in (None, rank) else [], **own, **meeting))
        try:
            return [process.wait(expected) for process in processes]
        finally:
            for process in processes:
                process.send(signal.SIGKILL)

    def evict_at(self, steps_into_start, flags=""):
        return self.start(flags, At(STEP, steps_into_start)).wait(143)

    def items(self):
        return sorted(path.name for path in self.store.iterdir())


def read_record(results):
    return json.loads((results / "run.json").read_text())


def outcome(results):
    """All that must not depend on interruptions."""
    weights = {str(path.relative_to(results)): path.read_bytes() for path in results.glob("model/**/*.safetensors")}
    assert weights
    return {name: hash(content) for name, content in weights.items()}, (results / "metrics.jsonl").read_text()


def events(results):
    return [json.loads(line) for line in (results / "metrics.jsonl").read_text().splitlines()]


def wait_until(condition, describe=str, pause=0.01):
    deadline = time.monotonic() + TIMEOUT
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out: {describe()}"
        time.sleep(pause)
    return result


def ask_pipeline(task, model, inputs, **options):
    """As the model's user does: from the folder, in a new process."""
    code = QUICK_START + "import json, sys, transformers; task, model, inputs, options = json.load(sys.stdin)\n"
    code += "print(json.dumps(transformers.pipeline(task, model=model)(inputs, **options)))"
    question = json.dumps([task, str(model), inputs, options])
    return json.loads(subprocess.check_output([sys.executable, "-c", code], input=question, text=True))
