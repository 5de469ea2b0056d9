"""Loads a delivered model, and predicts rows in sorted batches that fit the device."""

import gc
from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from transformers import GenerationConfig

from htctune.data.corpus.items import Item
from htctune.data.rows import Encoded
from htctune.errors import MachineError, UserError, first_line, is_out_of_gpu_memory
from htctune.job.checkpoints.side_archive import SideArchive
from htctune.job.job import BaseJob
from htctune.job.machine.device import device_name
from htctune.log import log
from htctune.models import quantization
from htctune.models.facts import weight_sizes
from htctune.models.from_folder import from_folder, without_adapter
from htctune.models.precision import DTYPES, Hardware, detect_hardware
from htctune.models.pretrained import output_layer
from htctune.predict.loop import PredictionLoop
from htctune.predict.prediction_precision import PRECISION, choose_precision, precision_so_far, require_same_precision
from htctune.tasks.model_tokenization import ModelTokenization
from htctune.trainer.micro_batches import MAX_GPU_TOKENS
from htctune.trainer.speed import cpu, gpu, packing
from htctune.trainer.task_loss import Prediction

CPU_TOKENS = 2048
# A model that generates reads all its weights for each token, so it needs many rows at once. Its cache limits them.
CPU_CACHE_BYTES, GPU_CACHE_FRACTION, MAX_GENERATING_ROWS = 2.5e9, 0.4, 256


class Predictor:
    window_step = 1

    def __init__(self, tokenization: ModelTokenization, arguments: dict[str, Any], begun_in: str | None) -> None:
        """`arguments` may have use_cpu, bf16, fp16 and tf32. `begun_in` is the precision of earlier starts."""
        self.tokenization, self.task, settings = tokenization, tokenization.task, tokenization.task.settings
        hardware, in_4_bits = detect_hardware(arguments, tokenization.model), bool(settings.load_in_4bit)
        self.precision = choose_precision(hardware, arguments, tokenization, in_4_bits, begun_in)
        self.first_precision = begun_in or self.precision
        require_same_precision(self.first_precision, self.precision)
        self.lacks_bf16 = hardware.has_gpu and "bf16" not in hardware.half_precisions and not arguments.get("fp16")
        self.model = model = _load(tokenization, hardware, DTYPES[self.precision], in_4_bits)
        self.new_tokens = 0
        if tokenization.task.generates:
            own_limit = model.config.is_encoder_decoder and (model.generation_config.max_length or 1) - 1
            self.new_tokens = settings.max_new_tokens or own_limit or tokenization.max_new_tokens
            model.generation_config.max_new_tokens, model.generation_config.max_length = self.new_tokens, None
        else:
            self.task.head.set_up_model(model, tokenization.tokenizer, settings)
        model.register_forward_hook(self._refuse_nan)
        self.task.attach(model, tokenization.tokenizer)
        self.tokens = settings.token_budget or self._tokens_that_fit()
        self.device_name = device_name(model.device)
        if not hardware.has_gpu:  # only generation meets the same shapes again
            cpu.keep_kernels(64 if self.new_tokens else 8)
        quantized = ", from weights in 4 bits" if in_4_bits else ""
        log.info(f"Predicting with {tokenization.model.name} on {self.device_name}, in {self.precision}{quantized}.")

    def answers(
        self, window: list[Item], done: Container[int], heed_signal: Callable[..., None]
    ) -> Iterator[dict[int, Prediction]]:
        """Predicts a window's rows. A long row may have several parts, and a row without a text has none."""
        examples = {index: item.example for index, item in enumerate(window) if item.example}
        encoded = dict(zip(examples, self.task.encode_inputs(list(examples.values()), self.tokenization), strict=True))
        owners = [index for index, parts in encoded.items() for _ in parts]
        found: dict[int, dict[int, Prediction]] = {index: {} for index in encoded}

        def joined(indexes: list[int]) -> Iterator[tuple[int, Prediction]]:
            for index in indexes:
                if len(found[index]) == len(parts := encoded[index]) and index not in done:
                    whole = self.task.join(examples[index], parts, [each for _, each in sorted(found[index].items())])
                    yield index, whole | ({"is_cut": True} if any(part.get("is_truncated") for part in parts) else {})

        without_parts = dict(joined(list(encoded)))
        without_parts |= {index: {} for index in range(len(window)) if index not in examples}
        rows = [part for parts in encoded.values() for part in parts]
        # A batch of long texts can outlast the grace period, so a signal is heeded before each token.
        with self.model.register_forward_pre_hook(heed_signal):
            for batch in self.batches(rows, is_done=lambda row: owners[row] in done):
                for row, prediction in batch.items():
                    found[owners[row]][row] = prediction
                yield without_parts | dict(joined(list(dict.fromkeys(owners[row] for row in batch))))
        yield without_parts

    def loop(self, saver: BaseJob | SideArchive, total: int) -> PredictionLoop[Item]:
        loop = PredictionLoop(self, saver, total, lambda folder: (folder / PRECISION).write_text(self.first_precision))
        if loop.first_row and not precision_so_far(saver.resume_from):
            log.warning(f"The predictions so far do not name their precision. The rest are in {self.precision}.")
        return loop

    def batches(self, rows: list[Encoded], is_done: Callable[[int], bool]) -> Iterator[dict[int, Prediction]]:
        """Gives each batch's predictions by their row's index.

        A batch is skipped only as a whole. So a resumed job forms the same batches, and gets the same digits.
        """
        waiting = sorted(range(len(rows)), key=lambda index: -len(rows[index]["input_ids"]))
        while waiting:
            width = len(rows[waiting[0]]["input_ids"]) + self.new_tokens
            size = max(1, self.tokens // width)
            batch = waiting[: min(size, MAX_GENERATING_ROWS) if self.new_tokens else size]
            if not all(map(is_done, batch)):
                predictions = self._if_it_fits([rows[index] for index in batch])
                if predictions is None:
                    self._make_room(len(batch), width)
                    continue
                yield dict(zip(batch, predictions, strict=True))
            waiting = waiting[len(batch) :]

    def _if_it_fits(self, rows: list[Encoded]) -> list[Prediction] | None:
        model = self.model
        try:
            with torch.inference_mode(), ExitStack() as changes:
                if model.device.type == "cuda":
                    capability = torch.cuda.get_device_capability(model.device)
                    changes.enter_context(gpu.quick_attention(capability, model.dtype != torch.float32))
                    changes.enter_context(gpu.multiplying_in_tf32(self.precision == "tf32"))
                changes.enter_context(packing.first_tokens_alone(model))
                return self.task.predict(rows)
        except RuntimeError as error:
            if not is_out_of_gpu_memory(error):
                raise
        return None

    def _refuse_nan(self, model: Any, _: Any, output: Any) -> None:
        if not (output.logits.sum(dtype=torch.float32).isnan() and output.logits.isnan().any()):
            return
        if model.dtype == torch.float32:
            raise UserError("The model's output is not a number. Its weights are broken.")
        if self.lacks_bf16:
            raise MachineError(
                "This model overflows in fp16, and this GPU has no bf16. The job looks for a GPU that has. "
                "To stay on older GPUs, start again with --fp16 false."
            )
        raise UserError(
            f"The model's output is not a number in {self.precision}. Start again with --{self.precision} false."
        )

    def _make_room(self, rows: int, width: int) -> None:
        if rows == 1:
            raise UserError(
                f"A single row of {width} tokens does not fit this GPU. Submit again with a larger gpu_memory=."
            )
        gc.collect()
        torch.cuda.empty_cache()
        self.tokens = rows * width // 2
        log.info(f"Out of GPU memory. Going on in batches of {self.tokens} tokens.")

    def _tokens_that_fit(self) -> int:
        """Derives a batch's size from the kind of device and the model, and never from what happens to be free."""
        model, on_gpu = self.model, self.model.device.type == "cuda"
        if not self.new_tokens:
            return MAX_GPU_TOKENS if on_gpu else CPU_TOKENS
        config = model.config.get_text_config(decoder=True)
        heads = getattr(config, "num_attention_heads", 1)
        width = getattr(config, "hidden_size", 1024) * (getattr(config, "num_key_value_heads", None) or heads) / heads
        bytes_per_token = 2 * getattr(config, "num_hidden_layers", 24) * width * model.dtype.itemsize
        room = GPU_CACHE_FRACTION * torch.cuda.get_device_properties().total_memory if on_gpu else CPU_CACHE_BYTES
        if on_gpu and quantization.quantized_layers(model):  # which was done so that it only just fits
            room = min(room, (torch.cuda.get_device_properties().total_memory - model.get_memory_footprint()) / 2)
        return int(room / bytes_per_token)


def _load(tokenization: ModelTokenization, hardware: Hardware, dtype: torch.dtype, in_4_bits: bool) -> Any:
    source, head = tokenization.model, tokenization.task.head
    device = torch.device("cuda" if hardware.has_gpu else "cpu")
    gets_adapters_head = source.adapter and not head.generates  # a merged model that was taken apart
    options = head.options(tokenization.class_names()) | {"ignore_mismatched_sizes": True} if gets_adapters_head else {}
    keeps_head_in_fp32 = head.merged_dtype != "auto" and dtype != torch.float32
    weight_sizes(source)  # which names a damaged file
    try:
        with without_adapter(source.with_weights()) as folder:
            model, report = from_folder(
                folder, head, torch.float32 if keeps_head_in_fp32 else dtype, device if in_4_bits else None, **options
            )
    except (ImportError, ValueError, RuntimeError) as error:
        raise UserError(f"Cannot load {source.name}: {first_line(error)}") from None
    if (missing := sorted(report["missing_keys"])) and not gets_adapters_head:
        raise UserError(
            f"{source.name} has no weights for {missing[0]}, so it would predict at random. Train it first."
        )
    if source.adapter:
        from peft import PeftModel

        from htctune.models.merging import merge

        adapted = PeftModel.from_pretrained(model, source.adapter, torch_device="cpu", autocast_adapter_dtype=False)
        if source.base and (source.folder / "generation_config.json").is_file():
            model.generation_config = GenerationConfig.from_pretrained(source.folder)
        would_lose_digits = in_4_bits or dtype != torch.float32
        model = adapted.get_base_model() if would_lose_digits else merge(adapted)
    if keeps_head_in_fp32:
        _cast_all_but_the_output_layer(model, dtype)
    return model.to(device).eval()


def _cast_all_but_the_output_layer(model: Any, dtype: torch.dtype) -> None:
    """Keeps the output layer in fp32. It predicts in the user's units, and bf16 could not tell 2001 from 2003."""
    _, head = output_layer(model)
    for weight in set(model.parameters()) - set(head.parameters()):
        weight.data = weight.data.to(dtype)
    head.register_forward_pre_hook(lambda _, inputs: inputs[0].float())
