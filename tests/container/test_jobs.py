"""The real image, pulled by a real pool. Set APPTAINER to an apptainer program."""

import os
import shutil

import pytest

from tests.cli.test_command import MAIN
from tests.harness import outcome, read_record
from tests.pool import running_pool

FLAGS = "args=--model_name_or_path data/model --learning_rate 0.01 --num_train_epochs 25"


@pytest.fixture(scope="module")
def pool():
    if not (apptainer := shutil.which(os.environ.get("APPTAINER", "apptainer"))):
        pytest.skip("needs apptainer")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("APPTAINER", apptainer)
        patch.setattr("tests.harness.TIMEOUT", 1200)  # the first job converts the image
        with running_pool() as pool:
            yield pool


@pytest.fixture(scope="module")
def whole(pool, bert, sif):
    """An unbroken job, which runs from a .sif file in a folder."""
    desk = pool.new_desk(bert)
    (desk.folder / "images").mkdir()
    shutil.copy(sif, desk.folder / "images")
    desk.submit("whole", FLAGS, f"image=images/{sif.name}", "disk=10GB")
    desk.wait_for("whole", "Job terminated.")
    assert "/srv/scratch/results/whole" in desk.log("whole", "out")
    return outcome(desk.results("whole"))


@pytest.mark.parametrize("staging", ["/staging", ""], ids=["staging", "spool"])
def test_a_vacated_container_delivers_the_weights_of_an_unbroken_one(desk, image, whole, staging):
    desk.linger()
    job = desk.submit("vacated", FLAGS, f"image={image}", f"staging={staging}", "disk=10GB")
    desk.wait_until_training("vacated")
    assert desk.attribute(job, "AssignedGPUs").startswith("GPU-")
    desk.run("condor_vacate_job", job)
    desk.wait_for("vacated", "Job terminated.")
    first, second = read_record(desk.results("vacated"))["starts"]
    assert first["reason"] == "evicted" and 0 < first["to_step"] == second["from_step"] < 175
    assert outcome(desk.results("vacated")) == whole


def test_a_container_that_cannot_start_is_held(desk, image):
    job = desk.submit("absent", f"image={image}-absent")
    desk.wait_for("absent", "Job was held")
    assert desk.attribute(job, "HoldReason").startswith("The container does not start")
    assert int(desk.attribute(job, "NumShadowStarts")) < 10


def test_the_selftest_passes_in_the_image_and_names_one_that_is_absent(desk, image):
    command = [desk.pool.python, "-c", MAIN, "selftest", "pool=local", "disk=10GB"]
    verdict = desk.run(*command, f"image={image}")
    assert "htctune self-test: passed" in verdict and f"ok       image       {image}: Python" in verdict
    assert "make push-container" in desk.run(*command, f"image={image}-absent", code=2)
