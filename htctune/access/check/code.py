"""Checks the script that will run, and that the job has the package which its optimizer needs."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

from htctune.access.check.findings import Findings, Level
from htctune.access.request import Request
from htctune.settings import Settings
from htctune.settings.flags import JOB_OPTIONS, JOB_SWITCHES
from htctune.settings.script import code_files, names_in, parse_script
from htctune.tasks import TASKS

ARGUMENT_READERS = {"argv", "argparse", "click", "typer", "fire", "tyro", "absl", "jsonargparse", "simple_parsing"}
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
            parse_script(file)
        if "htctune" not in {name.partition(".")[0] for name in names_in(script)}:
            findings.add("script", f"{script} does not use htctune, so an eviction would lose its work.", "warning")
        elif "script" in request.macros or files[1:]:
            helpers = f", and so do its helpers: {', '.join(map(str, files[1:]))}" if files[1:] else ""
            findings.add("script", f"{script} compiles{helpers}.")
        if not request.takes_a_recipe:
            findings.add(
                "script", f"Only {script} knows its flags, model and data. Try it with --local.", "not checked"
            )


def check_own_flags(requests: list[Request], findings: Findings) -> None:
    """A script that passes over a flag would give each of its values the same run."""
    script = requests[0].script
    names = {name.lstrip("-").replace("-", "_") for name in names_in(script)}
    if names & {"HfArgumentParser", "TrlParser"}:  # which refuse a flag that they do not know
        return
    for name in requests[0].values:
        if name.replace("-", "_") not in names and f"--{name}" not in JOB_OPTIONS + JOB_SWITCHES:
            level: Level = "warning" if names & ARGUMENT_READERS else "problem"
            findings.add("script", f"The sweep gives --{name}, but {script} does not seem to read it.", level)


def check_hooks(request: Request, settings: Settings, findings: Findings) -> None:
    """Warnings only, since a name in the script does not prove that it is used."""
    hooks = sorted(names_in(request.script) & {"compute_loss", "compute_loss_func", "data_collator"})
    if hooks and settings.token_budget:
        findings.add("settings", f"With your {hooks[0]}, the job will refuse token_budget.", "warning")
    metric = settings.trainer.get("metric_for_best_model", "loss").removeprefix("eval_")
    is_known = metric in TASKS[settings.task].higher_is_better or metric.endswith("loss")
    if not is_known and "greater_is_better" not in settings.trainer:
        text = f"The highest {metric} will count as the best. If the lowest should, add --greater_is_better false."
        findings.add("settings", text, "warning")


def check_optimizer(request: Request, settings: Settings, findings: Findings, on_a_pool: bool) -> None:
    optimizer = settings.trainer.get("optim", "")
    for package, module in packages_for(optimizer):
        needs = f"--optim {optimizer} needs the package {package}"
        if not on_a_pool or "python" in request.macros:
            if not _is_installed(module, request.macros.get("python", sys.executable)):
                findings.add("settings", f"{needs}. Install it with pip.", "problem")
        elif not _is_in_requirements(package):
            advice = "Add it to requirements-extra.txt, and build the image again."
            # An image that is named may have been built from other files.
            findings.add("settings", f"{needs}. {advice}", "warning" if "image" in request.macros else "problem")


def packages_for(optimizer: str) -> list[tuple[str, str]]:
    return [(package, module) for pattern, package, module in OPTIMIZER_PACKAGES if re.search(pattern, optimizer)]


def _is_installed(module: str, python: str) -> bool:
    probe = "import importlib.util, sys; sys.exit(not importlib.util.find_spec(sys.argv[1]))"
    return bool(shutil.which(python)) and not subprocess.call([python, "-c", probe, module])


def _is_in_requirements(package: str) -> bool:
    text = "\n".join(
        path.read_text(encoding="utf-8-sig", errors="replace") for path in Path().glob("requirements*.txt")
    )
    return bool(re.search(rf"^\s*{package.replace('-', '[-_]')}\b", text, re.MULTILINE | re.IGNORECASE))
