"""Gives a setting's text the type that its declaration asks for."""

import json
import math
import typing
from enum import Enum
from types import NoneType, UnionType
from typing import Any, Literal

from htctune.errors import UserError

BOOLEANS = {"true": True, "yes": True, "on": True, "1": True}
BOOLEANS |= {"false": False, "no": False, "off": False, "0": False}


def convert(name: str, value: Any, annotation: Any) -> Any:
    """Converts a setting's value to its declared type.

    `value` is text, a list or a mapping. An empty list is a flag given without a value.
    """
    is_union = typing.get_origin(annotation) in (typing.Union, UnionType)
    kinds = [kind for kind in typing.get_args(annotation) if kind is not NoneType] if is_union else [annotation]
    # Trainer adds `| str` to choices, lists and mappings, which would let any text through.
    kinds = [kind for kind in kinds if _choices(kind) or typing.get_origin(kind)] or kinds
    if value == [] and bool not in kinds:
        raise UserError(f"{name} needs a value.")
    for kind in kinds:
        try:
            return _as_kind(value, kind)
        except (ValueError, TypeError, KeyError, AttributeError):
            continue
    described = {bool: "true or false", int: "a whole number", float: "a number", str: "a single value"}
    choices = _choices(kinds[0])
    expected = "one of " + ", ".join(choices) if choices else described.get(kinds[0], "a list or mapping")
    raise UserError(f"{name} must be {expected}, not {value!r}.")


def _as_kind(value: Any, kind: Any) -> Any:
    kind = kind if _choices(kind) else typing.get_origin(kind) or kind
    if kind is bool:
        return value == [] or BOOLEANS[value.lower()]
    if kind in (int, float) and math.isfinite(number := float(value)):
        if number.is_integer():
            return int(number)
        if kind is float:
            return number
    if kind is list and not isinstance(value, dict):
        items = value.split(",") if isinstance(value, str) else value
        return [item.strip() for item in items]
    if kind is dict:
        return dict(json.loads(value)) if isinstance(value, str) else {k: _guess(v) for k, v in value.items()}
    if (kind is str and isinstance(value, str)) or value in _choices(kind):
        return value
    raise ValueError(value)


def _choices(kind: Any) -> list[str]:
    if isinstance(kind, type) and issubclass(kind, Enum):
        return [member.value for member in kind]
    return list(typing.get_args(kind)) if typing.get_origin(kind) is Literal else []


def _guess(value: Any) -> Any:
    """Converts a value to a number or a boolean if it can.

    The values inside a mapping, such as lr_scheduler_kwargs, have no declared type.
    """
    for kind in (float, bool):
        try:
            return _as_kind(value, kind)
        except (ValueError, TypeError, KeyError, AttributeError):
            continue
    return value
