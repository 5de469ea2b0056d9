"""The real image, with torch's CPU build, in a registry on loopback. Needs podman and docker-registry.

The first run takes minutes. Later ones reuse podman's layers and the folder $CONTAINER_TEST_CACHE.
"""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.image_kit import ROOT, Kit, need, serve_registry

# Not under pytest's folder or a home, which the user that runs a pool's jobs cannot enter.
CACHE = Path(os.environ.get("CONTAINER_TEST_CACHE", f"/var/tmp/htctune-container-{os.getuid()}"))
LOCAL_BASE = "localhost/htctune-test-base:bookworm"


def base_image():
    """$BASE; else one made from Debian's packages, which needs no registry; else the Dockerfile's."""
    if "BASE" in os.environ or os.getuid() != 0 or not shutil.which("debootstrap"):
        return os.environ.get("BASE", "")
    if subprocess.run(["podman", "image", "exists", LOCAL_BASE]).returncode:
        script = f"""
            debootstrap --variant=minbase --include=python3-pip,python-is-python3 bookworm root
            rm root/usr/lib/python3*/EXTERNALLY-MANAGED
            rm -rf root/var/cache/apt/archives/*.deb root/var/cache/apt/*.bin root/var/lib/apt/lists/*
            tar -C root -c . | podman import - {LOCAL_BASE}
        """
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            subprocess.run(["bash", "-eo", "pipefail", "-c", script], cwd=folder, check=True)
    return LOCAL_BASE


def pip_settings():
    """Lend the build this machine's certificates and wheels as mounts, which stay out of the image."""
    lock = (ROOT / "requirements.txt").read_text().splitlines()
    torch = next(line.removeprefix("torch==") for line in lock if line.startswith("torch==")) + "+cpu"
    index = "https://download.pytorch.org/whl/cpu"
    mounts, config = [f"{CACHE}/pip.conf:/etc/pip.conf"], ["[global]", "timeout = 180"]
    if certificates := os.environ.get("PIP_CERT"):
        mounts.append(f"{certificates}:/etc/pip-cert.pem")
        config.append("cert = /etc/pip-cert.pem")
    if (wheels := os.environ.get("PIP_FIND_LINKS")) and any(Path(wheels).glob(f"torch-{torch}-*.whl")):
        mounts.append(f"{wheels}:/wheels")
        config.append("find-links = /wheels")
        index = ""
    (CACHE / "pip.conf").write_text("\n".join(config) + "\n")
    flags = "--isolation chroot " + " ".join(f"-v {mount}:ro" for mount in mounts)
    return {"TORCH_VERSION": torch, "TORCH_INDEX": index, "BUILD_FLAGS": flags}


@pytest.fixture(scope="session")
def image_kit():
    """A copy of the kit in which `make build-container push-container` has run."""
    need("make", "podman")
    CACHE.mkdir(parents=True, exist_ok=True)
    CACHE.chmod(0o755)
    with serve_registry(CACHE / "registry") as host:
        settings = {"ENGINE": "podman", "IMAGE": f"{host}/htctune", "PUSH_FLAGS": "--tls-verify=false"}
        kit = Kit(CACHE / "kit", BASE=base_image(), **settings, **pip_settings())
        kit.folder.chmod(0o755)
        kit.make("build-container", "push-container")
        yield kit
        # The port changes with each run, so keep the layers under a name that does not.
        subprocess.run(["podman", "tag", kit.name, "localhost/htctune-test:cpu"], check=True)
        subprocess.run(["podman", "untag", kit.name, kit.name], check=True)


@pytest.fixture(scope="session")
def image(image_kit):
    """The image's `docker://127.0.0.1:PORT/...` name."""
    return image_kit.macros["built_image"]


@pytest.fixture(scope="session")
def sif(image_kit):
    """The path of the same image as a .sif file, which any user can read."""
    need(os.environ.get("APPTAINER", "apptainer"))
    image_kit.make("sif")
    path = image_kit.folder / f"htctune-{image_kit.name.rpartition(':')[2]}.sif"
    for older in set(image_kit.folder.glob("*.sif")) - {path}:
        older.unlink()
    return path
