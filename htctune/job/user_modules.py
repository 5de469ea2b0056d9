"""Finds the modules of the user's own that a script imports, without running it."""

import ast
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path


def helpers_of(script: Path) -> list[Path]:
    """Finds the user's own modules and packages that the script imports, beside it, here or in src/."""
    helpers: list[Path] = []
    files = [script]
    for file in files:  # which grows on the way
        for name in imported_modules(file):
            helper = _find(name, [script.parent, Path(), Path("src")])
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
    return (module.partition(".")[0] for module in imported_modules(file))


def imported_modules(file: Path) -> Iterator[str]:
    return (module for node in syntax_nodes(file) for module in modules_of(node) if not module.startswith("."))


def modules_of(node: ast.AST) -> list[str]:
    """Gives the dotted names that an import statement asks for. `from a import b` may mean the module a.b."""
    if isinstance(node, ast.ImportFrom):
        return ["." * node.level + ".".join(filter(None, [node.module, alias.name])) for alias in node.names]
    return [alias.name for alias in node.names] if isinstance(node, ast.Import) else []


def _find(module: str, folders: list[Path]) -> Path | None:
    name, inner, *_ = [*module.split("."), "__init__"]
    for folder in folders:
        # A folder without __init__.py is a package too, if it has the module that is asked for.
        files = ["__init__.py", f"{inner}.py", f"{inner}/__init__.py"]
        if name != "htctune" and any((folder / name / file).is_file() for file in files):
            return folder / name
        if (folder / f"{name}.py").is_file():
            return folder / f"{name}.py"
    return None


def _python_files(path: Path) -> list[Path]:
    return sorted(path.rglob("*.py")) if path.is_dir() else [path]
