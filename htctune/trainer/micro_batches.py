"""Splits a step's rows into micro-batches that hold little padding and fit the device."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from htctune.data.rows import NO_LABEL, Encoded, lengths
from htctune.job.machine.fsdp_tensors import is_sharded
from htctune.sizes import CUDA_OVERHEAD, activation_bytes
from htctune.trainer.speed import gpu, packing

CPU_TOKENS, MAX_GPU_TOKENS = 1024, 32_768
# Another micro-batch has a fixed cost, which is about that of this many tokens of padding.
CPU_PADDING, GPU_PADDING = 64, 8192
# On a GPU that cost is launching kernels, which takes as long for any width, while a token's grows with its square.
WIDTH_AT_GPU_PADDING = 1024
FLAT_TO_PADDED = 4  # a flat micro-batch is padded again for its head, and may then grow by this much


@dataclass
class Budget:
    """What one micro-batch may hold."""

    tokens: int  # its rows times the length of the longest
    padding: int
    packed_width: int = 0  # rows up to this length are laid end to end, so their padding costs nothing
    flat_width: int = 0  # rows up to this length are laid in one line on a GPU


def budget_for(
    model: Any,
    device: torch.device,
    half_precision: bool,
    checkpoints_activations: bool = False,
    packs_rows: bool = False,
) -> Budget:
    """Derives the budget from the kind of device and the model, and never from what happens to be free."""
    if device.type != "cuda":
        if packs_rows and packing.can_pack(model):  # a step of short rows then seldom needs a second micro-batch
            return Budget(2 * CPU_TOKENS, CPU_PADDING, packing.MAX_WIDTH)
        # With an encoder and a decoder, a token passes only half of the weights that each micro-batch has to visit.
        has_two_halves = model is not None and model.config.is_encoder_decoder and model.can_generate()
        return Budget(2 * CPU_TOKENS, 4 * CPU_PADDING) if has_two_halves else Budget(CPU_TOKENS, CPU_PADDING)
    total = torch.cuda.get_device_properties(device).total_memory
    spare = 0.9 * total - CUDA_OVERHEAD - gpu.state_bytes(model, half_precision)
    if is_sharded(model):  # where running out of memory ends the job
        spare /= 2
    tokens = int(spare / activation_bytes(model.config, 1, half_precision, checkpoints_activations))
    width = getattr(model.config.get_text_config(), "hidden_size", WIDTH_AT_GPU_PADDING)
    return Budget(min(max(tokens, 1), MAX_GPU_TOKENS), GPU_PADDING * WIDTH_AT_GPU_PADDING**2 // width**2)


def length(row: Encoded) -> int:
    return sum(lengths(row))


def split_into_micro_batches(rows: list[Encoded], budget: Budget) -> list[list[Encoded]]:
    """Takes the longest rows first. A micro-batch ends when it is full, or its padding costs more than a new one."""
    micro_batches: list[list[Encoded]] = []
    widths: list[int] = []
    tokens = 0
    for row in sorted(rows, key=length, reverse=True):
        widths = list(map(max, widths, lengths(row)))
        tokens += length(row)
        size = (len(micro_batches[-1]) + 1) * sum(widths) if micro_batches else math.inf
        if micro_batches and sum(widths) <= budget.packed_width:
            size = tokens
        fits = size <= budget.tokens and size - tokens <= budget.padding
        if micro_batches and sum(widths) <= budget.flat_width:
            fits = tokens <= budget.tokens and size <= FLAT_TO_PADDED * budget.tokens
        if fits:
            micro_batches[-1].append(row)
        else:
            micro_batches.append([row])
            widths, tokens = lengths(row), length(row)
    return micro_batches


def collate(rows: list[dict[str, Any]], pad_id: int) -> dict[str, torch.Tensor]:
    """Makes a tensor of each column, padded on the right, and adds the attention mask."""
    fillers = {"input_ids": pad_id, "labels": NO_LABEL}
    batch = {name: padded(rows, name, fillers.get(name, 0)) for name in rows[0]}
    if "input_ids" in batch and "attention_mask" not in batch:
        ends = torch.tensor([len(row["input_ids"]) for row in rows])
        batch["attention_mask"] = (torch.arange(batch["input_ids"].shape[1]) < ends[:, None]).long()
    return batch


def padded(rows: list[dict[str, Any]], column: str, filler: int, device: torch.device | None = None) -> torch.Tensor:
    cells = [torch.as_tensor(row[column]) for row in rows]
    tensor = pad_sequence(cells, batch_first=True, padding_value=filler) if cells[0].dim() else torch.stack(cells)
    return tensor.to(device)
