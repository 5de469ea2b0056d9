"""Predicts with the model that a run has just delivered, from its folder, as predict.py would."""

from dataclasses import replace
from pathlib import Path

import xxhash

from htctune.data.corpus.items import Item
from htctune.job.checkpoints.side_archive import SideArchive
from htctune.job.job import BaseJob
from htctune.models.source import ADAPTER_CONFIG, ModelSource
from htctune.predict.loop import PredictionLoop
from htctune.predict.prediction_precision import is_ruled_out, precision_so_far
from htctune.predict.predictor import Predictor
from htctune.tasks.model_tokenization import ModelTokenization


class DeliveredModel:
    predictor: Predictor  # from the first `loop` on

    def __init__(self, job: BaseJob, trained: ModelTokenization) -> None:
        self.job, self.trained, self.settings = job, trained, trained.task.settings
        # Its template now has the system prompt, and no adapter is to be trained.
        self.task = type(trained.task)(replace(self.settings, system_prompt=None, lora_rank=0))
        self.is_loaded = False

    def key_for(self, rows: str | None) -> str:
        """Predictions are reused only for the same weights, the same rows and the same way of predicting."""
        settings = self.settings
        ingredients = [self.job.run.record.id, self.job.step, settings.merge_lora, rows, settings.max_new_tokens]
        ingredients += [settings.answer_pattern, *["all scores"] * bool(settings.all_scores)]
        return xxhash.xxh64_hexdigest(repr(ingredients).encode())

    def loop(self, saver: SideArchive, rows: int) -> PredictionLoop[Item]:
        # A half precision that training was asked for does not count, since predict.py would not know of it.
        arguments = {name: False for name in ("bf16", "fp16", "tf32") if self.settings.trainer.get(name) is False}
        if is_ruled_out(precision_so_far(saver.resume_from), arguments):  # --start_over would cost the training too
            saver.resume_from = None
        if not self.is_loaded:
            tokenization = ModelTokenization(self._source(self.job.run.delivered), self.task, self.trained.rules)
            tokenization.is_chat = self.trained.is_chat
            arguments["use_cpu"] = bool(self.settings.trainer.get("use_cpu"))
            self.predictor = Predictor(tokenization, arguments, precision_so_far(saver.resume_from))
            self.is_loaded = True
        return self.predictor.loop(saver, rows)

    def _source(self, folder: Path) -> ModelSource:
        base = self.trained.model
        if self.settings.load_in_4bit and (folder / "adapter").exists():  # the merged weights would not fit the GPU
            return ModelSource("the delivered model", None, folder, pin="", adapter=folder / "adapter", base=base)
        adapter = folder if (folder / ADAPTER_CONFIG).exists() else None
        own = ModelSource("", None, folder, pin="") if (folder / "config.json").exists() else base
        return replace(own, adapter=adapter, name=base.name if own is base else "the delivered model")
