"""What the quick and the slow image tests share: a copy of the kit, and a registry on loopback."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
FILES = (
    "Dockerfile",
    "requirements.txt",
    "requirements-extra.txt",
    "scripts/build-sif.sub",
    "scripts/image.mk",
    "scripts/image.sh",
    "htctune/cli/pool/registry.py",
)
SETTINGS = (
    "IMAGE",
    "ENGINE",
    "BASE",
    "TORCH_VERSION",
    "TORCH_INDEX",
    "BUILD_FLAGS",
    "PUSH_FLAGS",
    "MAKEFLAGS",
    "_CONDOR_SCRATCH_DIR",
)


class Kit:
    """The image's files in a folder of their own, so that no test writes image.sub into the checkout."""

    def __init__(self, folder, **settings):
        self.folder, self.settings = folder, settings
        self.env = {name: value for name, value in os.environ.items() if name not in SETTINGS}
        for name in FILES:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)

    def start(self, *targets, **settings):
        variables = [f"{name}={value}" for name, value in (self.settings | settings).items()]
        return subprocess.Popen(
            ["make", "-f", "scripts/image.mk", *targets, *variables],
            cwd=self.folder,
            env=self.env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            process_group=0,
        )

    def make(self, *targets, fails=False, **settings):
        with self.start(*targets, **settings) as process:
            output = process.communicate()[0]
        assert (process.returncode != 0) == fails, output
        return output

    @property
    def macros(self):
        return dict(line.split(" = ") for line in (self.folder / "image.sub").read_text().splitlines())

    @property
    def name(self):
        return self.macros["built_image"].removeprefix("docker://")


def need(*tools):
    for tool in tools:
        if not shutil.which(tool):
            pytest.skip(f"needs {tool}")


def write_program(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def serve_registry(folder, port=None, **config):
    """Run docker-registry on the images in `folder`, and yield its HOST:PORT."""
    need("docker-registry")
    port = port or free_port()
    folder.mkdir(exist_ok=True)
    config |= {
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": str(folder)}},
        "http": {"addr": f"127.0.0.1:{port}"},
    }
    (folder / "config.yml").write_text(json.dumps(config))
    with (folder / "log").open("w") as log:
        server = subprocess.Popen(["docker-registry", "serve", folder / "config.yml"], stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 30
        while True:
            with contextlib.suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
                break
            assert server.poll() is None and time.monotonic() < deadline, (folder / "log").read_text()
            time.sleep(0.05)
        yield f"127.0.0.1:{port}"
    finally:
        server.terminate()
        server.wait()
