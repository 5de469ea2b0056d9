"""Reads what a script declares, without running it: the arguments of `htctune.start` and of its trainer."""

import ast
from pathlib import Path
from typing import Literal

from htctune.job.user_modules import syntax_nodes

Kind = Literal["training", "prediction", "map", "own"]
KINDS: dict[str, Kind] = {"Settings": "training", "PredictionSettings": "prediction", "MapSettings": "map"}


def kind_of(script: Path) -> Kind:
    """Tells which flags the script takes. With a task or settings of its own, only the script can check them."""
    for call in _calls(script, "start"):
        arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
        if len(arguments) == 1:
            return KINDS.get(_public_name(arguments[0], script), "own")
    return "own"


def saves_checkpoints(files: list[Path]) -> bool:
    """Tells whether any call looks like one by which a job saves. `trainer.train()` takes no trainer."""
    calls = [node for file in files for node in syntax_nodes(file) if isinstance(node, ast.Call)]
    methods = {
        call.func.attr if isinstance(call.func, ast.Attribute) else ast.unparse(call.func)
        for call in calls
        if call.args or "trainer" in [keyword.arg for keyword in call.keywords]
    }
    return bool(methods & {"train", "begin", "map", "write_predictions"})


def trainer_hooks(script: Path) -> list[str] | None:
    """Names the arguments of the script's TokenBudgetTrainer. None means that they cannot be seen."""
    if not script.is_file():
        return []
    names = [keyword.arg for call in _calls(script, "TokenBudgetTrainer") for keyword in call.keywords]
    return [str(name) for name in names] if names and None not in names else None


def _calls(script: Path, name: str) -> list[ast.Call]:
    calls = [node for node in syntax_nodes(script) if isinstance(node, ast.Call)]
    return [call for call in calls if _public_name(call.func, script) == name]


def _public_name(expression: ast.expr, script: Path) -> str:
    """Tells which name of htctune an expression stands for, however that was imported."""
    text = ast.unparse(expression)
    for node in syntax_nodes(script):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else []:
            bound = alias.asname or alias.name
            if isinstance(node, ast.ImportFrom) and node.module == "htctune" and bound == text:
                return alias.name
            if isinstance(node, ast.Import) and alias.name == "htctune" and text.startswith(f"{bound}."):
                return text.removeprefix(f"{bound}.")
    return ""
