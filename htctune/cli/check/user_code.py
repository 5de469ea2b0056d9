"""Checks the script that will run, and that the job has the package which its optimizer needs."""

import re
from pathlib import Path

from htctune.cli.check.findings import Findings
from htctune.cli.check.imports import ADVICE, broken_imports
from htctune.cli.places import PACKAGE
from htctune.cli.submit.declaration import saves_checkpoints, trainer_hooks
from htctune.cli.submit.packages import names_in, requirements, slot_of
from htctune.cli.submit.request import Request
from htctune.errors import UserError
from htctune.job.user_modules import code_files, imported_names
from htctune.job.wheels import canonical
from htctune.settings import Settings
from htctune.settings.arguments import ALL_HOOKS, PLAIN_HOOKS, idle_arguments
from htctune.settings.mistakes import unknown_metric
from htctune.tasks import TASKS

# A pattern for Trainer's --optim, with the package that it needs and that package's module.
OPTIMIZER_PACKAGES = [
    (r"torch_\dbit", "torchao", "torchao"),
    (r"bnb|(?<!torch_)8bit|paged|lion|ademamix", "bitsandbytes", "bitsandbytes"),
    (r"galore", "galore-torch", "galore_torch"),
    (r"lomo", "lomo-optim", "lomo_optim"),
    (r"grokadamw", "grokadamw", "grokadamw"),
    (r"schedule_free", "schedulefree", "schedulefree"),
    (r"apollo", "apollo-torch", "apollo_torch"),
    (r"stable_adamw", "torch-optimi", "optimi"),
    (r"anyprecision", "torchdistx", "torchdistx"),
    (r"apex", "apex", "apex"),
    (r"xla", "torch-xla", "torch_xla"),
    (r"npu", "torch-npu", "torch_npu"),
]


def check_code(request: Request, findings: Findings) -> None:
    script = request.script
    if "script" not in request.macros and not script.exists():  # outside a kit, the settings can still be checked
        return
    with findings.about("script"):
        files = code_files(script)
        for file in files:
            _compile(file)
        kit = Path() if Path("htctune").is_dir() else PACKAGE.parent
        if not (kit / "htctune/api").is_dir():
            raise UserError("This kit is older than the command. Run `htctune init --upgrade`, and see CHANGELOG.md.")
        if broken := [message for file in files for message in broken_imports(file, kit)]:
            raise UserError("\n".join([*broken, ADVICE]))
        if not any("htctune" in imported_names(file) for file in files):
            findings.add("script", f"{script} does not use htctune, so an eviction would lose its work.", "warning")
        elif not saves_checkpoints(files):
            findings.add("script", f"{script} never calls job.train, so an eviction would lose its work.", "warning")
        elif "script" in request.macros or files[1:]:
            helpers = f", and so do its helpers: {', '.join(map(str, files[1:]))}" if files[1:] else ""
            findings.add("script", f"{script} compiles{helpers}.")
        if not request.takes_a_recipe:
            findings.add(
                "script", f"Only {script} knows its flags, model and data. Try it with --local.", "not checked"
            )


def _compile(path: Path) -> None:
    try:
        compile(path.read_bytes(), path, "exec", dont_inherit=True)
    except OSError as error:
        raise UserError(f"Cannot read the script {path}: {error.strerror}. Check the path.") from None
    except (SyntaxError, ValueError) as error:
        raise UserError(f"{path}, line {getattr(error, 'lineno', None) or 1}: {error.args[0]}.") from None


def check_hooks(request: Request, settings: Settings, findings: Findings, has_begun: bool) -> None:
    """Checks the settings whose effect depends on the arguments of the script's trainer."""
    hooks, task = trainer_hooks(request.script), TASKS[settings.task]
    problems = [] if has_begun else list(idle_arguments(settings.trainer, ALL_HOOKS if hooks is None else hooks))
    if hooks is not None and not {"compute_metrics", "callbacks"} & set(hooks):
        problems += unknown_metric(settings, task)
    for problem in problems:
        findings.add("settings", problem, "problem")
    if settings.token_budget and (plain := [hook for hook in hooks or [] if hook in PLAIN_HOOKS]):
        findings.add("settings", f"With your {plain[0]}, the job will refuse token_budget.", "warning")
    metric = settings.trainer.get("metric_for_best_model", "loss").removeprefix("eval_")
    is_known = metric in task.directions() or metric.endswith("loss")
    if not (is_known or problems) and "greater_is_better" not in settings.trainer:
        text = f"The highest {metric} will count as the best. If the lowest should, add --greater_is_better false."
        findings.add("settings", text, "warning")


def check_optimizer(request: Request, settings: Settings, findings: Findings, on_a_pool: bool) -> None:
    optimizer = settings.trainer.get("optim", "")
    for package, _ in packages_for(optimizer):
        is_there = canonical(package) in {*slot_of(request, not on_a_pool).packages, *names_in(requirements(request))}
        if not is_there:
            text = f"--optim {optimizer} needs the package {package}. Add it to requirements-extra.txt."
            # An image that is named may have been built from other files.
            findings.add("settings", text, "warning" if "image" in request.macros and on_a_pool else "problem")


def packages_for(optimizer: str) -> list[tuple[str, str]]:
    return [(package, module) for pattern, package, module in OPTIMIZER_PACKAGES if re.search(pattern, optimizer)]
