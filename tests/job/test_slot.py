"""Odd slots: their users, folders, cores, cards and networks."""

import errno
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
import transformers

from htctune.errors import MachineError, explain
from htctune.job.machine import ranks, slot
from htctune.models.precision import detect_hardware
from htctune.resume import health
from tests import tiny
from tests.harness import KIT, STEP, At, Job, read_record

UUIDS = "GPU-8f6d4b2a-1c3e-4f5a-9b7c-0d1e2f3a4b5c"


def test_an_unknown_uid_with_no_home_user_or_cache(pool, bert):
    desk = pool.new_desk(bert)
    stranger = ["setpriv", "--reuid", "54321", "--regid", "54321", "--clear-groups"] if os.geteuid() == 0 else []
    subprocess.run(["chmod", "-R", "a+rwX", desk.folder], check=True)
    bare = {"HOME": "/absent", "HF_HOME": "/proc/cache", "TMPDIR": "/proc/tmp", "HTCTUNE_PYTHON": pool.python}
    command = [*stranger, "env", "-i", *(f"{name}={value}" for name, value in bare.items())]
    subprocess.run([*command, "./run.sh", "odd", "--model_name_or_path", "data/model"], cwd=desk.folder, check=True)
    assert read_record(desk.results("odd"))["state"] == "finished"


def test_run_sh_passes_everything_on_and_makes_the_results_folder_first(tmp_path):
    (tmp_path / "show.py").write_text(
        "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ), os.getpid()]))"
    )
    environment = {"PATH": str(Path(sys.executable).parent), "HTCTUNE_SCRIPT": "show.py", "CUDA_VISIBLE_DEVICES": UUIDS}
    arguments = ["run", "--a", "two words", "$(x) '\"*", ""]
    process = subprocess.Popen([KIT / "run.sh", *arguments], cwd=tmp_path, env=environment, stdout=subprocess.PIPE)
    seen, variables, pid = json.loads(process.communicate()[0])
    assert (seen, pid, variables["CUDA_VISIBLE_DEVICES"]) == (arguments, process.pid, UUIDS)
    assert variables["USER"] and Path(variables["HOME"]).is_relative_to(tmp_path)
    assert (tmp_path / "results/run").is_dir()


def test_the_slots_cores_and_grace_come_from_its_ad(job, tmp_path):
    (tmp_path / "machine").write_text("TotalCpus = 64\nCpus = 1\nMachineMaxVacateTime = 0 * 60\n")
    ads = {"_CONDOR_MACHINE_AD": str(tmp_path / "machine"), "_CONDOR_SCRATCH_DIR": str(tmp_path)}
    output = job.finish(OMP_NUM_THREADS="64", **ads).output
    assert "with 1 CPU thread" in output
    assert output.index("grace period is 0 s") < output.index("Step 2/")


def test_a_pilot_may_kill_sooner_than_its_ad_says(tmp_path, monkeypatch):
    monkeypatch.setenv("_CONDOR_MACHINE_AD", str(ad := tmp_path / "machine"))
    ad.write_text("MachineMaxVacateTime = 10 * 60\n")
    assert slot.grace_seconds() == 600
    ad.write_text('MachineMaxVacateTime = 10 * 60\nGLIDEIN_Site = "Somewhere"\n')
    assert slot.grace_seconds() == 300


def forecast_at_once(*_):
    from htctune.job import progress

    progress.FORECAST_SECONDS = 0


@pytest.mark.parametrize(
    ("ad", "steps", "is_told"),
    [
        ('JobDurationCategory = "Medium"\nNumJobStarts = 0', 10**9, True),
        ('JobDurationCategory = "Medium"\nNumJobStarts = 0', 21, False),
        ('JobDurationCategory = "Medium"\nNumJobStarts = 30', 21, True),
        ("NumJobStarts = 0", 10**9, False),
    ],
)
def test_a_run_that_will_not_fit_ospools_starts_is_told(job, tmp_path, ad, steps, is_told):
    (tmp_path / "ad").write_text(f"{ad}\n")
    hooks = At("htctune.resume.reporting:Reporter.on_train_begin", 1, forecast_at_once), At(STEP, 3)
    output = job.start(f"--max_steps {steps}", *hooks, _CONDOR_JOB_AD=str(tmp_path / "ad")).wait(143).output
    assert output.count("OSPool may hold a job after 30 starts") == is_told


def tiny_shared_memory(*_):
    slot.shutil.disk_usage = lambda _: type("Usage", (), {"free": 64 << 20})


@pytest.mark.skipif(sys.platform != "linux", reason="/dev/shm is Linux's")
def test_workers_give_way_when_shared_memory_is_tiny(job, unbroken):
    process = job.finish(
        "--dataloader_num_workers 2", At("htctune.job.machine.slot:lacks_shared_memory", 1, tiny_shared_memory)
    )
    assert "/dev/shm is too small" in process.output and process.outcome == unbroken.outcome


@pytest.mark.parametrize("devices", [UUIDS, UUIDS[:12]])
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_an_assigned_gpu_that_does_not_work_is_the_machines_fault(job, devices):
    output = job.start(CUDA_VISIBLE_DEVICES=devices).wait(75).output
    assert "1 GPU(s) assigned" in output and "parameters" not in output


@pytest.fixture
def card(monkeypatch):
    def install(capability, kernels="sm_70 sm_75 sm_80 sm_86 sm_90", fault=None):
        def ones(*shape, device):
            if fault:
                raise RuntimeError(fault)
            return torch.zeros(shape)

        answers = {"is_available": True, "device_count": 1, "set_device": None, "is_bf16_supported": True}
        answers |= {"get_device_name": "Card", "get_device_capability": capability, "get_arch_list": kernels.split()}
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
        monkeypatch.setattr(torch, "ones", ones)

    return install


@pytest.mark.parametrize(
    ("capability", "arguments", "precision", "tf32"),
    [
        ((7, 0), {}, "fp16", False),
        ((7, 5), {"bf16": True}, "fp16", False),
        ((7, 5), {"fp16": False}, "fp32", False),
        ((8, 0), {}, "bf16", True),
        ((8, 9), {"fp16": True}, "fp16", True),
        ((9, 0), {"bf16": False, "tf32": False}, "fp32", False),
    ],
)
def test_precision_follows_a_simulated_card(card, capability, arguments, precision, tf32):
    card(capability)
    hardware = detect_hardware(arguments, None)
    assert (hardware.has_gpu, hardware.precision, hardware.tf32) == (True, precision, tf32)


def test_a_machine_with_several_consumer_cards_and_an_old_driver_is_usable(card, monkeypatch, tmp_path):
    answers = 'case "$1" in *driver*) echo 535.1.1 ;; *) echo "2, RTX 4090"; echo "2, RTX 4090" ;; esac'
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{answers}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr("accelerate.utils.environment._nvidia_smi", lambda: str(tmp_path / "nvidia-smi"))
    card((8, 9))
    detect_hardware({}, None)
    assert os.environ["NCCL_P2P_DISABLE"] == os.environ["NCCL_IB_DISABLE"] == "1"  # as accelerate demands


@pytest.mark.parametrize(("arguments", "backend"), [({}, "nccl"), ({"use_cpu": True}, "gloo")])
def test_ranks_talk_on_the_device_that_they_train_on(card, monkeypatch, arguments, backend):
    card((8, 0))
    backends = []
    monkeypatch.setattr(os, "environ", os.environ | {"WORLD_SIZE": "2"})
    monkeypatch.setattr(torch.distributed, "init_process_group", backends.append)
    monkeypatch.setattr(torch.distributed, "new_group", lambda **_: None)
    detect_hardware(arguments, None)
    ranks._control_group.__wrapped__()
    assert backends == [backend]


@pytest.mark.parametrize(("capability", "code"), [((7, 5), 75), ((8, 0), 2)])
def test_another_card_is_tried_only_if_it_could_end_the_overflows(card, capability, code):
    card(capability)
    assert health._overflowed(step=9).exit_code == code


@pytest.mark.parametrize(
    ("error", "code"),
    [
        (RuntimeError("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED"), 75),
        (RuntimeError("CUDA unknown error - this may be due to an incorrectly set up environment"), 75),
        (RuntimeError("CUDA error: out of memory"), 2),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate"), 2),
        (RuntimeError("CUDA error: device-side assert triggered"), None),
    ],
)
def test_whose_fault_an_error_of_the_card_is(error, code):
    assert getattr(explain(error), "exit_code", None) == code


def test_a_model_that_cannot_run_in_half_precision_is_told_the_flags():
    config = transformers.DebertaConfig(vocab_size=8, pooler_hidden_size=32, **tiny.SIZE)
    with pytest.raises(RuntimeError) as raised, torch.autocast("cpu", torch.bfloat16):
        transformers.DebertaModel(config)(torch.tensor([[1, 2, 3]]))
    assert "--bf16 false --fp16 false" in str(explain(raised.value))


@pytest.mark.parametrize(("is_native", "precision"), [(True, "bf16"), (False, "fp32")])
def test_a_cpu_uses_bf16_only_where_it_is_native(monkeypatch, is_native, precision):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: is_native)
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: False)
    assert detect_hardware({"use_cpu": True, "bf16": True}, None).precision == precision


@pytest.mark.parametrize(
    ("capability", "fault", "message"),
    [
        ((6, 0), None, "Card has capability 6.0, but this torch supports 7.0 to 9.0"),
        ((12, 0), None, "capability 12.0"),
        ((8, 0), "CUDA error: uncorrectable ECC error", "fails a small test: CUDA error: uncorrectable"),
    ],
)
def test_a_simulated_card_that_is_unsupported_or_broken(card, capability, fault, message):
    card(capability, fault=fault)
    with pytest.raises(MachineError, match=message):
        detect_hardware({}, None)


def test_a_run_keeps_its_revision_and_its_adapter_names_it(tmp_path, hub, decoder):
    commit = hub.push(decoder)
    flags = "--task causal --lora_rank 2 --model_name_or_path lab/model --checkpoint_minutes 0"
    job = Job(tmp_path, flags, staging=False, **hub.environment)
    job.start(through_run_sh=True, _CONDOR_SCRATCH_DIR=str(tmp_path)).wait(85)
    hub.push(tiny.make_decoder(tmp_path / "newer", head_dim=8))
    shutil.rmtree(hub.environment["HF_HOME"])
    model = job.finish(through_run_sh=True).results / "model"
    config = json.loads((model / "adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == ("lab/model", commit)
    assert not any(tempfile.gettempdir().encode() in path.read_bytes() for path in model.iterdir())


@pytest.mark.parametrize(("number", "code"), [(errno.EDQUOT, 2), (errno.ESTALE, 75), (errno.EROFS, 75)])
def test_in_a_slot_only_a_full_staging_folder_is_the_users_fault(job, tmp_path, number, code):
    fault = OSError(number, os.strerror(number), str(job.store))
    process = job.start("", At("htctune.storage.claim:Claim.take", 1, fault), _CONDOR_SCRATCH_DIR=str(tmp_path))
    assert f"Cannot write checkpoints to {job.store}: {os.strerror(number)}" in process.wait(code).output
