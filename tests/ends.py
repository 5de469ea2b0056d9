"""Checks on how a job ends, which hold with and without a container."""

from tests.harness import read_record

# Each start ends in the next of these ways. It counts them on staging, since a failed start's files may not come back.
CRASHES_LATE = """
import ctypes, os, pathlib, sys
starts = pathlib.Path(os.environ["STAGING_DIR"], f"{sys.argv[1]}-starts")
starts.write_text(count := (starts.read_text() if starts.exists() else "") + "I")
if code := {"I": 75, "II": 143, "III": 85}.get(count):
    sys.exit(code)
ctypes.string_at(0)
"""

SLOW_FIRST_SAVE = """
    import time, htctune.storage.store as stores

    def publish_slowly(*arguments, publish=stores.Store.publish):
        time.sleep(0 if job.resume_from else 25)
        return publish(*arguments)

    stores.Store.publish = publish_slowly
"""


def check_crash_after_other_ends(desk, *macros):
    """A bad machine, a SIGTERM that is no eviction and a checkpoint neither hide a crash nor use up its retry."""
    job = desk.submit("crash", desk.stand_in(CRASHES_LATE), f"staging={desk.pool.staging}", *macros)
    desk.wait_for("crash", "Job was held")
    assert (desk.pool.staging / "crash-starts").read_text() == "IIIII"
    assert desk.attribute(job, "HoldReasonSubCode") == "139" and 'script.py", line 7' in desk.log("crash", "err")
    assert "It crashed twice: Segmentation fault, at File" in desk.htctune("status")


def check_no_step_was_lost(desk, run, reasons):
    starts = read_record(desk.results(run))["starts"]
    assert [start["reason"] for start in starts] == [*reasons, "finished"], desk.log(run, "out")
    assert [start["from_step"] for start in starts[1:]] == [start["to_step"] for start in starts[:-1]]
    assert all(start["from_step"] < start["to_step"] for start in starts)
    assert desk.log(run).count("Job was evicted") == len(reasons)
