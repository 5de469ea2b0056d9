"""Expands a sweep file into runs."""

import itertools
import json
import math
import random
import re
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import xxhash

from htctune.access.condor import QueuedJob
from htctune.access.repeats import VARIED
from htctune.access.request import Request
from htctune.data.sources import ON_BASE, PINS, Pin, find_data, model_files, pack_contents
from htctune.errors import UserError
from htctune.settings.flags import run_name
from htctune.settings.values import convert
from htctune.settings.yaml_file import read_yaml
from htctune.storage.archive import fingerprint
from htctune.storage.record import to_json
from htctune.storage.store import run_folder


def expand(path: Path, base: Request, max_jobs: int) -> list[Request]:
    """A run's name follows from its point in the grid, so the same sweep always names the same runs."""
    shared = read_yaml(path)
    grid = shared.pop("grid", None) or {}
    is_grid = isinstance(grid, dict) and all(values and isinstance(values, list) for values in grid.values())
    if not (is_grid and (grid or shared.get("seeds") or shared.get("folds"))):
        raise UserError(f"{path} needs `grid:`, with a list for each setting, as in `learning_rate: [1e-5, 1e-4]`.")
    if not base.uses_settings:
        raise UserError("A sweep varies the settings of train.py, so its script= must be a copy of train.py.")
    total = math.prod(map(len, grid.values()))
    count = min(total, convert("samples", shared.pop("samples", None) or str(total), int))
    seed = convert("sample_seed", shared.pop("sample_seed", None) or "0", int)
    seeds = shared.pop("seeds", None)
    if recipe := shared.pop("config", None):
        shared = read_yaml(Path(convert("config", recipe, str))) | shared
    shared |= base.values
    repeats = _repeats(seeds, shared, grid)
    runs = count * math.prod(map(len, repeats.values()))
    if not 1 <= runs <= max_jobs:
        raise UserError(f"{path} makes {runs:,} runs, and the cap is {max_jobs}. Set `samples:`, or raise --max-jobs.")

    # One draw at a time, so that raising `samples` keeps the earlier runs.
    generator, numbers = random.Random(seed), dict.fromkeys(range(total) if count == total else [])
    while len(numbers) < count:
        numbers[generator.randrange(total)] = None
    prefix, requests = re.sub(r"[^A-Za-z0-9._-]", "-", path.stem), {}
    for point in (_point(grid, number) for number in numbers):
        setting = f"{prefix}-{xxhash.xxh32_hexdigest(json.dumps(point, sort_keys=True).encode())[:6]}"
        for values in itertools.product(*repeats.values()):
            repeat = dict(zip(repeats, map(str, values), strict=True))
            name = run_name([setting + "".join(f"-{kind}{value}" for kind, value in repeat.items())])
            requests[name] = Request(name, base.macros, shared | point | repeat)
    return list(requests.values())


def _repeats(seeds: str | None, shared: dict[str, Any], grid: dict[str, Any]) -> dict[str, range]:
    """The seeds and the folds that each point of the grid is run with."""
    repeats = {}
    if seeds:
        count = convert("seeds", seeds, int)
        if count < 1 or "seed" in grid:
            raise UserError("`seeds:` must be 1 or more, and cannot go with `seed` in the grid.")
        first = convert("seed", shared.get("seed") or str(VARIED["seed"]), int)
        repeats["seed"] = range(first, first + count)
    if shared.get("folds") and not (shared | grid).get("fold"):
        repeats["fold"] = range(1, max(1, convert("folds", shared["folds"], int)) + 1)
    return repeats


def name_by_content(requests: list[Request], queue: dict[str, QueuedJob]) -> None:
    """If a name belongs to a run with other shared settings or data, this one gets a longer name of its own."""
    pin = cache(fingerprint)  # most runs share their files
    for request in requests:
        is_in_use = request.run in queue or request.account().has_work
        if not is_in_use or (request.is_on("start_over") and not request.is_finished()):
            continue
        try:
            identity = _identity(request, lambda paths: pin(tuple(paths)))
        except UserError:
            continue  # the checks report it
        if _is_taken(request, identity, queue.get(request.run)):
            suffix = xxhash.xxh32_hexdigest(json.dumps(identity, sort_keys=True).encode())[:4]
            request.run = run_name([f"{request.run}-{suffix}"])


def has_work_left(request: Request) -> bool:
    """A finished run is left alone, unless its adapter is now to be merged, or it is yet to be tested."""
    record, test = request.account().record, request.values.get("test_file") or request.values.get("test_split")
    if record and record.state == "paused" and request.values.get("pause_at_step") == str(record.step):
        return False  # or a second try for one failed run would send all the others on
    if test and record and record.test.get("data") != test:
        return True
    is_adapter = (run_folder(request.run) / "model/adapter_config.json").exists()
    return not request.is_finished() or (is_adapter and request.is_on("merge_lora"))


def _identity(request: Request, pin: Pin) -> dict[str, Any]:
    """As far as it can be known without the Hub: there, a model or data set is known by its name."""
    settings = request.settings()
    has_hub_data = settings.dataset_name and not Path(settings.dataset_name).is_dir()
    pins = find_data(replace(settings, dataset_name=None) if has_hub_data else settings, {}, pin=pin).pins
    if has_hub_data:
        pins["data set"] = str(settings.dataset_name)
    model = Path(settings.model_name_or_path).expanduser()
    pins["model"] = pin(model_files(model)) if model.is_dir() else settings.model_name_or_path
    return json.loads(to_json(settings.identity() | pins))


def _is_taken(request: Request, identity: dict[str, Any], job: QueuedJob | None) -> bool:
    account = request.account()
    if account.record and account.has_work:
        pins = {name: value for name, value in account.record.identity.items() if name in PINS}
        revisions = {name: value.partition(ON_BASE)[0].partition("@")[0] for name, value in pins.items()}
        return account.record.identity | revisions != identity
    if job and (recipe := job.code / f"{request.run}.yaml").is_file():  # it has not saved yet
        queued, wanted = replace(request, values=read_yaml(recipe)).settings(), request.settings()
        return (queued.identity(), pack_contents(queued)) != (wanted.identity(), pack_contents(wanted))
    return False


def _point(grid: dict[str, list[Any]], number: int) -> dict[str, Any]:
    point = {}
    for name, values in grid.items():
        number, index = divmod(number, len(values))
        point[name] = values[index]
    return point
