"""Checks what a request asks of the pool, and calls the checks of its script, settings, model and data."""

import os
import shutil
import subprocess
from pathlib import Path

from htctune.cli.check.findings import Findings, Level
from htctune.cli.check.needs import check_needs
from htctune.cli.check.prediction_run import check_map, check_prediction
from htctune.cli.check.quota import room_for, room_on
from htctune.cli.check.study_design import check_fairness
from htctune.cli.check.training_run import RunCheck
from htctune.cli.check.user_code import check_code
from htctune.cli.pool import condor, matchmaking, registry
from htctune.cli.pool.submit_lines import refuse_misspelt_macros
from htctune.cli.pool.transfers import refuse_large_inputs
from htctune.cli.study.study_plan import Study
from htctune.cli.submit.packages import built_image
from htctune.cli.submit.request import MACROS, Request
from htctune.errors import MachineError, UserError
from htctune.log import duration, size
from htctune.pools import DEFAULT_GRACE_SECONDS, LARGE_FILE_BYTES, PILOT_GRACE_SECONDS, too_slow_to_save
from htctune.secrets import read_env_file

POLITE_SPOOL_BYTES = LARGE_FILE_BYTES
SHORTEST_USEFUL_SLOT_SECONDS = 600


def check(requests: list[Request], on_a_pool: bool = True, study: Study | None = None) -> Findings:
    """Runs every check on the requests, and returns the findings.

    The requests share their macros, as the runs of a sweep do.
    """
    findings, first = Findings(), requests[0]
    needs = _check_pool(first, findings) if on_a_pool else {}
    runs = RunCheck(findings, needs, on_a_pool, study)
    check_code(first, findings)
    check_needs(requests, findings, on_a_pool)
    if not first.takes_a_recipe:
        _check_checkpoints_are_left(requests, findings)
    if study:
        check_fairness(study, findings)
    if study and not first.takes_a_recipe:
        text = f"{first.script} has to report {study.metric}, and to read each flag that the study varies."
        findings.add("study", text + " Halving needs job.train." * bool(study.search[1:]), "not checked")
    if first.predicts:
        check_prediction(first, findings, needs, on_a_pool)
    if first.maps:
        check_map(first, findings, on_a_pool)
    for request in requests:
        if request.uses_settings and not request.is_set("selftest"):
            runs.check(request)
    if first.is_set("wandb"):
        with findings.about("W&B"):
            secrets = read_env_file() | ({} if on_a_pool else dict(os.environ))
            if not secrets.get("WANDB_API_KEY") and secrets.get("WANDB_MODE") != "offline":
                raise UserError("There is no WANDB_API_KEY in .env. Copy .env.example to .env, and add your key.")
    if on_a_pool and first.pool == "chtc" and (first.is_set("wandb") or first.is_set("secrets")):
        text = "CHTC forbids storing unencrypted secrets, and .env is plain text. See Secrets in docs/pools.md."
        findings.add("secrets", text, "warning")
    grace = PILOT_GRACE_SECONDS if first.pool == "ospool" else DEFAULT_GRACE_SECONDS
    if on_a_pool and (advice := too_slow_to_save(findings.checkpoint_bytes, grace)):
        findings.add("checkpoints", advice, "warning")
    with findings.about("checkpoints"):
        each = f"Each takes about {size(findings.checkpoint_bytes)}. " if findings.checkpoint_bytes else ""
        usual = os.environ.get("STAGING", "") if first.pool == "chtc" and "staging" not in first.macros else ""
        if usual and not Path(usual).is_dir():
            findings.add("checkpoints", f"Your STAGING folder {usual} does not exist. Ask CHTC for one.", "warning")
        if first.staging:
            _check_staging(Path(first.staging), requests, findings)
        if not first.staging and on_a_pool and findings.checkpoint_bytes > POLITE_SPOOL_BYTES:
            findings.add("checkpoints", f"{each}That is much for the spool: use staging or --lora_rank.", "warning")
        else:
            spool = ", which HTCondor keeps in the spool" if on_a_pool and not first.staging else ""
            findings.add("checkpoints", f"{each}They go to {first.store().folder.parent}/RUN{spool}.")
    return findings


def _check_checkpoints_are_left(requests: list[Request], findings: Findings) -> None:
    """Warns if a run has lost its checkpoints. It does not refuse, since a user's own script may not train at all."""
    for request in (request for request in requests if not request.is_on("start_over")):
        try:
            inventory = request.inventory()
            if inventory.has_model and not inventory.record:
                findings.add("run name", f"{inventory.delivered} is not of this kit. Choose another name.", "problem")
            if inventory.record and inventory.record.checkpoint_step and not inventory.checkpoints:
                inventory.require_checkpoint(0)
        except UserError as error:
            findings.add("run name", f"job.train will refuse. {error}", "warning")


def _check_pool(request: Request, findings: Findings) -> dict[str, float]:
    """Checks the request against the pool, and returns what the job asks of a slot."""
    macros, needs = request.macros | {"run": request.run}, {}
    if "python" in macros:
        with findings.about("python"):
            _check_python(macros["python"], trains=request.takes_a_recipe)
    else:
        with findings.about("image"):
            image = macros.get("image") or built_image()
            macros["image"] = image or "docker://none"  # so that the rest of train.sub is still checked
            _check_image(image)
            findings.add("image", f"A job can fetch {image}.")
    with findings.about("inputs"):
        for name in filter(None, [*request.inputs, macros.get("script")]):
            if "://" not in name and not Path(name).exists():
                raise UserError(f"There is no file {name} to send. Check the path.")
        refuse_large_inputs(request, macros.get("image", ""))
    if lines := [f"{name} = {value}" for name, value in request.macros.items() if name not in MACROS]:
        findings.add("submit lines", f"HTCondor gets these as they are: {'; '.join(lines)}")
    with findings.about("pool"):
        refuse_misspelt_macros(Path("submit", f"{request.pool}.sub"), MACROS)
    if (limit := macros.get("time_limit", "")).isdecimal():
        level: Level = "ok" if int(limit) >= SHORTEST_USEFUL_SLOT_SECONDS else "warning"
        findings.add("time limit", f"time_limit= is in seconds, so each slot lasts {duration(int(limit))}.", level)
    with findings.about("request"):
        needs = matchmaking.needs_of(condor.describe(macros, look_only=True))
        try:
            findings.add("request", f"{len(matchmaking.large_enough(needs)):,} slot(s) are large enough for it.")
        except matchmaking.NoSlot as reason:
            if request.pool == "local":
                raise UserError(str(reason)) from None
            # Machines come and go, and some of OSPool's join only when a job waits for them.
            findings.add("request", f"{reason} The job would wait until such a slot joins the pool.", "warning")
    return needs


def _check_python(python: str, trains: bool) -> None:
    """Refuses a Python that is missing or lacks the job's libraries.

    They are looked for and not imported, which would take long. A job does not see ~/.local.
    """
    if not shutil.which(python):
        raise UserError(f"python={python} is no program. Give the path of a Python that every machine can reach.")
    names = ["torch", "transformers", "accelerate", "datasets"] * trains + ["dotenv", "xxhash"]
    code = "import sys, importlib.util as u; print(*[n for n in sys.argv[1:] if not u.find_spec(n)], sep=', ')"
    if missing := subprocess.run([python, "-s", "-c", code, *names], capture_output=True, text=True).stdout.strip():
        raise UserError(f"{python} lacks {missing}. docs/other-pools.md says how to install the kit's libraries.")


def _check_image(image: str) -> None:
    if not image:
        raise UserError(
            "There is none yet. Build one with `make sif`, which needs only Apptainer. With Docker, run "
            "`make build-container push-container`, and copy image.sub here. Or name your own with image=. "
            "If the Makefile is your project's own, add `-f htctune/kit/scripts/image.mk` to make."
        )
    if "://" not in image:
        if not Path(image).exists():
            raise UserError(f"There is no file {image}. `make sif` builds one.")
    elif (seen := registry.visibility(image)) == "unreachable":
        raise MachineError(f"Could not ask whether {image} can be fetched.")
    elif seen != "public":
        raise UserError(registry.how_to_publish(image))


def _check_staging(staging: Path, requests: list[Request], findings: Findings) -> None:
    if not staging.is_absolute() or not staging.is_dir() or not os.access(staging, os.W_OK | os.X_OK):
        raise UserError(f"staging={staging} is not the full path of a folder that you can write to.")
    room = room_on(staging, has_usual_quota=requests[0].pool in ("chtc", "local"))
    runs = sum(not request.is_finished() for request in requests)
    items, needed = room_for(runs, findings)
    if needed > room.bytes or items > room.items:
        raise UserError(
            f"{runs} run(s) may need {size(needed)} and {items} items on staging, whose quota has "
            f"{size(room.bytes)} and {room.items:.0f} items left. Delete old runs from {staging}/results, "
            "or use --lora_rank. If your quota is larger, set STAGING_QUOTA_GB and STAGING_QUOTA_ITEMS."
        )
    if not room.knows_usage and requests[0].pool == "chtc":
        findings.add("quota", "get_quotas does not say how much of staging is in use.", "not checked")
