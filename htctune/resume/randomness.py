"""Makes every random draw a function of the seed and the position in the run, so that none needs saving."""

import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import xxhash


def reseed(*position: object) -> None:
    seed = xxhash.xxh32_intdigest(repr(position).encode())
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


class ReplayableSampler(torch.utils.data.Sampler):
    """Gives any sampler the same order after a restart, and any collator or transform the same draws."""

    def __init__(self, sampler: Any, seed: int, batch_size: int, epoch: Callable[[], int]) -> None:
        self.sampler, self.seed, self.batch_size, self.epoch = sampler, seed, batch_size, epoch

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[int]:
        epoch = self.epoch()
        reseed(self.seed, "order", epoch)
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)
        order = np.fromiter(self.sampler, dtype=np.int64)
        for start in range(0, len(order), self.batch_size):
            reseed(self.seed, "batch", epoch, start)
            yield from order[start : start + self.batch_size].tolist()
