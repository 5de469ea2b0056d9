"""The self-test passes where a job would work, and names the cause where it would not."""

import pytest

from htctune.errors import MachineError, UserError
from htctune.models import precision as hardware
from htctune.selftest import eviction, made_up, main, proofs
from htctune.tasks.causal import Causal
from htctune.tasks.classification import Classification
from tests.cli.test_command import MAIN, on_pool
from tests.pool import copy_kit

TOKEN = "hf_" + "s3cret" * 6


def lines_of(verdict):
    """The first word of each topic's line."""
    words = [line.replace("not run", "not-run").split() for line in verdict.splitlines()]
    return {line[1]: line[0] for line in words if len(line) > 1 and line[0] in ("ok", "FAILED", "not-run")}


def test_it_passes_on_the_pool_with_plain_condor_submit(desk):
    desk.submit("selftest", "selftest=true")
    desk.wait_for("selftest", "Job terminated.")
    verdict = desk.log("selftest", "out")
    assert verdict.startswith("htctune self-test: passed") and lines_of(verdict) == dict.fromkeys(main.TOPICS, "ok")
    assert "HTCondor spooled 32.0 MB and restarted the job" in verdict and "proves nothing about a GPU" in verdict
    assert not list(desk.results("selftest").iterdir())
    assert desk.run(desk.pool.python, "-c", MAIN, "status").split()[-2:] == ["selftest", "finished"]


def test_a_broken_resume_fails_it_and_no_secret_shows(desk):
    saving = desk.folder / "htctune/resume/saving.py"
    loading = " load_weights(self.model, path)"
    saving.write_text(saving.read_text().replace(loading, " raise OSError(__import__('os').environ['HF_TOKEN'])"))
    (desk.folder / ".env").write_text(f"HF_TOKEN={TOKEN}\n")
    desk.run("mkdir", staging := desk.pool.staging / "tested")
    output = on_pool(desk, "selftest", f"staging={staging}", "secrets=true", code=2)
    assert lines_of(output.partition("htctune self-test: FAILED")[2]) == dict.fromkeys(main.TOPICS, "ok") | {
        "resume": "FAILED"
    }
    assert "exit code 1 in place of 0. It last said: OSError: <HF_TOKEN>" in output and "went to staging" in output
    assert TOKEN not in output + desk.log("selftest", "err")
    assert not list(staging.glob("results/*")) and not desk.run("condor_q", "-af", "ClusterId").strip()


def test_a_broken_image_and_a_broken_store_fail_it(desk):
    python = desk.folder / "python-without-peft"
    python.write_text(f'#!/bin/sh\nPYTHONPATH=$PYTHONPATH:{desk.folder}/site exec {desk.pool.python} "$@"\n')
    python.chmod(0o755)
    (desk.folder / "site").mkdir()
    (desk.folder / "site/peft.py").write_text("raise ModuleNotFoundError(\"No module named 'peft'\")")
    desk.run("mkdir", "-p", staging := desk.pool.staging / "spoilt")
    desk.run("touch", staging / "results")
    words = ["selftest", "pool=local", f"python={python}", f"staging={staging}"]
    output = desk.run(desk.pool.python, "-c", MAIN, *words, code=2)
    assert "FAILED   image       The image cannot import peft" in output
    assert "FAILED   store       Cannot write checkpoints to" in output and "not run  resume" in output

    python.write_text("#!/bin/sh\nexec /absent/python\n")
    output = desk.run(desk.pool.python, "-c", MAIN, *words, code=2)
    assert "failed before its verdict" in output and "/absent/python" in output and "FAILED" not in output


@pytest.mark.parametrize(
    ("module", "sound", "broken", "message"),
    [
        (
            "resume/saving.py",
            " load_weights(self.model, path)",
            " print(self.model, path)",
            "model.safetensors differs",
        ),
        (
            "job/checkpoints/saver.py",
            "if step and not self.save_unless",
            "if False and self.save_unless",
            "did not go on from",
        ),
    ],
    ids=["weights are not loaded", "nothing is saved"],
)
def test_a_resume_that_goes_wrong_without_an_error_is_found(tmp_path, monkeypatch, module, sound, broken, message):
    path = copy_kit(tmp_path / "kit") / "htctune" / module
    assert sound in path.read_text()
    path.write_text(path.read_text().replace(sound, broken))
    monkeypatch.setattr(eviction, "CODE", tmp_path / "kit")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    with pytest.raises(UserError, match=message):
        proofs.resume("run", tmp_path)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(("task", "kind"), [("classification", Classification), ("causal", Causal)])
def test_the_step_is_told_from_a_wrong_one(tmp_path, monkeypatch, task, kind, precision):
    monkeypatch.setattr(hardware, "detect_hardware", lambda *_: hardware.Hardware(False, precision))
    monkeypatch.setattr("htctune.selftest.step_comparison.ROUNDS", 1)
    monkeypatch.setattr("htctune.selftest.made_up.TINY", made_up.Size(width=32, layers=1, longest_row=24))
    assert "Our step takes" in proofs.step(task, tmp_path)
    sound = kind.loss
    halved = lambda self, rows, backward: sound(self, rows, lambda loss: backward(loss / 2))  # noqa: E731
    monkeypatch.setattr(kind, "loss", halved)
    with pytest.raises(MachineError, match=r"the gradient by (49|50)\."):
        proofs.step(task, tmp_path)


def test_a_url_shows_no_login():
    assert main.for_strangers("at docker://ann:pw@host/x and osdf:///a.sif?authz=abc !") == (
        "at docker://host/x and osdf:///a.sif !"
    )
