"""Keeps programs working that were written against the first release. Nothing in the kit uses these names."""

import importlib
import inspect
import sys
from collections.abc import Callable
from functools import partial, wraps
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from operator import attrgetter
from types import ModuleType
from typing import Any

# All names start from `htctune.`, and there are three kinds:
#   "module": the modules that hold its names now
#   "module:name": where that name is now, or a function that makes its old form
#   "module:Class.attribute": the attribute that took its place
OLD_NAMES: dict[str, Any] = {
    "access.check": "access.check.requests",
    "access.check_run": "access.check.run",
    "access.cli:LEVEL_COLOURS": "access.sending:LEVEL_COLOURS",
    "access.findings": "access.check.findings",
    "access.preview": "access.check.preview",
    "access.preview:preview_data": lambda: _preview_data,
    "access.quota": "access.check.quota",
    "access.report:Row": "access.report:Line",
    "account": "storage.account",
    "archive": "storage.archive",
    "claim": "storage.claim",
    "data.chat:DEFAULT_TEMPLATE": "data.template:DEFAULT_TEMPLATE",
    "data.columns:layouts_for": lambda: lambda settings: _task_of(settings).layouts(settings),
    "data.examples:ROLES": "data.turns:ROLES",
    "data.examples:make_example": lambda: _make_example,
    "data.tables:read_delimited": "data.delimited:read_delimited",
    "data.tables:read_parquet": "data.parquet:read_parquet",
    "data.tables:read_workbook": "data.workbooks:read_workbook",
    "data.tokens": "data.encoder",
    "data.tokens:Encoder": lambda: _subclass("data.encoder:Encoder", _supplying_task),
    "data.tokens:SCHEMA": lambda: _get("data.prepare:arrow_schema")(_get("tasks.task:Task").encoded_types),
    "flags": "settings.flags",
    "flags:make_settings": lambda: partial(_get("settings.flags:make_settings"), tasks=_tasks()),
    "flags:read_settings": "tasks:read_settings",
    "flags:usage": lambda: partial(_get("settings.flags:usage"), tasks=_tasks()),
    "flags:valid_settings": lambda: partial(_get("settings.flags:valid_settings"), tasks=_tasks()),
    "hub": "data.hub",
    "job.run:Run.has_work": "account.has_work",
    "job.run:Run.previous": "account.record",
    "record": "storage.record",
    "resume.saving:Saving.best_file": "best.path",
    "resume.saving:Saving.publisher": "job.checkpoints.publisher",
    "settings": "settings.declarations settings.arguments settings.mistakes",
    "settings:DEFAULT_MODELS": lambda: {name: task.default_model for name, task in _tasks().items()},
    "settings:METRICS": lambda: {name: list(task.higher_is_better) for name, task in _tasks().items()},
    "settings:SAMPLES": lambda: {name: task.sample for name, task in _tasks().items()},
    "settings:conflicts": lambda: partial(_get("settings.mistakes:conflicts"), tasks=_tasks()),
    "sources": "data.sources",
    "store": "storage.store",
    "tasks.causal:Causal.head": "output_head.layer",
    "tasks.causal:Causal.head_is_plain": "output_head.is_plain",
    "values": "settings.values",
    "worker.arguments": "worker.training_arguments",
    "worker.arguments:training_arguments": lambda: _supplying_task(
        _get("worker.training_arguments:training_arguments")
    ),
    "worker.batching": "worker.micro_batches",
    "worker.batching:Budget": lambda: _subclass(
        "worker.micro_batches:Budget", partial(_renaming, piece_cost="padding")
    ),
    "worker.batching:CPU_PIECE_COST": "worker.micro_batches:CPU_PADDING",
    "worker.batching:GPU_PIECE_COST": "worker.micro_batches:GPU_PADDING",
    "worker.batching:Row": "data.rows:Encoded",
    "worker.batching:WIDTH_AT_GPU_PIECE_COST": "worker.micro_batches:WIDTH_AT_GPU_PADDING",
    "worker.batching:cut": "worker.micro_batches:split_into_micro_batches",
    "worker.batching:padded": lambda: _renaming(_get("worker.micro_batches:padded"), piece="rows"),
    "worker.cpu:speed_up_cpu": lambda: _for_good("worker.cpu:quick_kernels"),
    "worker.cpu:touch_only_used_embeddings": lambda: _for_good("worker.cpu:sparse_embeddings"),
    "worker.delivery": "job.delivery",
    "worker.gpu:holding": "worker.gpu:explaining_out_of_memory",
    "worker.gpu:speed_up_gpu": lambda: _for_good("worker.gpu:quick_attention"),
    "worker.guard": "resume.guard",
    "worker.hardware": "worker.precision job.device",
    "worker.hardware:detect_hardware": lambda: _renaming(_get("worker.precision:detect_hardware"), wishes="arguments"),
    "worker.hardware:tune": lambda: _for_good("job.device:tuned_for_slot"),
    "worker.health": "resume.health",
    "worker.identity": "resume.identity",
    "worker.job": "resume.job",
    "worker.job:Job": "resume.job:TrainingJob",
    "worker.job_log": "job.job_log",
    "worker.micro_batches:Budget.piece_cost": "padding",
    "worker.model": "worker.loading worker.export",
    "worker.model:export_model": lambda: _supplying_task(_get("worker.export:export_model")),
    "worker.model:load_model": lambda: _supplying_task(_get("worker.loading:load_model")),
    "worker.progress": "job.progress job.run pools",
    "worker.progress:Progress": "resume.reporting:Reporter",
    "worker.publisher": "job.publisher",
    "worker.randomness": "resume.randomness",
    "worker.ranks": "job.ranks",
    "worker.recovery": "job.recovery",
    "worker.resumable": "resume.resumable",
    "worker.run": "job.run job.prepared job.software",
    "worker.saving": "resume.saving",
    "worker.slot": "job.slot",
    "worker.software": "job.software",
    "worker.tasks": "tasks.task worker.output_head",
    "worker.tasks:Causal": lambda: _with_old_methods("tasks.causal:Causal"),
    "worker.tasks:Classification": lambda: _with_old_methods("tasks.classification:Classification"),
    "worker.tasks:Task": lambda: _with_old_methods("tasks.task:Task"),
    "worker.token_budget:TokenBudgetTrainer.budget": "memory.budget",
    "worker.token_budget:TokenBudgetTrainer.checkpoints_activations": "memory.checkpoints_activations",
    "worker.tracking": "job.tracking",
    "worker.trainer": "worker.token_budget worker.memory",
    "worker.trainer:Causal": lambda: _get("worker.tasks:Causal"),
    "worker.trainer:Classification": lambda: _get("worker.tasks:Classification"),
    "worker.trainer:TokenBudgetTrainer": lambda: _subclass("worker.token_budget:TokenBudgetTrainer", _taking_task_name),
    "worker.weights": "resume.weights",
    "yaml_file": "settings.yaml_file",
}
MODULES = {name.partition(":")[0] for name in OLD_NAMES}


def keep_working() -> None:
    sys.meta_path.insert(0, _Finder())
    for name, module in list(sys.modules.items()):
        if name == "htctune" or name.startswith("htctune."):
            _add_old_names(module)


class _Finder:
    """Python asks this first at each import."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        short_name = name.removeprefix("htctune.")
        if short_name == name or short_name not in {*MODULES, "worker"}:
            return None
        spec = PathFinder.find_spec(name, path)
        if short_name in OLD_NAMES and not (spec and spec.submodule_search_locations):
            return ModuleSpec(name, _MovedLoader(name, __file__))
        if spec:
            spec.loader = _Loader(name, str(spec.origin))
        return spec


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _add_old_names(module)


class _MovedLoader(SourceFileLoader):
    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _MovedModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        for home in reversed(_homes(module)):
            vars(module).update({name: value for name, value in vars(home).items() if not name.startswith("__")})
        for old in OLD_NAMES:
            home_name, _, name = old.partition(":")
            if name and home_name == _short_name(module):
                vars(module)[name] = _resolve(OLD_NAMES[old])


class _MovedModule(ModuleType):
    def __setattr__(self, name: str, value: Any) -> None:
        """A constant that a program changes has to change where the kit reads it."""
        super().__setattr__(name, value)
        target = OLD_NAMES.get(f"{_short_name(self)}:{name}")
        homes = [home for home in _homes(self) if name in vars(home)]
        if isinstance(target, str):
            home, _, new_name = target.partition(":")
            setattr(_get(home), new_name, value)
        elif homes and not target and not name.startswith("__"):
            setattr(homes[0], name, value)


def _add_old_names(module: ModuleType) -> None:
    vars(module)["__getattr__"] = partial(_look_up, module)
    for old, new in OLD_NAMES.items():
        home, _, name = old.partition(":")
        if home == _short_name(module) and "." in name:
            owner, attribute = name.split(".")
            setattr(vars(module)[owner], attribute, _alias(new))


def _look_up(module: ModuleType, name: str) -> Any:
    if target := OLD_NAMES.get(f"{_short_name(module)}:{name}"):
        return vars(module).setdefault(name, _resolve(target))
    if f"{_short_name(module)}.{name}".lstrip(".") in {*MODULES, "worker"}:  # which `import htctune` once loaded
        return importlib.import_module(f"{module.__name__}.{name}")
    is_submodule = PathFinder.find_spec(name, vars(module).get("__path__", []))
    if not name.startswith("__") and not is_submodule:
        for home in _homes(module):
            if name in vars(home):
                return vars(home)[name]
    raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")


def _resolve(target: Any) -> Any:
    return _get(target) if isinstance(target, str) else target()


def _short_name(module: ModuleType) -> str:
    return module.__name__.partition(".")[2]


def _homes(module: ModuleType) -> list[ModuleType]:
    return [_get(home) for home in OLD_NAMES.get(_short_name(module), "").split()]


def _get(place: str) -> Any:
    home, _, name = place.partition(":")
    module = importlib.import_module(f"htctune.{home}")
    return getattr(module, name) if name else module


def _alias(path: str) -> property:
    def assign(owner: Any, value: Any) -> None:
        parent, _, name = path.rpartition(".")
        setattr(attrgetter(parent)(owner) if parent else owner, name, value)

    return property(attrgetter(path), assign)


# The old forms of what has changed its arguments


def _tasks() -> dict[str, Any]:
    return _get("tasks:TASKS")


def _task_of(settings: Any) -> Any:
    return _tasks()[settings.task]


def _subclass(place: str, adapt_init: Callable[[Any], Any]) -> type:
    base = _get(place)
    return type(base.__name__, (base,), {"__init__": adapt_init(base.__init__)})


def _supplying_task(function: Any) -> Any:
    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(function).bind_partial(*args, **kwargs).arguments
        return function(**{"task": _task_of(given["settings"])} | given)

    return call


def _taking_task_name(init: Any) -> Any:
    def call(self: Any, *, task: Any, **kwargs: Any) -> None:
        if task in ("classification", "causal"):  # a program may have put a class of its own under that name
            task = _get(f"worker.trainer:{task.capitalize()}")
        init(self, task=_tasks().get(task, task), **kwargs)

    return call


def _renaming(function: Any, **new_names: str) -> Any:
    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **{new_names.get(name, name): value for name, value in kwargs.items()})

    return call


def _for_good(place: str) -> Callable[..., None]:
    """What now lasts for a `with` block once lasted for the process."""
    blocks = []

    def enter(*args: Any, **kwargs: Any) -> None:
        blocks.append(_get(place)(*args, **kwargs))
        blocks[-1].__enter__()

    return enter


def _with_old_methods(place: str) -> type:
    """`_cross_entropy` was the place to change the loss, so an override of it still has to count."""
    task, base = _get(place), _get("tasks.task:Task")
    if not hasattr(base, "_cross_entropy"):
        base._cross_entropy = base.summed_loss
        base.summed_loss = lambda self, logits, labels: self._cross_entropy(logits, labels)
    task.loss = _renaming(task.loss, piece="micro_batch")
    return task


def _preview_data(settings: Any, source: Any, encoder: Any) -> tuple[dict[str, Any], str]:
    data = _get("access.check.preview:sample_of")(settings, source, encoder)
    return data.summary, encoder.task.show(data.train[0], encoder.tokenizer)


def _make_example(row: Any, encoding: str) -> Any:
    return _tasks()["classification" if "label" in row.cells else "causal"].example(row, encoding)
