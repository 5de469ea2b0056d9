"""Keeps in a study's folder all that it takes to repeat the study, apart from the data itself."""

import hashlib
import os
import re
import shlex
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import yaml

from htctune.cli.kit import AS_WRITTEN, MOVABLE, source_files
from htctune.cli.places import kit_file
from htctune.cli.study.input_checksums import files_of, inputs_of
from htctune.cli.study.study_plan import CODE, COMMAND, Study
from htctune.cli.study.sweep_file import Sweep
from htctune.cli.submit.frozen import WHEELS, files_of_helper
from htctune.cli.submit.request import MACROS
from htctune.data.packs import PACK_PREFIX
from htctune.data.sources import PINS
from htctune.job.software import version_of
from htctune.job.user_modules import helpers_of
from htctune.secrets import redact_flags
from htctune.settings.yaml_file import read_yaml
from htctune.storage.archive import checksums_of, files_in
from htctune.storage.record import Record
from htctune.storage.replacing import Replacer

CHECKSUMS, VERSIONS, FLAGS = "data.sha256", "versions.txt", "flags.yml"  # a study's own file may be flags.yaml
SCRIPT = """\
#!/bin/sh
# Repeats the study {name} in a new folder, with the code, settings and data that it had.
# Run this in the folder that has the data. Macros after the new folder, such as pool=ospool, replace those below.
#
#   sh {folder}/{command} ../{name}-again
set -eu
kept=$(dirname "$0") new=${{1:?Name a new folder, such as ../{name}-again}}
shift
name=$(basename "$new")
# Under the study's own name, the runs would find their old checkpoints on staging.
if [ "$name" = {name} ] || [ -e "$new" ]; then
  echo "Name a folder that does not exist yet, and is not called {name}." >&2
  exit 2
fi
if [ -s "$kept/{checksums}" ] && ! sha256sum --check --quiet "$kept/{checksums}"; then
  echo "The data is not as the study had it." >&2
  exit 2
fi

mkdir "$new"
cp -R "$kept/{code}/." "$new"
cp "$kept/{name}.yaml" "$new/$name.yaml"
cp "$kept/{flags}" "$new/.{flags}"
cut -c 67- "$kept/{checksums}" | grep -v '^/\\|^\\.\\./' | xargs -r -d '\\n' cp --parents -t "$new"
{secrets}
cd "$new"
PATH=$PATH:{programs}
exec htctune sweep "$name.yaml" --max-jobs {runs} {macros} "$@" {own_flags}
"""


def keep_inputs(study: Study, sweep: Sweep, will_train: bool) -> None:
    """Runs at each submission. The code of a study that has finished its training stays as it was."""
    base, folder = sweep.base, study.folder
    if will_train or not (folder / CODE).exists():
        _keep_code(sweep, folder / CODE)
    script = SCRIPT.format(
        name=study.name,
        folder=folder,
        command=COMMAND,
        checksums=CHECKSUMS,
        code=CODE,
        flags=FLAGS,
        secrets='[ ! -f .env ] || cp -p .env "$new"\n' * (base.is_set("secrets") or base.is_set("wandb")),
        programs=shlex.quote(str(Path(sys.executable).parent)),
        runs=len(study.values),
        macros=shlex.join(_macros_as_words(base.macros)),
        own_flags=f"--config .{FLAGS}" if base.uses_settings else shlex.join(redact_flags(base.script_flags)),
    )
    checksums = b"".join(_sha256(path) + b"  " + os.fsencode(path) + b"\n" for path in _data_files(study, sweep))
    files = {f"{study.name}.yaml": sweep.path.read_bytes(), CHECKSUMS: checksums, COMMAND: os.fsencode(script)}
    write_files(study, files | {FLAGS: yaml.safe_dump(base.values).encode()})


def keep_versions(study: Study, records: list[Record]) -> None:
    """Runs at the end, when the jobs have told which libraries and which revision of a Hub model they had."""
    code, starts = study.folder / CODE, [start for record in records for start in record.starts]
    lines = [f"{name} {version}" for start in starts for name, version in start.versions.items()]
    lines += [wheel.name for wheel in sorted(Path(study.macros["script"]).parent.glob(f"{WHEELS}/*.whl"))]
    lines += [f"{name} {pin}" for record in records for name, pin in record.identity.items() if name in PINS]
    lines += [f"commit {record.commit}" for record in records if record.commit]
    lines += [f"{name} {value}" for name, value in _software(study.macros).items()]
    if {start.versions.get("htctune") for start in starts} - {version_of(code / "htctune")}:
        lines.append(f"Some jobs ran another copy of htctune than that in {CODE}/.")
    files = {VERSIONS: "".join(f"{line}\n" for line in dict.fromkeys(lines)).encode()}

    pins = {record.identity.get("model") for record in records}
    revision = str(next(iter(pins), "")).partition("@")[2]
    is_packed = PACK_PREFIX in study.macros.get("inputs", "")  # which fixes the revision already
    is_one_hub_model = len(pins) == 1 and "task" in records[0].settings and revision.isalnum()
    if is_one_hub_model and not is_packed and (study.folder / FLAGS).exists():
        flags = yaml.safe_load((study.folder / FLAGS).read_bytes()) | {"model_revision": revision}
        files[FLAGS] = yaml.safe_dump(flags).encode()
    write_files(study, files)


def write_files(study: Study, files: dict[str, bytes]) -> None:
    replacer = Replacer(study.folder)
    for name, content in files.items():
        with replacer.writing(study.folder / name) as draft:
            draft.write_bytes(content)


def _keep_code(sweep: Sweep, target: Path) -> None:
    """Copies the kit and the user's code. A different copy that is there has made some of the runs, and stays."""
    script = sweep.base.script
    names = ["htctune", "submit", "image.sub", "requirements-extra.txt", AS_WRITTEN, *_recipes(sweep)]
    paths = [script, *map(kit_file, [*MOVABLE, "requirements.txt"]), *map(Path, names)]
    files = {file for path in paths for file in source_files(path)}
    files |= {file for helper in helpers_of(script) for file in files_of_helper(helper)}
    shutil.rmtree(draft := target.with_name(f".{target.name}"), ignore_errors=True)
    for file in filter(_is_inside, files):
        (draft / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, draft / file)
    if target.exists() and checksums_of(files_in(target)) == checksums_of(files_in(draft)):
        shutil.rmtree(draft)
        return
    if target.exists():
        target.rename(tempfile.mkdtemp(prefix=f"earlier-{target.name}-", dir=target.parent))
    draft.rename(target)


def _recipes(sweep: Sweep) -> list[str]:
    recipe = read_yaml(sweep.path).get("config")
    return [recipe] if recipe and sweep.base.uses_settings else []


def _data_files(study: Study, sweep: Sweep) -> list[Path]:
    names = [name for name in _recipes(sweep) if not _is_inside(Path(name))]
    names += [(study.predict or {}).get("input_file", "")]
    for request in sweep.requests:
        names += inputs_of(request)
        names += [request.test or "", *request.inputs] if request.uses_settings else request.sent
    return sorted({path for name in set(names) for path in files_of(name)})


def _is_inside(path: Path) -> bool:
    return not path.is_absolute() and ".." not in path.parts


def _macros_as_words(macros: dict[str, str]) -> Iterator[str]:
    for name, value in (macros | _software(macros)).items():
        yield from [*["-append"] * (name not in MACROS), f"{name}={value}"]


def _software(macros: dict[str, str]) -> dict[str, str]:
    """Names the jobs' Python or image. As a file, that is too large to copy, so it gets its whole path."""
    built = Path("image.sub").read_text() if Path("image.sub").exists() else ""
    given = {name: macros[name] for name in ("python", "image") if macros.get(name)}
    found = given or dict(re.findall(r"^built_(image) = (.*)", built, re.MULTILINE))
    return {name: str(Path(value).absolute()) if Path(value).is_file() else value for name, value in found.items()}


def _sha256(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest().encode()
