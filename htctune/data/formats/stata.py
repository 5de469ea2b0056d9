"""Reads Stata's .dta files. A number that has a value label is read as that label."""

from collections.abc import Iterator
from typing import IO

from htctune.data.columns import Layout, find_columns
from htctune.data.labels.missing import CODE
from htctune.data.rows import ReadOptions, Row


def read_stata(file: IO[bytes], name: str, layouts: list[Layout], options: ReadOptions) -> Iterator[Row]:
    import pandas as pd

    with pd.read_stata(file, chunksize=1000, order_categoricals=False) as chunks:
        for chunk in chunks:
            columns = find_columns(list(chunk.columns), layouts, name)
            cells = chunk.convert_dtypes().astype(object)  # so that whole numbers stay whole beside missing ones
            # A code such as -99 stays a number, or its label "Refused" would pass for a class.
            pairs = (pair for labels in chunks.value_labels().values() for pair in labels.items())
            codes = {label: int(code) for code, label in pairs if code < -1 and CODE.fullmatch(str(code))}
            cells = cells.replace(dict.fromkeys(chunk.select_dtypes("category"), codes) if codes else {})
            for index, record in cells.where(cells.notna(), None).to_dict("index").items():
                yield Row.of(f"{name}, row {index + 1}", record, columns)
