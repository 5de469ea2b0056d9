"""Opens the archives that a job may be given: a pack, or a model that was too large to come home as a folder."""

import json
import math
import tarfile
import tempfile
from contextlib import suppress
from fnmatch import fnmatch
from functools import cache
from pathlib import Path

from htctune.errors import UserError
from htctune.storage.archive import Damaged, checksum_of, extract_archive
from htctune.storage.store import MODEL

LARGE_FILES = f"{MODEL}/model*.safetensors"


def unpacked(archive: Path, advice: str) -> Path:
    """Unpacks and verifies the archive, once for all of a job's processes, and returns its folder."""
    from huggingface_hub.constants import HF_HOME

    folder = Path(HF_HOME, "htctune", checksum_of(archive))  # not its name, which anyone can change
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as draft:
            try:
                extract_archive(archive, Path(draft, "whole"))
            except Damaged as cause:
                raise UserError(f"{archive} is damaged: {cause}. {advice}") from None
            with suppress(OSError):  # the process of another GPU was quicker
                Path(draft, "whole").rename(folder)
    return folder


def is_model_archive(name: str) -> bool:
    return name.endswith(".tar") and Path(name).is_file()


def model_without_weights(archive: Path) -> Path:
    """Unpacks all but the weights, and returns the folder. So `htctune check` need not copy gigabytes."""
    folder = Path(tempfile.mkdtemp(dir=_scratch().name)).resolve()
    try:
        with tarfile.TarFile(archive) as tar:
            for member in tar:
                path = (folder / member.name).resolve()
                is_wanted = member.isreg() and path.is_relative_to(folder) and not fnmatch(member.name, LARGE_FILES)
                if is_wanted and (content := tar.extractfile(member)):
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.write_bytes(content.read())
    except tarfile.TarError:
        raise UserError(f"{archive} is cut short, or is no archive of a model. Copy it again.") from None
    return folder / MODEL


def count_parameters(archive: Path) -> int:
    """Counts the parameters from the header of each file of weights, which follows eight bytes that give its length."""
    count = 0
    with tarfile.TarFile(archive) as tar:
        for member in tar:
            if fnmatch(member.name, LARGE_FILES) and (file := tar.extractfile(member)):
                table = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                table.pop("__metadata__", None)
                count += sum(numbers_in(name, entry["shape"], entry["dtype"]) for name, entry in table.items())
    return count


def numbers_in(name: str, shape: list[int], dtype: str) -> int:
    """Counts the numbers in a tensor of a safetensors file. A byte of a quantized weight holds two."""
    is_in_4_bits = name.endswith(".weight") and dtype == "U8"
    return math.prod(shape) * (2 if is_in_4_bits else 1)


@cache
def _scratch() -> tempfile.TemporaryDirectory:
    return tempfile.TemporaryDirectory()
