"""Rules of thumb for a model's memory, shared by `htctune check` and the job."""

import math
from typing import Any

CUDA_OVERHEAD = 1.5e9  # the context, workspaces, and one chunk of logits


def activation_bytes_per_token(config: Any) -> int:
    """What the backward pass keeps of each token, in half precision."""
    config = config.get_text_config()
    hidden = getattr(config, "hidden_size", 1024)
    inner = getattr(config, "intermediate_size", None) or 4 * hidden
    return getattr(config, "num_hidden_layers", 24) * (30 * hidden + 8 * inner)


def lora_parameters(config: Any, rank: int) -> int:
    config = config.get_text_config()
    return 20 * rank * getattr(config, "hidden_size", 1024) * getattr(config, "num_hidden_layers", 24)


def training_state_bytes(frozen: int, trained: int) -> int:
    """Frozen weights take 2 bytes. Trained ones take 4, as do their gradient and Adam's two moments."""
    return 2 * frozen + 18 * trained  # and 2 more for the half-precision copy


def checkpoint_bytes(trained: int, keeps_best: bool = False) -> int:
    return trained * (16 if keeps_best else 12)


def gpu_gigabytes(config: Any, frozen: int, trained: int, row_tokens: int) -> int:
    """The GPU memory to request, so that one row fits."""
    needed = training_state_bytes(frozen, trained) + row_tokens * activation_bytes_per_token(config)
    return math.ceil((needed + CUDA_OVERHEAD) / 2**30)
