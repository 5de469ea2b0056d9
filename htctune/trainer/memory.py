"""Keeps micro-batches within the GPU's memory, and finds a way on when it runs out all the same."""

import gc
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from htctune.data.rows import Encoded
from htctune.errors import is_out_of_gpu_memory
from htctune.job.machine.fsdp_tensors import is_sharded
from htctune.log import log
from htctune.trainer.micro_batches import Budget, budget_for, length, split_into_micro_batches
from htctune.trainer.speed import gpu

T = TypeVar("T")


class Memory:
    def __init__(
        self, model: Any, args: Any, token_budget: int | None, packs_rows: bool = False, flat_width: int = 0
    ) -> None:
        self.model, self.args, self.token_budget, self.packs_rows = model, args, token_budget, packs_rows
        self.flat_width = flat_width
        self.checkpoints_activations = False
        self.budget = self._full_budget()
        self.micro_batch: list[Encoded] = []  # the one under way

    def micro_batches(self, rows: list[Encoded]) -> Iterator[list[Encoded]]:
        for micro_batch in split_into_micro_batches(rows, self.budget):
            self.micro_batch = micro_batch
            yield micro_batch

    def retrying(self, work: Callable[[], T]) -> T:
        """Does the work, and does it again with more room for as long as memory runs out."""
        while True:
            try:
                return work()
            except RuntimeError as error:
                if not is_out_of_gpu_memory(error):
                    raise
            # Out here, the exception no longer holds on to the tensors.
            self.model.zero_grad()
            gc.collect()
            torch.cuda.empty_cache()
            self._make_room()

    def state(self) -> list[Any]:
        return [self.budget.tokens, self.checkpoints_activations, *self._settings()]

    def restore(self, state: list[Any]) -> None:
        """Takes over what an earlier start found to fit, unless that was under other settings."""
        tokens, checkpoints_activations, *settings = state
        if settings and settings != self._settings():
            return
        if checkpoints_activations:
            self._checkpoint_activations()
        # A state that does not name its settings may only lower the budget.
        self.budget.tokens = tokens if settings else min(tokens, self._full_budget().tokens)

    def _settings(self) -> list[Any]:
        """Lists the settings that decide how many tokens fit, and that may change from one start to the next."""
        is_half = bool(self.args.bf16 or self.args.fp16)
        return [self._is_checkpointing_asked_for(), is_sharded(self.model), is_half]

    def _is_checkpointing_asked_for(self) -> bool:
        # Newer versions of transformers have renamed this argument.
        return any(vars(self.args).get(f"{name}_checkpointing") for name in ("activation", "gradient"))

    def _full_budget(self) -> Budget:
        args = self.args
        checkpoints_activations = self.checkpoints_activations or self._is_checkpointing_asked_for()
        budget = budget_for(self.model, args.device, args.bf16 or args.fp16, checkpoints_activations, self.packs_rows)
        budget.tokens, budget.flat_width = self.token_budget or budget.tokens, self.flat_width
        return budget

    def _make_room(self) -> None:
        rows, longest = len(self.micro_batch), length(self.micro_batch[0])
        if rows > 1:
            tokens = sum(map(length, self.micro_batch)) if longest <= self.flat_width else rows * longest
            self.budget.tokens = tokens // 2
            log.info(f"Out of GPU memory. Redoing the step in micro-batches of {self.budget.tokens} tokens.")
        elif self._can_checkpoint_activations():
            self._checkpoint_activations()
            self.budget = self._full_budget()  # many more rows fit now
            log.info("Out of GPU memory. Redoing the step with activation checkpointing, which is slower.")
        else:
            raise gpu.too_small_for(f"A single row of {longest} tokens", self.model, self.args.device, longest)

    def _can_checkpoint_activations(self) -> bool:
        return self.model.supports_gradient_checkpointing and not self.checkpoints_activations

    def _checkpoint_activations(self) -> None:
        # Newer versions of transformers have renamed this method.
        enable = (
            getattr(self.model, "activation_checkpointing_enable", None) or self.model.gradient_checkpointing_enable
        )
        enable({"use_reentrant": False})
        self.checkpoints_activations = True
