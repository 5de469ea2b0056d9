"""Checks a run of predict.py, with the code that the job will use."""

import math
from dataclasses import replace

from htctune.access.check.findings import Findings
from htctune.access.check.travel import require_token, require_travel
from htctune.access.request import Request
from htctune.data.corpus import input_corpus
from htctune.data.inputs import find_input
from htctune.data.sources import find_model
from htctune.data.survey import survey_input
from htctune.data.trained import as_trained
from htctune.errors import UserError
from htctune.sizes import MEGABYTES_PER_SOLD_GIGABYTE, frozen_bytes, roundable_parameters
from htctune.storage.archive import fingerprint
from htctune.tasks import TASKS


def check_prediction(request: Request, findings: Findings, needs: dict[str, float], on_a_pool: bool) -> None:
    from htctune.access.check import preview
    from htctune.data.encoder import Encoder
    from htctune.data.prepare import while_there_is_time

    encoder = None
    with findings.about("settings"):
        if request.is_set("wandb"):
            raise UserError("A prediction has no curves for W&B. Leave wandb= out. secrets=true sends HF_TOKEN.")
        if needs.get("RequestGPUs", 0) > 1:
            raise UserError("A prediction uses one GPU. Give gpus=1, and for more speed: htctune predict --jobs N")
        settings, account = request.prediction_settings(), request.account()
        pinned = {} if settings.start_over else account.pinned
        with findings.about("model"):
            source = find_model(settings, pinned)
            settings = as_trained(settings, source, TASKS)
            encoder = Encoder(source, settings, TASKS[settings.task])
            parameters, needs_token = preview.model_facts(source)
            if needs_token and on_a_pool:
                require_token(request, source)
            findings.add(
                "model", f"{source.name}, for --task {settings.task}, with {parameters / 1e6:,.1f}M parameters."
            )
            rounded = roundable_parameters(encoder.config, parameters) if settings.load_in_4bit else 0
            _compare_with_card(frozen_bytes(parameters, "16" in str(encoder.config.dtype), rounded), needs, findings)
    if not encoder:
        return

    is_split = request.macros.get("sends_data") == "false"  # by `htctune predict`, which then reads all of the input
    if on_a_pool:
        with findings.about("inputs"):
            require_travel(request, replace(settings, train_file=None if is_split else settings.input_file), source)
    if is_split:
        return
    with findings.about("data"):
        files = find_input(settings)
        corpus = input_corpus(settings, files, encoder)
        survey = survey_input(corpus, encoder, while_there_is_time)
        kept = ", ".join(map(repr, survey.kept_columns(settings.keep_columns))) or "none"
        findings.add("data", f"Read {survey.describe()}. Columns kept: {kept}.")
        for remark in survey.remarks:
            findings.add("data", remark, "warning")
        if pinned:
            with findings.about("run name"):
                account.refuse_to_lose_work(settings.identity() | {"model": source.pin, "input": fingerprint(files)})


def _compare_with_card(weights: int, needs: dict[str, float], findings: Findings) -> None:
    needed, asked = math.ceil(1.3 * weights / 2**30 + 1), needs.get("GPUsMinMemory", 0) / MEGABYTES_PER_SOLD_GIGABYTE
    if 0 < asked < needed:
        findings.add("resources", f"The job needs about gpu_memory={needed}GB, but asks for {asked:.2g}GB.", "warning")
