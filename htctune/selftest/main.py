"""Proves, in a few minutes and with no network, that a real job would work in this slot. Prints a verdict."""

import os
import platform
import re
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path

from htctune.errors import UserError, explain
from htctune.job.machine import slot
from htctune.job.process import prepare_process
from htctune.log import duration
from htctune.secrets import load_env_file, redact
from htctune.selftest import proofs
from htctune.settings.flags import run_name

HEADING = "htctune self-test"
TOPICS = ["image", "gpu", "precision", "store", "resume", "classifier", "adapter"]


class Verdict:
    def __init__(self) -> None:
        self.passed: dict[str, str] = {}
        self.failed: dict[str, str] = {}

    def prove(self, topic: str, proof: Callable[[], str], after: str = "") -> None:
        """Runs a proof, if the topics in `after` have passed. A proof returns what it saw, or raises."""
        if not self.passed.keys() >= set(after.split()):
            return
        try:
            self.passed[topic] = proof()
        except Exception as error:
            failure = explain(error)
            self.failed[topic] = str(failure or f"{type(error).__name__}: {error}").strip()
            if not failure:
                print(for_strangers(traceback.format_exc()), file=sys.stderr)

    def line(self, topic: str) -> str:
        if topic in self.failed:
            return f"FAILED   {topic:<11} {self.failed[topic]}"
        if topic in self.passed:
            return f"ok       {topic:<11} {self.passed[topic]}"
        return f"not run  {topic}"


def for_strangers(text: str) -> str:
    """Removes the secrets of .env from the text, and any login or token in a URL."""
    text = re.sub(r"(?<=://)[^/\s]+@", "", redact(text))
    return re.sub(r"(://[^\s?]+)\?\S+", r"\1", text)


def main() -> None:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # which tidies up on the way out
    os.environ.update(HF_HUB_OFFLINE="1", TRANSFORMERS_VERBOSITY="error")
    prepare_process()
    load_env_file()
    run, began, verdict = run_name(sys.argv[1:]), time.monotonic(), Verdict()

    verdict.prove("store", partial(proofs.store, run))  # first, since it may restart the job
    verdict.prove("image", proofs.image)
    with tempfile.TemporaryDirectory(dir=Path.cwd()) as name:
        folder = Path(name)
        # Some GPUs serve one process at a time, so train.py has its turn before this process takes the GPU.
        verdict.prove("resume", partial(proofs.resume, run, folder), after="image store")
        verdict.prove("gpu", proofs.gpu, after="image")
        verdict.prove("precision", proofs.precision, after="gpu")
        verdict.prove("classifier", partial(proofs.step, "classification", folder), after="precision")
        verdict.prove("adapter", partial(proofs.step, "causal", folder), after="precision")

    outcome = "FAILED" if verdict.failed else "passed"
    print(f"{HEADING}: {outcome} in {duration(time.monotonic() - began)}")
    print(f"On {platform.node()}, with {slot.cpus()} core(s) and {slot.grace_seconds()} s to save when evicted.")
    print(for_strangers("\n".join(map(verdict.line, TOPICS))))
    if verdict.failed:
        topic = min(verdict.failed, key=TOPICS.index)
        print(for_strangers(f"Error: The self-test failed at the {topic}. {verdict.failed[topic]}"), file=sys.stderr)
        sys.exit(UserError.exit_code)


if __name__ == "__main__":
    main()
