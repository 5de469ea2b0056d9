"""Which files of results/RUN a job had from home. Sent back unchanged, they would undo the user's later edits."""

import json
from contextlib import suppress
from pathlib import Path

from htctune.storage.archive import checksums_of, files_in, fingerprint
from htctune.storage.replacing import write_whole
from htctune.storage.store import is_bookkeeping

ARRIVALS_FILE = ".arrived.json"


def note(results: Path, job: str, began: float) -> None:
    """Notes at a start which files came from home.

    Files also arrive from the spool, and only a start that ended in order has said which those are.
    """
    noted = _read(results)
    if noted.get("job") != job:
        noted = {"job": job, "checksums": {}, "own": []}
    if (own := noted.pop("own", None)) is not None:
        files = {name: path for name, path in _results_in(results).items() if name not in own}
        noted["checksums"] |= checksums_of({name: path for name, path in files.items() if _is_older(path, began)})
        write_whole(results / ARRIVALS_FILE, json.dumps(noted))


def sort_out(results: Path, began: float, goes_on: bool) -> None:
    """Notes the job's own files at the end of a start, and deletes the others, unless the job `goes_on` here."""
    if not (noted := _read(results)):
        return
    files, sent = _results_in(results), noted["checksums"]
    unchanged = [name for name, path in files.items() if name in sent and _is_older(path, began)]
    unchanged = [name for name in unchanged if fingerprint([files[name]]) == sent[name]]
    write_whole(results / ARRIVALS_FILE, json.dumps(noted | {"own": sorted(files.keys() - unchanged)}))
    for name in [] if goes_on else unchanged:
        files[name].unlink()


def checksums(results: Path) -> dict[str, str]:
    return _read(results).get("checksums", {})


def _results_in(results: Path) -> dict[str, Path]:
    return {name: path for name, path in files_in(results).items() if not is_bookkeeping(results, name)}


def _is_older(path: Path, moment: float) -> bool:
    return path.stat().st_ctime < moment


def _read(results: Path) -> dict:
    with suppress(OSError, ValueError):
        return json.loads((results / ARRIVALS_FILE).read_bytes())
    return {}
