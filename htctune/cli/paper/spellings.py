"""Makes labels and ids comparable between files that different programs have saved."""

from typing import Any

from htctune.data.labels.collecting import plain
from htctune.data.rows import cell_text
from htctune.data.splits.hold_out import WHOLE_NUMBER


class Spellings(dict[str, str]):
    """The first spelling of each class."""

    def of(self, label: Any) -> Any:
        if isinstance(label, list):
            return sorted(set(map(self.of, label)))
        return self.setdefault(plain(label), label) if isinstance(label, str) else label


def as_id(cell: Any, place: str) -> str:
    return WHOLE_NUMBER.sub(r"\1", cell_text(cell, place).strip())


def as_list(label: Any) -> list[Any]:
    return label if isinstance(label, list) else [label]
