"""Reads the rows of a Hugging Face data set."""

from collections.abc import Iterator
from typing import Any

import datasets

from htctune.data.columns import Layout, find_columns
from htctune.data.hub import downloading
from htctune.data.rows import Row
from htctune.data.sources import DataSource
from htctune.errors import UserError
from htctune.settings import Settings

# datasets would report each load to a counter on the web, even that of a local folder.
datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False


def load_splits(settings: Settings, source: DataSource, streaming: bool = False) -> dict[str, Any]:
    """The data set's rows for "train" and, if it has them, for "validation"."""
    if source.packed_dataset:
        return dict(datasets.DatasetDict.load_from_disk(source.packed_dataset))

    def load(split: str | None) -> Any:
        if streaming and split:
            split = split.partition("[")[0]  # a stream cannot be sliced
        return datasets.load_dataset(
            settings.dataset_name,
            settings.dataset_config,
            split=split,
            revision=source.dataset_revision,
            streaming=streaming,
        )

    try:
        with downloading(f"the data set {settings.dataset_name}"):
            validation = settings.validation_split or ("validation" if "validation" in load(None) else None)
            return {"train": load(settings.train_split)} | ({"validation": load(validation)} if validation else {})
    except (ValueError, RuntimeError, FileNotFoundError, datasets.exceptions.DatasetsError) as error:
        raise UserError(
            f"Cannot load the data set {settings.dataset_name}: {error}\n"
            "Check --dataset_config, --train_split and --validation_split, or use a copy with --train_file."
        ) from None


def class_names(split: Any, layouts: list[Layout], name: str) -> list[str] | None:
    """The label names that the data set declares, in its own order."""
    if not split.features:
        return None
    column = find_columns(list(split.features), layouts, name).get("label")
    return getattr(split.features.get(column), "names", None)


def read_split(split: Any, layouts: list[Layout], name: str) -> Iterator[Row]:
    columns = find_columns(split.column_names or list(next(iter(split))), layouts, name)
    names = class_names(split, layouts, name)
    for number, row in enumerate(split.select_columns(list(set(columns.values()))), 1):
        cells = {role: row[column] for role, column in columns.items()}
        if names and cells["label"] is not None:
            cells["label"] = names[cells["label"]] if cells["label"] >= 0 else None  # -1 means unlabelled
        yield Row(f"{name}, row {number}", cells, columns)
