"""Holds a list of floats as an array, which takes a fraction of the room and time of its digits."""

import base64
from array import array
from typing import Any

KEY = "htctune vector"


def as_vector(numbers: list[float]) -> "array[float]":
    """Uses 32 bits for each number, unless that would change one."""
    single, double = array("f", numbers), array("d", numbers)
    return single if array("d", single).tobytes() == double.tobytes() else double


def pack_vector(vector: "array[float]") -> dict[str, str]:
    return {KEY: vector.typecode + base64.b64encode(vector).decode()}


def unpack_vector(value: dict[str, Any]) -> Any:
    """Undoes `pack_vector`, and leaves any other JSON object as it is."""
    return array(value[KEY][0], base64.b64decode(value[KEY][1:])) if KEY in value else value
