"""What differs between classification and language modelling: the loss of a piece, and the metrics."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch.nn.functional import cross_entropy

from htctune.worker.batching import Row, length, padded

Backward = Callable[[torch.Tensor], None]
LOGITS_PER_CHUNK = {"cpu": 2**23, "cuda": 2**26}


class Task:
    """`tally` holds sums over an evaluation, so that no logits need to be kept."""

    def __init__(self, model: Any, pad_id: int, smoothing: float, autocast: Callable[[], AbstractContextManager]):
        self.model, self.pad_id, self.smoothing, self.autocast = model, pad_id, smoothing, autocast

    def targets(self, rows: list[Row]) -> int:
        """What the summed loss is divided by."""
        raise NotImplementedError

    def loss(self, piece: list[Row], backward: Backward | None = None) -> torch.Tensor:
        """The summed loss. When training, it is also passed to `backward`, at once or in parts."""
        raise NotImplementedError

    def start_evaluation(self) -> None:
        self.tally = torch.zeros(1, device=self.model.device)

    def metrics(self, loss: float) -> dict[str, float]:
        raise NotImplementedError

    def _cross_entropy(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        smoothing = self.smoothing if self.model.training else 0.0
        return cross_entropy(logits.float(), targets, reduction="sum", label_smoothing=smoothing)


class Classification(Task):
    def targets(self, rows: list[Row]) -> int:
        return len(rows)

    def loss(self, piece: list[Row], backward: Backward | None = None) -> torch.Tensor:
        device = self.model.device
        inputs = {"input_ids": padded(piece, "input_ids", self.pad_id, device)}
        lengths = torch.tensor([length(row) for row in piece], device=device)
        inputs["attention_mask"] = (torch.arange(inputs["input_ids"].shape[1], device=device) < lengths[:, None]).long()
        if piece[0]["token_type_ids"]:
            inputs["token_type_ids"] = padded(piece, "token_type_ids", 0, device)
        labels = torch.tensor([self.model.config.label2id[row["label"]] for row in piece], device=device)
        with self.autocast():
            logits = self.model(**inputs).logits
        loss = self._cross_entropy(logits, labels)
        if backward:
            backward(loss)
        else:
            guesses = logits.argmax(-1)
            for counts, found in zip(self.tally, (labels, guesses, labels[labels == guesses]), strict=True):
                counts += found.bincount(minlength=len(counts))
        return loss.detach()

    def start_evaluation(self) -> None:
        """For each label: how often it is the truth, the guess, and both."""
        self.tally = torch.zeros(3, self.model.config.num_labels, dtype=torch.int64, device=self.model.device)

    def metrics(self, loss: float) -> dict[str, float]:
        true, guessed, both = self.tally.cpu().double()
        f1 = (2 * both / (true + guessed))[true + guessed > 0]
        return {"loss": loss, "accuracy": (both.sum() / true.sum()).item(), "macro_f1": f1.mean().item()}


class Causal(Task):
    """Logits are the largest tensors of a step, so they are made only for trained tokens, a chunk at a time."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.head = self.model.get_output_embeddings()
        self.head_is_plain = self._head_is_plain()

    def targets(self, rows: list[Row]) -> int:
        return sum(sum(row["trained"]) for row in rows)

    def loss(self, piece: list[Row], backward: Backward | None = None) -> torch.Tensor:
        # Padding is on the right, where no real token looks, so no attention mask is needed.
        ids = padded(piece, "input_ids", self.pad_id, self.model.device)
        is_target = padded(piece, "trained", False, self.model.device)[:, 1:]
        targets = ids[:, 1:][is_target]
        with self.autocast(), self._feeding_head(is_target, keep=1 if self.head_is_plain else None) as states:
            logits = self.model(input_ids=ids[:, :-1], use_cache=False).logits[0]
        if self.head_is_plain:
            return self._chunked_loss(states[0], targets, backward)
        loss = self._cross_entropy(logits, targets)
        if backward:
            backward(loss)
        return loss.detach()

    def metrics(self, loss: float) -> dict[str, float]:
        return {"loss": loss, "perplexity": math.exp(min(loss, 700))}

    def _chunked_loss(self, states: torch.Tensor, targets: torch.Tensor, backward: Backward | None) -> torch.Tensor:
        rows = max(1, LOGITS_PER_CHUNK[states.device.type] // self.head.weight.shape[0])
        chunks = [chunk.detach().requires_grad_(backward is not None) for chunk in states.split(rows)]
        total = torch.zeros((), device=states.device)
        for chunk, chunk_targets in zip(chunks, targets.split(rows), strict=True):
            with self.autocast():
                logits = self._logits(chunk)
            loss = self._cross_entropy(logits, chunk_targets)
            total += loss.detach()
            if backward:
                backward(loss)
        if backward:
            states.backward(torch.cat([chunk.grad for chunk in chunks]))  # type: ignore[misc]
        return total

    def _logits(self, states: torch.Tensor) -> torch.Tensor:
        config, logits = self.model.config.get_text_config(), self.head(states)
        if cap := getattr(config, "final_logit_softcapping", None):  # Gemma
            logits = (logits / cap).tanh() * cap
        if scale := getattr(config, "logit_scale", None):  # Cohere
            logits = logits * scale
        if divisor := getattr(config, "logits_scaling", None):  # Granite
            logits = logits / divisor
        return logits

    @contextmanager
    def _feeding_head(self, is_target: torch.Tensor, keep: int | None) -> Iterator[list[torch.Tensor]]:
        """Catch the hidden states that predict a target, and let only the first `keep` reach the head."""
        caught = []

        def select(_: Any, inputs: tuple[torch.Tensor, ...]) -> torch.Tensor:
            caught.append(inputs[0][is_target])
            return caught[0][None, :keep]

        with self.head.register_forward_pre_hook(select):
            yield caught

    def _head_is_plain(self) -> bool:
        """Whether `_logits` is all that the model does. If not, it must make a piece's logits itself, at once."""
        ids = torch.tensor([[1, 2, 3]], device=self.model.device)
        with torch.no_grad(), self.autocast():
            with self._feeding_head(ids > 0, keep=None) as states:
                logits = self.model(input_ids=ids, use_cache=False).logits
            return torch.equal(logits.float(), self._logits(states[0][None]).float())
