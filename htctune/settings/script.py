"""Reads a script without running it, since what a setting does can depend on the script's hooks."""

import ast
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

from htctune.errors import UserError


def parse_script(path: Path) -> ast.Module:
    try:
        source = path.read_bytes()
        compile(source, path, "exec", dont_inherit=True)  # which finds more than parsing does
    except OSError as error:
        raise UserError(f"Cannot read the script {path}: {error.strerror}. Check the path.") from None
    except (SyntaxError, ValueError) as error:
        line = getattr(error, "lineno", None) or 1
        raise UserError(f"{path}, line {line}: {error.args[0]}.") from None
    return ast.parse(source)


def helpers_of(script: Path) -> list[Path]:
    """The user's own modules and packages that the script imports, from beside it or from the current folder."""
    helpers: list[Path] = []
    files = [script]
    for file in files:  # which grows on the way
        for name in _imported_names(file):
            helper = _find(name, [script.parent, Path()])
            if helper and helper not in [script, *helpers]:
                helpers.append(helper)
                files += _python_files(helper)
    return sorted(helpers)


def code_files(script: Path) -> list[Path]:
    """The script and the Python files of its helpers."""
    return [file for path in [script, *helpers_of(script)] for file in _python_files(path)]


def names_in(script: Path) -> set[str]:
    """Every name and text in the code of the script and its helpers. Comments do not count."""
    nodes = [node for file in code_files(script) for node in _nodes(file)]
    return {value for node in nodes for _, value in ast.iter_fields(node) if isinstance(value, str)}


def takes_settings(script: Path, reader: str = "read_settings") -> bool:
    """Whether it leaves all its flags to that function of the kit, as a copy of train.py does to `read_settings`."""
    imports = [node for node in _nodes(script) if isinstance(node, ast.ImportFrom)]
    from_kit = [alias.name for node in imports if (node.module or "").startswith("htctune") for alias in node.names]
    starts = [
        node for node in _nodes(script) if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("start")
    ]
    is_passed = any(ast.unparse(node).endswith((f"({reader})", f"={reader})")) for node in starts)
    return reader in from_kit and is_passed and not names_in(script) & {"argv", "argparse", "OWN_FIELDS"}


def _nodes(file: Path) -> list[ast.AST]:
    """Nothing for a file that does not parse: the script may never import it, and `check` reports it."""
    try:
        return _nodes_of(file.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return []


@lru_cache
def _nodes_of(source: bytes) -> list[ast.AST]:
    """Each run of a sweep asks of the same script."""
    return list(ast.walk(ast.parse(source)))


def _imported_names(file: Path) -> Iterator[str]:
    for node in _nodes(file):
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
