"""The job ads that train.sub makes, on HTCondor 25 and on an older release."""

import itertools
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

from htctune.cli.pool.submit_lines import refuse_misspelt_macros
from htctune.cli.submit.request import MACROS, parse_request
from htctune.errors import UserError
from tests.harness import KIT
from tests.pool import copy_kit, htcondor_folder

classad2 = pytest.importorskip("classad2")
IMAGE = "image=docker://ghcr.io/lab/htctune:1"


@pytest.fixture(params=["current", "older"])
def dry_run(request, tmp_path):
    folder = htcondor_folder() if request.param == "current" else Path(sys.prefix, "htcondor-24")
    if not (program := folder / "bin/condor_submit").exists():
        pytest.skip("needs an older condor_submit, which .ci/run installs")
    copy_kit(tmp_path)

    def dry_run(*macros, refusal=None, warning=None, **variables):
        environment = os.environ | {"CONDOR_CONFIG": os.devnull, "_CONDOR_ALLOW_SUBMIT_AS_ROOT": "true"} | variables
        command = [program, "train.sub", *macros, "-dry-run", "ad"]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        if refusal:
            assert done.returncode and refusal in done.stderr, done.stderr
            return None
        assert done.returncode == 0, done.stderr
        assert not done.stderr.strip() if warning is None else warning in done.stderr, done.stderr
        return classad2.parseOne((tmp_path / "ad").read_text())

    dry_run.is_current = request.param == "current"
    return dry_run


@pytest.fixture
def staging(tmp_path):
    (tmp_path / "staging").mkdir()
    return str(tmp_path / "staging")


def inputs(ad):
    return {os.path.normpath(name) for name in ad["TransferInput"].split(",")}


def decides(ad, rule, **facts):
    """Whether a policy rule fires for a job with these attributes."""
    job = classad2.ClassAd(str(ad))
    job.update(facts)
    return job.eval(rule) is True


def matches(ad, slot, **facts):
    """Whether train.sub's own part of the requirements accepts a slot. HTCondor adds the rest."""
    own = str(ad["Requirements"]).partition(" && (TARGET.Arch")[0]
    job = classad2.ClassAd(str(ad))
    job.update(facts | {"Requirements": classad2.ExprTree(own)})
    return classad2.ClassAd({"Machine": "new", **slot}).matches(job)


@pytest.mark.parametrize("usual", ["staging", "absent"])
def test_the_command_assumes_the_staging_that_train_sub_chooses(dry_run, tmp_path, staging, monkeypatch, usual):
    monkeypatch.setenv("STAGING", str(tmp_path / usual))
    choices = [[], ["staging="], [f"staging={tmp_path}"], ["want_ospool=true"], ["want_campus_pools=true"]]
    for pool, choice in itertools.product([[], ["pool=ospool"], ["pool=local"]], choices):
        ad = dry_run(IMAGE, *pool, *choice, warning="")
        chosen = re.search(r"STAGING_DIR=(\S*)", ad["Environment"])[1].strip("'")
        assert parse_request([*pool, *choice]).staging == chosen, (pool, choice)


def test_chtc_with_staging(dry_run, tmp_path, staging):
    ad = dry_run(IMAGE, STAGING=staging)
    assert "HasCHTCStaging" in str(ad["Requirements"]) and f"STAGING_DIR={staging}" in ad["Environment"]
    assert (ad["WantGPULab"], ad["GPUJobLength"], ad["is_resumable"], ad["RequestGPUs"]) == (True, "short", True, 1)
    assert (ad["ContainerImage"], ad["Arguments"].strip()) == (IMAGE.removeprefix("image="), "demo")
    assert (ad["GPUsMinCapability"], ad["GPUsMaxCapability"]) == (5.0, 9.0)
    assert (ad["SuccessCheckpointExitCode"], ad["WhenToTransferOutput"]) == (85, "ON_EXIT_OR_EVICT")
    assert inputs(ad) == {"train.py", "htctune", "data", "results/demo"}
    run_folder, replaced = ad["TransferOutput"].split(",")
    assert (tmp_path / run_folder).is_dir() and replaced == "results/.replaced"
    most = [ad.eval(name) for name in ("HtctuneMostMemory", "HtctuneMostDisk") if name in ad]
    assert most == ([4 * 16 * 1024, 4 * 30 * 1024**2] if dry_run.is_current else [])


def test_a_staging_folder_that_does_not_exist_is_not_used(dry_run, tmp_path):
    ad = dry_run(IMAGE, STAGING=str(tmp_path / "absent"), warning="checkpoints go to the spool")
    assert "results/demo" in inputs(ad) and "absent" not in ad["Environment"]


@pytest.mark.parametrize("line", ["want_ospool=true", "want_campus_pools=yes", "want_ospool=no"])
def test_a_job_that_may_leave_chtc_does_without_staging(dry_run, staging, line):
    ad, may_leave = dry_run(IMAGE, line, STAGING=staging), not line.endswith("no")
    assert matches(ad, {}) == may_leave and (staging in ad["Environment"]) != may_leave


def test_other_submit_lines_can_be_added(dry_run, staging):
    ad = dry_run(IMAGE, 'MY.ProjectName="Lab"', "requirements=TARGET.A || TARGET.B", STAGING=staging)
    assert ad["ProjectName"] == "Lab" and matches(ad, {"HasCHTCStaging": True, "A": False, "B": True})
    assert not matches(ad, {"HasCHTCStaging": True, "A": False, "B": False}) and not matches(ad, {"B": True})


def test_a_job_without_a_gpu_asks_nothing_of_one(dry_run):
    ad = dry_run(IMAGE, "gpus=0")
    assert [name for name in ad if "gpu" in name.lower()] == ["RequestGPUs"] and ad["RequestGPUs"] == 0
    assert "GPU" not in str(ad["Requirements"])


def test_gpu_memory_is_what_a_card_is_sold_as(dry_run):
    reported = {8: [8120], 16: [14913, 16269], 24: [22699, 24220], 40: [40442], 48: [45460], 80: [81085]}
    for sold_as in reported:
        least = dry_run(IMAGE, f"gpu_memory={sold_as}GB")["GPUsMinMemory"]
        matched = [megabytes for cards in reported.values() for megabytes in cards if megabytes >= least]
        assert matched == [megabytes for size, cards in reported.items() for megabytes in cards if size >= sold_as]
    typed = {"24": 22080, "24g": 22080, "24 GB": 22080, "10.5GB": 9660, "24000": 24000, "24000MB": 24000}
    assert {text: dry_run(IMAGE, f"gpu_memory={text}")["GPUsMinMemory"] for text in typed} == typed


def test_after_a_failure_a_job_avoids_cards_without_bf16(dry_run):
    ad, old, new = dry_run(IMAGE), {"GPUs_Capability": 7.5}, {"GPUs_Capability": 8.0}
    assert matches(ad, old) and matches(ad, old, ExitCode=143)
    for code in (75, 143):  # an eviction in between changes nothing
        failed = {"ExitCode": code, "NumJobCompletions": 1, "EnteredCurrentStatus": int(time.time())}
        assert matches(ad, new, **failed) and not matches(ad, old, **failed)


def test_a_job_avoids_a_bad_machine_only_for_a_while_and_only_until_it_has_run_well(dry_run):
    ad, bad = dry_run(IMAGE), {"Machine": "bad", "GPUs_Capability": 8.0}

    def after(minutes, failures=1, **facts):
        idle_since = int(time.time()) - 60 * minutes
        past = {"ExitCode": 75, "MachineAttrMachine0": "bad", "NumJobCompletions": failures}
        return past | {"EnteredCurrentStatus": idle_since} | facts

    assert matches(ad, {}, **after(0)) and not matches(ad, bad, **after(29)) and matches(ad, bad, **after(31))
    assert not matches(ad, bad, **after(59, failures=2)) and matches(ad, bad, **after(61, failures=2))
    assert matches(ad, {"GPUs_Capability": 7.5}, **after(31))
    assert matches(ad, bad, **after(0, ExitBySignal=True, ExitSignal=15))  # as Docker reports an eviction


def test_several_gpus_are_never_slices_of_one(dry_run):
    def suits(ad, **names):
        gpu = classad2.ClassAd(str(ad))
        gpu.update({"Capability": 8.0, "GlobalMemoryMb": 20000, "MaxSupportedVersion": 12080} | names)
        return gpu.eval("RequireGPUs") is True

    one, two = dry_run(IMAGE), dry_run(IMAGE, "gpus=2")
    assert suits(one, DeviceUuid="MIG-a0") and suits(two) and suits(two, DeviceName="NVIDIA A100", DeviceUuid="a0")
    assert not suits(two, DeviceUuid="MIG-a0") and not suits(two, DeviceName="NVIDIA A100 MIG 3g.20gb")
    assert not suits(two, Capability=12.0) and not suits(dry_run(IMAGE, "image_min_cuda=13.0"))


def test_an_image_in_a_folder_arrives_where_htcondor_looks_for_it(dry_run, tmp_path):
    for image in ("images/x.sif", "./images/x.sif", f"{tmp_path}/images/x.sif"):
        ad = dry_run(f"image={image}")
        assert ad["ContainerImage"] == "x.sif" and f"{tmp_path}/images/x.sif" in inputs(ad)
    assert "osdf:///lab/x.sif" in dry_run("image=osdf:///lab/x.sif")["TransferInput"]


def test_large_files_are_steered_to_osdf(dry_run, tmp_path):
    (tmp_path / "large one.tar").symlink_to("large.tar")
    with (tmp_path / "large.tar").open("wb") as file:
        file.truncate(1_100_000_000)
    dry_run(IMAGE, "inputs=run.sh,osdf:///lab/large.tar")
    dry_run(IMAGE, "inputs=run.sh, large one.tar", warning="belongs on staging or OSDF")
    dry_run("image=large.tar", "pool=ospool", warning="belongs on staging or OSDF")
    remaps = dry_run(IMAGE, "model_to=osdf:///lab/models")["TransferOutputRemaps"]
    assert remaps == "results/demo/model.tar = osdf:///lab/models/demo-1$$([HtctuneTry]).tar"
    at_home = dry_run(IMAGE, "model_to=home")
    assert "HTCTUNE_MODEL_URL=home" in at_home["Environment"] and "TransferOutputRemaps" not in at_home
    dry_run(IMAGE, "model_to=/staging/a/ann", refusal="must be the URL of a folder")


@pytest.mark.parametrize("macro", ["staging=", "pool=ospool"])
def test_the_spool_sends_the_runs_folder_along(dry_run, macro, staging):
    ad = dry_run(IMAGE, macro, "recipe=recipes/yelp.yaml", "length=long", STAGING=staging)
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
    assert [ad[name] for name in names] == [2, 40 * 920, 8, 65536, 1024**2]
    assert ad["Arguments"].split() == ["mine", "--config", "demo.yaml", "--seed", "1"]
    assert "run.sh" in inputs(ad) and "HTCTUNE_GPUS=2" in ad["Environment"]


def test_secrets_travel_as_a_file_and_only_when_asked_for(dry_run, tmp_path):
    dry_run(IMAGE, "wandb=true", refusal="there is no such file")
    (tmp_path / ".env").write_text("WANDB_API_KEY=hunter2\n")
    assert ".env" not in inputs(dry_run(IMAGE))
    dry_run(IMAGE, "secrets=true", warning="CHTC forbids storing unencrypted secrets")
    for macro in ("secrets=true", "wandb=true"):
        ad = dry_run("pool=local", "python=/usr/bin/python3", macro, HF_TOKEN="hunter2")
        assert ".env" in inputs(ad) and "hunter2" not in str(ad)
        assert ("--use_wandb" in ad["Arguments"]) == (macro == "wandb=true")
    (tmp_path / ".env").write_text("export CR_PAT=hunter2\n")
    dry_run(IMAGE, "secrets=true", refusal="Remove the registry token")


def test_mistakes_stop_the_submit(dry_run):
    dry_run(refusal="make build-container")
    dry_run(IMAGE, "length=medum", refusal="length= must be")
    dry_run(IMAGE, "time_limit=12", warning="time_limit= is in seconds")
    dry_run(IMAGE, "staging=checkpoints", refusal="must be a full path")
    dry_run(IMAGE, "memory=16", refusal="with their unit")
    dry_run(IMAGE, "time_limit=12h", refusal="time_limit= must be")
    dry_run(IMAGE, "pool=policy/retries", refusal="pool= must be")
    dry_run(IMAGE, "pool=osg", refusal="pool= must be")
    dry_run(IMAGE, "run=../x", refusal="not a safe folder name")
    dry_run(IMAGE, "run=a b", refusal="not a safe folder name")
    for pool in ("chtc", "ospool"):
        dry_run(f"pool={pool}", "python=/usr/bin/python3", refusal="python= does not work")


def test_a_line_that_would_be_overwritten_is_refused_and_can_be_appended(dry_run):
    dry_run(IMAGE, "request_memory=64GB", refusal="Give gpus=, cpus=, memory= and disk=")
    dry_run(IMAGE, "environment=A=1", refusal="Give variables=")
    for line in ("Arguments=x", "transfer_input_files=x", "gpus_minimum_capability=8.0", 'MY.GPUJobLength="long"'):
        dry_run(IMAGE, line, refusal="train.sub would overwrite")
    ad = dry_run(IMAGE, "variables=A=1 B='2 3'", "-append", "request_memory=1GB", "priority=5")
    assert (ad["RequestMemory"], ad["JobPrio"]) == (1024, 5) and "A=1 B=2' '3" in ad["Environment"]


@pytest.mark.parametrize("macro", ["inputs", "image", "model_to"])
def test_a_file_url_on_chtcs_staging_needs_a_machine_that_can_reach_it(dry_run, macro):
    ad = dry_run(IMAGE, "staging=", f"{macro}=file:///staging/groups/lab/x.sif")
    assert matches(ad, {"HasCHTCStaging": True}) and not matches(ad, {})


def test_another_pool_is_asked_for_nothing_of_chtcs(dry_run, staging):
    ad = dry_run("pool=other", "python=/shared/bin/python", "staging=/shared/ann", STAGING=staging)
    assert matches(ad, {}) and "ContainerImage" not in ad and not {"WantGPULab", "is_resumable"} & set(ad)
    assert {"STAGING_DIR=/shared/ann", "HTCTUNE_PYTHON=/shared/bin/python"} <= set(ad["Environment"].split())
    assert "ALLOW_CPU" not in ad["Environment"] and "/staging" not in dry_run("pool=other", IMAGE)["Environment"]


def test_a_pools_file_made_from_the_example_works_for_condor_submit_and_the_command(dry_run, tmp_path, monkeypatch):
    example = (tmp_path / "submit/other.sub").read_text()
    (tmp_path / "submit/lab.sub").write_text(
        re.sub(r"^#(?=\w|  \w)", "", example.replace("ann", "a-n"), flags=re.MULTILINE)
    )
    ad = dry_run("pool=lab", "requirements=TARGET.A || TARGET.B")
    assert matches(ad, {"A": True, "HasSharedStorage": True}) and not matches(ad, {"A": True})
    assert (ad.eval("HtctuneTimeLimit"), ad["AcctGroup"]) == (86400, "my_lab")
    assert "HTCTUNE_PYTHON" not in dry_run("pool=lab", IMAGE, warning="python= is not used")["Environment"]
    monkeypatch.chdir(tmp_path)
    request = parse_request(["pool=lab"])
    assert f"STAGING_DIR={request.staging}" in ad["Environment"].split() and request.staging
    assert f"HTCTUNE_PYTHON={request.macros['python']}" in ad["Environment"].split()
    typed = parse_request(["pool=lab", IMAGE, "staging=/ann's"])
    assert typed.staging == "/ann's" and "python" not in typed.macros


@pytest.mark.parametrize(
    ("line", "typed", "refusal"),
    [
        ("request_memory = 64GB", [], "Give gpus=, cpus=, memory= and disk="),
        ("gpus_minimum_memory = 40GB", [], "Give gpu_memory="),
        ("on_exit_hold = false", [], "would overwrite on_exit_hold= of submit/lab.sub"),
        ("staging = $(staging:/my-lab)", [], "cannot read a default with"),
        ("staging = /lab  # ours", [], "has a comment after a value"),
        ("\ufeff# Ours", [], "byte order mark"),
        ("# Ours\rstaging = /lab", [], "CR alone"),
        ("staging = /lab", ["staging=/mine"], "submit/lab.sub would overwrite staging="),
        ("gpus = 0", ["gpus=2"], "submit/lab.sub would overwrite gpus="),
        ("variables = A=1", ["variables=B=2"], "submit/lab.sub would overwrite variables="),
    ],
)
def test_no_line_of_a_pools_file_is_lost_or_hides_the_command_line(
    dry_run, tmp_path, monkeypatch, line, typed, refusal
):
    (tmp_path / "submit/lab.sub").write_text(f"{line}\n")
    dry_run(IMAGE, "pool=lab", *typed, refusal=refusal)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=refusal):
        parse_request([IMAGE, "pool=lab", *typed])


def test_a_pools_file_can_set_any_macro(dry_run, tmp_path, monkeypatch):
    (tmp_path / ".env").touch()
    lines = ["gpus = $(gpus:0)", "secrets = true", "variables = $(variables) A=1", '+MaxRuntime = "24:00:00"']
    (tmp_path / "submit/lab.sub").write_text("\r\n".join([*lines, ""]))
    ad = dry_run(IMAGE, "pool=lab", "variables=B=2")
    assert ad["RequestGPUs"] == 0 and ".env" in inputs(ad) and dry_run(IMAGE, "pool=lab", "gpus=2")["RequestGPUs"] == 2
    assert {"A=1", "B=2", "HTCTUNE_CODE=."} <= set(ad["Environment"].split())
    assert ad.eval("HtctuneTimeLimit") == classad2.Value.Undefined
    monkeypatch.chdir(tmp_path)
    assert parse_request([IMAGE, "pool=lab", "variables=B=2", "gpus=2"]).is_set("secrets")


def test_a_misspelt_macro_in_a_pools_file_is_named(tmp_path):
    for file in KIT.glob("submit/*.sub"):
        refuse_misspelt_macros(file, MACROS)
    (tmp_path / "lab.sub").write_text("stageing = /lab\n")
    with pytest.raises(UserError, match="Did you mean staging"):
        refuse_misspelt_macros(tmp_path / "lab.sub", MACROS)


def test_train_sub_has_no_condition_and_its_twin_no_include():
    assert not re.search(r"^\s*if |ifThenElse", (KIT / "train.sub").read_text(), re.MULTILINE)
    assert not re.search(r"^\s*(if|include) ", (KIT / "examples/minimal.sub").read_text(), re.MULTILINE)


def test_the_exit_code_policy(dry_run):
    ad = dry_run(IMAGE)
    for code, holds_at in {0: None, 2: 1, 75: 4, 143: None, 1: 2}.items():
        facts = {"ExitCode": code}
        holds = [tries for tries in range(1, 9) if decides(ad, "OnExitHold", NumJobCompletions=tries, **facts)]
        assert (min(holds, default=None), decides(ad, "OnExitRemove", **facts)) == (holds_at, code == 0)
    for earlier_code, (signal, holds_at) in itertools.product([0, 2, 75, 85], {11: 2, 9: 2, 15: None}.items()):
        facts = {"ExitCode": earlier_code, "ExitBySignal": True, "ExitSignal": signal}
        holds = [tries for tries in range(1, 9) if decides(ad, "OnExitHold", NumJobCompletions=tries, **facts)]
        assert min(holds, default=None) == holds_at and not decides(ad, "OnExitRemove", **facts)


@pytest.mark.parametrize(
    ("macros", "facts", "hours"),
    [
        ("", {}, 12),
        ("length=medium", {"AllowedExecuteDuration": 72 * 3600}, 24),
        ("length=long", {"AllowedExecuteDuration": 72 * 3600}, 72),
        ("gpus=0", {}, 40),
        ("time_limit=7200", {}, 2),
        ("pool=other time_limit=36000", {"MaxRuntime": 8 * 3600}, 8),
        ("pool=ospool", {"AllowedExecuteDuration": 20 * 3600, "AllowedJobDuration": 14 * 24 * 3600}, 20),
        ("pool=ospool", {"AllowedExecuteDuration": 20 * 3600, "pilot_hours": 5}, 5),
        ("pool=ospool", {"AllowedExecuteDuration": 20 * 3600, "pilot_hours": -1}, 20),  # that of an earlier slot
    ],
)
def test_a_job_is_evicted_once_it_has_saved_in_its_last_half_hour(dry_run, macros, facts, hours):
    ad = dry_run(IMAGE, *macros.split())

    def leaves_after(minutes, saved_after=None, status=2):
        start = int(time.time()) - 60 * minutes
        now = {"MachineAttrGLIDEIN_ToDie0": start + 3600 * facts["pilot_hours"]} if "pilot_hours" in facts else {}
        now |= {"JobLastCheckpointTime": start + 60 * saved_after} if saved_after else {}
        return decides(ad, "PeriodicVacate", JobStatus=status, JobCurrentStartDate=start, **facts, **now)

    end = 60 * hours
    assert leaves_after(end - 25, saved_after=end - 29) and not leaves_after(end - 25, saved_after=end - 31)
    assert leaves_after(end - 4) and not leaves_after(end - 6) and not leaves_after(end, status=1)


def test_holds_that_pass_are_released_a_few_times(dry_run):
    def is_released(ad, code, subcode=0, reason="", holds=1, minutes=61, cpu_hours=0):
        facts = {"HoldReasonCode": code, "HoldReasonSubCode": subcode, "HoldReason": reason, "NumHolds": holds}
        facts |= {"EnteredCurrentStatus": int(time.time()) - 60 * minutes, "CumulativeRemoteUserCpu": 3600 * cpu_hours}
        return decides(ad, "PeriodicRelease", **facts)

    chtc, ospool = dry_run(IMAGE), dry_run(IMAGE, "pool=ospool")
    for ad, hold in itertools.product([chtc, ospool], [(35, 0), (3, 75), (6, 0), (12, 256), (13, 256)]):
        assert [holds for holds in range(1, 9) if is_released(ad, *hold, holds=holds)] == [1, 2, 3, 4]
        assert is_released(ad, *hold, holds=8, cpu_hours=20) and not is_released(ad, *hold, minutes=10)
        assert not any(
            is_released(ad, *other) for other in [(1, 0), (3, 1), (3, 2), (3, 45), (13, 2), (21, 102, "memory")]
        )
    for hold in [(46, 0), (47, 0), (21, 0, "Job failed to complete in 72 hrs")]:
        assert is_released(chtc, *hold) and not is_released(chtc, *hold, holds=5) and not is_released(ospool, *hold)


def test_only_failed_starts_are_held(dry_run):
    ad = dry_run(IMAGE)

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


def test_flags_may_hold_what_an_include_line_may_not(dry_run):
    assert 'a|b"c' in dry_run(IMAGE, 'args=--text_column a|b""c')["Arguments"]
