"""Finds the files and folders that a script of the user's own will read, by the names that it is given."""

import ast
import glob
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from htctune.job.user_modules import code_files, syntax_nodes
from htctune.storage.archive import fingerprint

CONFIGS, MAX_CONFIG_BYTES = (".yaml", ".yml", ".json", ".toml", ".ini", ".cfg"), 100_000
SETTING = re.compile(r"""(?:([\w.-]+)["']?\s*[:=]|^\s*-)\s*["']?([^"'#\n,{}\[\]]+)""", re.MULTILINE)
IS_WRITTEN = re.compile(r"(^|[-_.])(out|output|outdir|save|log|logs|logging|cache)($|[-_.])")  # a setting's name
TABLES = (".csv", ".tsv", ".jsonl", ".parquet")
MAX_MATCHES = 100  # of a pattern that are sent one by one, and not as their folder
OF_THE_KIT = ("results", "logs", "htctune")  # as whole folders


def named_paths(script: Path, flags: list[str]) -> list[Path]:
    """Lists what exists among the values of the flags, of their defaults, and of any config file that those name."""
    paths: list[Path] = []
    settings = [*_given(flags)]
    settings += [(name, value) for name, value in _defaults(script) if name not in dict(settings)]
    for name, value in settings:  # which grows on the way
        for path in [] if IS_WRITTEN.search(name) else _paths_in(value):
            if path.name[:1] not in ("", ".") and str(path) not in OF_THE_KIT and path not in paths:
                paths.append(path)
                if path.suffix in CONFIGS and path.is_file() and path.stat().st_size <= MAX_CONFIG_BYTES:
                    found = SETTING.findall(path.read_text(errors="replace"))
                    beside = [(key, f"{path.parent}/{text}") for key, text in found if text.strip().endswith(CONFIGS)]
                    settings += found + beside
    return paths


def checksums_of_named(script: Path, flags: list[str]) -> dict[Path, str]:
    """Identifies the files and the models among the named paths. Any other folder may be too large to read."""
    paths = [path for path in named_paths(script, flags) if path.is_file() or any(path.glob("*config.json"))]
    return {path: fingerprint([path]) for path in paths}


def absent_paths(flags: list[str]) -> list[str]:
    """Lists the flags' values that look like a file to read, but name none."""
    given = [(name, value) for name, value in _given(flags) if not IS_WRITTEN.search(name) and "://" not in value]
    values = [value for name, value in given if value.endswith(CONFIGS + TABLES) or name.endswith("file")]
    return [value for value in values if not _paths_in(value)]


def declared_flags(script: Path) -> set[str]:
    """Names the flags that the script gives to argparse."""
    return {name for call in _declarations(script) for name in _texts_in(call.args)}


def can_travel(path: Path) -> bool:
    """Tells whether HTCondor can give the file to a job under that same path."""
    return not (path.is_absolute() or ".." in path.parts or "," in str(path))


def _paths_in(value: str) -> list[Path]:
    """Finds what a value names: a path, several with commas between them, or a pattern."""
    text = os.path.normpath(value.strip() or ".")
    if os.path.exists(text):  # noqa: PTH110 (Path raises for a long value)
        return [Path(text)]
    if "," in text:  # as in a sentence, so all parts have to be paths
        parts = list(map(_paths_in, text.split(",")))
        return [path for part in parts for path in part] if all(parts) else []
    is_pattern = "*" in text and re.search(r"\w/|\.\w", text)
    matches = sorted(glob.glob(text, recursive=True)) if is_pattern else []  # noqa: PTH207 (it may be absolute)
    folder = os.path.commonpath(matches) if len(matches) > MAX_MATCHES else ""
    return [Path(folder)] if folder else list(map(Path, matches))


def _given(flags: list[str]) -> Iterator[tuple[str, str]]:
    name = ""
    for word in flags:
        if word.startswith("-") or ("=" in word and not name):
            name, _, word = word.lstrip("-").partition("=")
        if word:
            yield name, word


def _declarations(script: Path) -> Iterator[ast.Call]:
    for node in (node for file in code_files(script) for node in syntax_nodes(file)):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr == "add_argument":
            yield node


def _defaults(script: Path) -> Iterator[tuple[str, str]]:
    for call in _declarations(script):
        texts = _texts_in([keyword.value for keyword in call.keywords if keyword.arg == "default"])
        yield from ((name.lstrip("-"), text) for name in _texts_in(call.args)[-1:] for text in texts)


def _texts_in(nodes: Sequence[ast.AST]) -> list[str]:
    values = (each.value for node in nodes for each in ast.walk(node) if isinstance(each, ast.Constant))
    return [value for value in values if isinstance(value, str)]
