"""Tells what a sweep can reuse: which of its names belong to other runs, and which runs have work left."""

import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import xxhash

from htctune.cli.pool.condor import QueuedJob
from htctune.cli.study.input_checksums import cached_fingerprint, checksums_now
from htctune.cli.submit.request import Request
from htctune.data.packs import pack_contents
from htctune.data.sources import PINS, Pin, find_data, find_files
from htctune.errors import UserError
from htctune.models.source import ON_BASE, model_files
from htctune.settings.declarations import step_of_pause
from htctune.settings.flags import run_name
from htctune.settings.values import convert
from htctune.settings.yaml_file import read_yaml
from htctune.storage.archive import fingerprint
from htctune.storage.delivered import first_missing
from htctune.storage.record import Record, to_json
from htctune.storage.store import run_folder
from htctune.storage.sweep_membership import SweepMembership


def name_by_content(requests: list[Request], queue: dict[str, QueuedJob]) -> None:
    """Gives a request a longer name if its own belongs to a run with other shared settings or data."""
    pin = cached_fingerprint()
    for request in requests:
        # The longer name is taken too if the data changed while its job was waiting.
        while identity := _identity_if_taken(request, queue.get(request.run), pin):
            suffix = xxhash.xxh32_hexdigest(json.dumps(identity, sort_keys=True).encode())[:4]
            request.run = run_name([f"{request.run}-{suffix}"])


def _identity_if_taken(request: Request, job: QueuedJob | None, pin: Pin) -> dict[str, Any] | None:
    """Returns what the request would be made from, if the run by its name was made from something else."""
    if not (job or request.inventory().has_work) or (request.is_on("start_over") and not request.is_finished()):
        return None
    if not request.uses_settings:  # the run's record cannot know which files such a script reads
        membership = SweepMembership.read(run_folder(request.run))
        now = checksums_now(membership.inputs if membership else [], pin)
        return now if membership and membership.inputs != now else None
    try:
        identity = _identity(request, pin)
    except UserError:
        return None  # the checks report it
    return identity if _is_taken(request, identity, job) else None


def has_work_left(request: Request) -> bool:
    """Tells whether the run needs a job. A finished one does only if it is yet to be merged, tested or delivered."""
    record = request.inventory().record
    if record and record.step == pause_of(request, record) and record.has_paused_at(record.step):
        return False  # or a second try for one failed run would send all the others on
    if record and request.test and not _is_tested(request, record):
        return True
    is_adapter = (run_folder(request.run) / "model/adapter_config.json").exists()
    is_undelivered = record and first_missing(record, run_folder(request.run)) and request.inventory().checkpoints
    return not request.is_finished() or bool(is_undelivered) or (is_adapter and request.is_on("merge_lora"))


def pause_of(request: Request, record: Record) -> int | None:
    wanted = request.values.get("pause_at_step")
    return step_of_pause(convert("pause_at_step", wanted, float), record.max_steps) if wanted else None


def _is_tested(request: Request, record: Record) -> bool:
    names = ("max_new_tokens", "answer_pattern")
    answers_alike = all(str(record.settings.get(name)) == str(request.values.get(name)) for name in names)
    has_scores = bool(record.settings.get("all_scores")) or not request.is_on("all_scores")
    is_alike = answers_alike and has_scores and record.test.get("data") == request.test
    with suppress(UserError):  # it is a split, or only a pack has the file
        return is_alike and record.test["pin"] == fingerprint(find_files(str(request.test), "test_file"))
    return is_alike


def _identity(request: Request, pin: Pin) -> dict[str, Any]:
    """Returns the run's identity as far as it is known without the Hub, whose models and data sets count by name."""
    settings = request.settings()
    has_hub_data = settings.dataset_name and not Path(settings.dataset_name).is_dir()
    pins = find_data(replace(settings, dataset_name=None) if has_hub_data else settings, {}, pin=pin).pins
    if has_hub_data:
        pins["data set"] = str(settings.dataset_name)
    model = Path(settings.model_name_or_path).expanduser()
    pins["model"] = pin(model_files(model)) if model.is_dir() else settings.model_name_or_path
    return json.loads(to_json(settings.identity() | pins))


def _is_taken(request: Request, identity: dict[str, Any], job: QueuedJob | None) -> bool:
    inventory = request.inventory()
    if inventory.record and inventory.has_work:
        pins = {name: value for name, value in inventory.record.identity.items() if name in PINS}
        revisions = {name: value.partition(ON_BASE)[0].partition("@")[0] for name, value in pins.items()}
        return not replace(inventory.record, identity=inventory.record.identity | revisions).has_identity(identity)
    if job and (recipe := job.code / f"{request.run}.yaml").is_file():  # it has not saved yet
        queued, wanted = replace(request, values=read_yaml(recipe)).settings(), request.settings()
        return (queued.identity(), pack_contents(queued)) != (wanted.identity(), pack_contents(wanted))
    return False
