"""The real image in Docker slots, as at CHTC. Needs root on Debian: see docker_engine.py."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from htctune.tasks import TASKS
from tests.container.conftest import CACHE
from tests.container.docker_engine import running_engine
from tests.ends import SLOW_FIRST_SAVE, check_crash_after_other_ends, check_no_step_was_lost
from tests.harness import KIT, outcome, read_record
from tests.pool import running_pool

FLAGS = "args=--model_name_or_path data/model --learning_rate 0.01 --num_train_epochs 25"
BANKING77 = Path(os.environ.get("DATA", KIT.parent / "shared/data"), "banking77_train.csv")


@pytest.fixture(scope="module")
def engine(image):
    if os.getuid() or not shutil.which("apt-get"):
        pytest.skip("needs root on Debian")
    with pytest.MonkeyPatch.context() as patch, running_engine(CACHE) as variables:
        patch.setattr("tests.harness.TIMEOUT", 1200)  # the first job pulls the image
        yield variables


@pytest.fixture(scope="module")
def pool(engine):
    with running_pool(MACHINES="2", APPTAINER="", **engine) as pool:
        yield pool


@pytest.fixture(scope="module")
def whole(pool, bert, image):
    """An unbroken job, from the minimal submit file. Its machine has to pull the image first."""
    desk = pool.new_desk(bert)
    small = ["request_cpus = 1", "request_gpus = 0", "gpus_maximum_capability =", "run = whole", "log = logs/whole.log"]
    desk.run("mkdir", "logs")
    appended = [word for line in small for word in ("-append", line)]
    desk.run("condor_submit", "examples/minimal.sub", f"image={image}", FLAGS, *appended)
    desk.wait_for("whole", "Finished transferring input files")
    assert "fetching its files and its image" in desk.htctune("status")
    desk.wait_for("whole", "Job terminated.")
    return outcome(desk.results("whole"))


def test_a_save_of_25_seconds_at_the_time_limit_loses_no_step(desk, image, whole):
    desk.linger()
    desk.before_training(SLOW_FIRST_SAVE)
    runs = {"spool": "", "staged": desk.pool.staging}
    for run, staging in runs.items():
        desk.submit(run, FLAGS, f"image={image}", f"staging={staging}", "gpus=0", lines=["allowed_job_duration = 90"])
    for run in runs:
        desk.wait_for(run, "Job terminated.")
        check_no_step_was_lost(desk, run, ["time limit"])
        assert outcome(desk.results(run)) == whole


def test_a_crash_gets_one_retry_whatever_came_before_it(desk, image, whole):
    check_crash_after_other_ends(desk, f"image={image}")


def test_docker_stop_is_an_eviction_and_bad_input_is_held_at_once(desk, engine, image, whole):
    desk.linger()
    desk.submit("stopped", FLAGS, f"image={image}", f"staging={desk.pool.staging}")
    desk.wait_until_training("stopped")
    subprocess.run(["sh", "-c", "$DOCKER stop $($DOCKER ps --quiet)"], env=os.environ | engine, check=True)
    job = desk.submit("bad", "args=--train_file data/absent.csv", f"image={image}")
    desk.wait_for("stopped", "Job terminated.")
    check_no_step_was_lost(desk, "stopped", ["evicted"])
    assert outcome(desk.results("stopped")) == whole
    desk.wait_for("bad", "Job was held")
    assert (desk.attribute(job, "NumJobStarts"), desk.attribute(job, "HoldReasonSubCode")) == ("1", "2")


@pytest.mark.skipif(not BANKING77.exists(), reason="needs banking77_train.csv in the folder that DATA names")
def test_banking77_survives_an_eviction_and_a_time_limit_in_docker_and_on_another_pool(desk, image, whole):
    model = snapshot_download(
        TASKS["classification"].default_model, allow_patterns=["*.json", "*.txt", "*.safetensors"]
    )
    shutil.copytree(model, desk.folder / "data/minilm")
    shutil.copy(BANKING77, desk.folder / "data")
    flags = "args=--model_name_or_path data/minilm --train_file data/banking77_train.csv --label_column category"
    flags += " --max_steps 200 --learning_rate 3e-4 --logging_steps 10"
    desk.submit("unbroken", flags, f"image={image}")
    desk.wait_for("unbroken", "Job terminated.")
    assert read_record(desk.results("unbroken"))["metrics"]["eval_accuracy"] > 0.1  # of 77 classes
    assert (desk.results("unbroken") / ".arrived.json").exists(), "the job knows that it is in a slot's own folder"
    assert "stay in the slot" not in desk.log("unbroken", "out")

    # The first start waits for its eviction, and the second for its time limit.
    desk.linger(from_step="int(job.run.start.from_step)", only_if="len(job.run.record.starts) < 3")
    second_machine = ["pool=other", "gpus=0", "cpus=1", 'requirements=TARGET.Machine == "second.test"']
    ways = {"docker": [f"image={image}"], "other": [*second_machine, f"staging={desk.folder}/shared"]}
    limit = "MY.MaxRuntime=ifThenElse(NumShadowStarts == 2, 120, undefined)"
    jobs = {run: desk.submit(run, flags, limit, *macros) for run, macros in ways.items()}
    for run, job in jobs.items():
        desk.wait_until_training(run)
        desk.run("condor_vacate_job", job)
    for run in jobs:
        desk.wait_for(run, "Job terminated.")
        check_no_step_was_lost(desk, run, ["evicted", "time limit"])
        assert outcome(desk.results(run)) == outcome(desk.results("unbroken"))
