"""Loads a saved model as its user will, and holds it to the one that was trained."""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from peft import PeftModel
from transformers import AutoTokenizer
from transformers.pytorch_utils import Conv1D

from htctune.errors import UserError
from htctune.job.machine.device import moved_off_the_gpu
from htctune.log import log
from htctune.models import quantization
from htctune.models.from_folder import from_folder
from htctune.models.heads import Head
from htctune.models.loading import weight_shapes
from htctune.models.source import ADAPTER_CONFIG, ModelSource
from htctune.models.stock import LIBRARIES, unwrapped
from htctune.models.units import Units, units_of

ROWS, TOKENS = 3, 64  # few, since the saved model runs on the CPU
SENTENCE = "It's 3 o'clock, and Zoë has  two cafés."
# The mean Kullback-Leibler divergence between the two models' outputs. Half precision alone gives about 0.001.
MAX_DIVERGENCE = 0.05
# Some models, such as Pythia, are far more sensitive. They may diverge by this many times what rounding does to them.
ROUNDINGS = 5
JITTER = 2**-8  # the precision of bf16


def verify_saved(folder: Path, model: Any, source: ModelSource, tokenizer: Any, head: Head, rows: Any) -> None:
    saved_tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    for what in (lambda each: each(SENTENCE)["input_ids"], lambda each: (each.chat_template, each.eos_token)):
        if what(saved_tokenizer) != what(tokenizer):
            raise _differs("its tokenizer reads text otherwise")

    if _is_changed_by_script(model, source):
        log.warning("The script has changed the model, which `pipeline` will not know of. So it was not checked.")
        return

    samples = [row["input_ids"] for row in itertools.islice(rows or [], ROWS)] or [tokenizer(SENTENCE)["input_ids"]]
    outputs_of = partial(_outputs, samples=samples, units=units_of(model) or Units())
    # An adapter is trained in fp32, and meets a base in half precision only under autocast.
    with torch.autocast(model.device.type, model.dtype) if model.dtype.itemsize == 2 else nullcontext():
        expected = outputs_of(model)
        with _jittered(model):
            rounding = _divergence(expected, outputs_of(model))

    is_in_4_bits = quantization.quantized_layers(model) and (folder / ADAPTER_CONFIG).exists()
    device = model.device if is_in_4_bits else None  # a CPU would take hours to quantize a large model
    with moved_off_the_gpu(model) if device else nullcontext():
        found = outputs_of(_loaded(folder, source, head, model.config.id2label, device))
    divergence = _divergence(expected, found)
    if not divergence <= MAX_DIVERGENCE + ROUNDINGS * rounding:
        raise _differs(f"its outputs diverge by {divergence:.2g}")
    if divergence > MAX_DIVERGENCE:
        log.warning(
            f"Rounding alone changes this model's outputs (by {divergence:.2g}), so its scores may not hold "
            "elsewhere. Train it with --bf16 false --fp16 false, and load it with dtype='float32'."
        )
        return
    log.info(f"The saved model was loaded again, and predicts as the trained one does on {len(samples)} row(s).")


def _loaded(folder: Path, base: ModelSource, head: Head, labels: Any, in_4_bits_on: torch.device | None) -> Any:
    is_bare_adapter = not (folder / "config.json").exists()
    saved, _ = from_folder(base.folder if is_bare_adapter else folder, head, "auto", in_4_bits_on)
    if saved.config.id2label != labels:
        raise _differs("it has other labels")
    return PeftModel.from_pretrained(saved, folder, torch_device="cpu") if is_bare_adapter else saved


def _is_changed_by_script(model: Any, source: ModelSource) -> bool:
    base = unwrapped(model)
    forward = getattr(base, "_original_forward", base.forward)  # Trainer wraps it for half precision
    homes = {getattr(forward, "__module__", ""), *(type(layer).__module__ for layer in model.modules())}
    has_own_code = any(home.partition(".")[0] not in LIBRARIES for home in homes)
    return has_own_code or weight_shapes(model) != source.loaded_shapes


def _shortened(ids: list[int]) -> list[int]:
    """Keeps a row's end, which holds its answer or the token that a classifier reads."""
    return ids if len(ids) <= TOKENS else ids[:1] + ids[1 - TOKENS :]


def _outputs(model: Any, samples: list[list[int]], units: Units) -> list[torch.Tensor]:
    return [_log_probabilities(model, _shortened(ids), units) for ids in samples]


def _log_probabilities(model: Any, ids: list[int], units: Units) -> torch.Tensor:
    inputs = {"input_ids": torch.tensor([ids], device=model.device)}
    if model.config.is_encoder_decoder and model.can_generate():
        inputs["labels"] = inputs["input_ids"]  # from which it makes its decoder's input
    with torch.no_grad():
        logits = units.in_steps(model.eval()(**inputs).logits.cpu())
    return logits if logits.shape[-1] == 1 else logits.clamp(min=-1e30).log_softmax(-1)


def _divergence(expected: list[torch.Tensor], found: list[torch.Tensor]) -> float:
    """Measures how far the outputs differ. For a lone number, that is the squared difference in standard deviations."""
    pairs = zip(expected, found, strict=True)
    terms = [(one - other) * (one - other if one.shape[-1] == 1 else one.exp()) for one, other in pairs]
    return fmean(each.sum(-1).mean().item() for each in terms)


@contextmanager
def _jittered(model: Any) -> Iterator[None]:
    """Changes what each layer gives by as much as half precision would, to see how much that matters to this model."""
    generator = torch.Generator().manual_seed(0)

    def jitter(_: Any, __: Any, output: torch.Tensor) -> torch.Tensor:
        noise = torch.randn(output.shape, generator=generator).to(output.device)
        return (output * (1 + JITTER * noise)).to(output.dtype)

    with ExitStack() as hooks:
        for layer in model.modules():
            if type(layer) in (torch.nn.Linear, Conv1D) or quantization.is_quantized(layer):
                hooks.enter_context(layer.register_forward_hook(jitter, prepend=True))
        yield


def _differs(how: str) -> UserError:
    return UserError(
        f"The model that was saved is not the one that was trained: {how}. So it is not delivered. The training is "
        "kept in the last checkpoint. Submit the run again with --bf16 false --fp16 false, and without --merge_lora."
    )
