"""Writes a copy of the kit that runs by itself."""

import shutil
import tomllib
from collections.abc import Iterator
from pathlib import Path

from htctune.errors import UserError

PACKAGE = Path(__file__).parent.parent
# A wheel carries the kit inside the package. In a clone, the package lies inside the kit.
KIT = PACKAGE / "kit" if (PACKAGE / "kit").is_dir() else PACKAGE.parent


def write_kit(folder: Path) -> list[Path]:
    """Returns the files that were there already, and so were left alone."""
    project = tomllib.loads((KIT / "pyproject.toml").read_text())
    names = project["tool"]["hatch"]["build"]["targets"]["wheel"]["force-include"]
    files = {path.relative_to(KIT): path for name in names for path in source_files(KIT / name)}
    files |= {path.relative_to(PACKAGE.parent): path for path in source_files(PACKAGE, leave_out="kit")}
    kept = []
    try:
        for name, source in files.items():
            target = folder / name
            if target.exists() or target.is_symlink():
                kept.append(target)
                continue
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, target)
            if source.read_bytes().startswith(b"#!"):
                target.chmod(0o755)
    except OSError as error:
        raise UserError(f"Cannot write {error.filename}: {error.strerror}. Choose another folder.") from None
    return kept


def source_files(path: Path, leave_out: str = "") -> Iterator[Path]:
    for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
        if file.is_file() and not {"__pycache__", leave_out} & set(file.relative_to(path).parts):
            yield file
