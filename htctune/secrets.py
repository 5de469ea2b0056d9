"""Reads .env, and keeps what it holds out of all output."""

import os
import re
from pathlib import Path

from dotenv.parser import parse_stream

from htctune.errors import UserError

SECRET_NAMES = ("HF_TOKEN", "WANDB_API_KEY")
SECRET_FLAG = re.compile(r"-(.*[-_])?(token|api[-_]?key|secret|password)", re.IGNORECASE)


def read_env_file(path: Path = Path(".env")) -> dict[str, str]:
    """Returns the file's Hugging Face and W&B variables.

    A folder gives none: many people have a virtual environment by this name.
    """
    if not path.is_file():
        return {}
    try:
        with path.open(encoding="utf-8-sig") as file:
            lines = list(parse_stream(file))
    except UnicodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None
    for line in lines:
        if line.error or "\0" in line.original.string:
            raise UserError(f"{path}, line {line.original.line}: expected NAME=value, in UTF-8.")
    return {
        line.key: line.value.strip()
        for line in lines
        if line.key and line.value and line.key.startswith(("HF_TOKEN", "WANDB_"))
    }


def load_env_file() -> None:
    for name, value in read_env_file().items():
        os.environ[name] = os.environ.get(name) or value


def redact(text: str) -> str:
    for name in SECRET_NAMES:
        if len(secret := os.environ.get(name, "").strip()) >= 8:
            text = text.replace(secret, f"<{name}>")
    return text


def redact_flags(words: list[str]) -> list[str]:
    """Also hides the value of a flag such as --hub_token."""
    shown = []
    for previous, word in zip(["", *words], words, strict=False):
        name, has_value, _ = word.partition("=")
        if has_value and SECRET_FLAG.fullmatch(name):
            word = f"{name}=<hidden>"
        elif SECRET_FLAG.fullmatch(previous) and not word.startswith("--"):
            word = "<hidden>"
        shown.append(redact(word))
    return shown
