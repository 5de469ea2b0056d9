"""What HTCondor and train.sub tell a job about its slot."""

import math
import os
import re
import shutil
import time
from pathlib import Path

from htctune.pools import DEFAULT_GRACE_SECONDS, PILOT_GRACE_SECONDS


def under_htcondor() -> bool:
    return bool(os.environ.get("_CONDOR_SCRATCH_DIR") or os.environ.get("_CONDOR_JOB_AD"))


def is_sandbox() -> bool:
    """Tells whether the current folder is one that HTCondor deletes after the job."""
    scratch = os.environ.get("_CONDOR_SCRATCH_DIR")
    return bool(scratch) and Path.cwd().is_relative_to(Path(str(scratch)).resolve())


def brings_home(folder: Path) -> bool:
    """Tells whether the job's transfer_output_files names the folder."""
    return is_sandbox() and str(folder) in re.split(r"[,\s]+", _attribute("_CONDOR_JOB_AD", "TransferOutput") or "")


def began() -> float:
    """Returns when the job began, so a file that has changed since is its own work. Files' clocks lag a little."""
    return float(os.environ.get("HTCTUNE_BEGAN", "").replace(",", ".") or time.time() - 0.02)


def job_id() -> str | None:
    """Returns an id that is the same at every start of one submitted job, and different for every other."""
    return _attribute("_CONDOR_JOB_AD", "GlobalJobId")


def cpus() -> int:
    """Counts the slot's cores. Libraries would count all those of the host."""
    limits = [_attribute("_CONDOR_MACHINE_AD", "Cpus") or "", os.environ.get("OMP_NUM_THREADS", "")]
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min([usable, *(int(limit) for limit in limits if limit.isdigit())]))


def assigned_gpus() -> int:
    if requested := os.environ.get("HTCTUNE_GPUS"):
        return int(requested)
    # HTCondor names its GPUs by UUID. The variable is read, and never changed.
    return len(re.findall(r"(?:^|,)\s*(?:GPU|MIG)-", os.environ.get("CUDA_VISIBLE_DEVICES", "")))


def must_use_gpu() -> bool:
    """Tells whether the job may not fall back on the CPU.

    The personal pool's GPU is only declared, so train.sub lets its jobs use the CPU.
    """
    return assigned_gpus() > 0 and not os.environ.get("HTCTUNE_ALLOW_CPU")


def grace_seconds() -> int:
    """Returns the time between SIGTERM and the kill."""
    texts = (_attribute("_CONDOR_MACHINE_AD", "MachineMaxVacateTime"), _attribute("_CONDOR_JOB_AD", "JobMaxVacateTime"))
    products = [text for text in texts if text and re.fullmatch(r"\d+( \* \d+)*", text)]  # often "10 * 60"
    seconds = min((math.prod(map(int, text.split("*"))) for text in products), default=DEFAULT_GRACE_SECONDS)
    return (
        min(seconds, PILOT_GRACE_SECONDS)
        if _attribute("_CONDOR_MACHINE_AD", "GLIDEIN_Site") or on_ospool()
        else seconds
    )


def deadline_and_save_time() -> tuple[float, float]:
    """Returns when the slot's time is up, and when the job should save for that. Both are infinite without a limit."""
    texts = [_attribute("_CONDOR_JOB_AD", name) or "" for name in ("HtctuneDeadline", "HtctuneSaveTime")]
    deadline, save_time = ((text.isdecimal() and int(text)) or math.inf for text in texts)
    return deadline, save_time


def was_sent_by_train_sub() -> bool:
    return bool(_attribute("_CONDOR_JOB_AD", "HtctuneRun"))


def on_ospool() -> bool:
    return bool(_attribute("_CONDOR_JOB_AD", "JobDurationCategory"))


def earlier_starts() -> int:
    """Returns how many slots this job has had before."""
    return int(_attribute("_CONDOR_JOB_AD", "NumJobStarts") or 0)


def image() -> str | None:
    return _attribute("_CONDOR_JOB_AD", "ContainerImage")


def lacks_shared_memory() -> bool:
    """Tells whether /dev/shm is too small for data-loader workers and for NCCL, as Docker's default of 64 MB is."""
    shm = Path("/dev/shm")
    return os.uname().sysname == "Linux" and (not os.access(shm, os.W_OK) or shutil.disk_usage(shm).free < 2**30)


def _attribute(ad_variable: str, name: str) -> str | None:
    ad = Path(os.environ.get(ad_variable, ""))
    text = ad.read_text(errors="replace") if ad.is_file() else ""
    found = re.search(rf'^{name} = "?(.*?)"?$', text, re.MULTILINE)
    return found[1] if found else None
