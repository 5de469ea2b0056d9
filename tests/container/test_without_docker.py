"""A project with no Docker anywhere, and a job in an image that has nothing but Python. Set APPTAINER."""

import json
import shutil

from tests.cli.test_command import MAIN
from tests.container.test_jobs import pool  # noqa: F401
from tests.harness import KIT, read_record
from tests.job.test_without_trainer import WORDS
from tests.pool import Desk

WAITS = """
        if job.step == 50 and not job.resume_from:
            (job.results / "metrics.jsonl").write_text("waiting\\n")
            while not job.stop_signal:
                __import__("time").sleep(0.05)
        job.end_step(save)"""


def test_a_sif_that_apptainer_alone_has_built_passes_the_selftest(pool, project_with_sif):  # noqa: F811
    desk = Desk(pool, shutil.copytree(project_with_sif, pool.root / "project", ignore=shutil.ignore_patterns("*.sif")))
    verdict = desk.run(
        pool.python,
        "-P",
        "-c",
        MAIN,
        "selftest",
        "pool=local",
        "disk=10GB",
        f"image={next(project_with_sif.glob('*.sif'))}",
    )
    assert "resumed to the bytes of an unbroken run" in verdict
    assert (project_with_sif / "image.sub").read_text().startswith(f"built_image = {project_with_sif}/htctune-")


def test_a_plain_loop_resumes_in_an_image_with_nothing_but_python(desk, bare_sif):
    script = (KIT / "tests/word_count.py").read_text().replace("\n        job.end_step(save)", WAITS)
    (desk.folder / "count.py").write_text(script)
    desk.htctune("submit", "words", "script=count.py", f"image={bare_sif}", "pool=local", "gpus=0")
    desk.wait_until_training("words")
    desk.run("condor_vacate_job", "-all")
    desk.wait_for("words", "Job terminated.")
    assert [start["from_step"] for start in read_record(desk.results("words"))["starts"]] == [0, 51]
    assert json.loads((desk.results("words") / "counts.json").read_text()) == WORDS
