"""Compares flat micro-batches with padded ones on the job's own card and model, before they are trusted."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from htctune.errors import first_line
from htctune.log import log
from htctune.worker import flat, packing

LENGTHS = [23, 9, 16, 2]
TOLERANCE = 0.1  # as a share of the padded result. bf16 rounds by some percent, and a leak between rows changes all.

Autocast = Callable[[], AbstractContextManager]


def can_run_flat(args: Any) -> bool:
    """Flash attention needs a card of capability 8.0, and half precision. NEFTune's noise depends on the padding."""
    is_recent = args.device.type == "cuda" and torch.cuda.get_device_capability(args.device) >= (8, 0)
    return is_recent and (args.bf16 or args.fp16) and not args.neftune_noise_alpha


def proven_longest_row(model: Any, autocast: Autocast) -> int:
    """As `flat.longest_row`, but 0 if the comparison fails."""
    longest = flat.longest_row(model)
    if not longest:
        return 0
    try:
        error = _error(model, [min(length, longest) for length in LENGTHS], autocast)
        failure = None if error <= TOLERANCE else f"their result is off by {error:.0%}"
    except (RuntimeError, TypeError) as cause:
        failure = first_line(cause)
    if failure:
        log.warning(f"Micro-batches stay padded, which is slower. Flat ones have failed their test here: {failure}")
        return 0
    log.info(f"Micro-batches are flat, with no padding. In a test here, they differ from padded ones by {error:.1%}.")
    return longest


def _error(model: Any, lengths: list[int], autocast: Autocast) -> float:
    """Of the last layer's output, and of the first layer's gradient, which has passed through all the others."""
    body, generator = packing.unwrapped(model).base_model, torch.Generator().manual_seed(0)
    ids = torch.randint(model.config.vocab_size, (len(lengths), max(lengths)), generator=generator).to(model.device)
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).to(ids)
    weights = torch.randn(sum(lengths), model.config.hidden_size, generator=generator).to(model.device)
    first_layer = [weight for name, weight in body.named_parameters() if ".0." in name and weight.requires_grad]

    def results(way: AbstractContextManager) -> list[torch.Tensor]:
        with way:
            with autocast():
                states = body(input_ids=ids, attention_mask=mask, use_cache=False).last_hidden_state[mask > 0].float()
            gradients = torch.autograd.grad((states * weights).sum(), first_layer) if first_layer else []
        return [states.detach(), *([torch.cat([each.flatten() for each in gradients])] if gradients else [])]

    was_training = model.training
    model.eval()  # no dropout
    try:
        pairs = zip(results(nullcontext()), results(flat.flattened(model, lengths)), strict=True)
        return torch.stack([(found - expected).norm() / expected.norm() for expected, found in pairs]).max().item()
    finally:
        model.train(was_training)
