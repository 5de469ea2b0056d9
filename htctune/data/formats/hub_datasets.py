"""Reads the rows of a Hugging Face data set."""

import re
from collections.abc import Iterator
from typing import Any

import datasets

from htctune.data.columns import Layout, find_columns, is_side_column
from htctune.data.hub import downloading
from htctune.data.rows import Row, without_nulls
from htctune.data.sources import DataSource
from htctune.errors import UserError
from htctune.settings import Settings

# datasets would report each load to a counter on the web, even that of a local folder.
datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False


def load_splits(settings: Settings, source: DataSource, streaming: bool = False) -> dict[str, Any]:
    """Loads the data set's rows for "train" and, if it has them, for "validation" and "test"."""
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
            splits = {"train": settings.train_split, "validation": validation, "test": settings.test_split}
            return {role: load(split) for role, split in splits.items() if split}
    except (ValueError, RuntimeError, FileNotFoundError, datasets.exceptions.DatasetsError) as error:
        raise UserError(
            f"Cannot load the data set {settings.dataset_name}: {error}\n"
            "Check --dataset_config, --train_split, --validation_split and --test_split, "
            "or use a copy with --train_file."
        ) from None


def class_names(split: Any, layouts: list[Layout], name: str) -> list[str] | None:
    """Returns the label names that the data set declares, in its own order."""
    if not split.features:
        return None
    column = find_columns(list(split.features), layouts, name).get("label")
    feature = split.features.get(column)
    names = getattr(getattr(feature, "feature", feature), "names", None)  # also of a list of labels
    return names and [name.strip() for name in names]  # as a label in a cell is


def read_split(split: Any, layouts: list[Layout], name: str, whole: bool = False) -> Iterator[Row]:
    header = split.column_names or list(next(iter(split)))
    columns = find_columns(header, layouts, name)
    names = class_names(split, layouts, name)
    # That a row has an image is all there is to know of it, and to decode it would take other libraries.
    features = (split.features or {}).items()
    media = {column: "media" for column, kind in features if re.search(r"\b(Image|Audio|Video|Pdf)\(", repr(kind))}
    needed = [
        column
        for column in header
        if column in columns.values() or ((whole or is_side_column(column)) and column not in media)
    ]
    for number, record in enumerate(split.select_columns(needed), 1):
        row = Row.of(f"{name}, row {number}", dict.fromkeys(header) | media | without_nulls(record), columns)
        if names:
            row.cells["label"] = row.record[columns["label"]] = _named(row.cells["label"], names)
        yield row


def _named(cell: Any, names: list[str]) -> Any:
    if isinstance(cell, list):
        return [_named(index, names) for index in cell]
    return None if cell is None or cell < 0 else names[cell]  # -1 means unlabelled
