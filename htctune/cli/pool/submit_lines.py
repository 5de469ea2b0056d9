"""Lets the command pass on submit lines that are not train.sub's macros, such as +ProjectName or want_ospool."""

import difflib
import re
from pathlib import Path

from htctune.cli.pool import submit_file
from htctune.errors import UserError

# Lines that the pools' guides give, and one that train.sub adds to its own.
USUAL = ["want_ospool", "want_campus_pools", "requirements"]
COMMON = ["accounting_group", "accounting_group_user", "allowed_execute_duration", "allowed_job_duration"]
COMMON += ["concurrency_limits", "hold", "job_max_vacate_time", "max_idle", "max_materialize", "nice_user"]
COMMON += ["notification", "notify_user", "periodic_remove", "priority", "rank", "use_oauth_services"]
REFUSED = {
    "getenv": "anyone can read a job's environment, and yours may hold secrets",
    "require_gpus": "it would lift the image's limits on GPUs. Use gpu_memory=, or requirements=",
    **dict.fromkeys(["queue", "include", "use", "if", "else", "elif", "endif", "warning"], "it is no submit line"),
}


def submit_line(name: str, value: str, macros: list[str], pool: str, is_meant: bool = False) -> tuple[str, str]:
    """Returns the line's name and value as HTCondor needs them. Refuses one that would not do what the user means."""
    if not re.fullmatch(r"(\+|my\.)?[a-z_]\w*", name, re.IGNORECASE):
        raise UserError(
            f"{name}= is neither a macro of train.sub nor a submit line. If it is for your script: args='{name}=...'"
        )
    name = re.sub(r"^my\.", "+", name, flags=re.IGNORECASE)
    if name.lower() in USUAL:
        return name.lower(), value
    if name.lower() in REFUSED:
        raise UserError(f"{name}= cannot be given: {REFUSED[name.lower()]}.")
    train_sub = submit_file.whole_text(pool) if Path("train.sub").is_file() else ""
    if _is_set_by(train_sub, name):
        raise UserError(
            f"train.sub sets {name} itself. Edit it there or under submit/, or use a macro: {', '.join(macros)}."
        )
    if name.startswith("+"):
        return name, _as_attribute(value)
    is_own_macro = re.search(rf"\$\({name}[:)]", train_sub)  # the user may have added one
    if is_meant or name.lower() in COMMON or is_own_macro:
        return name, value
    # HTCondor ignores a name that it does not know, so lr=0.01 would train with the default.
    nearest = difflib.get_close_matches(name.lower(), [*macros, *USUAL], n=1, cutoff=0.8)
    hint = f"Did you mean {nearest[0]}=?" if nearest else f"It has {', '.join(macros)}. Settings are --flags."
    raise UserError(f"train.sub has no macro {name}=. {hint} If it is a submit line, write -append before it.")


def refuse_misspelt_macros(file: Path, macros: list[str]) -> None:
    """Refuses a line of the file that looks like a misspelt macro.

    condor_submit warns of a line that nothing uses, but the bindings do not.
    """
    text = file.read_text(encoding="utf-8") if file.is_file() else ""
    for name in re.findall(r"^\s*(\w+) *=", text.lower(), re.MULTILINE):
        nearest = difflib.get_close_matches(name, [*macros, *USUAL], n=1, cutoff=0.85)
        if nearest and nearest != [name] and f"$({name}" not in text.lower():
            raise UserError(f"{file} sets {name}, which nothing uses. Did you mean {nearest[0]}?")


def _is_set_by(train_sub: str, name: str) -> bool:
    """Tells whether train.sub would overwrite the user's value, since HTCondor keeps the last one."""
    pattern = re.escape(name)
    is_assigned = re.search(rf"^\s*{pattern}\s*=(?!\s*\$\({pattern}:)", train_sub, re.MULTILINE | re.IGNORECASE)
    return bool(is_assigned) or name.lower() == "code"  # which the command sets


def _as_attribute(value: str) -> str:
    """Quotes a value that is plain text.

    The shell takes the quotes off +ProjectName="Lab", and HTCondor would read the bare word as a reference.
    """
    is_word = re.fullmatch(r"[\w .@/-]+", value) and not re.fullmatch(r"-?[\d.]+|true|false", value, re.IGNORECASE)
    return f'"{value}"' if is_word else value
