"""Sees to it that results/RUN/model holds exactly one model, and results/RUN/predictions all rows or none."""

import tempfile
import time
from pathlib import Path

from htctune.errors import UserError
from htctune.job import slot
from htctune.log import log
from htctune.pools import LARGE_FILE_BYTES
from htctune.storage.archive import files_in, write_archive
from htctune.storage.claim import Claim, sync
from htctune.storage.store import MODEL, PREDICTIONS, REPLACED


def send_as_archive(draft: Path, archive: Path, claim: Claim) -> None:
    """`tar -xf` makes the folder again."""
    with claim.replacing(archive) as file:
        write_archive({f"{draft.name}/{name}": path for name, path in files_in(draft).items()}, file)


def is_too_large_for_home(draft: Path) -> bool:
    """Without a pool, nothing travels."""
    return slot.under_htcondor() and sum(path.stat().st_size for path in files_in(draft).values()) > LARGE_FILE_BYTES


def put_in_place(draft: Path, model: Path) -> dict[str, int]:
    """Returns the size of each file."""
    files = files_in(draft)
    _refuse_a_mixture(model, set(files))
    for path in files.values():
        path.chmod(draft.stat().st_mode & 0o666)  # safetensors makes its files private
        sync(path)
    sizes = {name: path.stat().st_size for name, path in files.items()}
    if model.exists():
        model.replace(draft.with_name("model.old"))  # deleted with the claim, once its successor is in place
    draft.replace(model)
    return sizes


def set_model_aside(results: Path) -> None:
    """For --start_over. A slot has only a copy of the folder; before-queue.sh does this at home."""
    if slot.under_htcondor() or not any((results / kind).exists() for kind in (MODEL, PREDICTIONS)):
        return
    (replaced := results.parent / REPLACED).mkdir(exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=f"{results.name}-{time.strftime('%Y%m%d')}-", dir=replaced))
    for path in list(results.iterdir()):
        if not path.name.startswith((".", "checkpoint-", "prepared-")):
            path.rename(folder / path.name)
    log.info(f"The earlier model and its record are now in {folder}.")


def _refuse_a_mixture(model: Path, new_files: set[str]) -> None:
    """HTCondor overwrites files at home, but never deletes one. An adapter left beside weights would be applied."""
    left_over = sorted(name for name in files_in(model).keys() - new_files if _is_loaded(name))
    if slot.under_htcondor() and left_over:
        raise UserError(
            f"results/{model.parent.name}/model at home holds a model of another form, whose {left_over[0]} would stay "
            "beside the new files. Move that folder away, and submit again. The training is saved."
        )


def _is_loaded(name: str) -> bool:
    """A user's own notes beside the model do no harm."""
    return "/" not in name and name.endswith((".safetensors", ".bin", "config.json", ".index.json", ".jinja", ".model"))
