"""Unpacks the packages that `htctune submit` has sent along. run.sh calls this before the script.

    python -m htctune.job.wheels FOLDER TARGET

A wheel is a package as a zip file. This needs nothing but Python, since the kit's own needs may be among them.
"""

import importlib.metadata
import re
import shutil
import sys
import zipfile
from pathlib import Path

NAMED = "named.txt"  # the packages that the user has asked for by name


def canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def unpack(folder: Path, target: Path) -> None:
    named = (folder / NAMED).read_text().split()
    installed = {canonical(each.name or ""): each.version for each in importlib.metadata.distributions()}
    by_package: dict[str, list[Path]] = {}
    for wheel in sorted(folder.glob("*.whl")):
        by_package.setdefault(canonical(wheel.name.partition("-")[0]), []).append(wheel)

    shutil.rmtree(target, ignore_errors=True)
    for name, wheels in by_package.items():
        # The image's own packages fit each other, so one is replaced only if the user has named another version.
        if name in installed and (name not in named or installed[name] == wheels[0].name.split("-")[1]):
            continue
        if not (fitting := list(filter(_fits, wheels))):
            version = ".".join(map(str, sys.version_info[:2]))
            print(f"Error: {name} was built for another Python. Submit with image_python={version}.", file=sys.stderr)
            sys.exit(2)
        with zipfile.ZipFile(fitting[0]) as archive:
            for member in archive.infolist():
                member.filename = re.sub(r"^[^/]+\.data/(purelib|platlib)/(?=.)", "", member.filename)
                Path(archive.extract(member, target)).chmod(0o755)  # some packages hold programs


def _fits(wheel: Path) -> bool:
    python, abi, _ = wheel.stem.split("-")[-3:]
    is_stable = abi == "abi3" and int(python.partition(".")[0].removeprefix("cp3")) <= sys.version_info.minor
    return is_stable or abi in ("none", f"cp3{sys.version_info.minor}")


if __name__ == "__main__":
    unpack(*map(Path, sys.argv[1:]))
