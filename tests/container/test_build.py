"""The real image: what is in it, who can run it, and what a change costs."""

import json
import os
import shutil
import subprocess
from pathlib import Path

from packaging.requirements import Requirement

from htctune.cli.pool.registry import visibility
from tests.image_kit import ROOT, Kit

# What a slot leaves of the environment, at worst.
BARE = ("env", "-i", "PATH=/usr/local/bin:/usr/bin:/bin")
TRAIN_ONE_STEP = """
import accelerate, datasets, dotenv, openpyxl, peft, tensorboard, torch, wandb, yaml
from transformers import BertConfig, BertForSequenceClassification, Trainer
config = BertConfig(vocab_size=8, hidden_size=8, num_hidden_layers=1, num_attention_heads=1)
model = BertForSequenceClassification(config)
model(torch.tensor([[1, 2]]), labels=torch.tensor([1])).loss.backward()
torch.optim.AdamW(model.parameters()).step()
print("trained")
"""


def output_of(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run_in(name, *command):
    """Run as a Docker slot does: under a uid that the image does not know."""
    runtime = ("--runtime", "runc", "--cgroup-manager=cgroupfs") if shutil.which("runc") else ()
    limits = ("--ulimit", "nofile=1024:1024", "--ulimit", "nproc=1024:1024")
    options = ("--rm", "--read-only", "--network", "none", "--user", "12345", "--passwd=false", *limits)
    return output_of("podman", *runtime, "run", *options, name, *BARE, *command)


def inspect(name):
    return json.loads(output_of("podman", "image", "inspect", name))[0]


def test_anyone_can_pull_it(image, image_kit):
    assert visibility(image) == "public"
    assert image_kit.macros == {"built_image": image}  # a CPU build names no GPUs


def test_trains_under_an_unknown_uid_with_a_bare_environment(image_kit):
    assert run_in(image_kit.name, "bash", "-c", "id -u; getent passwd 12345 || echo unknown") == "12345\nunknown\n"
    assert run_in(image_kit.name, "python", "-c", TRAIN_ONE_STEP) == "trained\n"


def test_holds_the_locked_versions(image_kit):
    installed = json.loads(run_in(image_kit.name, "python", "-m", "pip", "list", "--format=json"))
    versions = {package["name"].lower().replace("_", "-"): package["version"] for package in installed}
    lines = (ROOT / "requirements.txt").read_text().splitlines()
    for pin in (Requirement(line) for line in lines if not line.startswith("#")):
        if not pin.marker or pin.marker.evaluate():
            assert versions[pin.name] in pin.specifier
    assert "htctune" not in versions
    run_in(image_kit.name, "python", "-m", "pip", "check")


def test_has_a_compiler_for_triton(image_kit):
    script = "echo '#include <stdio.h>' | gcc -x c -shared -o /tmp/probe.so - && echo compiled"
    assert run_in(image_kit.name, "bash", "-c", script) == "compiled\n"


def test_keeps_nothing_of_the_build(image_kit):
    details = inspect(image_kit.name)
    assert (details["Os"], details["Architecture"]) == ("linux", "amd64")
    assert not details["Config"].get("Entrypoint")
    assert not [line for line in details["Config"].get("Env", []) if line.startswith(("PIP_", "TORCH_"))]
    script = "find /etc/pip* /wheels /root/.cache /var/lib/apt/lists -type f -size +0 2>/dev/null; true"
    assert run_in(image_kit.name, "bash", "-c", script) == ""


def test_unchanged_inputs_are_neither_built_nor_pushed_again(image_kit):
    before = inspect(image_kit.name)["Id"]
    output = image_kit.make("build-container", "push-container")
    assert "Nothing to build" in output and "Nothing to push" in output
    assert inspect(image_kit.name)["Id"] == before


def test_an_added_package_costs_one_small_layer(image_kit, tmp_path):
    kit = Kit(tmp_path, **image_kit.settings)
    with (tmp_path / "requirements-extra.txt").open("a") as file:
        file.write("humanize==4.12.3\n")
    kit.make("build-container")
    try:
        before, after = inspect(image_kit.name), inspect(kit.name)
        assert kit.name != image_kit.name
        # The last two layers are the file and what it installs.
        assert after["RootFS"]["Layers"][:-2] == before["RootFS"]["Layers"][:-2]
        assert 0 < after["Size"] - before["Size"] < 2_000_000
        assert run_in(kit.name, "python", "-c", "import humanize; print(humanize.__version__)") == "4.12.3\n"
    finally:
        output_of("podman", "rmi", kit.name)


def test_an_added_package_cannot_replace_a_locked_one(image_kit, tmp_path):
    kit = Kit(tmp_path, **image_kit.settings)
    (tmp_path / "requirements-extra.txt").write_text("numpy<2\n")
    assert "conflict" in kit.make("build-container", fails=True)
    assert not (tmp_path / "image.sub").exists()


def test_a_jobs_user_can_train_in_the_sif(sif):
    apptainer = Path(shutil.which(os.environ.get("APPTAINER", "apptainer")))
    # Unpack and do not mount, since not every machine gives its users FUSE.
    command = (apptainer, "exec", "--unsquash", "--contain", sif, *BARE, "python", "-c", TRAIN_ONE_STEP)
    user = {"user": "nobody", "group": "nogroup", "extra_groups": []} if os.getuid() == 0 else {}
    env = {"PATH": f"{apptainer.parent}:/usr/bin:/bin"}
    assert output_of(*command, cwd="/", env=env, **user) == "trained\n"


def test_sif_is_made_once(sif, image_kit):
    made = sif.stat().st_mtime_ns
    assert f"image={sif.resolve()}" in image_kit.make("sif")
    assert sif.stat().st_mtime_ns == made
