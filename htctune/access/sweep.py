"""Expands a sweep file into runs."""

import json
import math
import random
import re
from pathlib import Path
from typing import Any

import xxhash

from htctune.access.request import Request
from htctune.errors import UserError
from htctune.flags import run_name
from htctune.values import convert
from htctune.yaml_file import read_yaml


def expand(path: Path, base: Request, max_jobs: int) -> list[Request]:
    """A run's name follows from its point in the grid, so the same sweep always names the same runs."""
    shared = read_yaml(path)
    grid = shared.pop("grid", None)
    if (
        not grid
        or not isinstance(grid, dict)
        or not all(values and isinstance(values, list) for values in grid.values())
    ):
        raise UserError(f"{path} needs `grid:`, with a list for each setting, as in `learning_rate: [1e-5, 1e-4]`.")
    if "script" in base.macros:
        raise UserError("A sweep varies the settings of train.py, so it cannot take script=.")
    total = math.prod(map(len, grid.values()))
    count = min(total, convert("samples", shared.pop("samples", None) or str(total), int))
    seed = convert("sample_seed", shared.pop("sample_seed", None) or "0", int)
    if not 1 <= count <= max_jobs:
        raise UserError(f"{path} makes {count:,} runs, and the cap is {max_jobs}. Set `samples:`, or raise --max-jobs.")
    if recipe := shared.pop("config", None):
        shared = read_yaml(Path(convert("config", recipe, str))) | shared

    # One draw at a time, so that raising `samples` keeps the earlier runs.
    generator, numbers = random.Random(seed), dict.fromkeys(range(total) if count == total else [])
    while len(numbers) < count:
        numbers[generator.randrange(total)] = None
    prefix, requests = re.sub(r"[^A-Za-z0-9._-]", "-", path.stem), {}
    for point in (_point(grid, number) for number in numbers):
        name = run_name([f"{prefix}-{xxhash.xxh32_hexdigest(json.dumps(point, sort_keys=True).encode())[:6]}"])
        requests[name] = Request(name, base.macros, shared | base.values | point)
    return list(requests.values())


def _point(grid: dict[str, list[Any]], number: int) -> dict[str, Any]:
    point = {}
    for name, values in grid.items():
        number, index = divmod(number, len(values))
        point[name] = values[index]
    return point
