"""The checksums of the texts that a model has trained on. They come with the model, so that no score counts those."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from htctune.errors import UserError

FILE = "training_checksums.txt"
COMPLETE, INCOMPLETE = "all", "some"  # its first line


@dataclass
class TrainedTexts:
    keys: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))  # sorted; see hold_out.keys_of
    is_complete: bool = True  # or the model has also been fine-tuned on texts that are unknown

    def __contains__(self, key: np.uint64) -> bool:
        return bool(self.keys.searchsorted(key, "right") > self.keys.searchsorted(key))

    def plus(self, keys: np.ndarray) -> "TrainedTexts":
        return TrainedTexts(np.union1d(self.keys, keys), self.is_complete)

    def write(self, folder: Path) -> None:
        lines = [COMPLETE if self.is_complete else INCOMPLETE, self.keys.tobytes().hex("\n", 8)]
        (folder / FILE).write_text("\n".join(lines) + "\n")

    @classmethod
    def read(cls, folder: Path) -> "TrainedTexts | None":
        try:
            extent, _, lines = (folder / FILE).read_text().partition("\n")
            return cls(np.sort(np.frombuffer(bytes.fromhex(lines), np.uint64)), extent == COMPLETE)
        except FileNotFoundError:
            return None
        except ValueError:
            raise UserError(f"{folder / FILE} is cut short or damaged. Copy it again.") from None
