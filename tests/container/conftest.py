"""The real image, with torch's CPU build, in a registry on loopback. Needs podman and docker-registry.

The first run takes minutes. Later ones reuse podman's layers and the folder $CONTAINER_TEST_CACHE.
"""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from htctune.cli.kit import write_kit
from tests.image_kit import ROOT, Kit, need, serve_registry

# Not under pytest's folder or a home, which the user that runs a pool's jobs cannot enter.
CACHE = Path(os.environ.get("CONTAINER_TEST_CACHE", f"/var/tmp/htctune-container-{os.getuid()}"))
BASE_PORT = 25_030  # fixed, since the name of a .sif follows from that of its base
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


@pytest.fixture(scope="session")
def bare_sif():
    """An image with nothing but Python, and the settings that let its pip work on this machine."""
    need(apptainer := os.environ.get("APPTAINER", "apptainer"), "debootstrap")
    CACHE.mkdir(parents=True, exist_ok=True)
    root, path = CACHE / "bare", CACHE / "bare.sif"
    if not root.exists():
        options = ["--variant=minbase", "--include=python3-pip,python-is-python3"]
        subprocess.run(["debootstrap", *options, "bookworm", root], check=True)
    if not path.exists():
        for file in [*root.glob("usr/lib/python3*/EXTERNALLY-MANAGED"), *root.glob("var/cache/apt/archives/*.deb")]:
            file.unlink()
        pip_settings()
        shutil.copy(CACHE / "pip.conf", root / "etc")
        (root / "wheels").mkdir(exist_ok=True)
        if certificates := os.environ.get("PIP_CERT"):
            shutil.copy(certificates, root / "etc/pip-cert.pem")
        tools = {"PATH": f"{os.environ['PATH']}:{Path(shutil.which(apptainer)).parent}"}
        subprocess.run([apptainer, "build", path, root], check=True, env=os.environ | tools)
    return path


@pytest.fixture(scope="session")
def project_with_sif(bare_sif):
    """A user's project in which `htctune init` and `make sif` have run, with no Docker or podman."""
    folder, settings = CACHE / "project", pip_settings()
    for name in ("htctune", "submit"):  # the .sif stays, since it takes minutes
        shutil.rmtree(folder / name, ignore_errors=True)
    folder.mkdir(exist_ok=True)
    for name in ("train.py", "run.sh", "requirements.txt"):
        (folder / name).write_text("the user's own\n")
    (folder / ".kit.json").unlink(missing_ok=True)
    write_kit(folder)
    wheels = os.environ.get("PIP_FIND_LINKS")
    settings |= {"BUILD_FLAGS": f"--bind {wheels}:/wheels" if wheels else "", "ENGINE": "false"}
    command = ["make", "sif", *(f"{name}={value}" for name, value in settings.items())]
    if os.getuid() == 0:  # users have no root on an access point
        subprocess.run(["chown", "-R", "nobody", folder], check=True)
        command = ["setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups", "env", f"HOME={folder}", *command]
    with serve_registry(CACHE / "base-registry", port=BASE_PORT) as host:  # which stands in for Docker Hub
        push = f"tar -C bare -c . | podman import - {host}/python && podman push --tls-verify=false {host}/python"
        subprocess.run(["bash", "-eo", "pipefail", "-c", push], cwd=CACHE, check=True)
        subprocess.run([*command, f"BASE={host}/python"], cwd=folder, check=True)
    return folder
