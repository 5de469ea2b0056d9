"""Expands a sweep file into runs."""

import difflib
import itertools
import json
import math
import os
import random
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from htctune.cli.report.repeats import VARIED
from htctune.cli.study.input_checksums import cached_fingerprint, checksums_now, inputs_of
from htctune.cli.submit.recall import remember
from htctune.cli.submit.request import Request
from htctune.errors import UserError
from htctune.settings.flags import JOB_OPTIONS, JOB_SWITCHES, run_name, split_job_flags
from htctune.settings.values import convert
from htctune.settings.yaml_file import read_yaml
from htctune.storage.migrations import RULES, earlier_defaults
from htctune.storage.store import run_folder
from htctune.storage.sweep_membership import SweepMembership

OF_A_STUDY = ("halving", "predict", "maximize", "minimize")
MAX_REPEATS = 10_000


@dataclass
class Sweep:
    path: Path
    name: str
    base: Request  # what the command line says
    settings: dict[str, list[Request]]  # each point of the grid, with a run for each seed and fold
    options: dict[str, Any]  # those OF_A_STUDY that the file has

    @property
    def requests(self) -> list[Request]:
        return [request for runs in self.settings.values() for request in runs]

    @property
    def is_study(self) -> bool:
        """Tells whether something follows from the runs' results: more jobs, or the test's tables."""
        return bool(self.options) or any(request.test for request in self.requests)

    def note_members(self) -> None:
        pin = cached_fingerprint()
        going_on = [request for request in self.requests if not request.is_on("start_over")]
        rules = min((request.inventory().rules.version for request in going_on), default=RULES)
        for setting, runs in self.settings.items():
            for request in runs:
                flags = {} if request.uses_settings else request.values
                inputs = checksums_now(inputs_of(request), pin)
                membership = SweepMembership(self.name, setting, len(runs), flags, inputs)
                if rules < RULES and request.uses_settings:
                    membership.rules, membership.defaults = rules, earlier_defaults(request.settings().lora_rank > 0)
                membership.write(run_folder(request.run))
                remember(request)


def name_of(path: Path) -> str:
    """Returns a sweep's name from its file's.

    A run's name begins with a letter or a digit of ASCII, so étude.yaml gives etude.
    """
    stem = path.stem
    if not re.match(r"[A-Za-z0-9]", stem):
        stem = unicodedata.normalize("NFKD", stem).encode("ascii", "ignore").decode()
    name = re.sub(r"[^A-Za-z0-9._-]", "-", stem).lstrip("._-")
    return name or f"sweep-{xxhash.xxh32_hexdigest(os.fsencode(path.stem))[:6]}"


def read_sweep(path: Path, base: Request, max_jobs: int) -> Sweep:
    """Reads a sweep file.

    A run's name follows from its point in the grid, so the same sweep always names the same runs.
    """
    shared = read_yaml(path)
    grid = shared.pop("grid", None) or {}
    is_grid = isinstance(grid, dict) and all(values and isinstance(values, list) for values in grid.values())
    if not (is_grid and (grid or any(map(shared.get, ["seeds", "folds", "predict"])))):
        raise UserError(f"{path} needs `grid:`, with a list for each setting, as in `learning_rate: [1e-5, 1e-4]`.")
    if base.predicts:
        raise UserError("A sweep trains models. To label a corpus with the best one, add `predict:` to its file.")
    if misplaced := sorted(grid.keys() & {*OF_A_STUDY, "seeds", "samples"}):
        raise UserError(f"{path}: `{misplaced[0]}:` is no setting of the grid. Take away its indentation.")
    for key in shared.keys() - OF_A_STUDY:
        if nearest := difflib.get_close_matches(key, OF_A_STUDY, n=1, cutoff=0.85):
            raise UserError(f"{path}: did you mean `{nearest[0]}:` by `{key}:`?")
    total = math.prod(map(len, grid.values()))
    count = min(total, convert("samples", shared.pop("samples", None) or str(total), int))
    seed = convert("sample_seed", shared.pop("sample_seed", None) or "0", int)
    seeds = shared.pop("seeds", None)
    options = {name: value for name in OF_A_STUDY if (value := shared.pop(name, None)) is not None}
    if base.uses_settings and (recipe := shared.pop("config", None)):
        shared = read_yaml(Path(convert("config", recipe, str))) | shared
    shared |= base.values
    repeats = _repeats(seeds, shared, grid)
    runs = count * len(repeats)
    if not 1 <= runs <= max_jobs:
        raise UserError(f"{path} makes {runs:,} runs, and the cap is {max_jobs}. Set `samples:`, or raise --max-jobs.")

    name = name_of(path)
    settings: dict[str, dict[str, Request]] = {}
    for point in _points(grid, count, seed):
        naming = point if base.uses_settings else _own_naming(base, shared | point)
        setting = f"{name}-{_checksum({key: value for key, value in naming.items() if key not in VARIED})}"
        for repeat in repeats:
            run = run_name([f"{name}-{_checksum(naming)}" + "".join(f"-{kind}{n}" for kind, n in repeat.items())])
            settings.setdefault(setting, {})[run] = base.with_values(run, shared | point | repeat)
    return Sweep(path, name, base, {setting: list(runs.values()) for setting, runs in settings.items()}, options)


def _repeats(seeds: str | None, shared: dict[str, Any], grid: dict[str, Any]) -> list[dict[str, str]]:
    """Lists the seeds and the folds that each point of the grid is run with."""
    ranges = {}
    if seeds:
        count = convert("seeds", seeds, int)
        if count < 1 or "seed" in grid:
            raise UserError("`seeds:` must be 1 or more, and cannot go with `seed` in the grid.")
        first = convert("seed", shared.get("seed") or str(VARIED["seed"]), int)
        ranges["seed"] = range(first, first + count)
    if "folds" in grid and not (shared | grid).get("fold"):
        raise UserError("`folds:` is no setting of the grid. Take away its indentation.")
    if shared.get("folds") and not (shared | grid).get("fold"):
        ranges["fold"] = range(1, max(1, convert("folds", shared["folds"], int)) + 1)
    if math.prod(map(len, ranges.values())) > MAX_REPEATS:
        raise UserError(f"`seeds:` and `folds:` may make at most {MAX_REPEATS:,} runs of a setting.")
    return [dict(zip(ranges, map(str, values), strict=True)) for values in itertools.product(*ranges.values())]


def _points(grid: dict[str, list[Any]], count: int, seed: int) -> list[dict[str, Any]]:
    """Picks `count` points of the grid. It draws one at a time, so that raising `samples` keeps the earlier runs."""
    total = math.prod(map(len, grid.values()))
    generator, numbers = random.Random(seed), dict.fromkeys(range(total) if count == total else [])
    while len(numbers) < count:
        numbers[generator.randrange(total)] = None
    return [_point(grid, number) for number in numbers]


def _point(grid: dict[str, list[Any]], number: int) -> dict[str, Any]:
    point = {}
    for name, values in grid.items():
        number, index = divmod(number, len(values))
        point[name] = values[index]
    return point


def _own_naming(base: Request, values: dict[str, Any]) -> dict[str, Any]:
    """Returns the values that name a run of a user's own script.

    Nothing tells which of a script's own flags shape its result, so a change of any makes other runs.
    """
    flags = {name: value for name, value in values.items() if f"--{name}" not in JOB_OPTIONS + JOB_SWITCHES}
    return flags | {"": [base.script.name, *split_job_flags(base.script_flags)[1]]}


def _checksum(point: dict[str, Any]) -> str:
    return xxhash.xxh32_hexdigest(json.dumps(point, sort_keys=True).encode())[:6]
