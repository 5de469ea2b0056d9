"""The real W&B client, against a server on loopback."""

import re
import signal
import sys

import pytest

from tests.harness import STEP, At, Job
from tests.servers import WandB

KEY = "0123456789abcdef" * 2 + "01234567"


def be_impatient(*_):
    from htctune.job import tracking

    tracking.WANDB_SECONDS = 3


IMPATIENT = At("htctune.resume.reporting:Reporter.on_train_begin", 1, be_impatient)


@pytest.fixture
def server():
    with WandB().serving() as server:
        yield server


@pytest.fixture
def job(tmp_path, classify, server):
    variables = {"WANDB_BASE_URL": server.url, "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}
    return Job(tmp_path, classify, HTCTUNE_COMMIT="c0ffee", **variables)


def write_key(folder):
    (folder / ".env").write_bytes(f'export WANDB_API_KEY="{KEY}"\r\n'.encode())


def assert_key_is_nowhere(job):
    for path in job.root.rglob("*"):
        assert path.name == ".env" or not path.is_file() or KEY.encode() not in path.read_bytes(), path


def refuse_wandb(*_):
    assert "wandb" not in sys.modules


def test_without_the_flag_nothing_is_imported_written_or_sent(job, server):
    job.finish("", At("htctune.job.run:Run.close", 1, refuse_wandb), prepare=write_key, WANDB_API_KEY=KEY)
    assert not server.requests and not list(job.root.rglob("*wandb*"))


def test_one_run_spans_all_starts_and_replayed_steps_arrive_again(job, server, unbroken):
    job.start("-w", At(STEP, 1, signal.SIGKILL), prepare=write_key).wait(-signal.SIGKILL)
    job.start("-w --save_steps 10", At(STEP, 15, RuntimeError("a bug")), prepare=write_key).wait(1)
    last = job.finish("-w", prepare=write_key)
    assert last.outcome == unbroken.outcome and last.output.count("Warning") == unbroken.output.count("Warning")
    assert {run["name"] for run in server.runs()} == {last.record["id"]}
    assert re.fullmatch("[0-9a-z]{8}", last.record["id"])
    assert server.runs()[0]["displayName"] == "run" and "c0ffee" in server.runs()[0]["config"]
    steps = [row["train/global_step"] for row in server.history() if "train/loss" in row]
    assert steps == [2, 4, 6, 8, 10, 12, 14, 12, 14, 16, 18, 20]
    assert_key_is_nowhere(job)


@pytest.mark.parametrize(("flags", "prepare"), [("-w", None), ("", write_key)], ids=["offline", "off"])
def test_the_server_gets_what_a_start_without_it_logged(job, server, flags, prepare):
    job.start("-w", At(STEP, 5), prepare=write_key).wait(143)
    job.start(flags, At(STEP, 6), prepare=prepare).wait(143)
    job.finish("-w", prepare=write_key)
    assert [row["train/global_step"] for row in server.history() if "train/loss" in row] == list(range(2, 21, 2))
    assert [row["train/global_step"] for row in server.history() if "eval/loss" in row] == [7, 14, 21]


def test_the_id_follows_the_htcondor_job_when_nothing_was_spooled(tmp_path, classify):
    ids = []
    for number, job_id in enumerate(["7.0", "7.0", "8.0"]):
        (tmp_path / "ad").write_text(f'GlobalJobId = "access-point#{job_id}#1"\n')
        job = Job(tmp_path / str(number), classify, staging=False, _CONDOR_JOB_AD=str(tmp_path / "ad"))
        ids.append(job.evict_at(1).record["id"])
    assert ids[0] == ids[1] != ids[2]


@pytest.mark.parametrize("trouble", ["no key", "rejected key", "silent server"])
def test_trouble_at_the_start_costs_a_warning_and_leaves_an_offline_log(job, server, unbroken, trouble):
    server.status, server.is_silent = 401 if trouble == "rejected key" else None, trouble == "silent server"
    process = job.finish("-w", IMPATIENT, prepare=None if trouble == "no key" else write_key)
    assert "Warning: W&B could not connect" in process.output and process.outcome == unbroken.outcome
    assert (process.results / f"wandb/run-{process.record['id']}.wandb").stat().st_size > 1000
    assert_key_is_nowhere(job)


def test_a_server_that_falls_silent_costs_a_warning(job, server, unbroken):
    process = job.start("-w", At(STEP, 1, be_impatient), At(STEP, 5, signal.SIGSTOP), prepare=write_key)
    process.wait_until_frozen()
    server.is_silent = True
    process.send(signal.SIGCONT)
    assert "Warning: W&B could not finish" in process.wait().output and process.outcome == unbroken.outcome


def test_offline_mode_sends_nothing(job, server):
    assert "wandb sync results/run/wandb/" in job.finish("-w", WANDB_MODE="offline").output
    assert not server.requests


def test_a_secret_in_a_traceback_is_hidden(job):
    process = job.start("", At(STEP, 1, RuntimeError(f"bad header {KEY}")), prepare=write_key).wait(1)
    assert "bad header <WANDB_API_KEY>" in process.output
    assert_key_is_nowhere(job)
