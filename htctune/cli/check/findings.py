"""Collects what the checks find. A failure in one topic does not hide the next."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from htctune.errors import MachineError, UserError

Level = Literal["ok", "warning", "not checked", "problem"]


@dataclass(frozen=True)
class Finding:
    topic: str
    level: Level
    text: str


class Findings(list[Finding]):
    def __init__(self, findings: Iterable[Finding] = ()) -> None:
        super().__init__(findings)
        self.steps: dict[str, int] = {}  # about how many each run will take, where that could be told
        self.checkpoint_bytes = 0.0  # of the largest
        self.staged_model_bytes = 0.0  # of the largest model that will stay on staging

    def add(self, topic: str, text: str, level: Level = "ok") -> None:
        if (finding := Finding(topic, level, text)) not in self:  # the runs of a sweep have much in common
            self.append(finding)

    @contextmanager
    def about(self, topic: str) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            self.add(topic, str(error), "problem")
        except MachineError as error:
            self.add(topic, str(error), "not checked")
