"""The package keeps the shape that docs/architecture.md draws."""

import ast
import graphlib
import re
import subprocess
import sys

from htctune.tasks import TASKS
from tests.harness import KIT

# Each may import those after it. The modules at the package's top, such as errors.py, come last.
ORDER = [
    "selftest",
    "access",
    "prediction",
    "tasks",
    "scores",
    "worker",
    "resume",
    "job",
    "data",
    "storage",
    "settings",
    None,
]
WITHOUT_TORCH = ["access", "tasks", "scores", "data", "storage", "settings"]
MODULES = {
    ".".join(path.relative_to(KIT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(path.read_text())
    for path in (KIT / "htctune").rglob("*.py")
}


def room_of(module):
    room = [*module.split("."), None][1]
    return room if (KIT / "htctune" / str(room)).is_dir() else None


def imports_of(module):
    """Also those inside functions, and those only for type checking."""
    for node in ast.walk(MODULES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            for alias in node.names:
                yield f"{node.module}.{alias.name}" if f"{node.module}.{alias.name}" in MODULES else node.module


IMPORTS = {module: set(imports_of(module)) for module in MODULES.keys() - {"htctune"}}
OWN_IMPORTS = {module: {name for name in names if name.startswith("htctune.")} for module, names in IMPORTS.items()}


def test_imports_point_down_with_no_circle():
    pairs = [(module, name) for module, names in OWN_IMPORTS.items() for name in names]
    assert len(pairs) > 300
    assert [(module, name) for module, name in pairs if ORDER.index(room_of(module)) > ORDER.index(room_of(name))] == []
    graphlib.TopologicalSorter(OWN_IMPORTS).prepare()


def test_the_kit_uses_no_old_import_path():
    assert set().union(*OWN_IMPORTS.values()) <= MODULES.keys()


def test_the_job_knows_nothing_of_trainer():
    libraries = {name.partition(".")[0] for module in IMPORTS if room_of(module) == "job" for name in IMPORTS[module]}
    assert "torch" in libraries and not libraries & {"transformers", "peft"}


def test_the_worker_knows_nothing_of_checkpoints():
    used = {name for module in OWN_IMPORTS if room_of(module) == "worker" for name in OWN_IMPORTS[module]}
    assert not {name for name in used if room_of(name) == "resume" or "checkpoint" in name}


def test_only_a_task_knows_which_task_it_is():
    """Apart from the default of --task, and the self-test, which makes up rows for each."""
    knowing = {
        module
        for module, tree in MODULES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Constant) and node.value in TASKS and room_of(module) not in ("tasks", "selftest")
    }
    assert knowing == {"htctune.settings.declarations", "htctune.old_names"}


def test_the_record_has_one_writer():
    assignment = re.compile(r"\b(record|start)\.\w+(, [\w.]+)* [-+|]?= ")
    rooms = ("job", "resume", "worker", "tasks", "data", "prediction")
    files = [path for room in rooms for path in (KIT / "htctune" / room).glob("*.py")]
    assert [path.name for path in files if assignment.search(path.read_text())] == ["run.py"]


def test_the_command_imports_no_torch():
    """Not even inside a function. The tests of each command also watch that it stays unloaded."""
    command = [module for module in IMPORTS if room_of(module) == "access"]
    used = {room_of(name) for module in command for name in OWN_IMPORTS[module]}
    assert used <= {*WITHOUT_TORCH, None}
    below = [module for module in IMPORTS if room_of(module) in {*WITHOUT_TORCH, None} - {"tasks"}]
    assert [module for module in below if "torch" in {name.partition(".")[0] for name in IMPORTS[module]}] == []

    modules = ", ".join(module for module in IMPORTS if room_of(module) in WITHOUT_TORCH)
    subprocess.run([sys.executable, "-c", f"import sys; sys.modules['torch'] = None; import {modules}"], check=True)
    loaded = "import sys, htctune.cli.main, htctune.tasks; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", loaded], check=True)
