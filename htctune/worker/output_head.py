"""Makes logits only for the tokens that are trained, a chunk at a time, since they are a step's largest tensors."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from htctune.worker.gpu import to_device
from htctune.worker.micro_batches import NO_LABEL

LOGITS_PER_CHUNK = {"cpu": 2**23, "cuda": 2**26}

Backward = Callable[[torch.Tensor], None]
Loss = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]  # of logits and targets, summed
Autocast = Callable[[], AbstractContextManager]


class OutputHead:
    """The layer that turns a language model's hidden states into one logit for each token of the vocabulary."""

    def __init__(self, model: Any, autocast: Autocast) -> None:
        self.model, self.autocast = model, autocast
        self.layer = model.get_output_embeddings()
        self.is_plain = self._gives_the_models_logits()

    def loss(self, ids: torch.Tensor, labels: torch.Tensor, loss_of: Loss, backward: Backward | None) -> torch.Tensor:
        """The summed loss of predicting each label from the tokens before it."""
        return self.loss_on({"input_ids": ids[:, :-1]}, labels[:, 1:], loss_of, backward)

    def loss_on(
        self, inputs: dict[str, torch.Tensor], labels: torch.Tensor, loss_of: Loss, backward: Backward | None
    ) -> torch.Tensor:
        """The summed loss of the model's outputs for these inputs, each against the label in its place.

        Give the labels on the host. On a GPU, finding the targets among them would mean a wait.
        """
        labels, device = labels.flatten(), self.model.device
        places = (labels != NO_LABEL).nonzero()[:, 0]
        places, targets = to_device(torch.stack([places, labels[places]]), device)
        inputs = {name: to_device(tensor, device) for name, tensor in inputs.items()}
        with self.autocast(), self._catching_states(places, keep=1 if self.is_plain else None) as states:
            logits = self.model(**inputs, use_cache=False).logits[0]
        if self.is_plain:
            return self._chunked_loss(states[0], targets, loss_of, backward)
        loss = loss_of(logits, targets)
        if backward:
            backward(loss)
        return loss.detach()

    def _chunked_loss(
        self, states: torch.Tensor, targets: torch.Tensor, loss_of: Loss, backward: Backward | None
    ) -> torch.Tensor:
        rows = max(1, LOGITS_PER_CHUNK[states.device.type] // self.layer.weight.shape[0])
        chunks = [chunk.detach().requires_grad_(backward is not None) for chunk in states.split(rows)]
        total = torch.zeros((), device=states.device)
        for chunk, chunk_targets in zip(chunks, targets.split(rows), strict=True):
            with self.autocast():
                logits = self._logits(chunk)
            loss = loss_of(logits, chunk_targets)
            total += loss.detach()
            if backward:
                backward(loss)
        if backward:
            states.backward(torch.cat([chunk.grad for chunk in chunks]))  # type: ignore[misc]
        return total

    def _logits(self, states: torch.Tensor) -> torch.Tensor:
        config, logits = self.model.config.get_text_config(), self.layer(states)
        if cap := getattr(config, "final_logit_softcapping", None):  # Gemma
            logits = (logits / cap).tanh() * cap
        if scale := getattr(config, "logit_scale", None):  # Cohere
            logits = logits * scale
        if divisor := getattr(config, "logits_scaling", None):  # Granite
            logits = logits / divisor
        return logits

    @contextmanager
    def _catching_states(self, places: torch.Tensor, keep: int | None) -> Iterator[list[torch.Tensor]]:
        """Catch the hidden states that predict a target, and let only the first `keep` reach the head."""
        caught = []

        def select(_: Any, inputs: tuple[torch.Tensor, ...]) -> torch.Tensor:
            caught.append(inputs[0].flatten(0, 1).index_select(0, places))
            return caught[0][None, :keep]

        with self.layer.register_forward_pre_hook(select):
            yield caught

    def _gives_the_models_logits(self) -> bool:
        """Whether `_logits` is all that the model does. If not, the model has to make them, without chunks."""
        ids = torch.tensor([[1, 2, 3]], device=self.model.device)
        inputs = {"input_ids": ids} | ({"decoder_input_ids": ids} if self.model.config.is_encoder_decoder else {})
        with torch.no_grad(), self.autocast():
            with self._catching_states(torch.arange(3, device=ids.device), keep=None) as states:
                logits = self.model(**inputs, use_cache=False).logits
            return torch.equal(logits.float(), self._logits(states[0][None]).float())
