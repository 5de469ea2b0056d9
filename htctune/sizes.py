"""Rules of thumb for a model's memory and time, shared by `htctune check` and the job."""

import math
from collections.abc import Callable
from typing import Any

CUDA_OVERHEAD = 1.5e9  # the context, workspaces, and one chunk of logits
# A GPU offers less than it is sold as: a T4 of "16 GB" reports 14,913 MB. train.sub uses the same figure.
MEGABYTES_PER_SOLD_GIGABYTE = 920
LARGEST_GPU_WITHOUT_BF16 = 48 * 2**30  # the Quadro RTX 8000
BYTES_IN_4_BITS = 0.516  # with the scales
SUSTAINED_FLOPS = 50e12  # a GPU of the pools' middle range, in half precision


def activation_bytes_per_token(config: Any, checkpoints_activations: bool = False) -> int:
    """Estimates what the backward pass keeps of each token, in half precision."""
    config = config.get_text_config()
    hidden = getattr(config, "hidden_size", 1024)
    inner = getattr(config, "intermediate_size", None) or 4 * hidden
    layers = getattr(config, "num_hidden_layers", 24)
    one_layer = 30 * hidden + 8 * inner
    if checkpoints_activations:  # each layer's input, and the one layer that is being computed again
        return layers * 4 * hidden + one_layer
    return layers * one_layer


def lora_parameters(config: Any, rank: int) -> int:
    config = config.get_text_config()
    per_layer = 52 if config.is_encoder_decoder else 20  # a layer of each, and the attention between them
    return per_layer * rank * getattr(config, "hidden_size", 1024) * getattr(config, "num_hidden_layers", 24)


def bytes_per_number(half_precision: bool) -> int:
    return 2 if half_precision else 4


def outer_parameters(config: Any) -> int:
    """Counts the parameters of the embeddings and the output layer."""
    tables = 1 if getattr(config, "tie_word_embeddings", False) else 2
    config = config.get_text_config()
    return tables * getattr(config, "vocab_size", 0) * getattr(config, "hidden_size", 1024)


def quantizable_parameters(config: Any, parameters: int) -> int:
    """Counts the parameters that --load_in_4bit quantizes.

    It leaves a mixture's experts as they are, which are nearly all of it.
    """
    has_experts = any(value for name, value in vars(config.get_text_config()).items() if name.endswith("_experts"))
    return 0 if has_experts else max(parameters - outer_parameters(config), 0)


def frozen_bytes(frozen: int, half_precision: bool = True, quantized: int = 0) -> int:
    """Returns the bytes of the frozen weights, of which `quantized` are in 4 bits."""
    return bytes_per_number(half_precision) * (frozen - quantized) + round(BYTES_IN_4_BITS * quantized)


def training_state_bytes(frozen: int, trained: int, half_precision: bool = True, quantized: int = 0) -> int:
    """Returns the bytes of the weights, the gradients and the optimizer's state.

    A trained weight takes 4 bytes, as do its gradient and Adam's two moments, and 2 for a half-precision copy.
    """
    return frozen_bytes(frozen, half_precision, quantized) + (18 if half_precision else 16) * trained


def sharded_state_bytes(config: Any, frozen: int, trained: int, half_precision: bool, shards: int) -> int:
    """Returns the bytes on each GPU: its shards, and whole copies of the outer weights and of two blocks."""
    outer = min(outer_parameters(config), frozen + trained)
    block = (frozen + trained - outer) // getattr(config.get_text_config(), "num_hidden_layers", 24)
    # A trained copy has a gradient too, which is copied again to be sent.
    whole = (outer + 2 * block) * (2 * bytes_per_number(half_precision) if frozen > trained else 14)
    return (frozen_bytes(frozen, half_precision) + 16 * trained) // shards + whole


def prediction_bytes(weight_bytes: float) -> float:
    """Estimates the bytes of the weights and of a batch."""
    return 1.3 * weight_bytes


def checkpoint_bytes(trained: int, keeps_best: bool = False) -> int:
    return trained * (16 if keeps_best else 12)


def activation_bytes(config: Any, tokens: int, half_precision: bool, checkpoints_activations: bool = False) -> int:
    return tokens * activation_bytes_per_token(config, checkpoints_activations) * bytes_per_number(half_precision) // 2


def gpu_gigabytes_for(tensor_bytes: float) -> int:
    """Returns the GPU memory that the tensors need, in the gigabytes that GPUs are sold by."""
    return math.ceil((tensor_bytes + CUDA_OVERHEAD) / 2**20 / MEGABYTES_PER_SOLD_GIGABYTE)


def bytes_on_any_gpu(needed: Callable[[bool], float], arguments: dict[str, Any], can_use_fp16: bool) -> float:
    """Returns the bytes that will do on a GPU with bf16 and on one without, since a job may get either.

    `needed` gives the job's bytes in half precision, or else in fp32.
    """
    uses_fp16 = can_use_fp16 and arguments.get("fp16") is not False
    with_bf16 = needed(arguments.get("bf16") is not False or (uses_fp16 and bool(arguments.get("fp16"))))
    without_bf16 = min(needed(uses_fp16), LARGEST_GPU_WITHOUT_BF16)  # a request for more rules all of those out
    return max(with_bf16, without_bf16)


def training_seconds(frozen: int, trained: int, tokens: float) -> float:
    """Estimates the training time.

    For each token, a weight takes two operations forward, two backward, and two for a gradient of its own.
    """
    return tokens * (4 * frozen + 6 * trained) / SUSTAINED_FLOPS
