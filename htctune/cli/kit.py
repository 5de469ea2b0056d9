"""Writes the kit into a user's project, and brings it up to date."""

import difflib
import json
import shutil
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import xxhash

from htctune.cli.check.imports import ADVICE, broken_imports
from htctune.cli.places import ASIDE, KIT, PACKAGE
from htctune.errors import NO_ROOM, UserError
from htctune.storage.replacing import REPLACED, Replacer, drafting, write_whole

OF_A_JOB = ("train.sub", "run.sh", "train.py", "predict.py", "submit", "requirements-extra.txt", ".env.example")
MOVABLE = ("train.sub", "run.sh", "train.py", "predict.py")  # to ASIDE, if the project has taken the name
OF_THE_IMAGE = ("Dockerfile", "requirements.txt", "scripts/image.sh", "scripts/image.mk", "scripts/build-sif.sub")
TO_START_WITH = ("data", "recipes", "examples")  # only for an empty folder
IGNORED = ".env .frozen/ .packs/ .cache/ .htctune.lock results/ logs/ image.sub *.sif htctune-pack-*.tar".split()
# The checksum of each file as it was written, by which an upgrade tells the user's edits from its own.
AS_WRITTEN = ".kit.json"


@dataclass
class Upgrade:
    updated: list[Path] = field(default_factory=list)
    removed: list[Path] = field(default_factory=list)
    edited: list[Path] = field(default_factory=list)  # by the user alone
    unused: list[Path] = field(default_factory=list)  # edited by the user, and no longer part of the kit
    conflicts: dict[Path, str] = field(default_factory=dict)  # changed by both, with the difference
    broken: list[str] = field(default_factory=list)  # imports in the user's scripts

    def describe(self) -> str:
        lines = [*self.conflicts.values(), f"Updated {len(self.updated)} file(s) and removed {len(self.removed)}."]
        lines += [f"Kept your edits to {path}. This version does not change that file." for path in self.edited]
        for path in self.unused:
            lines.append(
                f"Your edits to {path} NO LONGER APPLY, since this version has no such file. "
                "docs/architecture.md says where its code is now. Make your changes there, and delete it."
            )
        for path in self.conflicts:
            lines.append(f"Kept your {path}, which this version changes too, as shown above. Merge {path}.new into it.")
        return "\n".join([*lines, *self.broken, *[ADVICE] * bool(self.broken)])


def write_kit(folder: Path) -> str:
    """Writes what a job needs beside the user's files, and says what it has done."""
    lines, as_written, written = [], _as_written(folder), 0
    with _writing():
        for name, source in _files_for(folder).items():
            target = folder / name
            if not (target.exists() or target.is_symlink()):
                _copy(source, target)
                written += 1
                if Path(name).parent == ASIDE and source.name in MOVABLE:
                    lines.append(f"You have a {source.name} of your own, so the kit's is {target}.")
            elif _checksum(target) != _checksum(source) and name not in as_written:
                lines.append(f"You have a {name} of your own, which stays as it is.")
            if _checksum(target) == _checksum(source):
                as_written[name] = _checksum(source)
        lines += _ignore_in_git(folder)
        _remember(folder, as_written)
    lines.append(f"Wrote {written} file(s) into {folder}. To update a kit that was there, add --upgrade.")
    return "\n".join([*lines, f"The next steps are in {KIT / 'docs/own-project.md'}, beside the rest of the manual."])


def _files_for(folder: Path) -> dict[str, Path]:
    """Maps the name of each file that belongs in the folder to its source."""
    files, as_written = kit_files(), _as_written(folder)
    if not (folder / ASIDE).is_dir() and (as_written or (folder / "htctune").is_dir()):  # a clone, or a copy of one
        return files
    is_empty = not folder.is_dir() or all(path.name.startswith(".") for path in folder.iterdir())
    chosen = {f"{ASIDE}/{name}": files[name] for name in (*OF_THE_IMAGE, "pyproject.toml")}
    for name, source in files.items():
        first = Path(name).parts[0]
        is_taken = (folder / name).exists() and name not in as_written and _checksum(folder / name) != _checksum(source)
        if name in MOVABLE and (is_taken or (folder / ASIDE / name).exists()):
            chosen[f"{ASIDE}/{name}"] = source
        elif first in ("htctune", *OF_A_JOB) or (first in TO_START_WITH and (is_empty or name in as_written)):
            chosen[name] = source
    return chosen | {"Makefile": files["scripts/project.mk"]}


def _ignore_in_git(folder: Path) -> list[str]:
    path = folder / ".gitignore"
    content = path.read_bytes() if path.exists() else b""
    present = [line.strip() for line in content.decode(errors="replace").splitlines()]
    if not (missing := [pattern for pattern in IGNORED if pattern not in present]):
        return []
    with path.open("a") as file:
        file.write("\n" * bool(content) + "\n".join(["# htctune: secrets, results and caches", *missing]) + "\n")
    return [f"Added {', '.join(missing)} to .gitignore."]


def upgrade_kit(folder: Path) -> Upgrade:
    """Replaces the files that the user has not changed.

    Beside each that both sides have changed, it writes FILE.new.
    """
    if not (folder / "train.sub").is_file() or not ((folder / "htctune").is_dir() or _as_written(folder)):
        raise UserError(f"There is no kit in {folder} to upgrade. Make one: htctune init")
    if folder.resolve() == KIT.resolve():
        raise UserError("This command runs from that very kit. Update it with git pull, or install a newer command.")
    upgrade, files, as_written = Upgrade(), _files_for(folder), _as_written(folder)
    is_project = (folder / ASIDE).is_dir()
    with _writing():
        for name in sorted(files.keys() | as_written.keys()):
            source, target = files.get(name), folder / name
            old, new, theirs = as_written.get(name), _checksum(source), _checksum(target)
            if theirs == new or (is_project and theirs and not old):  # the user's own file by that name
                continue
            if theirs in (old, None) and source:
                _copy(source, target)
                upgrade.updated.append(target)
            elif theirs == old:
                target.unlink()
                upgrade.removed.append(target)
            elif not source:
                upgrade.unused.append(target)
            elif new != old:
                beside = target.with_name(f"{target.name}.new")
                if _checksum(beside) not in (old, new):
                    Replacer(folder, folder / REPLACED).make_room(beside)
                _copy(source, beside)
                upgrade.conflicts[target] = _difference(target, source)
            else:
                upgrade.edited.append(target)
        ours = [name for name in files if not is_project or name in as_written or folder / name in upgrade.updated]
        _remember(folder, {name: _checksum(files[name]) for name in ours})
    upgrade.broken = [message for script in sorted(folder.glob("*.py")) for message in broken_imports(script, folder)]
    return upgrade


def kit_files() -> dict[str, Path]:
    project = tomllib.loads((KIT / "pyproject.toml").read_text())
    names = project["tool"]["hatch"]["build"]["targets"]["wheel"]["force-include"]
    files = {path.relative_to(KIT): path for name in names for path in source_files(KIT / name)}
    files |= {path.relative_to(PACKAGE.parent): path for path in source_files(PACKAGE, leave_out=("kit",))}
    return {name.as_posix(): path for name, path in files.items()}


def source_files(path: Path, leave_out: tuple[str, ...] = ()) -> Iterator[Path]:
    for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
        if file.is_file() and not {"__pycache__", *leave_out} & set(file.relative_to(path).parts):
            yield file


def _as_written(folder: Path) -> dict[str, str | None]:
    with suppress(FileNotFoundError, ValueError):
        return dict(json.loads((folder / AS_WRITTEN).read_bytes()))
    return {}


def _remember(folder: Path, as_written: dict[str, str | None]) -> None:
    write_whole(folder / AS_WRITTEN, json.dumps(as_written, indent=0, sort_keys=True) + "\n")


def _checksum(path: Path | None) -> str | None:
    return xxhash.xxh64_hexdigest(path.read_bytes()) if path and path.is_file() else None


def _copy(source: Path, target: Path) -> None:
    with drafting(target) as draft:
        shutil.copyfile(source, draft)
        if source.read_bytes().startswith(b"#!"):
            draft.chmod(0o755)


def _difference(theirs: Path, new: Path) -> str:
    lines = [path.read_text(errors="replace").splitlines() for path in (theirs, new)]
    return "\n".join(difflib.unified_diff(lines[0], lines[1], str(theirs), f"{theirs}.new", lineterm=""))


@contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        advice = "Make room, and give the same command again" if error.errno in NO_ROOM else "Choose another folder"
        raise UserError(f"Cannot write {error.filename}: {error.strerror}. {advice}.") from None
