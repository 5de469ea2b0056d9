"""The package keeps the shape that docs/architecture.md draws."""

import ast
import graphlib
import re
import subprocess
import sys

import htctune
from htctune.tasks import TASKS
from htctune.version import VERSION
from tests.harness import KIT

# Each may import those after it. The modules at the package's top, such as errors.py, come last.
ORDER = [*"selftest cli api predict tasks trainer models resume job data storage settings".split(), None]
WITHOUT_TORCH = ["cli", "data", "storage", "settings"]
PUBLIC = """
    Example Head Job MapSettings Metrics PredictionSettings Settings TASKS Task TokenBudgetTrainer UserError exporter
    find_model_and_data find_model_and_input fingerprint load_data load_model load_predictor read_input setting start
    task_of training_arguments write_predictions
""".split()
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


def test_the_package_knows_its_version():
    assert f'\nversion = "{VERSION}"' in (KIT / "pyproject.toml").read_text()


def test_the_kit_uses_no_old_import_path():
    assert set().union(*OWN_IMPORTS.values()) <= MODULES.keys()


def test_the_public_names_are_pinned_and_on_one_page():
    assert sorted(htctune.__all__) == sorted(PUBLIC) and all(getattr(htctune, name) for name in PUBLIC)
    assert set(re.findall(r"`htctune\.(\w+)", (KIT / "docs/api.md").read_text())) == set(PUBLIC)


def test_scripts_import_only_the_front_and_only_at_the_top():
    for script in [KIT / "train.py", KIT / "predict.py", *KIT.glob("examples/*.py")]:
        tree = ast.parse(script.read_text())
        assert all(node in tree.body for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom))
        assert set(re.findall(r"\bhtctune\.(\w+)", script.read_text())) <= set(PUBLIC), script


def test_the_job_knows_nothing_of_trainer():
    libraries = {name.partition(".")[0] for module in IMPORTS if room_of(module) == "job" for name in IMPORTS[module]}
    assert "torch" in libraries and not libraries & {"transformers", "peft"}


def test_the_trainer_knows_nothing_of_checkpoints():
    used = {name for module in OWN_IMPORTS if room_of(module) in ("trainer", "models") for name in OWN_IMPORTS[module]}
    assert not {name for name in used if room_of(name) == "resume" or "checkpoint" in name} - {"htctune.resume.extras"}


def test_only_a_task_knows_which_task_it_is():
    """Apart from the default of --task, the self-test, and transformers' own problem_type "regression"."""
    knowing = {
        module
        for module, tree in MODULES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Constant) and node.value in TASKS and room_of(module) not in ("tasks", "selftest")
    }
    assert knowing == {"htctune.settings.declarations", "htctune.models.heads"}


def test_the_record_has_one_writer():
    assignment = re.compile(r"\b(record|start)\.\w+(, [\w.]+)* [-+|]?= ")
    rooms = ("job", "resume", "trainer", "models", "tasks", "data", "predict", "api")
    files = [path for room in rooms for path in (KIT / "htctune" / room).rglob("*.py")]
    assert [path.name for path in files if assignment.search(path.read_text())] == ["run.py"]


def test_the_command_imports_no_torch():
    """Not even inside a function. The tests of each command also watch that it stays unloaded."""
    command = [module for module in IMPORTS if room_of(module) == "cli"]
    used = {room_of(name) for module in command for name in OWN_IMPORTS[module]}
    assert used <= {*WITHOUT_TORCH, "tasks", "models", "job", None}
    below = [module for module in IMPORTS if room_of(module) in {*WITHOUT_TORCH, None}]
    assert [module for module in below if "torch" in {name.partition(".")[0] for name in IMPORTS[module]}] == []

    modules = ", ".join(module for module in IMPORTS if room_of(module) in [*WITHOUT_TORCH, "tasks"])
    subprocess.run([sys.executable, "-c", f"import sys; sys.modules['torch'] = None; import {modules}"], check=True)
    loaded = "import sys, htctune.cli.main, htctune.tasks; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", loaded], check=True)
