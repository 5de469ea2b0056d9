"""Finds the modules of the user's own that a script imports, without running it."""

import ast
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path


def helpers_of(script: Path) -> list[Path]:
    """Finds the user's own modules and packages that the script imports, beside it or in the current folder."""
    helpers: list[Path] = []
    files = [script]
    for file in files:  # which grows on the way
        for name in imported_names(file):
            helper = _find(name, [script.parent, Path()])
            if helper and helper not in [script, *helpers]:
                helpers.append(helper)
                files += _python_files(helper)
    return sorted(helpers)


def code_files(script: Path) -> list[Path]:
    """Lists the script and the Python files of its helpers."""
    return [file for path in [script, *helpers_of(script)] for file in _python_files(path)]


def syntax_nodes(file: Path) -> list[ast.AST]:
    """Parses a Python file. One that does not parse gives nothing, and `check` reports it."""
    try:
        return _nodes_of(file.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return []


@lru_cache
def _nodes_of(source: bytes) -> list[ast.AST]:
    """Parses once, since each run of a sweep has the same script."""
    return list(ast.walk(ast.parse(source)))


def imported_names(file: Path) -> Iterator[str]:
    for node in syntax_nodes(file):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]


def _find(name: str, folders: list[Path]) -> Path | None:
    for folder in folders:
        if name != "htctune" and (folder / name / "__init__.py").is_file():
            return folder / name
        if (folder / f"{name}.py").is_file():
            return folder / f"{name}.py"
    return None


def _python_files(path: Path) -> list[Path]:
    return sorted(path.rglob("*.py")) if path.is_dir() else [path]
