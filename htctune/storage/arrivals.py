"""Which files of results/RUN a job had from home. Sent back unchanged, they would undo the user's later edits."""

import json
from contextlib import suppress
from pathlib import Path

from htctune.storage.archive import checksums_of, files_in, fingerprint
from htctune.storage.replacing import write_whole
from htctune.storage.store import is_bookkeeping

ARRIVALS_FILE = ".arrived.json"


def note(results: Path, job: str, before: float) -> None:
    """Only at the job's first start, since later ones also get files from the spool, which home lacks."""
    if _read(results).get("job") != job:
        files = {name: path for name, path in files_in(results).items() if path.stat().st_ctime < before}
        checksums = checksums_of({name: path for name, path in files.items() if not is_bookkeeping(name)})
        write_whole(results / ARRIVALS_FILE, json.dumps({"job": job, "checksums": checksums}))


def checksums(results: Path) -> dict[str, str]:
    return _read(results).get("checksums", {})


def drop_unchanged(results: Path) -> None:
    for name, checksum in checksums(results).items():
        with suppress(OSError):
            if fingerprint([results / name]) == checksum:
                (results / name).unlink()


def _read(results: Path) -> dict:
    with suppress(OSError, ValueError):
        return json.loads((results / ARRIVALS_FILE).read_bytes())
    return {}
