"""scripts/image.sh and the anonymous-pull check, with tiny images and real registries on loopback."""

import json
import os
import re
import signal
import socket
import subprocess
import threading
import tomllib
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from htctune.cli.pool import registry
from htctune.cli.pool.registry import how_to_publish, visibility
from tests.image_kit import ROOT, Kit, free_port, need, serve_registry, write_program

# The last input stands in for the line that the real Dockerfile gets from torch.
TINY_DOCKERFILE = "FROM scratch\nCOPY requirements-extra.txt /etc/torch-build\n"
PASSWORD = "password-of-a-test-registry"
IMAGE_SUB = "built_image = docker://localhost/kit:abc\n"
SIF = "htctune-abc.sif"
# Writes its temporary and cache folders into the file that it is asked to build.
APPTAINER = 'echo "$TMPDIR" "$APPTAINER_TMPDIR" "$APPTAINER_CACHEDIR" >"$4"'


@pytest.fixture(scope="module")
def open_registry(tmp_path_factory):
    with serve_registry(tmp_path_factory.mktemp("registry")) as host:
        yield host


@pytest.fixture
def kit(tmp_path):
    need("make", "git")
    return Kit(tmp_path / "kit")


@pytest.fixture
def tiny(kit, tmp_path, open_registry):
    """A kit whose image is one file, with a podman store and a login file of its own."""
    need("podman")
    (kit.folder / "Dockerfile").write_text(TINY_DOCKERFILE)
    (kit.folder / "requirements-extra.txt").write_text("cpu\n")
    (tmp_path / "storage.conf").write_text(
        f'[storage]\ndriver = "vfs"\ngraphroot = "{tmp_path}/store"\nrunroot = "{tmp_path}/run"\n'
    )
    (tmp_path / "auth.json").write_text("{}")
    kit.env |= {
        "CONTAINERS_STORAGE_CONF": str(tmp_path / "storage.conf"),
        "REGISTRY_AUTH_FILE": str(tmp_path / "auth.json"),
    }
    if subprocess.run(["podman", "info"], env=kit.env, capture_output=True).returncode:
        pytest.skip("podman does not work for this user")
    kit.settings = {
        "ENGINE": "podman",
        "IMAGE": f"{open_registry}/{tmp_path.name.strip('_').replace('__', '_')}",
        "PUSH_FLAGS": "--tls-verify=false",
    }
    return kit


@pytest.fixture
def echo_engine(tmp_path):
    """Prints what it is asked to do, and fails: shows the build command and contacts no registry."""
    engine = tmp_path / "engine"
    engine.write_text('#!/bin/sh\necho "$@"\n[ "$1" = info ]\n')
    engine.chmod(0o755)
    return engine


@pytest.fixture
def log_in(kit, tmp_path):
    """Puts the kit, with an image recorded, on a machine of the given name."""

    def log_in(host, **variables):
        write_program(tmp_path / "bin/hostname", f"echo {host}")
        write_program(tmp_path / "bin/apptainer", APPTAINER)
        (kit.folder / "image.sub").write_text(IMAGE_SUB)
        kit.env |= {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}", "HOME": str(tmp_path / "home"), **variables}
        kit.settings = {"ENGINE": "false", "APPTAINER": "apptainer"}

    return log_in


def podman(kit, *arguments, **options):
    command = ["podman", *arguments]
    return subprocess.run(command, env=kit.env, check=True, capture_output=True, text=True, **options).stdout


def test_lock_pins_what_a_job_needs_and_leaves_cuda_to_torch():
    lines = (ROOT / "requirements.txt").read_text().splitlines()
    pins = {}
    for pin in (Requirement(line) for line in lines if not line.startswith("#")):
        (specifier,) = pin.specifier
        assert specifier.operator == "==" and "+" not in specifier.version
        assert not pin.extras, "pip refuses extras in a constraints file"
        assert not pin.name.startswith(("nvidia-", "cuda-", "triton"))
        pins[pin.name] = specifier.version
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for wanted in map(Requirement, project["dependencies"] + project["optional-dependencies"]["train"]):
        if wanted.name != "htcondor":
            assert pins.get(canonicalize_name(wanted.name), "0") in wanted.specifier, f"{wanted}: run make lock"
    assert f"ARG TORCH_VERSION={pins['torch']}\n" in (ROOT / "Dockerfile").read_text()


def test_unchanged_inputs_are_neither_built_nor_pushed_again(tiny):
    assert "STEP" in tiny.make("build-container")
    image = tiny.macros["built_image"]
    assert list(tiny.macros) == ["built_image"]
    assert visibility(image) == "absent"
    assert "Anyone can pull" in tiny.make("push-container")
    assert visibility(image) == "public"

    again = tiny.make("build-container", "push-container")
    assert "Nothing to build" in again and "Nothing to push" in again and "STEP" not in again

    # Another computer takes the published image, and does not make a second one with the same tag.
    identity = podman(tiny, "images", "--quiet")
    podman(tiny, "rmi", tiny.name)
    (tiny.folder / "image.sub").unlink()
    assert "STEP" not in tiny.make("build-container")
    assert podman(tiny, "images", "--quiet") == identity
    assert tiny.macros["built_image"] == image
    assert "with this IMAGE first" in tiny.make("push-container", IMAGE=f"{tiny.settings['IMAGE']}2", fails=True)


def test_tag_follows_the_inputs_and_nothing_else(kit, echo_engine):
    def name(**settings):
        output = kit.make("build-container", ENGINE=echo_engine, IMAGE="localhost/kit", fails=True, **settings)
        return re.search(r"--tag (localhost/kit:[0-9a-f]{12}) ", output)[1]

    names = []
    for changed in ("README.md", "train.py", "requirements.txt", "requirements-extra.txt", "Dockerfile"):
        with (kit.folder / changed).open("a") as file:
            file.write("# changed\n")
        names.append(name())
    assert names[0] == names[1]
    assert len({*names, name(TORCH_INDEX=""), name(TORCH_VERSION="2.11.0"), name(BASE="other")}) == 7


@pytest.mark.parametrize(
    ("torch_build", "expected"),
    [
        ("12.6 sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90", ["5.0", "9.0", "12.0"]),
        ("13.0 sm_100 sm_120 sm_75 sm_90a compute_120", ["7.5", "12.0", "13.0"]),
    ],
)
def test_image_sub_gives_the_gpus_of_the_torch_inside(tiny, torch_build, expected):
    (tiny.folder / "requirements-extra.txt").write_text(f"{torch_build}\n")
    tiny.make("build-container")
    names = ["image_min_capability", "image_max_capability", "image_min_cuda"]
    assert tiny.macros == {"built_image": f"docker://{tiny.name}", **dict(zip(names, expected, strict=True))}
    assert podman(tiny, "ps", "--all", "--quiet") == ""


def test_secrets_and_data_stay_out_of_the_build(tiny):
    (tiny.folder / ".env").write_text("HF_TOKEN=secret\n")
    (tiny.folder / "Dockerfile").write_text(TINY_DOCKERFILE + "COPY . /context/\n")
    tiny.make("build-container")
    container = podman(tiny, "create", tiny.name, "true").strip()
    podman(tiny, "cp", f"{container}:/context", tiny.folder / "context")
    context = {path.name for path in (tiny.folder / "context").iterdir()}
    assert context == {"requirements.txt", "requirements-extra.txt"}


def test_private_registry_asks_for_a_login_and_then_to_be_made_public(tiny, tmp_path):
    need("htpasswd")
    subprocess.run(["htpasswd", "-ciB", tmp_path / "users", "user"], input=PASSWORD.encode(), check=True)
    auth = {"htpasswd": {"realm": "test", "path": str(tmp_path / "users")}}
    with serve_registry(tmp_path / "private", auth=auth) as host:
        tiny.settings["IMAGE"] = f"{host}/Lab/Kit"
        output = tiny.make("build-container", "push-container", fails=True)
        assert "authentication required" in output and f"podman login {host}" in output
        assert tiny.name.startswith(f"{host}/lab/kit:")

        podman(tiny, "login", "--tls-verify=false", "-u", "user", "--password-stdin", host, input=PASSWORD)
        output = tiny.make("push-container", fails=True)
        assert "allow anonymous pulls of lab/kit" in output and PASSWORD not in output
        assert visibility(tiny.macros["built_image"]) == "private"
        assert "Nothing to push" in tiny.make("push-container", fails=True)


def test_ctrl_c_stops_the_build_and_records_nothing(tiny):
    with socket.create_server(("127.0.0.1", 0)) as silent:  # holds the build at a download
        silent.settimeout(30)
        with (tiny.folder / "Dockerfile").open("a") as file:
            file.write(f"ADD http://127.0.0.1:{silent.getsockname()[1]}/file /file\n")
        with tiny.start("build-container") as make, silent.accept()[0] as download:
            os.killpg(make.pid, signal.SIGINT)
            output = make.communicate(timeout=20)[0]
            download.settimeout(5)
            while download.recv(4096):  # ends once podman has gone
                pass
    assert make.returncode != 0 and "Stopped" in output
    assert not (tiny.folder / "image.sub").exists()


@pytest.mark.parametrize("remote", ["git@github.com:Some-Lab/Fork.git", "https://user:secret@github.com/Some-Lab/Fork"])
def test_default_name_comes_from_the_github_remote(kit, echo_engine, remote):
    subprocess.run(["git", "init", "-q"], cwd=kit.folder, check=True)
    subprocess.run(["git", "remote", "add", "origin", remote], cwd=kit.folder, check=True)
    output = kit.make("build-container", ENGINE=echo_engine, fails=True)
    assert "build --platform linux/amd64 --tag ghcr.io/some-lab/htctune:" in output
    assert "image.source=https://github.com/Some-Lab/Fork ." in output
    assert "secret" not in output


@pytest.mark.parametrize(
    ("target", "settings", "message"),
    [
        ("build-container", {}, "Add IMAGE=ghcr.io/"),
        ("build-container", {"IMAGE": "localhost/kit:latest"}, "with no tag"),
        ("build-container", {"IMAGE": "someone/kit"}, "must be a registry and a repository"),
        ("build-container", {"IMAGE": "localhost/kit"}, "no running Docker or podman"),
        ("build-container", {"TORCH_INDEX": "https://user:secret@localhost/whl"}, "holds a login"),
        ("push-container", {}, "Run 'make build-container' first"),
        ("sif", {"APPTAINER": "absent"}, "Found no apptainer"),
    ],
)
def test_mistakes_are_named(kit, target, settings, message):
    output = kit.make(target, ENGINE="false", fails=True, **settings)
    assert message in output and "secret" not in output


def test_a_failed_push_names_the_time_limit(kit, echo_engine):
    (kit.folder / "image.sub").write_text(IMAGE_SUB)
    output = kit.make("push-container", ENGINE=echo_engine, fails=True)
    assert "'make push-container' again" in output and "after 10 minutes" in output


def test_sif_on_a_laptop_stays_there_and_is_steered_to_osdf(kit, log_in, tmp_path):
    log_in("laptop", STAGING=str(tmp_path))
    assert "Found no apptainer" in kit.make("sif", APPTAINER="no-such-program", fails=True)
    output = kit.make("sif")
    assert "over 1 GB" in output and f"image=osdf:///chtc/staging/N/NETID/{SIF}" in output
    assert (kit.folder / SIF).exists() and not (tmp_path / "home").exists()
    assert "Nothing to convert" in kit.make("sif")


def test_sif_on_ospool_is_unpacked_under_home(kit, log_in, tmp_path):
    log_in("ap00.uw.osg-htc.org", TMPDIR="/tmp", APPTAINER_TMPDIR="/tmp")
    assert "pool=ospool image=osdf:///ospool/" in kit.make("sif")
    assert (kit.folder / SIF).read_text().split() == [f"{tmp_path}/home/tmp"] * 3
    assert list((tmp_path / "home/tmp").iterdir()) == []


@pytest.mark.parametrize(
    ("host", "pool"), [("ap2002.chtc.wisc.edu", ""), ("ap2002.chtc.wisc.edu", "ospool"), ("submit.example", "chtc")]
)
def test_sif_is_not_built_on_a_chtc_access_point(kit, log_in, tmp_path, host, pool):
    log_in(host, HTCTUNE_POOL=pool)
    write_program(tmp_path / "bin/condor_submit", "exit 1")
    assert "condor_submit -i scripts/build-sif.sub" in kit.make("sif", fails=True)
    assert list(kit.folder.glob("*.sif")) == []


@pytest.mark.parametrize("host", ["ap2002.chtc.wisc.edu", "ap00.uw.osg-htc.org"])
def test_no_docker_build_on_an_access_point(kit, log_in, host):
    log_in(host)
    assert "Use your own computer" in kit.make("build-container", IMAGE="localhost/kit", fails=True)


def test_sif_in_a_chtc_home_moves_to_staging(kit, log_in, tmp_path):
    staging = tmp_path / "staging"
    log_in("ap2002.chtc.wisc.edu", STAGING=str(staging))
    (kit.folder / SIF).write_text("image")
    assert "ask CHTC for it" in kit.make("sif")
    staging.mkdir()
    for _ in range(2):
        assert f"train.sub image=osdf:///chtc{staging}/{SIF}" in kit.make("sif")
        assert list(staging.iterdir()) == [staging / SIF] and not (kit.folder / SIF).exists()


def test_without_docker_the_sif_is_built_from_the_dockerfile(kit, log_in, tmp_path):
    log_in("laptop")
    (kit.folder / "image.sub").unlink()
    write_program(tmp_path / "bin/apptainer", 'if [ "$1" = build ]; then cp "$5" "$4"; else echo 13.0 sm_75 sm_120; fi')
    kit.make("sif", TORCH_INDEX="")
    (sif,) = kit.folder.glob("*.sif")
    assert (kit.macros["built_image"], kit.macros["image_min_capability"]) == (str(sif), "7.5")
    header, _, steps = sif.read_text().partition("%post\n")
    assert "From: python:3.11-slim-bookworm" in header and "requirements-extra.txt /etc/" in header
    assert steps.count("|| exit 1") == (ROOT / "Dockerfile").read_text().count("\nRUN ")
    subprocess.run(["sh", "-n"], input=steps, text=True, check=True)
    assert "Nothing to convert or build" in kit.make("sif", TORCH_INDEX="")


@pytest.mark.parametrize("has_staging", [True, False], ids=["staging", "no staging"])
def test_the_build_job_delivers_the_sif(pool, desk, has_staging):
    """A batch job runs the line that a user types in the interactive one."""
    Kit(desk.folder)
    (desk.folder / "image.sub").write_text(IMAGE_SUB)
    write_program(desk.folder / "bin/hostname", "echo build4000.chtc.wisc.edu")
    write_program(desk.folder / "bin/apptainer", APPTAINER)
    write_program(desk.folder / "typed", f"PATH={desk.folder}/bin:/usr/bin:/bin ENGINE=false bash scripts/image.sh sif")
    submit = ["env", f"STAGING={pool.staging if has_staging else ''}", "condor_submit", "scripts/build-sif.sub"]

    job = desk.run(*submit, "-i", "-dry-run", "-", code=None)  # fails once it finds no job to log in to
    assert "IsBuildJob=true" in job and "InteractiveJob=true" in job

    lines = ["executable=typed", "request_cpus=1", "request_memory=100MB", "request_disk=100MB"]
    desk.run(*submit, *(word for line in lines for word in ("-append", line)))
    desk.wait_for("build-sif", "Job terminated.")
    assert "return value 0" in desk.log("build-sif")
    assert (desk.folder / SIF).exists() != has_staging
    if has_staging:
        (pool.staging / SIF).unlink()


@pytest.fixture
def token_registry():
    """Answers as GHCR does: everything needs a token, which strangers get for public repositories only."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            if self.headers["Authorization"] == "Bearer granted":
                self.send_response(200 if self.path == "/v2/lab/open/manifests/v1" else 404)
            else:
                self.send_response(401)
                self.send_header("WWW-Authenticate", f'Bearer realm="{server.realm}",service="test"')
            self.end_headers()

        def do_GET(self):
            query = parse_qs(urlsplit(self.path).query)
            public = query == {"service": ["test"], "scope": ["repository:lab/open:pull"]}
            self.send_response(200 if public else 403)
            self.end_headers()
            self.wfile.write(json.dumps({"token": "granted"} if public else {}).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.realm = f"http://127.0.0.1:{server.server_port}/token"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "expected"), [("lab/open:v1", "public"), ("lab/open:v2", "absent"), ("lab/closed:v1", "private")]
)
def test_visibility_with_anonymous_tokens(token_registry, name, expected):
    assert visibility(f"docker://127.0.0.1:{token_registry.server_port}/{name}") == expected


def test_token_service_must_be_a_web_address(token_registry):
    token_registry.realm = "not a URL"
    assert visibility(f"docker://127.0.0.1:{token_registry.server_port}/lab/open:v1") == "unreachable"


def test_no_verdict_without_an_answer(monkeypatch):
    monkeypatch.setattr(registry, "TIMEOUT_SECONDS", 0.1)
    assert visibility(f"docker://127.0.0.1:{free_port()}/kit:v1") == "unreachable"
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert visibility(f"docker://127.0.0.1:{silent.getsockname()[1]}/kit:v1") == "unreachable"
    assert visibility("kit.sif") == "unreachable"


def test_steps_for_ghcr_name_the_package_and_both_causes():
    steps = how_to_publish("docker://ghcr.io/some-lab/htctune:abc")
    assert "https://github.com/some-lab?tab=packages and choose htctune." in steps
    assert "Change visibility" in steps and "never pushed" in steps
