"""Fetches the packages that a job lacks, as wheels for its slot. job/wheels.py unpacks them there."""

import itertools
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import xxhash
from packaging.requirements import Requirement

from htctune.cli.places import KIT, kit_file
from htctune.cli.submit.request import Request
from htctune.errors import UserError
from htctune.job.wheels import canonical
from htctune.log import log
from htctune.storage.archive import fingerprint

EXTRA = Path("requirements-extra.txt")
NEEDS = ("xxhash", "python-dotenv")  # of htctune.start
PYTHONS = ("3.11", "3.12", "3.13", "3.14")  # the first is that of the kit's image
GLIBC = 28  # which any image from 2019 on has
IN_IMAGE = "+image"  # ends the version of a placeholder for what the slot has
ASK = (
    "import sys, json, importlib.metadata as m; "
    "print(json.dumps(['%d.%d' % sys.version_info[:2], {each.name: each.version for each in m.distributions()}, "
    "m.packages_distributions()]))"
)


@dataclass
class Slot:
    python: str  # its version
    packages: dict[str, str]  # with their versions
    is_known: bool = True  # or it is the user's own image
    providers: dict[str, list[str]] = field(default_factory=dict, repr=False)  # the packages of each module


def built_image() -> str:
    text = Path("image.sub").read_text() if Path("image.sub").is_file() else ""
    found = re.search(r"^built_image\s*=\s*(\S+)", text, re.MULTILINE)
    return found[1] if found else ""


def slot_of(request: Request, is_local: bool = False) -> Slot:
    image, python = request.macros.get("image", ""), request.macros.get("python", sys.executable * is_local)
    if python and (is_local or not image):
        return _ask(python)
    version = request.macros.get("image_python", PYTHONS[0])
    if not re.fullmatch(r"3\.\d\d", version):
        raise UserError("image_python= must be the version of the image's Python, such as 3.12.")
    locked = _locked(version)
    is_ours = image in ("", built_image()) or re.search(r"[:-][0-9a-f]{12}(\.sif)?$", image) or request.takes_a_recipe
    if is_ours and locked:
        return Slot(version, locked)
    return Slot(version, {name: locked[name] for name in locked.keys() & {"torch"}}, is_known=False)


def requirements(request: Request) -> list[str]:
    """Returns the lines of requirements-extra.txt that are to travel."""
    if request.macros.get("sends_packages") == "false" or request.is_set("selftest") or not EXTRA.is_file():
        return []
    try:
        lines = [re.sub(r"(^|\s)#.*", "", line).strip() for line in EXTRA.read_text("utf-8-sig").splitlines()]
    except UnicodeError:
        raise UserError(f"{EXTRA} is not UTF-8 text. Save it again as UTF-8.") from None
    for line in filter(None, lines):
        if line.startswith(("-e", "-r", "-c", "--edit", "--req", ".", "/")) and not line.endswith(".whl"):
            raise UserError(
                f"{EXTRA}: {line!r} could change unnoticed. List packages by name, URL or wheel. "
                "Your own modules travel anyway, if the script imports them."
            )
    return list(filter(None, lines))


def wheels_for(request: Request, is_local: bool = False) -> list[Path]:
    """Returns the wheels to send. They are fetched once, and then kept in the user's cache."""
    lines = requirements(request)
    if not (lines or ("image" in request.macros and not is_local)):
        return []
    slot = slot_of(request, is_local)
    files = fingerprint(Path(line) for line in lines if line.endswith(".whl") and Path(line).is_file())
    wheels = _cached([lines, files, slot, is_local], lambda to: _resolve(lines, slot, is_local, to)) if lines else []
    if not slot.is_known:
        try:
            wheels += _cached([NEEDS, PYTHONS], _fetch_needs)
        except UserError as error:
            log.warning(f"Warning: The job will fail unless its image has {' and '.join(NEEDS)}. {error}")
    return wheels


def names_in(lines: list[str]) -> list[str]:
    return [canonical(found[0]) for line in lines if (found := re.match(r"\w[\w.-]*", line))]


@cache
def _ask(python: str) -> Slot:
    try:
        version, packages, providers = json.loads(subprocess.check_output([python, "-I", "-c", ASK]))
    except (OSError, ValueError, subprocess.CalledProcessError):
        raise UserError(f"python={python} does not say which packages it has. Is it a Python 3.11 or newer?") from None
    return Slot(version, {canonical(name): number for name, number in sorted(packages.items())}, providers=providers)


def _locked(python: str) -> dict[str, str]:
    lock = kit_file("requirements.txt") if kit_file("requirements.txt").is_file() else KIT / "requirements.txt"
    slot = {"python_full_version": f"{python}.0", "sys_platform": "linux", "platform_machine": "x86_64"}
    lines = lock.read_text().splitlines() if lock.is_file() else []
    pins = [Requirement(line) for line in lines if line[:1].isalnum()]
    pins = [pin for pin in pins if not pin.marker or pin.marker.evaluate(slot)]
    return {canonical(pin.name): str(pin.specifier).lstrip("=") for pin in pins}


def _cached(inputs: object, fill: Callable[[Path], None]) -> list[Path]:
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "htctune/wheels")
    folder = root / xxhash.xxh64_hexdigest(repr(inputs).encode())
    if not folder.is_dir():
        root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=root) as drafts:
            (draft := Path(drafts, "wheels")).mkdir()
            fill(draft)
            with suppress(OSError):  # another command has come first
                draft.rename(folder)
    return sorted(wheel for wheel in folder.glob("*.whl") if IN_IMAGE not in wheel.name)


def _fetch_needs(folder: Path) -> None:
    for python in PYTHONS:
        if output := _pip("download", "--dest", folder, "--no-deps", *_for_linux(python), *NEEDS):
            raise UserError(f"pip could not fetch them: {output.splitlines()[-1]}")


def _resolve(lines: list[str], slot: Slot, is_local: bool, folder: Path) -> None:
    """Has pip choose the versions. What the slot has is offered as empty placeholders, so that none is fetched."""
    log.warning(f"Fetching the packages of {EXTRA}.")
    offered, wanted, pinned = (folder.with_name(name) for name in ("offered", "wanted.txt", "pinned.txt"))
    offered.mkdir()
    wanted.write_text("\n".join(lines))
    pinned.write_text("\n".join(_placeholder(*package, offered) for package in slot.packages.items()))
    target = ["--only-binary", ":all:"] if is_local else _for_linux(slot.python)
    own = {name: line for line in lines for name in names_in([line])}
    tried: set[str] = set()
    while True:
        for wheel in folder.iterdir():
            wheel.unlink()
        if output := _pip("download", "--dest", folder, "--find-links", offered, "-r", wanted, "-c", pinned, *target):
            lacking = set(re.findall(r"No matching distribution found for (.+)", output)) - tried
            if not lacking:
                raise _refusal(output)
        else:  # pip goes back to the last release that has a wheel, however old that is
            chosen = [wheel.name.split("-")[:2] for wheel in folder.glob("*.whl") if IN_IMAGE not in wheel.name]
            chosen = [each for each in chosen if own.get(canonical(each[0]), each[0]) not in tried]
            with ThreadPoolExecutor(8) as threads:
                older = itertools.compress(chosen, threads.map(lambda each: _has_newer(*each), chosen))
                lacking = {own.get(canonical(name), name) for name, _ in older}
            if not lacking:
                return
        tried |= lacking
        for requirement in sorted(lacking):
            _build_from_source(requirement, offered)


def _has_newer(name: str, version: str) -> bool:
    command = [sys.executable, "-m", "pip", "index", "versions", name, "--disable-pip-version-check", "--no-input"]
    newest = re.match(r"\S+ \((.+)\)", subprocess.run(command, capture_output=True, text=True).stdout)
    return bool(newest and newest[1] != version)


def _build_from_source(requirement: str, offered: Path) -> None:
    """Some releases have no wheel. One that is plain Python is the same on every machine, and can be built here."""
    with tempfile.TemporaryDirectory(dir=offered.parent) as built:
        _pip("wheel", "--no-deps", "--use-pep517", "--wheel-dir", built, requirement)
        for wheel in Path(built).glob("*-none-any.whl"):
            shutil.move(wheel, offered / wheel.name)


def _refusal(output: str) -> UserError:
    if causes := re.search(r"The conflict is caused by:(.*?)\n\n", output, re.DOTALL):
        said = causes[1].replace("The user requested (constraint)", "The slot has").replace(IN_IMAGE, "")
        return UserError(
            f"The packages of {EXTRA} conflict with each other, or would replace one that the slot has, such as torch:"
            f"{said}\nName a version that fits."
        )
    if invalid := re.search(r"Invalid requirement: ('[^']*')", output):
        return UserError(f"{EXTRA}: {invalid[1]} is no requirement. Write a name, or such as name==1.2.")
    errors = [line.removeprefix("ERROR: ")[:300] for line in output.splitlines() if line.startswith("ERROR")]
    return UserError(
        f"pip could not fetch the packages of {EXTRA}: {(errors or output.splitlines())[-1]}\nIf the name is right, "
        "it may need a compiler. Then build it into the image, and submit with sends_packages=false."
    )


def _placeholder(name: str, version: str, folder: Path) -> str:
    """Writes a wheel without content, and returns the line that makes pip choose it."""
    version = version.partition("+")[0] + IN_IMAGE
    stem = f"{name.replace('-', '_')}-{version}"
    with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{stem}.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\n")
    return f"{name}=={version}"


def _for_linux(python: str) -> list[str]:
    platforms = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(GLIBC, 4, -1))]
    return ["--only-binary=:all:", f"--python-version={python}", *(f"--platform={each}_x86_64" for each in platforms)]


def _pip(*words: str | Path) -> str:
    """Returns pip's output if it has failed, without the login that an index's URL may hold."""
    command = [sys.executable, "-m", "pip", *map(str, words), "--disable-pip-version-check", "--no-input"]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return re.sub(r"(?<=://)[^/@\s]+@", "", done.stdout) if done.returncode else ""
