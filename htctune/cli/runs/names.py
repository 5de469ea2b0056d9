"""What a name stands for. Wherever a command takes a run, a study means its chosen model."""

from htctune.cli.runs.views import runs_of_sweep
from htctune.cli.study.study_plan import Study
from htctune.cli.study.watch import describe, sweep_named
from htctune.cli.submit.recall import OF_A_WHOLE_RUN, name_in
from htctune.errors import UserError


def run_named(name: str) -> str:
    """Returns the run that a name stands for: a study's chosen run, or else the name itself. Refuses a plain grid."""
    if not (sweep := sweep_named(name)):
        return name
    if not (study := Study.read(sweep)):
        example = runs_of_sweep(sweep)[0]
        raise UserError(
            f"{sweep} is a plain grid, which chooses no model. "
            f"Name one of its runs, such as {example}. `htctune report {sweep}` ranks them."
        )
    if not study.chosen:
        raise UserError(f"The study {sweep} has not chosen a model yet. {describe(study)}")
    return study.settings[study.chosen][0]


def with_run_named(words: list[str]) -> list[str]:
    """Replaces a study's name among a command's words by its chosen run. Words for a whole new run stay as they are."""
    flags = {word.lstrip("-").partition("=")[0] for word in words}
    name = name_in(words)
    if not name or flags & {*OF_A_WHOLE_RUN, "recipe", "config", "script"} or (run := run_named(name)) == name:
        return words
    if "start_over" in flags:
        raise UserError(f"That would discard the model that {name} has chosen. To begin anew, rename the sweep file.")
    print(f"{name} has chosen {run}.")
    index = words.index(name if name in words else f"run={name}")
    return [run, *words[:index], *words[index + 1 :]]
