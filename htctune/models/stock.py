"""Tells a model that is made of the libraries' own layers from one that a script has changed."""

from typing import Any

LIBRARIES = ("torch", "transformers", "peft", "bitsandbytes")


def is_stock(model: Any) -> bool:
    return all(type(part).__module__.partition(".")[0] in LIBRARIES for part in model.modules())


def unwrapped(model: Any) -> Any:
    """Takes the model out of peft's wrapper, if it has one."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model
