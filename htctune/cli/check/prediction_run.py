"""Checks a run of predict.py or `job.map`, with the code that the job will use."""

from dataclasses import replace
from typing import TYPE_CHECKING

from htctune import sizes
from htctune.cli.check.findings import Findings
from htctune.cli.check.travel import require_token, require_travel
from htctune.cli.submit.request import Request
from htctune.data.corpus.input_files import find_input
from htctune.data.corpus.items import input_corpus
from htctune.data.corpus.map_input import MapInput
from htctune.data.corpus.survey import survey_input
from htctune.errors import UserError
from htctune.models.facts import overflows_in_fp16
from htctune.models.source import find_model
from htctune.models.training_note import texts_of_model
from htctune.settings import Settings
from htctune.settings.prediction import PredictionSettings
from htctune.storage.archive import fingerprint
from htctune.tasks import TASKS
from htctune.tasks.as_trained import as_trained

if TYPE_CHECKING:
    from htctune.tasks.model_tokenization import ModelTokenization


def check_prediction(request: Request, findings: Findings, needs: dict[str, float], on_a_pool: bool) -> None:
    from htctune.cli.check import preview
    from htctune.data.preparation import while_there_is_time
    from htctune.tasks.model_tokenization import ModelTokenization

    tokenization = None
    with findings.about("settings"):
        if request.is_set("wandb"):
            raise UserError("A prediction has no curves for W&B. Leave wandb= out. secrets=true sends HF_TOKEN.")
        if needs.get("RequestGPUs", 0) > 1:
            raise UserError("A prediction uses one GPU. Give gpus=1, and for more speed: htctune predict --jobs N")
        settings, inventory = request.prediction_settings(), request.inventory()
        pinned = {} if settings.start_over else inventory.pinned
        with findings.about("model"):
            source = find_model(settings, pinned)
            settings = as_trained(settings, source, TASKS)
            tokenization = ModelTokenization(source, TASKS[settings.task](settings))
            parameters, needs_token = preview.model_facts(source)
            if needs_token and on_a_pool:
                require_token(request, source)
            findings.add(
                "model", f"{source.name}, for --task {settings.task}, with {parameters / 1e6:,.1f}M parameters."
            )
            _compare_with_gpu(_gpu_gigabytes(settings, tokenization, parameters), needs, findings)
    if not tokenization:
        return

    if on_a_pool:
        with findings.about("inputs"):
            require_travel(
                request, replace(settings, train_file=None if request.is_split else settings.input_file), source
            )
    if request.is_split:
        return
    with findings.about("data"):
        files = find_input(settings)
        corpus = input_corpus(tokenization.task, files, tokenization.class_names(), texts_of_model(source))
        survey = survey_input(corpus, tokenization, while_there_is_time)
        kept = ", ".join(map(repr, survey.kept_columns(settings.keep_columns))) or "none"
        findings.add("data", f"Read {survey.describe()}. Columns kept: {kept}.")
        for remark in survey.remarks:
            findings.add("data", remark, "warning")
        if pinned:
            with findings.about("run name"):
                inventory.refuse_to_lose_work(settings.identity() | {"model": source.pin, "input": fingerprint(files)})


def check_map(request: Request, findings: Findings, on_a_pool: bool) -> None:
    from htctune.data.preparation import while_there_is_time

    with findings.about("settings"):
        if request.is_set("wandb"):
            raise UserError("job.map has no curves for W&B. Leave wandb= out. secrets=true sends HF_TOKEN.")
        settings, _ = request.map_settings()
        if request.is_split:
            return
        with findings.about("data"):
            rows = MapInput(settings, find_input(settings))
            if on_a_pool:
                require_travel(request, Settings(request.run, train_file=settings.input_file), None)
            survey = rows.survey(while_there_is_time(rows))
            survey.kept_columns(settings.keep_columns)
            findings.add("data", f"Read {rows.describe(survey)}.")
            for remark in survey.remarks:
                findings.add("data", remark, "warning")


def _gpu_gigabytes(settings: PredictionSettings, tokenization: "ModelTokenization", parameters: int) -> int:
    """Estimates the least GPU memory that will do.

    The job casts a model to half precision if fp32 does not fit, unless it is in 4 bits.
    """
    quantized = sizes.quantizable_parameters(tokenization.config, parameters) if settings.load_in_4bit else 0
    stays_in_fp32 = bool(quantized) and "16" not in str(tokenization.config.dtype)

    def needed(is_half: bool) -> float:
        return sizes.prediction_bytes(sizes.frozen_bytes(parameters, is_half and not stays_in_fp32, quantized))

    arguments = {"bf16": settings.bf16, "fp16": settings.fp16}
    return sizes.gpu_gigabytes_for(sizes.bytes_on_any_gpu(needed, arguments, not overflows_in_fp16(tokenization.model)))


def _compare_with_gpu(needed: int, needs: dict[str, float], findings: Findings) -> None:
    asked = needs.get("GPUsMinMemory", 0) / sizes.MEGABYTES_PER_SOLD_GIGABYTE
    if 0 < asked < needed:
        findings.add("resources", f"The job needs about gpu_memory={needed}GB, but asks for {asked:.2g}GB.", "warning")
