"""Calls a user's function on batches of rows, checks its answers, and finds the row on which it fails."""

import gc
import json
import sys
import traceback
from collections.abc import Callable, Container, Iterator, Mapping
from datetime import date, time
from decimal import Decimal
from pathlib import Path
from typing import Any, NoReturn

from htctune.data.formats.vectors import as_vector
from htctune.data.formats.writers import HALF_CHARACTER, Record, as_cell
from htctune.data.rows import Row
from htctune.errors import MachineError, UserError, explain, first_line, is_out_of_gpu_memory
from htctune.log import log
from htctune.predict.saved_answers import Answer
from htctune.secrets import redact


class Function:
    def __init__(
        self,
        answer: Callable[[list[Record]], Any],
        batch_size: int,
        sort_by: Callable[[Record], Any] | None,
        for_function: Callable[[Row], Record],
        keys: list[str] | None,
    ) -> None:
        self.answer, self.sort_by, self.for_function = answer, sort_by, for_function
        self.batch_size = self.window_step = batch_size
        self.keys = keys  # of every answer, once there is one
        self.is_running = False

    def answers(
        self, window: list[Row], done: Container[int], heed_signal: Callable[..., None]
    ) -> Iterator[dict[int, Answer]]:
        waiting = [index for index in range(len(window)) if index not in done]
        if self.sort_by:  # the largest first, so that a lack of memory shows at once
            waiting.sort(key=lambda index: self._sort_key(window[index]), reverse=True)
        while waiting:
            batch = waiting[: self.batch_size]
            rows = [window[index] for index in batch]
            try:
                answers = self._call(rows)
            except (Exception, SystemExit) as error:
                heed_signal()  # which may have ended a process that the function needs
                if not (is_out_of_gpu_memory(error) and rows[1:]):
                    self._blame(rows, error)
            else:
                yield dict(zip(batch, self._checked(answers, rows), strict=True))
                del waiting[: len(batch)]
                continue
            self._make_room(len(rows))  # only now, since the error has held on to the function's tensors

    def _call(self, rows: list[Row]) -> Any:
        self.is_running = True
        try:
            given = [self.for_function(row) for row in rows]
            answers = self.answer(seen := given.copy())
            answers = list(answers) if isinstance(answers, Iterator) else answers
        finally:
            self.is_running = False
        if (order := list(map(id, seen))) != (own := list(map(id, given))) and sorted(order) == sorted(own):
            raise UserError("It has changed the order of its rows. To sort them, give sort_by= to job.map.")
        return answers

    def _sort_key(self, row: Row) -> Any:
        assert self.sort_by
        try:
            return self.sort_by(self.for_function(row))
        except Exception as error:
            _fail(row.place, error)

    def _make_room(self, rows: int) -> None:
        gc.collect()
        if torch := sys.modules.get("torch"):
            torch.cuda.empty_cache()
        self.batch_size = rows // 2
        log.info(f"Out of GPU memory. Going on in batches of {self.batch_size} rows.")

    def _blame(self, rows: list[Row], error: BaseException) -> NoReturn:
        """Tries the rows one by one, to name the first that fails."""
        if isinstance(fault := explain(error), MachineError):
            raise fault from None
        if not rows[1:]:
            _fail(rows[0].place, error)
        for row in rows if "CUDA error" not in str(error) else []:  # after which any call would fail
            try:
                self._call([row])
            except (Exception, SystemExit) as own_error:
                self._blame([row], own_error)
        _fail(_batch(rows), error)

    def _checked(self, answers: Any, rows: list[Row]) -> list[Answer]:
        if not isinstance(answers, list | tuple):
            raise UserError(f"Your function must return a list of dictionaries, but gave {type(answers).__name__}.")
        if len(answers) != len(rows):
            raise UserError(f"Your function gave {len(answers)} answer(s) for {_batch(rows)}. Give one for each row.")
        return [self._as_answer(answer, row) for answer, row in zip(answers, rows, strict=True)]

    def _as_answer(self, answer: Any, row: Row) -> Answer:
        if not isinstance(answer, Mapping):
            example = '{"prediction": ...}'
            raise UserError(f"{row.place}: the answer must be such as {example}, but is {type(answer).__name__}.")
        try:
            cells = {str(name): _as_cell(value) for name, value in answer.items()}
        except ValueError as error:
            raise UserError(f"{row.place}: the answer holds {error}, which no table can.") from None
        self.keys = list(cells) if self.keys is None else self.keys
        if list(cells) != self.keys and cells.keys() != set(self.keys):
            raise UserError(
                f"{row.place}: the answer has the keys {list(cells)}, but the earlier ones have {self.keys}. "
                "Give every answer the same keys, with None where a value is missing."
            )
        return cells


def _as_cell(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value  # of NumPy or torch
    if not (isinstance(value, list) and {*map(type, value)} == {float}):
        value = _as_in_json(value)
    return as_vector(value) if isinstance(value, list) and float in {*map(type, value)} <= {float, int} else value


def _as_in_json(value: Any) -> Any:
    """Returns the value as a checkpoint would give it back, so that an eviction changes nothing."""
    if isinstance(value, str) and not value.isascii() and HALF_CHARACTER.search(value):
        raise ValueError("half of a character")
    if value is None or type(value) in (str, int, float, bool):
        return value
    if hasattr(value, "tolist"):
        return _as_in_json(value.tolist())
    if isinstance(value, Mapping):
        return {str(name): _as_in_json(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_in_json(item) for item in value]
    if isinstance(value, str | int | float):  # such as a member of an Enum
        return json.loads(json.dumps(value))
    if isinstance(value, bytes | date | time | Decimal | Path):
        return as_cell(value)
    raise ValueError(f"a value of the type {type(value).__name__}")


def _batch(rows: list[Row]) -> str:
    return f"the batch of {len(rows)} row(s) that begins with {rows[0].place}"


def _fail(place: str, error: BaseException) -> NoReturn:
    if not (cause := explain(error)):
        log.warning(redact("".join(traceback.format_exception(error))))
    detail = str(cause or f"{type(error).__name__}: {first_line(error)}").rstrip(".")
    raise UserError(f"Your function failed on {place}: {detail}. The finished rows are kept.") from None
