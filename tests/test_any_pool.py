"""train.sub on a pool of two unlike machines, whose rules are not CHTC's."""

import re

import pytest

from tests.ends import SLOW_FIRST_SAVE, check_no_step_was_lost
from tests.harness import outcome, read_record, wait_until
from tests.pool import running_pool
from tests.test_pool import FLAGS, whole  # noqa: F401

SECOND = 'requirements=TARGET.Machine == "second.test"'
OTHER = ["pool=other", "gpus=0", "cpus=1", "memory=2GB", "disk=2GB"]
RULES = {
    "SYSTEM_PERIODIC_REMOVE": "JobStatus == 2 && time() - JobCurrentStartDate > MaxRuntime",
    "START": "TARGET.IsUnwelcome =!= true",
    # A job with Overrun is treated as one that has outgrown its memory (102) or its disk (104).
    "PREEMPT": "TARGET.Overrun =!= undefined && TotalJobRunTime > 0",
    "WANT_HOLD": "TARGET.Overrun =!= undefined",
    "WANT_HOLD_SUBCODE": "TARGET.Overrun",
    "MachineMaxVacateTime": "ifThenElse(TARGET.Overrun =?= undefined, 600, 1)",
    "POLLING_INTERVAL": "1",
}


@pytest.fixture(scope="module")
def pool():
    with running_pool(MACHINES="2", **{f"_CONDOR_{name}": rule for name, rule in RULES.items()}) as pool:
        yield pool


def test_a_save_of_25_seconds_at_the_time_limit_loses_no_step(desk, whole):  # noqa: F811
    """On the machine that does not advertise staging, in a pool that removes a job at its MaxRuntime."""
    desk.linger()
    desk.before_training(SLOW_FIRST_SAVE)
    runs = {"spool": "", "shared": desk.folder / "checkpoints"}
    for run, staging in runs.items():
        desk.submit(run, *OTHER, SECOND, f"args={FLAGS}", f"staging={staging}", "MY.MaxRuntime=90")
    for run in runs:
        desk.wait_for(run, "Job terminated.")
        check_no_step_was_lost(desk, run, ["time limit"])
        assert outcome(desk.results(run)) == whole and "second.test" in desk.log(run)
    assert list(runs["shared"].glob("results/shared/checkpoint-*.tar"))


def test_the_retry_after_a_bad_machine_runs_on_the_other(desk):
    """The job fails on whichever machine it gets first, and would prefer that one again."""
    code = "import os, sys; sys.exit(75 * ('NumJobCompletions = 0' in open(os.environ['_CONDOR_JOB_AD']).read()))"
    desk.submit("moved", *OTHER, desk.stand_in(code), "rank=TARGET.Machine =?= MY.MachineAttrMachine0")
    desk.wait_for("moved", "Job terminated.")
    machines = re.findall(r"SlotName: \S*@(\S+)", desk.log("moved"))
    assert len(machines) == len(set(machines)) == 2, desk.log("moved")


@pytest.mark.parametrize("lost", ["staging", "python"])
def test_a_machine_that_has_not_mounted_a_shared_folder_is_at_fault_and_not_the_user(desk, lost):
    desk.run("mkdir", "staging", "python")
    desk.run("sh", "-c", f"""printf '#!/bin/sh\\nexec {desk.pool.python} "$@"' >python/run && chmod +x python/run""")
    job = desk.submit("lost", *OTHER, f"staging={desk.folder}/staging", "python=python/run", "hold=true")
    desk.run("rm", "-r", lost)
    desk.run("condor_release", job)
    desk.wait_for("lost", "Job was evicted")
    assert desk.attribute(job, "HtctuneExitCode") == "75" and "This machine " in desk.log("lost", "err")
    assert not (desk.folder / lost).exists()


def test_a_mistyped_folder_or_python_shows_at_the_submit(desk):
    said = desk.run("condor_submit", "train.sub", *OTHER, "staging=/absent/ann", "python=/absent/python", "hold=true")
    assert "staging= is no folder" in said and "python= is no program" in said
    said = desk.htctune("check", *OTHER, "python=/usr/bin/python3", "--model_name_or_path", "data/model", code=2)
    assert "/usr/bin/python3 lacks torch" in said


@pytest.mark.parametrize(("name", "subcode", "first"), [("Memory", 102, 256), ("Disk", 104, 256 * 1024)])
def test_a_job_that_outgrows_its_request_gets_more_and_never_less(desk, name, subcode, first):
    macros = [*OTHER, "memory=256", "disk=256MB", f"MY.Overrun={subcode}"]
    job = desk.submit("greedy", *macros, desk.stand_in("import time; time.sleep(200)"))
    desk.wait_for("greedy", "Job was held")
    assert int(desk.attribute(job, f"Request{name}")) == 4 * first
    desk.run("sh", "-c", re.search(r"Fix: (condor_qedit .*)", desk.htctune("status"))[1])
    desk.wait_for("greedy", "Job was held", 2)
    assert int(desk.attribute(job, f"Request{name}")) == 8 * first


def test_status_says_why_no_slot_will_run_a_job(desk):
    reasons = {
        "requirements=TARGET.HasLaser": "No slot that is large enough meets its requirements",
        "MY.IsUnwelcome=true": "The slots that suit it do not accept it",
        "hold=true": "It was submitted on hold",
        "memory=900GB": "No slot matches memory=900GB",
        "image=docker://127.0.0.1:9/none": "No slot that is large enough meets its requirements",
    }
    for number, macro in enumerate(reasons):
        desk.submit(f"idle{number}", *OTHER, macro)
    desk.submit("busy", SECOND, desk.stand_in("import time; time.sleep(200)"))
    desk.wait_for("busy", "Job executing")
    desk.submit("next", SECOND)
    status = desk.htctune("status")
    for number, reason in enumerate(reasons.values()):
        assert re.search(rf"idle{number} has been idle for [^.]*\. {reason}", status), status
    assert re.search(r"next has been idle for [^.]*\. 1 slot\(s\) could run it, and it waits for its turn", status)


def test_check_lets_a_job_wait_for_a_slot_that_has_yet_to_join(desk):
    macros = ["pool=other", f"python={desk.pool.python}", "gpu_memory=80GB", desk.stand_in("import htctune")]
    assert re.search(r"warning +request +No slot matches gpu_memory=80GB", desk.htctune("check", *macros))


@pytest.mark.parametrize("limit", ["max_materialize=1", "max_idle=1"])
def test_a_sweep_whose_jobs_are_made_one_by_one_is_queued_once_and_stops_whole(desk, limit):
    desk.linger()
    (desk.folder / "grid.yaml").write_text("grid:\n  seed: [1, 2, 3, 4]\n")
    sweep = ["sweep", "grid.yaml", "--no-check", "pool=local", f"python={desk.pool.python}", SECOND, limit]
    first, *_, last = re.search(r"Submitted (.*) as cluster", desk.htctune(*sweep, *FLAGS.split()))[1].split(", ")
    digest = desk.run("sh", "-c", 'cat -v "$(condor_q -factory -af JobMaterializeDigestFile)"')
    assert f"HTCTUNE_PYTHON='{desk.pool.python}'" in digest  # the text that HTCondor makes each job from
    desk.wait_until_training(first)
    assert "4 runs, of which 4 are finished or in the queue" in desk.htctune(*sweep, *FLAGS.split())
    assert "waits to become job" in desk.htctune("stop", last, code=2)
    assert "grid has stopped" in desk.htctune("stop", "grid")
    wait_until(lambda: not desk.run("condor_q", "-factory", "-af", "ClusterId").strip(), pause=0.5)
    assert read_record(desk.results(first))["checkpoint_step"] > 0 and not desk.log(last)
