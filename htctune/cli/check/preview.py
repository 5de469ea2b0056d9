"""Loads a run's model description and data as the job will, and works out what it will need."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from htctune import sizes
from htctune.data.hub import downloading
from htctune.data.preparation import Data, prepare, while_there_is_time
from htctune.data.reader import Reader
from htctune.data.remarks import Counts
from htctune.data.sources import DataSource
from htctune.data.splits.validation import is_sample
from htctune.data.unpacking import count_parameters
from htctune.models.export.form import delivers_all_weights, merges_adapter
from htctune.models.facts import overflows_in_fp16, weight_sizes
from htctune.models.source import ModelSource, model_files
from htctune.pools import LARGE_FILE_BYTES
from htctune.settings import Settings, defaults
from htctune.settings.mistakes import needs_evaluations
from htctune.storage.migrations import Rules
from htctune.tasks import TASKS, Task
from htctune.tasks.model_tokenization import ModelTokenization

SAMPLE_ROWS = 2000
IMAGE_BYTES = 12e9  # a slot may hold the image both packed and unpacked


@dataclass
class Estimate:
    checkpoint: float
    memory: float
    disk: float
    gpu_gigabytes: int
    model: float = 0  # what is delivered
    seconds_per_token: float = 0
    omits_quantized_base: bool = False


def sample_of(source: DataSource, tokenization: ModelTokenization) -> Data:
    """Tokenizes the first rows, and checks the rest of a file."""
    with tempfile.TemporaryDirectory() as folder:
        prepare(Reader(source, tokenization.task, tokenization.rules, SAMPLE_ROWS), tokenization, Path(folder))
        return tokenization.open_data(Path(folder))  # its files are mapped, and outlive the folder


def read_files(settings: Settings, source: DataSource, rules: Rules) -> None:
    """Reads the data files, to check what can be checked without a tokenizer."""
    if settings.dataset_name:
        return
    reader = Reader(source, TASKS[settings.task](settings), rules)
    for role in reader.roles:
        examples = reader.examples(role, Counts())
        for _ in while_there_is_time(examples):
            pass
        reader.sees_all_labels = next(examples, None) is None


def model_facts(source: ModelSource) -> tuple[int, bool]:
    """Returns the number of parameters, and whether the model needs a token."""
    if source.base:
        return model_facts(source.base)
    if source.archive:
        return count_parameters(source.archive), False
    if source.on_hub:
        from huggingface_hub import model_info

        with downloading(f"the model {source.name}"):
            info = model_info(source.name, revision=source.revision)
        return info.safetensors.total if info.safetensors else 0, bool(info.gated or info.private)
    pickled = [path for path in model_files(source.with_weights()) if path.suffix == ".bin"]
    return sum(weight_sizes(source).values()) + sum(path.stat().st_size // 4 for path in pickled), False


def estimate(
    settings: Settings, tokenization: ModelTokenization, parameters: int, has_image: bool, gpus: int = 1
) -> Estimate:
    config = tokenization.config
    frozen = parameters if settings.lora_rank else 0
    trained = sizes.lora_parameters(config, settings.lora_rank) if frozen else parameters
    quantized = sizes.quantizable_parameters(config, parameters) if settings.load_in_4bit else 0
    shards = gpus if settings.fsdp else 1
    # The job turns to activation checkpointing by itself, which is welcome where the aim is to save memory.
    saves_memory = bool(settings.load_in_4bit or shards > 1 or settings.trainer.get("gradient_checkpointing"))
    row_tokens = tokenization.max_length + tokenization.max_target_length * config.is_encoder_decoder

    def weights_in(is_half: bool) -> int:
        return sizes.frozen_bytes(frozen, is_half, quantized) or 4 * trained

    def on_each_gpu(is_half: bool) -> float:
        activations = sizes.activation_bytes(config, row_tokens, is_half, saves_memory)
        if shards == 1:
            return sizes.training_state_bytes(frozen, trained, is_half, quantized) + activations
        training = sizes.sharded_state_bytes(config, frozen, trained, is_half, shards) + activations
        has_test = settings.test_file or settings.test_split  # which loads the whole model beside its shard
        return max(training, weights_in(is_half) * (1 + 1 / shards) if has_test else 0)

    suits_fp16 = not overflows_in_fp16(tokenization.model)
    gpu_bytes = sizes.bytes_on_any_gpu(on_each_gpu, settings.trainer, can_use_fp16=suits_fp16 and shards == 1)

    is_half = suits_fp16 and (settings.trainer.get("bf16") is not False or bool(settings.trainer.get("fp16")))
    checkpoint = sizes.checkpoint_bytes(trained, needs_evaluations(settings, settings.trainer))
    weights = weights_in(is_half)
    files = sizes.frozen_bytes(frozen, is_half) or weights
    delivered_base = _delivered_base(settings, tokenization, frozen, quantized)
    return Estimate(
        checkpoint=checkpoint,
        memory=2e9 * gpus + weights + (checkpoint if shards == 1 else 4 * trained),
        # One checkpoint is resumed from and one is being written; with the spool, three archives lie beside them.
        disk=has_image * IMAGE_BYTES + 2 * files + 5 * checkpoint,
        gpu_gigabytes=sizes.gpu_gigabytes_for(gpu_bytes),
        model=4 * trained + delivered_base,
        seconds_per_token=sizes.training_seconds(frozen, trained, tokens=1),
        omits_quantized_base=bool(settings.load_in_4bit) and not delivered_base and weights > LARGE_FILE_BYTES,
    )


def _delivered_base(settings: Settings, tokenization: ModelTokenization, frozen: int, quantized: int) -> int:
    """Returns the bytes of the frozen weights that are delivered, or 0 if only an adapter is."""
    if not delivers_all_weights(settings, tokenization.task.head, tokenization.model, tokenization.tokenizer):
        return 0
    return sizes.frozen_bytes(
        frozen, quantized=0 if merges_adapter(settings, tokenization.task.head, tokenization.model) else quantized
    )


def training_rows(settings: Settings, sample: Data) -> float | None:
    """Estimates the number of training rows. Returns None if some of the data was not even counted."""
    counts = sample.summary["train"]
    if not is_sample(sample.summary, settings):
        return len(sample.train)
    if settings.dataset_name or sample.summary.get("is_partly_read"):
        return None
    held_out = (
        1 / settings.folds if settings.folds else settings.validation_share * ("validation" not in sample.summary)
    )
    return (counts["rows"] + counts["unsampled"]) * (1 - held_out)


def training_tokens(task: Task, counts: dict[str, Any]) -> float:
    """Estimates how many tokens the whole run will train on, from the rows that were tokenized."""
    rows = defaults.steps(task, counts["rows"] + counts["unsampled"]) * task.settings.batch_size
    return rows * counts["tokens"] / counts["rows"]
