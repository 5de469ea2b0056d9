"""Gives a corpus in several shards one score, from the labelled rows that their jobs have written down."""

import json
from typing import Any

from htctune.settings import Settings
from htctune.storage.record import to_json
from htctune.storage.store import TO_SCORE, Store, run_folder
from htctune.tasks import TASKS
from htctune.tasks.metrics.scoring import Scoring


def scores_of(runs: list[str], identity: dict[str, Any], classes: list[str], labelled: int) -> dict[str, Any]:
    """Returns what one job would have put under `test` in its run.json."""
    settings = Settings("", answer_pattern=identity["answer_pattern"], tagging=identity.get("tagging"))
    scoring = Scoring(TASKS[identity["task"]].metrics, classes, settings)
    try:
        scoring.add_saved(run_folder(run) / TO_SCORE for run in runs)
    except (FileNotFoundError, ValueError):
        scoring.scored = 0
    if scoring.scored + scoring.left_out != labelled:
        return {
            "warnings": [f"There is no score, since a shard's {TO_SCORE} lacks rows. Predict under a new run= name."]
        }
    tests = [record.test for run in runs if (record := Store(run_folder(run)).read_record())]
    counts = {name: sum(test.get(name, 0) for test in tests) for name in ("rows", "without_text", "truncated")}
    return json.loads(to_json(counts | scoring.summary()))
