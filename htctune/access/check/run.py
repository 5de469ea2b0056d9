"""Checks a run's settings, model, data and name, with the code that the job will use."""

import math
from pathlib import Path
from typing import Any

from htctune.access.check.code import check_hooks, check_optimizer
from htctune.access.check.findings import Findings
from htctune.access.check.packs import require_fresh
from htctune.access.check.study import check_corpus
from htctune.access.check.travel import require_token, require_travel
from htctune.access.pack import manifests_of
from htctune.access.request import Request
from htctune.access.study.plan import Study
from htctune.access.transfers import warning_for_model
from htctune.data.remarks import describe_columns
from htctune.data.sources import PINS, DataSource, ModelSource, find_data, find_model
from htctune.errors import UserError
from htctune.pools import too_long_for_ospool
from htctune.settings import Settings
from htctune.settings.arguments import idle_arguments
from htctune.settings.flags import valid_settings
from htctune.settings.mistakes import untested
from htctune.settings.script import names_in
from htctune.sizes import MEGABYTES_PER_SOLD_GIGABYTE, roundable_parameters
from htctune.storage.archive import fingerprint
from htctune.tasks import TASKS


class RunCheck:
    def __init__(
        self, findings: Findings, needs: dict[str, float], on_a_pool: bool, study: Study | None = None
    ) -> None:
        self.findings, self.needs, self.on_a_pool, self.study = findings, needs, on_a_pool, study
        self.gpus = int(needs.get("RequestGPUs") or 1)
        self.rows: dict[str, float | None] = {}  # to train on, for each model and data that was looked at

    def check(self, request: Request) -> None:
        findings = self.findings
        names = names_in(request.script)
        task = request.values.get("task")
        if isinstance(task, str) and task not in TASKS and task in names | names_in(Path("htctune/tasks/__init__.py")):
            advice = "To check it, add it to htctune/tasks, and install the command from this kit: pip install -e ."
            findings.add("settings", f"This command does not know your task {task}. {advice}", "not checked")
            return
        settings, problems = valid_settings(request.run, request.values, TASKS, names)
        for problem in [*problems, *untested(settings, names)]:
            findings.add("settings", problem, "problem")
        account = model = data = None
        with findings.about("run name"):
            account = request.account()
        if account and settings.start_over:
            if account.checkpoints:
                text = f"start_over will discard {request.run}, which has reached step {account.checkpoints[0].step}."
                findings.add("run name", text, "warning")
            account = None
        pinned = account.pinned if account else {}
        settings.old_run = account.old_run if account else None
        if not pinned:  # a run that has begun keeps its flags
            for problem in idle_arguments(settings.trainer, names):
                findings.add("settings", problem, "problem")
        check_hooks(request, settings, findings)
        check_optimizer(request, settings, findings, self.on_a_pool)
        packs = {}
        with findings.about("inputs"):
            packs = manifests_of(request.inputs)
        # A fingerprint reads every byte, and a new run has nothing to compare it with.
        pin = fingerprint if pinned or packs else lambda _: ""
        with findings.about("model"):
            model = find_model(settings, pinned, pin=pin)
        with findings.about("data"):
            data = find_data(settings, pinned, pin=pin)
        if self.on_a_pool:
            with findings.about("inputs"):
                require_travel(request, settings, model)

        if packs and model and data:
            with findings.about("inputs"):
                require_fresh(packs, request, settings, model.pin, data)

        if account and not problems:
            with findings.about("run name"):
                pins = {name: pinned[name] for name in PINS if name in pinned}  # for what could not be found
                pins = (data.pins if data else pins) | {"model": model.pin if model else pins.get("model")}
                account.refuse_to_lose_work(settings.identity() | pins)
                if account.checkpoints:
                    findings.add(
                        "run name", f"{request.run} has reached step {account.checkpoints[0].step}, and is kept."
                    )

        # The runs of a sweep mostly share their model and data, which take seconds to look at.
        inputs = repr(vars(settings) | {"run": None, "trainer": None, "batch_size": None})
        if inputs not in self.rows:
            self.rows[inputs] = self._look_at(request, settings, model, data)
        if rows := self.rows[inputs]:
            findings.steps[request.run] = training_steps(settings, rows)

    def _look_at(
        self, request: Request, settings: Settings, model: ModelSource | None, data: DataSource | None
    ) -> float | None:
        """Returns about how many rows the run will train on, if that can be told."""
        from htctune.access.check import preview
        from htctune.data.encoder import Encoder
        from htctune.data.validation import is_sample

        findings, encoder, estimate, rows = self.findings, None, None, None
        has_image = self.on_a_pool and "python" not in request.macros
        if model:
            with findings.about("model"):
                encoder = Encoder(model, settings, TASKS[settings.task])
                parameters, needs_token = preview.model_facts(model)
                if needs_token and self.on_a_pool:
                    require_token(request, model)
                findings.add("model", f"{model.name}, with {parameters / 1e6:,.1f}M parameters.")
                estimate = preview.estimate(settings, encoder, parameters, has_image, self.gpus)
                self._compare_resources(estimate)
                self._look_at_ways_to_save_memory(settings, encoder, parameters)
        if data:
            with findings.about("data"):
                if encoder:
                    sample = preview.sample_of(settings, data, encoder)
                    summary, rows = sample.summary, preview.training_rows(settings, sample)
                    self._describe_data(summary, encoder.task.show(sample.train[0], encoder.tokenizer))
                    if (settings.folds or settings.group_column) and is_sample(summary, settings):
                        findings.add("data", "Folds and groups need all rows. The job checks them.", "not checked")
                    if data.test_pin is not None:
                        self._look_at_test(settings, data, encoder, sample)
                    if self.study:
                        self._look_at_study(self.study, settings, encoder, sample)
                    if estimate and self.on_a_pool and request.pool == "ospool":
                        tokens = preview.training_tokens(settings, summary["train"])
                        self._forecast(tokens * estimate.seconds_per_token / self.gpus)
                else:
                    preview.read_files(settings, data)
        if encoder and estimate and self.on_a_pool:  # the data decides whether an adapter comes home with its base
            estimate = preview.estimate(settings, encoder, parameters, has_image)
            if estimate.leaves_rounded_base:
                text = "The adapter will come without its base. Its README.md will show how to load that in 4 bits."
                findings.add("results", text)
            if warning := warning_for_model(request, estimate.model):
                findings.add("results", warning, "warning")
                if request.staging:
                    findings.staged_model_bytes = max(findings.staged_model_bytes, estimate.model)
        return rows

    def _look_at_ways_to_save_memory(self, settings: Settings, encoder: Any, parameters: int) -> None:
        if settings.fsdp and self.on_a_pool and self.gpus == 1:
            self.findings.add("resources", "--fsdp shards nothing on one GPU. Give gpus=2 or more.", "warning")
        if settings.load_in_4bit and roundable_parameters(encoder.config, parameters) < parameters / 2:
            text = "--load_in_4bit saves little here, since embeddings and a mixture's experts are not rounded."
            self.findings.add("resources", text, "warning")

    def _look_at_study(self, study: Study, settings: Settings, encoder: Any, sample: Any) -> None:
        if sample.validation is None:
            raise UserError("A study chooses by validation scores. Give validation_file or validation_share.")
        watched = settings.trainer.get("metric_for_best_model", encoder.task.watched_metric()).removeprefix("eval_")
        keeps_best = settings.early_stopping_patience or settings.trainer.get("load_best_model_at_end")
        if keeps_best and f"eval_{watched}" != study.metric:
            text = f"Each run keeps its weights with the best eval_{watched}, but the study chooses by {study.metric}."
            self.findings.add("study", f"{text} metric_for_best_model makes them agree.", "warning")
        if study.predict and not self.rows:  # once is enough
            check_corpus(study, settings, encoder, sample.labels, self.findings)

    def _describe_data(self, summary: dict[str, Any], row: str) -> None:
        train, labels = summary["train"], summary["labels"]
        empty, lost = train["dropped_empty"], train["dropped_no_target"]
        tokenized = train["rows"] + lost
        share = (train["truncated"] + lost) / tokenized
        text = f"{tokenized + train['unsampled']:,} rows read" + (
            f", and {empty:,} empty ones dropped. " if empty else ". "
        )
        text += f"Of the first {tokenized:,}, {share:.0%} are truncated to {summary['max_length']} tokens"
        text += f", and {lost:,} lose their whole answer." if lost else "."
        if labels:
            text += f"\n{len(labels):,} labels: {', '.join(labels[:8])}{', ...' * (len(labels) > 8)}"
        self.findings.add("data", text, "warning" if share > 0.2 or empty or lost else "ok")
        self.findings.add("data", describe_columns(summary))
        for remark in summary["remarks"]:
            self.findings.add("data", remark, "warning")
        if summary.get("is_partly_read"):
            self.findings.add("data", "The rest would take too long to read here. The job checks it.", "not checked")
        self.findings.add("one row", row if len(row) < 1500 else f"{row[:700]} ... {row[-700:]}")

    def _look_at_test(self, settings: Settings, source: DataSource, encoder: Any, sample: Any) -> None:
        from htctune.data.held_back import read_held_back
        from htctune.data.prepare import while_there_is_time

        with self.findings.about("test"):
            survey = read_held_back(settings, source, encoder, sample, while_there_is_time).survey
            self.findings.add("test", f"Read {survey.describe()}.")
            for remark in survey.remarks:
                self.findings.add("test", remark, "warning")

    def _forecast(self, seconds: float) -> None:
        if advice := too_long_for_ospool(seconds):
            self.findings.add("duration", f"By a rough estimate: {advice}", "warning")

    def _compare_resources(self, estimate: Any) -> None:
        self.findings.checkpoint_bytes = max(self.findings.checkpoint_bytes, estimate.checkpoint)
        gigabytes = {  # needed, and asked for
            "memory": (estimate.memory / 2**30, self.needs.get("RequestMemory", 0) / 1024),
            "disk": (estimate.disk / 2**30, self.needs.get("RequestDisk", 0) / 1024**2),
            "gpu_memory": (estimate.gpu_gigabytes, self.needs.get("GPUsMinMemory", 0) / MEGABYTES_PER_SOLD_GIGABYTE),
        }
        if self.needs.get("RequestGPUs") == 0:
            del gigabytes["gpu_memory"]
        needed = " ".join(f"{name}={math.ceil(need)}GB" for name, (need, _) in gigabytes.items())
        short = " ".join(f"{name}={asked:.2g}GB" for name, (need, asked) in gigabytes.items() if 0 < asked < need)
        text = f"The job needs about {needed}" + (f", but asks for {short}." if short else ".")
        self.findings.add("resources", text, "warning" if short else "ok")


def training_steps(settings: Settings, rows: float) -> int:
    if settings.trainer.get("max_steps", -1) > 0:
        return settings.trainer["max_steps"]
    return math.ceil(settings.trainer.get("num_train_epochs", 3) * math.ceil(rows / settings.batch_size))
