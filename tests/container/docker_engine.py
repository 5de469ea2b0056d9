"""Debian's Docker engine as an ordinary program in a folder of its own. It leaves the machine's network alone.

While it runs, the pool's user `nobody` can do all that root can. So use it only on a machine that you can throw away.
"""

import json
import os
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tests.harness import wait_until

PACKAGES = ["docker.io", "containerd", "runc", "tini"]
CGROUP = "htctune"
CONTAINERD = """
version = 2
root = "{0}/containerd"
state = "{0}/containerd-state"
disabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]
[grpc]
address = "{0}/containerd.sock"
"""


@contextmanager
def running_engine(cache):
    """Yields the variables with which pool.sh gives its machines Docker."""
    tools = _unpack(cache / "docker")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=cache, ignore_cleanup_errors=True)))
        folder.chmod(0o755)
        stack.callback(_remove_empty_leftovers)
        variables = {"DOCKER": str(tools / "usr/bin/docker"), "DOCKER_HOST": f"unix://{folder}/docker.sock"}
        environment = os.environ | variables | {"PATH": f"{tools}/usr/bin:{tools}/usr/sbin:{os.environ['PATH']}"}
        (folder / "containerd.toml").write_text(CONTAINERD.format(folder))
        (folder / "daemon.json").write_text(json.dumps(_engine_settings(folder)))
        log = stack.enter_context((folder / "log").open("w"))

        def start(*command):
            daemon = stack.enter_context(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
            stack.callback(daemon.terminate)

        def answers():
            return not subprocess.run([variables["DOCKER"], "info"], env=environment, capture_output=True).returncode

        start("containerd", "--config", folder / "containerd.toml")
        wait_until((folder / "containerd.sock").exists, (folder / "log").read_text)
        start("dockerd", "--config-file", folder / "daemon.json")
        wait_until(answers, (folder / "log").read_text, pause=0.5)
        yield variables


def _unpack(tools):
    if not (tools / "usr/bin/docker").exists():
        with tempfile.TemporaryDirectory() as downloads:
            subprocess.run(["apt-get", "download", *PACKAGES], cwd=downloads, check=True)
            for package in Path(downloads).glob("*.deb"):
                subprocess.run(["dpkg", "-x", package, tools], check=True)
    return tools


def _engine_settings(folder):
    return {
        "hosts": [f"unix://{folder}/docker.sock"],
        "group": "nogroup",
        "containerd": f"{folder}/containerd.sock",
        "data-root": f"{folder}/data",
        "exec-root": f"{folder}/x",
        "pidfile": f"{folder}/dockerd.pid",
        "deprecated-key-path": f"{folder}/key.json",  # or it would write to /etc/docker
        "cgroup-parent": CGROUP,
        "bridge": "none",
        **dict.fromkeys(["iptables", "ip-forward", "ip-masq"], False),
    }


def _remove_empty_leftovers():
    cgroups = Path("/sys/fs/cgroup")
    run_folders = ["/run/containerd/s", "/run/containerd", "/run/docker/plugins", "/run/docker"]
    for folder in [cgroups / CGROUP, *cgroups.glob(f"*/{CGROUP}"), *map(Path, run_folders)]:
        with suppress(OSError):
            folder.rmdir()
