"""Finds the files and folders that a script of the user's own will read, by the names that it is given."""

import ast
import os
import re
from collections.abc import Iterator
from pathlib import Path

from htctune.job.user_modules import code_files, syntax_nodes
from htctune.storage.archive import fingerprint

CONFIGS, MAX_CONFIG_BYTES = (".yaml", ".yml", ".json", ".toml", ".ini", ".cfg"), 100_000
SETTING = re.compile(r"""(?:([\w.-]+)["']?\s*[:=]|^\s*-)\s*["']?([^"'#\n,{}\[\]]+)""", re.MULTILINE)
IS_WRITTEN = re.compile(r"(^|[-_.])(out|output|outdir|save|log|logs|logging|cache)($|[-_.])")  # a setting's name
OF_THE_KIT = ("results", "logs", "htctune")  # as whole folders


def named_paths(script: Path, flags: list[str]) -> list[Path]:
    """Lists what exists among the values of the flags, of their defaults, and of any config file that those name."""
    paths: list[Path] = []
    settings = [*_given(flags)]
    settings += [(name, value) for name, value in _defaults(script) if name not in dict(settings)]
    for name, value in settings:  # which grows on the way
        path = Path(os.path.normpath(value.strip() or "."))
        is_wanted = not IS_WRITTEN.search(name) and path.name[:1] not in ("", ".") and str(path) not in OF_THE_KIT
        if is_wanted and path not in paths and os.path.exists(path):  # noqa: PTH110 (Path raises for a long value)
            paths.append(path)
            if path.suffix in CONFIGS and path.is_file() and path.stat().st_size <= MAX_CONFIG_BYTES:
                settings += SETTING.findall(path.read_text(errors="replace"))
    return paths


def can_travel(path: Path) -> bool:
    """Tells whether HTCondor can give the file to a job under that same path."""
    return not (path.is_absolute() or ".." in path.parts or "," in str(path))


def _given(flags: list[str]) -> Iterator[tuple[str, str]]:
    name = ""
    for word in flags:
        if word.startswith("-") or ("=" in word and not name):
            name, _, word = word.lstrip("-").partition("=")
        if word:
            yield name, word


def _defaults(script: Path) -> Iterator[tuple[str, str]]:
    for node in (node for file in code_files(script) for node in syntax_nodes(file)):
        match node:
            case ast.Call(func=ast.Attribute(attr="add_argument"), args=[*_, ast.Constant(str(name))]):
                for keyword in (keyword for keyword in node.keywords if keyword.arg == "default"):
                    texts = (each.value for each in ast.walk(keyword.value) if isinstance(each, ast.Constant))
                    yield from ((name.lstrip("-"), text) for text in texts if isinstance(text, str))


def checksums_of_named(script: Path, flags: list[str]) -> dict[Path, str]:
    """Identifies the files and the models among the named paths. Any other folder may be too large to read."""
    paths = [path for path in named_paths(script, flags) if path.is_file() or any(path.glob("*config.json"))]
    return {path: fingerprint([path]) for path in paths}
