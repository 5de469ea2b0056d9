"""Finds the imports from htctune that a script makes and the kit does not offer."""

import ast
from collections.abc import Iterator
from pathlib import Path

from htctune.job.user_modules import syntax_nodes

ADVICE = "Import only from htctune itself. CHANGELOG.md gives the lines to change, under Upgrading."


def broken_imports(file: Path, kit: Path) -> Iterator[str]:
    """Gives a message for each broken import. `kit` is the folder whose htctune/ the job will get."""
    for node in syntax_nodes(file):
        wanted: list[tuple[str, str | None]]
        if isinstance(node, ast.Import):
            wanted = [(alias.name, None) for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and not node.level:
            wanted = [(node.module or "", alias.name) for alias in node.names]
        else:
            continue
        for module, name in wanted:
            if module.partition(".")[0] == "htctune" and not _exists(kit / module.replace(".", "/"), name):
                yield f"{file}, line {node.lineno}: the kit has no {module}{f'.{name}' if name else ''}."


def _exists(module: Path, name: str | None) -> bool:
    source = module / "__init__.py" if (module / "__init__.py").is_file() else module.with_suffix(".py")
    if not source.is_file() or name in (None, "*"):
        return source.is_file()
    return name in set(_bound_names(source)) or _exists(module / str(name), None)


def _bound_names(source: Path) -> Iterator[str]:
    for node in syntax_nodes(source):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.alias):
            yield node.asname or node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
