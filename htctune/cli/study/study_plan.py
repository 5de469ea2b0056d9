"""A study as results/studies/NAME/study.json keeps it: its runs, its stages, and the choices that it has made."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from htctune.cli.plan_files import FORMAT, read_each, read_plan, write_plan
from htctune.storage.store import study_folder

STUDY_FILE, REPORT = "study.json", "report.html"
METHODS, DISPUTED = "methods.txt", "disputed_labels.csv"
CODE, COMMAND = "code", "replicate.sh"  # with which the study can be repeated
FINISH, TEST, PREDICT = "finish", "test", "predict"
TITLES = {FINISH: "the full training", TEST: "the test", PREDICT: "the prediction"}
OF_THE_TEST = ("test_file", "test_split", "max_new_tokens", "answer_pattern")


@dataclass
class Stage:
    name: str
    settings: int = 1  # how many take part
    fraction: float = 1  # of its steps, that each run has behind it afterwards

    @property
    def title(self) -> str:
        return TITLES.get(self.name) or self.name.replace("-", " ")


@dataclass
class Outcome:
    """The result of one setting in one stage."""

    score: float | None = None  # on the validation data: the mean over its seeds and folds
    loss: float | None = None  # which breaks a tie
    failure: str | None = None  # why it has no score


@dataclass
class Study:
    name: str
    settings: dict[str, list[str]]  # the runs of each
    metric: str
    is_higher_better: bool
    halving: int | None
    macros: dict[str, str]
    flags: list[str]  # that every run of an own script gets
    values: dict[str, dict[str, Any]]  # by run
    has_test: bool = False
    predict: dict[str, Any] | None = None  # predict.py's settings, with `jobs` and `script`
    outcomes: dict[str, dict[str, Outcome]] = field(default_factory=dict)  # by stage and setting
    submissions: int = 0
    stage: str | None = None  # the one that has begun last
    prediction: str | None = None  # its name
    is_finished: bool = False
    error: str | None = None
    format: int = FORMAT

    @classmethod
    def read(cls, name: str) -> "Study | None":
        advice = "The study's runs are untouched. Move the file away, and give htctune sweep the study again."
        return read_plan(cls._from_json, study_folder(name) / STUDY_FILE, advice)

    @classmethod
    def _from_json(cls, outcomes: dict[str, dict[str, Any]], **values: Any) -> "Study":
        study = cls(**values)
        for stage, by_setting in outcomes.items():
            study.outcomes[stage] = {setting: Outcome(**outcome) for setting, outcome in by_setting.items()}
        return study

    @classmethod
    def all_here(cls, needs_all: bool = False) -> list["Study"]:
        return read_each(cls.read, study_folder("").glob(f"*/{STUDY_FILE}"), needs_all)

    def write(self) -> None:
        write_plan(self, self.folder / STUDY_FILE)

    @property
    def folder(self) -> Path:
        return study_folder(self.name)

    @property
    def log(self) -> Path:
        return self.folder / "log.txt"

    @property
    def question(self) -> dict[str, Any]:
        """All that the study's choices depend on, by the words for it in a message."""
        return {
            "grid, seed, fold, shared setting or data file": self.settings,
            "score to choose by": (self.metric, self.is_higher_better),
            "`halving:`": self.halving,
        }

    @property
    def search(self) -> list[Stage]:
        """The stages that train. Each has `halving` times fewer settings than the last, and goes that much further."""
        counts, factor = [len(self.settings)], self.halving or 1
        while factor > 1 and counts[-1] > 1:
            counts.append(max(1, counts[-1] // factor))
        rungs = len(counts) - 1
        stages = [Stage(f"rung-{index + 1}", counts[index], 1 / factor ** (rungs - index)) for index in range(rungs)]
        return [*stages, Stage(FINISH, counts[-1])]

    @property
    def stages(self) -> list[Stage]:
        """All stages in order.

        The test has jobs of its own, so that not even a fault in its data can sway the choice.
        """
        return self.search + [Stage(TEST)] * self.has_test + [Stage(PREDICT)] * bool(self.predict)

    def title_of(self, setting: str) -> str:
        """Returns the setting's name, or its run's if it has only one.

        The setting's own may be that of a run on earlier data.
        """
        runs = self.settings[setting]
        return runs[0] if len(runs) == 1 else setting

    def has_run(self, run: str) -> bool:
        return run in self.values or bool(self.prediction and run.startswith(self.prediction))

    def ranked(self, stage: Stage) -> list[str]:
        """Lists the settings that have a score in the stage, best first."""
        sign = -1 if self.is_higher_better else 1
        outcomes = self.outcomes.get(stage.name, {})
        keys = {name: (sign * each.score, each.loss or 0) for name, each in outcomes.items() if each.score is not None}
        return sorted(keys, key=keys.__getitem__)

    def entrants(self, stage: Stage) -> list[str]:
        """Lists the settings that a stage of the search waits for.

        If all of them fail, the next best take their place.
        """
        index = self.search.index(stage)
        candidates = self.ranked(self.search[index - 1]) if index else list(self.settings)
        untried = [name for name in candidates if name not in self.outcomes.get(stage.name, {})]
        best = [name for name in candidates[: stage.settings] if name in untried]
        return best if best or self.ranked(stage) else untried[: stage.settings]

    @property
    def chosen(self) -> str | None:
        is_open = any(map(self.entrants, self.search))
        return None if is_open else next(iter(self.ranked(self.search[-1])), None)

    @property
    def failures(self) -> dict[str, str]:
        """The reason for each failure, by setting."""
        outcomes = [each for stage in self.outcomes.values() for each in stage.items()]
        return {name: outcome.failure for name, outcome in outcomes if outcome.failure}

    @property
    def contenders(self) -> list[str]:
        """The settings that have jobs to come."""
        return [self.chosen] if self.chosen else [name for stage in self.search for name in self.entrants(stage)]

    def verdicts(self) -> dict[str, str]:
        """Tells what has become of each setting. Those that came furthest are first, and failures last."""
        verdicts: dict[str, str] = {}
        for stage in reversed(self.search):
            for name in self.ranked(stage):
                verdicts.setdefault(name, "outranked" if stage.name == FINISH else f"stopped at {stage.title}")
        verdicts |= dict.fromkeys(self.contenders, "going on")
        if self.chosen:
            verdicts[self.chosen] = "chosen"
        failed = dict.fromkeys(self.failures, "failed")
        return {name: verdict for name, verdict in verdicts.items() if name not in failed} | failed
