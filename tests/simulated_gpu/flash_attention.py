"""Flash attention for rows that lie end to end. It refuses what the real kernel refuses, and rounds where that does."""

import itertools

import torch

from tests.simulated_gpu.memory import is_on_gpu

_kernels = torch.library.Library("aten", "IMPL")  # they last as long as this object


def install():
    _kernels.impl("_flash_attention_forward", forward, "CPU")
    _kernels.impl("_flash_attention_backward", backward, "CPU")


def forward(query, key, value, bounds, key_bounds, longest, longest_key, dropout, is_causal, debug, scale):
    """Queries, keys and values have the shape (tokens, heads, head size)."""
    _check(query, key, value, bounds, longest)
    seed = int(torch.randint(2**31, ())) if dropout else 0
    outputs = []
    with torch.autocast("cpu", enabled=False):
        for row in _rows(query, key, value, bounds, dropout, is_causal, scale, seed):
            outputs.append(_half(row.weights * row.kept, query) @ row.value)
    log_sums, random_state = torch.zeros(query.shape[1], len(query)), torch.tensor([seed, 0])
    return _joined(outputs, query), log_sums, random_state, torch.empty(0), torch.empty(0)


def backward(upstream, query, key, value, output, log_sums, bounds, *rest, scale):
    *_, dropout, is_causal, random_state, _ = rest
    of_query, of_key, of_value = [], [], []
    with torch.autocast("cpu", enabled=False):
        for row in _rows(query, key, value, bounds, dropout, is_causal, scale, int(random_state[0])):
            of_output = row.part_of(upstream)
            # The kernel takes this sum from its rounded output, which is the main source of its error.
            mean = (of_output * row.part_of(output)).sum(-1, keepdim=True)
            of_scores = _half(row.weights * (of_output @ row.value.mT * row.kept - mean), query) * scale
            of_query.append(of_scores @ row.key)
            of_key.append(of_scores.mT @ row.query)
            of_value.append(_half(row.weights * row.kept, query).mT @ of_output)
        return _joined(of_query, query), _joined(of_key, key), _joined(of_value, value)


def _check(query, key, value, bounds, longest):
    rules = {
        "FlashAttention only supports Ampere GPUs or newer.": torch.cuda.get_device_capability() >= (8, 0),
        "FlashAttention only support fp16 and bf16 data type": query.dtype in (torch.float16, torch.bfloat16),
        "query, key and value must have the same dtype": query.dtype == key.dtype == value.dtype,
        "cu_seqlens must have dtype int32": bounds.dtype == torch.int32,
        "Every input must be on CUDA": all(map(is_on_gpu, (query, key, value, bounds))),
        "The last dimension must be contiguous": query.stride(-1) == key.stride(-1) == value.stride(-1) == 1,
        "The head size must be a multiple of 8, and at most 256": query.shape[-1] in range(8, 257, 8),
        "The number of heads in key must divide that in query": query.shape[1] % key.shape[1] == 0,
        # The real kernel does not look, and would leave tokens out.
        "The rows must cover all tokens, and none be too long": bounds[-1] == len(query)
        and bounds.diff().max() <= longest,
    }
    for message, holds in rules.items():
        if not holds:
            raise RuntimeError(message)


class _Row:
    """One row's attention in fp32, with the heads first."""

    def __init__(self, tokens, query, key, value, is_causal, scale):
        self.tokens, self.heads = tokens, query.shape[1]
        self.query, self.key, self.value = map(self.part_of, (query, key, value))
        scores = self.query @ self.key.mT * scale
        if is_causal:
            scores += torch.full_like(scores, -torch.inf).triu(1)
        self.weights = scores.softmax(-1)

    def part_of(self, tensor):
        """Heads that share their keys get a copy each."""
        return tensor[self.tokens].transpose(0, 1).float().repeat_interleave(self.heads // tensor.shape[1], 0)


def _rows(query, key, value, bounds, dropout, is_causal, scale, seed):
    generator = torch.Generator().manual_seed(seed)  # so that the backward pass drops the same weights
    for start, end in itertools.pairwise(bounds.tolist()):
        row = _Row(slice(start, end), query, key, value, is_causal, scale)
        row.kept = (torch.rand(row.weights.shape, generator=generator) >= dropout) / (1 - dropout)
        yield row


def _half(tensor, like):
    """The kernel multiplies in half precision, and adds in fp32."""
    return tensor.to(like.dtype).float()


def _joined(rows, like):
    """In the shape and type of `like`. The gradients of heads that share their keys are added up."""
    line = torch.cat(rows, dim=1).transpose(0, 1)
    return line.unflatten(1, (like.shape[1], -1)).sum(2).to(like.dtype)
