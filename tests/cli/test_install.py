"""scripts/install-command.sh, in a new home folder, on a machine whose only Python may be 3.9."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.image_kit import ROOT, free_port, write_program

SCRIPT = ROOT / "scripts/install-command.sh"
TOOLS = ("bash", "dirname", "git", "grep", "ln", "mkdir", "nice", "rm", "touch", "uname")


class Inventory:
    """An empty home folder, and a PATH with basic tools and one Python."""

    def __init__(self, root, python):
        self.home, self.tools = root / "my home", root / "tools"
        self.folder = self.home / ".local/share/htctune"
        self.command = self.home / ".local/bin/htctune"
        self.tools.mkdir()
        for tool in TOOLS:
            (self.tools / tool).symlink_to(shutil.which(tool))
        if python:
            (self.tools / "python3").symlink_to(python)
        self.env = os.environ | {"HOME": str(self.home), "PATH": str(self.tools), "CONDOR_CONFIG": os.devnull}
        self.env.pop("XDG_DATA_HOME", None)

    def start(self, *command, cwd=None):
        return subprocess.Popen(
            command,
            cwd=cwd,
            env=self.env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            process_group=0,
        )

    def run(self, *command, cwd=None, code=0):
        with self.start(*command, cwd=cwd) as process:
            output = process.communicate()[0]
        assert process.returncode == code, output
        return output

    def stop_install_at(self, words):
        with self.start(SCRIPT) as process:
            output = ""
            while words not in output:
                line = process.stdout.readline()
                assert line, output
                output += line
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(timeout=1)
            os.killpg(process.pid, signal.SIGINT)
            assert "Run it again" in process.stdout.read()
        assert process.returncode == 130

    def set_condor_version(self, version):
        write_program(self.tools / "condor_version", f"echo '$CondorVersion: {version} 2025-01-01 BuildID: 1 $'")

    def installed(self, package):
        found = self.folder.glob(f"venv/lib/*/site-packages/{package}-*.dist-info")
        return "".join(path.stem.removeprefix(f"{package}-") for path in found)


@pytest.fixture(scope="module")
def old_python():
    for python in (shutil.which("python3.9"), *Path.home().glob(".pyenv/versions/3.9*/bin/python3")):
        # A pyenv shim is on PATH even where it does not work.
        if python and subprocess.run([python, "-c", "import ensurepip"], capture_output=True).returncode == 0:
            return subprocess.check_output([python, "-c", "import sys; print(sys.executable)"], text=True).strip()
    pytest.skip("needs Python 3.9")


@pytest.mark.skipif(sys.platform != "linux", reason="HTCondor's bindings exist only for Linux")
def test_install_on_python_3_9_after_ctrl_c_and_upgrade(tmp_path, old_python, bert):
    """Downloads Python and the libraries."""
    inventory = Inventory(tmp_path, old_python)
    inventory.set_condor_version("23.9.6")
    inventory.stop_install_at("conda-forge")
    inventory.stop_install_at("Installing htctune")
    assert not inventory.command.is_symlink()

    output = inventory.run(SCRIPT)
    assert "conda-forge" not in output and "Making an environment" in output and "export PATH=" in output
    assert inventory.installed("htcondor").startswith("24.0.") and not inventory.installed("torch")
    assert f"transformers=={inventory.installed('transformers')}\n" in (ROOT / "requirements.txt").read_text()
    assert not (inventory.folder / "tmp").exists() and not (inventory.home / ".cache").exists()

    kit = inventory.home / "kit"
    inventory.run(inventory.command, "init", kit)
    (kit / "image.sif").touch()
    shutil.copytree(bert, kit / "data/model")
    inventory.run(inventory.command, "check", "image=image.sif", "--model_name_or_path", "data/model", cwd=kit)

    # The pool is upgraded, and the user has followed the advice about PATH.
    inventory.set_condor_version("25.0.1")
    inventory.env["PATH"] += f":{inventory.command.parent}"
    output = inventory.run(kit / "scripts/install-command.sh")
    assert "Making an environment" not in output and "export PATH=" not in output
    assert inventory.installed("htcondor").startswith("25.0.")


def test_a_new_python_on_path_is_used_and_a_failed_install_links_nothing(tmp_path):
    inventory = Inventory(tmp_path, Path(sys.executable).resolve())
    inventory.env["PIP_NO_INDEX"] = "1"
    output = inventory.run(SCRIPT, code=2)
    assert f"Making an environment with {inventory.tools}/python3" in output and "run this again" in output
    assert not (inventory.folder / "python").exists() and not inventory.command.is_symlink()


def test_mistakes_are_named(tmp_path):
    inventory = Inventory(tmp_path, python=None)
    assert "Usage" in inventory.run(SCRIPT, "--help", code=2)
    assert "This needs a python3" in inventory.run(SCRIPT, code=2)


def test_the_pull_check_runs_on_python_3_9(old_python):
    """scripts/image.sh runs it with the machine's own python3."""
    command = [old_python, "-I", ROOT / "htctune/cli/pool/registry.py", f"docker://127.0.0.1:{free_port()}/kit:v1"]
    assert "gave no answer" in subprocess.run(command, capture_output=True, text=True).stderr
