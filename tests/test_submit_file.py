"""The job ads that train.sub makes, on HTCondor 23.9 and on a current release."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.pool import copy_kit, htcondor_folder

classad2 = pytest.importorskip("classad2")
IMAGE = "image=docker://ghcr.io/lab/htctune:1"


@pytest.fixture(params=["oldest", "current"])
def dry_run(request, tmp_path):
    folder = htcondor_folder() if request.param == "oldest" else Path(sys.prefix, "htcondor-25")
    if not (program := folder / "bin/condor_submit").exists():
        pytest.skip("needs a current condor_submit, which .ci/run installs")
    copy_kit(tmp_path)

    def dry_run(*macros, refusal=None, **variables):
        environment = os.environ | {"CONDOR_CONFIG": os.devnull, "_CONDOR_ALLOW_SUBMIT_AS_ROOT": "true"} | variables
        command = [program, "train.sub", *macros, "-dry-run", "ad"]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        if refusal:
            assert done.returncode and refusal in done.stderr, done.stderr
            return None
        assert done.returncode == 0 and not done.stderr.strip(), done.stderr
        return classad2.parseOne((tmp_path / "ad").read_text())

    dry_run.is_current = request.param == "current"
    return dry_run


def inputs(ad):
    return {os.path.normpath(name) for name in ad["TransferInput"].split(",")}


def decides(ad, rule, **facts):
    """Whether a policy rule fires for a job with these attributes."""
    job = classad2.ClassAd(str(ad))
    job.update(facts)
    return job.eval(rule) is True


def test_chtc_with_staging(dry_run, tmp_path):
    ad = dry_run(IMAGE, STAGING="/staging/a/ann")
    assert "HasCHTCStaging" in str(ad["Requirements"]) and "STAGING_DIR=/staging/a/ann" in ad["Environment"]
    assert (ad["WantGPULab"], ad["GPUJobLength"], ad["is_resumable"], ad["RequestGPUs"]) == (True, "short", True, 1)
    assert (ad["ContainerImage"], ad["Arguments"].strip()) == (IMAGE.removeprefix("image="), "demo")
    assert (ad["GPUsMinCapability"], ad["GPUsMaxCapability"]) == (5.0, 9.0)
    assert (ad["SuccessCheckpointExitCode"], ad["WhenToTransferOutput"]) == (85, "ON_EXIT_OR_EVICT")
    assert inputs(ad) == {"train.py", "htctune", "data"}
    assert (tmp_path / ad["TransferOutput"]).is_dir()
    assert ("RequestMemory * 2" in str(ad)) == dry_run.is_current


@pytest.mark.parametrize("macro", ["staging=", "pool=ospool"])
def test_the_spool_sends_the_runs_folder_along(dry_run, macro):
    ad = dry_run(IMAGE, macro, "recipe=recipes/yelp.yaml", "length=long", STAGING="/staging/a/ann")
    assert "HasCHTCStaging" not in str(ad["Requirements"]) and "/staging" not in ad["Environment"]
    assert inputs(ad) == {"train.py", "htctune", "data", "recipes/yelp.yaml", "results/yelp"}
    assert ad["Arguments"].split() == ["yelp", "--config", "recipes/yelp.yaml"]
    assert (ad.get("JobDurationCategory"), ad.get("GPUJobLength")) == (
        ("Long", None) if "ospool" in macro else (None, "long")
    )


def test_macros_and_the_recorded_image(dry_run, tmp_path):
    lines = [
        "built_image = docker://ghcr.io/lab/htctune:2",
        "image_min_capability = 7.5",
        "image_max_capability = 12.0",
    ]
    (tmp_path / "image.sub").write_text("\n".join([*lines, "image_min_cuda = 13.0\n"]))
    resources = ["gpus=2", "gpu_memory=40GB", "cpus=8", "memory=64GB", "disk=1GB"]
    ad = dry_run("run=mine", f"recipe={tmp_path}/recipes/demo.yaml", "args=--seed 1", "inputs=run.sh", *resources)
    assert (ad["ContainerImage"], ad["GPUsMinCapability"], ad["GPUsMaxCapability"]) == (lines[0].split()[-1], 7.5, 12.0)
    names = ["RequestGPUs", "GPUsMinMemory", "RequestCpus", "RequestMemory", "RequestDisk"]
    assert [ad[name] for name in names] == [2, 40960, 8, 65536, 1024**2]
    assert ad["Arguments"].split() == ["mine", "--config", "demo.yaml", "--seed", "1"]
    assert "run.sh" in inputs(ad) and "HTCTUNE_GPUS=2" in ad["Environment"]


def test_secrets_travel_as_a_file_and_only_when_asked_for(dry_run, tmp_path):
    dry_run(IMAGE, "wandb=true", refusal="there is no such file")
    (tmp_path / ".env").write_text("WANDB_API_KEY=hunter2\n")
    assert ".env" not in inputs(dry_run(IMAGE))
    for macro in ("secrets=true", "wandb=true"):
        ad = dry_run("pool=local", "python=/usr/bin/python3", macro, HF_TOKEN="hunter2")
        assert ".env" in inputs(ad) and "hunter2" not in str(ad)
        assert ("--use_wandb" in ad["Arguments"]) == (macro == "wandb=true")
    (tmp_path / ".env").write_text("export CR_PAT=hunter2\n")
    dry_run(IMAGE, "secrets=true", refusal="Remove the registry token")


def test_mistakes_stop_the_submit(dry_run):
    dry_run(refusal="make build-container")
    dry_run(IMAGE, "pool=osg", refusal="pool= must be")
    dry_run(IMAGE, "run=../x", refusal="not a safe folder name")
    dry_run(IMAGE, "run=a b", refusal="not a safe folder name")
    dry_run("python=/usr/bin/python3", refusal="only with pool=local")


def test_the_exit_code_policy(dry_run):
    ad = dry_run(IMAGE)
    for code, holds_at in {0: None, 2: 1, 75: 4, 143: None, 1: 2, None: 2}.items():
        facts = {} if code is None else {"ExitCode": code}  # a job that a signal killed has none
        holds = [tries for tries in range(1, 9) if decides(ad, "OnExitHold", NumJobCompletions=tries, **facts)]
        assert (min(holds, default=None), decides(ad, "OnExitRemove", **facts)) == (holds_at, code == 0)


def test_only_a_time_limit_is_released_and_only_failed_starts_are_held(dry_run):
    ad = dry_run(IMAGE)
    holds = {(47, ""): True, (21, "Job failed to complete in 12 hrs"): True, (21, "memory"): False, (3, ""): False}
    assert {hold: decides(ad, "PeriodicRelease", HoldReasonCode=hold[0], HoldReason=hold[1]) for hold in holds} == holds

    def is_held(reason, starts, cpu_seconds):
        facts = {"VacateReasonCode": reason, "NumShadowStarts": starts, "CumulativeRemoteUserCpu": cpu_seconds}
        return decides(ad, "PeriodicHold", NumJobStarts=starts, **facts)

    assert is_held(1007, 6, 0) and is_held(45, 6, 0)
    assert not (is_held(1007, 5, 0) or is_held(1007, 40, 36_000) or is_held(1, 500, 0))


def test_the_personal_pool_takes_an_image_too(dry_run):
    assert dry_run("pool=local", IMAGE)["RequestCpus"] == 1


def test_a_relative_python_is_found_from_the_slot(dry_run, tmp_path):
    environment = dry_run("pool=local", "python=.venv/bin/python")["Environment"]
    assert f"HTCTUNE_PYTHON={tmp_path}/.venv/bin/python" in environment
