"""Completes the model card, the README.md that comes with a model, from the run's record."""

import json
from pathlib import Path
from typing import Any

from htctune.secrets import redact
from htctune.storage.record import Record, to_json
from htctune.storage.store import CARD

PLACE = "<!-- the run -->"  # where whoever began the model card wants the run described


def fill_in(folder: Path, record: Record, metrics: dict[str, Any]) -> None:
    path = folder / CARD
    if not path.is_file() or PLACE.encode() not in path.read_bytes():
        return
    sources = {name: record.settings.get(name) for name in ("train_file", "validation_file", "dataset_name")}
    sections = {
        "Scores": ("On the validation data, which may have steered the training.", metrics),
        "Data": ("", {name: value for name, value in sources.items() if value} | record.data),
        "Settings": (
            "All that shaped the result. `content` is a checksum of the files.",
            record.defaults | record.identity,
        ),
        "Software": ("", record.versions),
    }
    text = "\n\n".join(_section(title, note, values) for title, (note, values) in sections.items() if values)
    head, _, tail = path.read_text(encoding="utf-8").rpartition(PLACE)
    path.write_text(head + redact(text) + tail, encoding="utf-8")


def _section(title: str, note: str, values: dict[str, Any]) -> str:
    """Writes the values as JSON in a code block, where users' text can be nothing but text."""
    block = json.dumps(json.loads(to_json(values)), indent=2, ensure_ascii=False)
    return "\n\n".join(filter(None, [f"## {title}", note, f"```json\n{block}\n```"]))
