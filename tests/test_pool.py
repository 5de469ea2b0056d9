"""train.sub on a real pool."""

import os
import subprocess
import sys
import time
from functools import partial

import pytest

from tests.ends import check_crash_after_other_ends
from tests.harness import KIT, Job, outcome, read_record, wait_until

FLAGS = "--model_name_or_path data/model --learning_rate 0.01 --num_train_epochs 25"


@pytest.fixture(scope="module")
def whole(tmp_path_factory, bert):
    return Job(tmp_path_factory.mktemp("whole"), FLAGS.replace("data/model", str(bert))).finish().outcome


@pytest.mark.parametrize("has_staging", [True, False], ids=["staging", "spool"])
@pytest.mark.quick
def test_a_vacated_job_resumes_where_it_stopped(desk, whole, has_staging):
    desk.linger()
    job = desk.submit("vacated", f"args={FLAGS}", f"staging={desk.pool.staging if has_staging else ''}")
    desk.wait_until_training("vacated")
    desk.run("condor_vacate_job", job)
    desk.wait_for("vacated", "Job terminated.")
    first, second = read_record(desk.results("vacated"))["starts"]
    assert first["reason"] == "evicted" and 0 < first["to_step"] == second["from_step"] < 175
    assert outcome(desk.results("vacated")) == whole
    assert desk.log("vacated", "out").count("Training on CPU") == 2


def test_entities_are_learnt_through_an_eviction_and_their_model_starts_a_new_run(desk, tmp_path, bert):
    flags = f"{FLAGS} --task token_classification --train_file data/names.conll"
    desk.linger()
    job = desk.submit("names", f"args={flags}")
    desk.wait_until_training("names")
    desk.run("condor_vacate_job", job)
    desk.wait_for("names", "Job terminated.")
    first, second = read_record(desk.results("names"))["starts"]
    assert first["reason"] == "evicted" and 0 < first["to_step"] == second["from_step"] < 100
    desk.submit("next", "inputs=results/names/model", "args=--model_name_or_path results/names/model --max_steps 2")
    assert outcome(desk.results("names")) == Job(tmp_path, flags.replace("data/model", str(bert))).finish().outcome
    desk.wait_for("next", "Job terminated.")
    assert read_record(desk.results("next"))["state"] == "finished"


def test_the_spool_survives_a_hard_kill_a_removal_and_a_new_submit(desk, whole):
    job = desk.submit("spooled", f"args={FLAGS} --checkpoint_minutes 0.005")
    spool = desk.pool.folder / "spool"
    wait_until(lambda: list(spool.glob("*/*/*.subproc0/results/spooled/checkpoint-*.tar")), pause=0.1)
    desk.run("condor_vacate_job", "-fast", job)
    desk.wait_for("spooled", "Job was evicted")
    desk.run("condor_hold", job)
    desk.wait_for("spooled", "Job was held")
    # The way that docs/eviction.md gives to bring a checkpoint home.
    desk.run("sh", "-c", f"cp -r $(condor_config_val SPOOL)/*/*/cluster{job.split('.')[0]}.proc0.subproc0/results .")
    desk.run("condor_rm", job)
    kept = read_record(desk.results("spooled"))["checkpoint_step"]

    desk.linger(from_step=kept)
    job = desk.submit("spooled", f"args={FLAGS}")
    desk.wait_for("spooled", "Job submitted", 2)
    desk.wait_until_training("spooled", lines=kept // 4 + 3)
    desk.run("condor_vacate_job", job)  # now the spool is ahead of the folder that travels as input
    desk.wait_for("spooled", "Job terminated.")
    *_, resubmitted, last = read_record(desk.results("spooled"))["starts"]
    assert 0 < kept == resubmitted["from_step"] < resubmitted["to_step"] == last["from_step"]
    assert outcome(desk.results("spooled")) == whole


def test_bad_input_holds_at_once_and_says_where_to_look(desk):
    job = desk.submit("bad", "args=--train_file data/absent.csv")
    desk.wait_for("bad", "Job was held")
    assert desk.attribute(job, "HoldReason") == "The settings or data need a fix. Read the end of logs/bad.err"
    assert desk.attribute(job, "NumJobStarts") == "1"
    assert "there is no file or folder data/absent.csv" in desk.log("bad", "err")
    status = desk.htctune("status")
    assert "bad is held. Its input needs a fix: train_file: there is no file or folder data/absent.csv" in status
    assert f"condor_rm {job}" in status


def test_a_bug_holds_after_a_retry(desk):
    job = desk.submit("bug", desk.stand_in("1 / 0"))
    desk.wait_for("bug", "Job was held")
    assert (desk.attribute(job, "NumJobStarts"), desk.attribute(job, "HoldReasonSubCode")) == ("2", "1")


def test_a_job_that_only_one_machine_suits_gets_that_one_again_and_is_held_in_the_end(desk):
    job = desk.submit("faulty", desk.stand_in("raise SystemExit(75)"), "seconds_to_be_choosy=300")
    desk.wait_for("faulty", "Job was evicted")
    assert "No machines matched" in desk.run("condor_q", job, "-better-analyze")
    assert "It has failed:" in desk.htctune("status")
    desk.run("condor_qedit", job, "HtctuneChoosyUntil", "EnteredCurrentStatus")  # in place of the wait
    desk.wait_for("faulty", "Job was held")
    assert (desk.attribute(job, "NumJobStarts"), desk.attribute(job, "HoldReasonSubCode")) == ("4", "75")


def test_a_crash_gets_one_retry_whatever_came_before_it(desk):
    check_crash_after_other_ends(desk)


def test_a_healthy_job_may_be_evicted_again_and_again(desk):
    waits = """
import signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
with open(f"results/{sys.argv[1]}/metrics.jsonl", "a") as file:
    print("started", file=file)
time.sleep(200)
"""
    job = desk.submit("patient", desk.stand_in(waits))
    for count in range(1, 8):
        desk.wait_until_training("patient", lines=count)
        desk.run("condor_vacate_job", job)
    desk.wait_until_training("patient", lines=8)
    assert desk.attribute(job, "NumJobCompletions") == "0"


# Saves when it is evicted, and ends once it finds what it saved.
SAVES_ONCE = """
import pathlib, signal, sys, time
saved = pathlib.Path(f"results/{sys.argv[1]}/saved")
signal.signal(signal.SIGTERM, lambda *_: saved.touch() or sys.exit(143))
time.sleep(0 if saved.exists() else 200)
"""


def test_a_script_that_does_not_watch_the_clock_is_evicted_before_its_time_limit(desk):
    desk.submit("limited", desk.stand_in(SAVES_ONCE), "time_limit=10")
    desk.wait_for("limited", "Job terminated.")  # which fails on a hold
    assert desk.log("limited").count("Job executing") == 2


def test_a_job_that_takes_over_a_slot_is_told_its_own_deadline(desk):
    script = desk.stand_in(
        "import time, htctune.job.machine.slot as s; print(*s.deadline_and_save_time()); time.sleep(3)"
    )
    jobs = {run: desk.submit(run, script, "time_limit=1000") for run in ("first", "second")}
    for run, job in jobs.items():
        desk.wait_for(run, "Job terminated.")
        start = int(wait_until(partial(desk.run, "condor_history", job, "-af", "JobCurrentStartDate")))
        assert desk.log(run, "out") == f"{start + 1000} {start + 500}\n"


def test_a_job_is_told_when_its_pilot_ends(desk):
    config, end = desk.pool.folder / "condor_config", int(time.time()) + 7200
    usual = config.read_text()
    config.write_text(f"{usual}GLIDEIN_ToDie = {end}\nSTARTD_ATTRS = $(STARTD_ATTRS) GLIDEIN_ToDie\n")
    desk.run("condor_reconfig")
    try:
        wait_until(lambda: "undefined" not in desk.run("condor_status", "-af", "GLIDEIN_ToDie"), pause=0.2)
        desk.submit(
            "pilot", desk.stand_in("from htctune.job.machine import slot; print(*slot.deadline_and_save_time())")
        )
        desk.wait_for("pilot", "Job terminated.")
    finally:
        config.write_text(usual)
        desk.run("condor_reconfig")
    assert desk.log("pilot", "out") == f"{end} {end - 1800}\n"


def test_a_model_can_go_to_a_url_in_place_of_home(desk, whole):
    desk.run("mkdir", "models")
    job = desk.submit("sent", f"args={FLAGS}", f"model_to=file://{desk.folder}/models")
    desk.wait_for("sent", "Job terminated.")
    archive = desk.folder / f"models/sent-{job.partition('.')[0]}.tar"
    assert f"The model goes to file://{archive}" in desk.log("sent", "out")
    assert not list(desk.results("sent").glob("model*"))
    desk.run("tar", "-xf", archive, "-C", "results/sent")
    assert outcome(desk.results("sent")) == whole


def test_a_model_that_a_failed_try_has_uploaded_does_not_block_the_next(desk):
    code = """
import os, pathlib
pathlib.Path("results/again/model.tar").write_text(os.environ["HTCTUNE_MODEL_URL"])
raise SystemExit(0 if "try" in os.environ["HTCTUNE_MODEL_URL"] else 1)
"""
    desk.run("mkdir", "models")
    cluster = desk.submit("again", desk.stand_in(code), f"model_to=file://{desk.folder}/models").partition(".")[0]
    desk.wait_for("again", "Job terminated.")
    archives = list((desk.folder / "models").iterdir())
    assert {path.name for path in archives} == {f"again-{cluster}.tar", f"again-{cluster}-try2.tar"}
    assert all(path.read_text() == f"file://{path}" for path in archives)


def test_the_minimal_submit_file_resumes_too(desk, whole):
    desk.linger()
    without_container = ["container_image =", f'environment = "HTCTUNE_PYTHON={desk.pool.python} HTCTUNE_ALLOW_CPU=1"']
    lines = [*without_container, "run = small", "log = logs/small.log", "request_cpus = 1", "request_memory = 4GB"]
    appended = [word for line in [*lines, "request_disk = 4GB"] for word in ("-append", line)]
    desk.run("mkdir", "logs")
    job = desk.run("condor_submit", "-terse", "examples/minimal.sub", f"args={FLAGS}", *appended).split()[0]
    desk.wait_until_training("small")
    desk.run("condor_vacate_job", job)
    desk.wait_for("small", "Job terminated.")
    assert [start["reason"] for start in read_record(desk.results("small"))["starts"]] == ["evicted", "finished"]
    assert outcome(desk.results("small")) == whole


def test_following_a_log_shows_each_line_once_and_whole(desk):
    code = "import time\nfor n in range(60): print(f'line {n} of the log', flush=True), time.sleep(0.25)"
    desk.submit("chatty", desk.stand_in(code))
    assert desk.htctune("logs", "-f", "chatty").splitlines() == [f"line {n} of the log" for n in range(60)]


def test_train_sub_runs_a_users_script(desk):
    desk.submit("stripes", "script=examples/image_classification.py")
    desk.wait_for("stripes", "Job terminated.")
    assert read_record(desk.results("stripes"))["metrics"]["eval_accuracy"] > 0.9


def test_the_demo_falls_back_to_a_plain_process(tmp_path, bert):
    (tmp_path / "uname").write_text("#!/bin/sh\necho arm64\n")
    (tmp_path / "uname").chmod(0o755)
    command = [KIT / "scripts/demo.sh", sys.prefix, "--model_name_or_path", bert, "--num_train_epochs", "60"]
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "OMP_NUM_THREADS": "1"}
    output = subprocess.check_output(command, env=environment, text=True)
    if "Starting a personal" in output:
        pytest.skip("HTCondor is installed here")
    assert "There is no HTCondor here" in output and "Resuming from step" in output and "The disk is full." in output
