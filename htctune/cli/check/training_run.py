"""Checks a run's settings, model, data and name, with the code that the job will use."""

import math
from typing import TYPE_CHECKING

from htctune.cli.check.findings import Findings
from htctune.cli.check.stale_packs import require_fresh
from htctune.cli.check.study_design import check_corpus
from htctune.cli.check.travel import require_token, require_travel
from htctune.cli.check.user_code import check_hooks, check_optimizer
from htctune.cli.pack import manifests_of
from htctune.cli.pool.transfers import warning_for_model
from htctune.cli.study.study_plan import Study
from htctune.cli.submit.request import Request
from htctune.data.sources import PINS, DataSource, find_data
from htctune.errors import UserError
from htctune.models.source import ModelSource, find_model
from htctune.pools import too_long_for_ospool
from htctune.settings import Settings, defaults
from htctune.settings.flags import valid_settings
from htctune.sizes import MEGABYTES_PER_SOLD_GIGABYTE, quantizable_parameters
from htctune.storage.archive import fingerprint
from htctune.storage.migrations import NEW_RUN, Rules
from htctune.tasks import TASKS

if TYPE_CHECKING:
    from htctune.cli.check.preview import Estimate
    from htctune.data.preparation import Data
    from htctune.tasks.model_tokenization import ModelTokenization


class RunCheck:
    def __init__(
        self, findings: Findings, needs: dict[str, float], on_a_pool: bool, study: Study | None = None
    ) -> None:
        self.findings, self.needs, self.on_a_pool, self.study = findings, needs, on_a_pool, study
        self.gpus = int(needs.get("RequestGPUs") or 1)
        self.rows: dict[str, float | None] = {}  # to train on, for each model and data that was looked at

    def check(self, request: Request) -> None:
        findings = self.findings
        settings, problems = valid_settings(request.run, request.values, TASKS)
        for problem in problems:
            findings.add("settings", problem, "problem")
        inventory = model = data = None
        with findings.about("run name"):
            inventory = request.inventory()
        if inventory and settings.start_over:
            if inventory.checkpoints:
                text = f"start_over will discard {request.run}, which has reached step {inventory.checkpoints[0].step}."
                findings.add("run name", text, "warning")
            inventory = None
        pinned = inventory.pinned if inventory else {}
        rules = inventory.rules if inventory else NEW_RUN
        check_hooks(request, settings, findings, has_begun=bool(pinned))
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

        if inventory and not problems:
            with findings.about("run name"):
                pins = {name: pinned[name] for name in PINS if name in pinned}  # for what could not be found
                pins = (data.pins if data else pins) | {"model": model.pin if model else pins.get("model")}
                inventory.refuse_to_lose_work(settings.identity() | pins)
                if inventory.checkpoints:
                    findings.add(
                        "run name", f"{request.run} has reached step {inventory.checkpoints[0].step}, and is kept."
                    )

        # The runs of a sweep mostly share their model and data, which take seconds to look at.
        inputs = repr(vars(settings) | {"run": None, "trainer": None, "batch_size": None, "rules": rules})
        if inputs not in self.rows:
            self.rows[inputs] = self._look_at(request, settings, rules, model, data)
        if rows := self.rows[inputs]:
            findings.steps[request.run] = defaults.steps(TASKS[settings.task](settings), rows)

    def _look_at(
        self, request: Request, settings: Settings, rules: Rules, model: ModelSource | None, data: DataSource | None
    ) -> float | None:
        """Checks the run's model and data, and returns about how many rows it will train on, if that can be told."""
        from htctune.cli.check import preview
        from htctune.cli.check.data_overview import describe_data
        from htctune.data.splits.validation import is_sample
        from htctune.tasks.model_tokenization import ModelTokenization

        findings, tokenization, estimate, rows = self.findings, None, None, None
        has_image = self.on_a_pool and "python" not in request.macros
        if model:
            with findings.about("model"):
                tokenization = ModelTokenization(model, TASKS[settings.task](settings), rules)
                parameters, needs_token = preview.model_facts(model)
                if needs_token and self.on_a_pool:
                    require_token(request, model)
                findings.add("model", f"{model.name}, with {parameters / 1e6:,.1f}M parameters.")
                estimate = preview.estimate(settings, tokenization, parameters, has_image, self.gpus)
                self._compare_resources(estimate)
                self._look_at_ways_to_save_memory(settings, tokenization, parameters)
        if data:
            with findings.about("data"):
                if tokenization:
                    sample = preview.sample_of(data, tokenization)
                    summary, rows = sample.summary, preview.training_rows(settings, sample)
                    describe_data(sample, tokenization, findings)
                    if (settings.folds or settings.group_column) and is_sample(summary, settings):
                        findings.add("data", "Folds and groups need all rows. The job checks them.", "not checked")
                    if data.test_pin is not None:
                        self._look_at_test(data, tokenization, sample)
                    if self.study:
                        self._look_at_study(self.study, settings, tokenization, sample)
                    if estimate and self.on_a_pool and request.pool == "ospool":
                        tokens = preview.training_tokens(tokenization.task, summary["train"])
                        self._forecast(tokens * estimate.seconds_per_token / self.gpus)
                else:
                    preview.read_files(settings, data, rules)
        if tokenization and estimate and self.on_a_pool:  # the data decides whether an adapter comes home with its base
            estimate = preview.estimate(settings, tokenization, parameters, has_image)
            if estimate.omits_quantized_base:
                text = "The adapter will come without its base. Its README.md will show how to load that in 4 bits."
                findings.add("results", text)
            if warning := warning_for_model(request, estimate.model):
                findings.add("results", warning, "warning")
                if request.staging:
                    findings.staged_model_bytes = max(findings.staged_model_bytes, estimate.model)
        return rows

    def _look_at_ways_to_save_memory(
        self, settings: Settings, tokenization: "ModelTokenization", parameters: int
    ) -> None:
        if settings.fsdp and self.on_a_pool and self.gpus == 1:
            self.findings.add("resources", "--fsdp shards nothing on one GPU. Give gpus=2 or more.", "warning")
        if settings.load_in_4bit and quantizable_parameters(tokenization.config, parameters) < parameters / 2:
            text = "--load_in_4bit saves little here, since embeddings and a mixture's experts are not quantized."
            self.findings.add("resources", text, "warning")

    def _look_at_study(
        self, study: Study, settings: Settings, tokenization: "ModelTokenization", sample: "Data"
    ) -> None:
        if sample.validation is None:
            raise UserError("A study chooses by validation scores. Give validation_file or validation_share.")
        watched = settings.trainer.get("metric_for_best_model", tokenization.task.watched_metric()).removeprefix(
            "eval_"
        )
        keeps_best = settings.early_stopping_patience or settings.trainer.get("load_best_model_at_end")
        if keeps_best and f"eval_{watched}" != study.metric:
            text = f"Each run keeps its weights with the best eval_{watched}, but the study chooses by {study.metric}."
            self.findings.add("study", f"{text} metric_for_best_model makes them agree.", "warning")
        if study.predict and not self.rows:  # once is enough
            check_corpus(study, tokenization, sample.labels, self.findings)

    def _look_at_test(self, source: DataSource, tokenization: "ModelTokenization", sample: "Data") -> None:
        from htctune.data.corpus.test_set import read_test_set
        from htctune.data.preparation import while_there_is_time

        with self.findings.about("test"):
            survey = read_test_set(source, tokenization.task, tokenization, sample, while_there_is_time).survey
            self.findings.add("test", f"Read {survey.describe()}.")
            for remark in survey.remarks:
                self.findings.add("test", remark, "warning")

    def _forecast(self, seconds: float) -> None:
        if advice := too_long_for_ospool(seconds):
            self.findings.add("duration", f"By a rough estimate: {advice}", "warning")

    def _compare_resources(self, estimate: "Estimate") -> None:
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
