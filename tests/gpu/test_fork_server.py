"""The tests' own fork server leaves CUDA to the processes that it starts, and does not fail in silence."""

import subprocess
import sys

from tests.harness import KIT, QUICK_START

# The libraries see a GPU, as they would under `make gpu`, and some that it can do without are missing.
ON_A_BARE_GPU_MACHINE = """
import sys, torch
from tests.simulated_gpu import driver
driver.install(["8.0"], total_memory=10**10)
sys.modules |= dict.fromkeys(["seqscore", "sacrebleu", "trl", "wandb", "htcondor2", "tensorboard"])
import tests.preload
assert not torch.cuda.is_initialized() and "htctune.trainer.token_budget" in sys.modules
torch._C._cuda_getCurrentRawStream = None  # which a build for the CPU lacks
import bitsandbytes
assert torch.cuda.is_initialized(), "the simulation would not have noticed"
"""
WITH_A_BROKEN_LIBRARY = """
import sys, pathlib
from tests.harness import Job
print(Job(pathlib.Path(sys.argv[1])).start().wait(1).output)
"""


def test_the_preload_starts_no_cuda_and_needs_no_optional_library():
    subprocess.run([sys.executable, "-c", QUICK_START + ON_A_BARE_GPU_MACHINE], cwd=KIT, check=True)


def test_a_preload_that_fails_says_why(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("raise ImportError('This torch is broken.')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    output = subprocess.check_output([sys.executable, "-c", WITH_A_BROKEN_LIBRARY, tmp_path], cwd=KIT, text=True)
    assert "tests/preload.py" in output and "This torch is broken." in output
