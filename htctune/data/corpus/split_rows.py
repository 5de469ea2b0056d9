"""Reads the training or the validation rows once more, with their cells. The prepared data has only their tokens."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from htctune.data.corpus.items import Item
from htctune.data.reader import Reader
from htctune.data.remarks import Counts
from htctune.data.splits.hold_out import WHOLE_ROW, keys_of, read_keys


@dataclass
class SplitRows:
    new_reader: Callable[[], Reader]
    keys: dict[str, np.ndarray]  # of the rows in "train" and in "validation"

    def read(self, role: str, heed_signal: Callable[[], None]) -> Iterator[Item]:
        reader, wanted = self.new_reader(), np.unique(self.keys[role][:, WHOLE_ROW])
        reader.read_again()
        for row, example in reader.rows(role if role in reader.roles else "train", Counts()):
            heed_signal()
            key = read_keys(keys_of(example))[0, WHOLE_ROW]
            if wanted.searchsorted(key, "right") > wanted.searchsorted(key):
                yield Item(row, replace(example, is_labelled=True), reader.task.true_label(example))
