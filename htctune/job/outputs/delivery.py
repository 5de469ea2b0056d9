"""Sees to it that results/RUN/model holds exactly one model, and results/RUN/predictions all rows or none."""

from pathlib import Path

from htctune.errors import UserError
from htctune.job.machine import slot
from htctune.log import log
from htctune.pools import LARGE_FILE_BYTES
from htctune.storage.archive import checksums_of, files_in, write_archive
from htctune.storage.claim import Claim, sync
from htctune.storage.record import Record
from htctune.storage.replacing import WRITTEN_FILE, Replacer
from htctune.storage.store import ARCHIVES, CARD, MODEL, PREDICTIONS, TEST_PREDICTIONS, Store

RESULTS = (MODEL, PREDICTIONS, TEST_PREDICTIONS, WRITTEN_FILE)  # by any of these, a run's folder shows that it has some


def send_as_archive(draft: Path, archive: Path, claim: Claim) -> None:
    """Writes the folder as an archive, from which `tar -xf` makes it again."""
    with claim.replacing(archive) as file:
        write_archive({f"{draft.name}/{name}": path for name, path in files_in(draft).items()}, file)


def is_too_large_for_home(draft: Path) -> bool:
    """Tells whether the folder is too large to send home. Without a pool, nothing travels."""
    return slot.under_htcondor() and sum(path.stat().st_size for path in files_in(draft).values()) > LARGE_FILE_BYTES


def put_in_place(draft: Path, folder: Path, checksums: dict[str, str], earlier: Record, replacer: Replacer) -> None:
    """Moves the draft's files into the folder.

    `checksums` are the draft's. The user's own files in the folder stay, and edits to the kit's are set aside.
    """
    files = files_in(draft)
    _refuse_a_mixture(folder, set(files))
    for path in files.values():
        path.chmod(draft.stat().st_mode & 0o666)  # safetensors makes its files private
        sync(path)
    if not folder.exists():
        draft.replace(folder)
        return

    in_the_way = {
        name: path
        for name, path in files_in(folder).items()
        if name in files or name in earlier.model_files or _is_loaded(name)
    }
    present = checksums_of(in_the_way)
    differing = {name for name in present | checksums if present.get(name) != checksums.get(name)}
    is_same_model = differing == {CARD} or (earlier.checksums | {CARD: ""}) == (checksums | {CARD: ""})
    if is_same_model and present.get(CARD) not in (None, earlier.checksums.get(CARD)):
        differing -= {CARD}  # the user's model card still describes this model
    for name in sorted(differing):
        replacer.make_room(folder / name, earlier.checksums.get(name))
        (folder / name).unlink(missing_ok=True)
    for name in sorted(differing & files.keys()):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        files[name].replace(folder / name)


def set_model_aside(results: Path, replacer: Replacer) -> None:
    """Sets the run's results aside, for --start_over.

    A slot has only a copy of the folder, so before-queue.sh does this at home.
    """
    if slot.under_htcondor() or not any((results / name).exists() for name in RESULTS):
        return
    archives = Store(results).archives(*ARCHIVES)
    for path in list(results.iterdir()):
        if path.name == WRITTEN_FILE or not (path.name.startswith(".") or path in archives):
            path.rename(replacer.aside() / path.name)
    log.info(f"All that was in results/{results.name}, but the checkpoints, is now in {replacer.aside()}.")


def _refuse_a_mixture(model: Path, new_files: set[str]) -> None:
    """Refuses to deliver beside the files of another form of model.

    HTCondor overwrites files at home, but never deletes one. An adapter left beside weights would be applied.
    """
    left_over = sorted(name for name in files_in(model).keys() - new_files if _is_loaded(name))
    if slot.under_htcondor() and left_over:
        raise UserError(
            f"results/{model.parent.name}/model at home holds a model of another form, whose {left_over[0]} would stay "
            "beside the new files. Move that folder away, and submit again. The training is saved."
        )


def _is_loaded(name: str) -> bool:
    """Tells whether loading the model would read this file. A user's own notes beside the model do no harm."""
    return "/" not in name and name.endswith((".safetensors", ".bin", "config.json", ".index.json", ".jinja", ".model"))
