"""Freezes the code and the settings, and hands the runs to HTCondor or to this machine."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import xxhash
import yaml

from htctune.cli.kit import source_files
from htctune.cli.places import PACKAGE, kit_file
from htctune.cli.pool import condor
from htctune.cli.submit import packages
from htctune.cli.submit.recall import remember
from htctune.cli.submit.request import Request
from htctune.errors import UserError
from htctune.job.user_modules import helpers_of
from htctune.job.wheels import NAMED
from htctune.log import printable
from htctune.storage.archive import fingerprint
from htctune.storage.store import run_folder

WHEELS = ".wheels"
SHOWN = ["executable", "arguments", "environment", "container_image", "transfer_input_files", "request_gpus"]
SHOWN += ["gpus_minimum_memory", "request_cpus", "request_memory", "request_disk", "output"]


class Frozen:
    """A copy of the code under a name that follows from its content, with one recipe for each run.

    Settings travel in those recipes, so no value passes through the quoting rules of a submit file.
    """

    def __init__(self, requests: list[Request], kit: Path = Path(), is_local: bool = False) -> None:
        """`kit` may be a frozen copy itself."""
        self.requests = requests
        self.script = requests[0].script
        if not (self.script.is_file() and kit_file("run.sh", kit).is_file() and (kit / "htctune").is_dir()):
            raise UserError(f"This folder lacks {self.script}, run.sh or htctune/. Write the kit here: htctune init")
        package = source_files(kit / "htctune", leave_out=("access", "cli"))
        self.files = {str(path.relative_to(kit)): path.read_bytes() for path in package}
        self.files |= {"run.sh": kit_file("run.sh", kit).read_bytes(), self.script.name: self.script.read_bytes()}
        self.helpers = helpers_of(self.script)
        for helper in self.helpers:
            self.files |= {str(path.relative_to(helper.parent)): path.read_bytes() for path in files_of_helper(helper)}
        if requests[0].takes_a_recipe and not requests[0].is_set("selftest"):
            self.files |= {f"{request.run}.yaml": yaml.safe_dump(request.values).encode() for request in requests}
        is_copy = kit != Path()
        self.wheels = sorted(kit.glob(f"{WHEELS}/*.whl")) if is_copy else packages.wheels_for(requests[0], is_local)
        if self.wheels:
            named = "\n".join(packages.names_in(packages.requirements(requests[0])))
            self.files[f"{WHEELS}/{NAMED}"] = (kit / WHEELS / NAMED).read_bytes() if is_copy else named.encode()
        content = repr([self.files, fingerprint(self.wheels)])
        self.folder = Path(".frozen", xxhash.xxh64_hexdigest(content.encode())[:12])

    def write(self) -> None:
        self.folder.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.folder.parent) as drafts:
            for name, content in self.files.items():
                (path := Path(drafts, "code", name)).parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
            for wheel in self.wheels:
                shutil.copyfile(wheel, Path(drafts, "code", WHEELS, wheel.name))
            for program in Path(drafts).rglob("run.sh"):
                program.chmod(0o755)
            with suppress(OSError):  # the same content is there already
                Path(drafts, "code").rename(self.folder)

    def macros(self, index: int = 0) -> dict[str, str]:
        """Returns the macros of one run. Only args= differs between the runs."""
        request = self.requests[index]
        macros = request.macros | {"code": str(self.folder), "script": str(self.folder / self.script.name)}
        copies = [*(helper.name for helper in self.helpers), *[WHEELS] * bool(self.wheels)]
        named = [name for each in self.requests for name in each.named_inputs]
        if copies or named:
            inputs = [*request.inputs, *named, *(str(self.folder / name) for name in copies)]
            macros["inputs"] = ",".join(dict.fromkeys(inputs))
        if request.is_set("selftest"):
            return macros
        if not request.takes_a_recipe:
            return macros | {"args": condor.quote_arguments(request.script_flags)}
        return macros | {"recipe": f"{self.folder}/{condor.EACH_RUN}.yaml"}


def files_of_helper(helper: Path) -> Iterable[Path]:
    """A folder without __init__.py may hold data too, of which only what the flags name is sent."""
    is_plain_folder = helper.is_dir() and not (helper / "__init__.py").exists()
    return sorted(helper.rglob("*.py")) if is_plain_folder else source_files(helper)


def submit(requests: list[Request]) -> int:
    frozen = Frozen(requests)
    frozen.write()
    for request in requests:
        run_folder(request.run).mkdir(parents=True, exist_ok=True)

    def before_queue() -> None:
        for request in requests:
            remember(request)
            _get_files_ready(request)

    own_flags = [request.script_flags for request in requests] if not requests[0].takes_a_recipe else []
    return condor.submit(frozen.macros(), [request.run for request in requests], before_queue, own_flags)


def _get_files_ready(request: Request) -> None:
    """Runs before-queue.sh for one run, as train.sub does."""
    switches = [f"--{name}" for name in ("start_over", "merge_lora") if request.is_on(name)]
    words = [request.run, "recipe=", f"staging={request.staging}", f"args={' '.join(switches)}"]
    script = PACKAGE / "access/before-queue.sh"
    for line in subprocess.check_output(["/bin/sh", script, *words], text=True).splitlines():
        kind, _, message = line.partition(" : ")
        if kind == "error":
            raise UserError(message)
        print(message)


def dry_run(requests: list[Request]) -> str:
    frozen, run = Frozen(requests), requests[0].run
    description = condor.describe(frozen.macros() | {"run": run}, look_only=True)
    lines = [f"{name} = {description.expand(name)}" for name in SHOWN if name in description]
    for name in (f"{request.run}.yaml" for request in requests):
        if name in frozen.files:
            lines += ["", f"# {frozen.folder / name}", frozen.files[name].decode().rstrip()]
    if requests[1:] and not requests[0].takes_a_recipe:
        lines += ["", *(printable(shlex.join([request.run, *request.script_flags])) for request in requests)]
    return "\n".join(lines)


def run_here(request: Request) -> NoReturn:
    if request.sends_model_to_url:
        raise UserError("model_to= needs a pool. With --local, the model goes to results/RUN/model.")
    frozen = Frozen([request], is_local=True)
    frozen.write()
    remember(request)
    flags = ["--config", f"{frozen.folder}/{request.run}.yaml"] if request.takes_a_recipe else request.script_flags
    variables = dict(word.partition("=")[::2] for word in shlex.split(request.macros.get("variables", "")))
    environment = os.environ | variables
    environment |= {
        "STAGING_DIR": request.staging,
        "HTCTUNE_SCRIPT": str(frozen.folder / frozen.script.name),
        "HTCTUNE_PYTHON": request.macros.get("python", sys.executable),
    }
    sys.stdout.flush()
    program = str(frozen.folder / "run.sh")
    os.execve(program, [program, request.run, *flags, *["--use_wandb"] * request.is_set("wandb")], environment)
