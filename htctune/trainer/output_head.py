"""Makes logits only for the tokens that are trained, a chunk at a time, since they are a step's largest tensors."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.func import functional_call

from htctune.data.rows import NO_LABEL
from htctune.models.precision import autocast_dtype
from htctune.trainer.speed.gpu import to_device
from htctune.trainer.task_loss import Autocast, Backward

LOGITS_PER_CHUNK = {"cpu": 2**23, "cuda": 2**26}

Loss = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]  # of logits and targets, summed


class OutputHead:
    """The layer that turns a language model's hidden states into one logit for each token of the vocabulary."""

    def __init__(self, model: Any, autocast: Autocast) -> None:
        self.model, self.autocast = model, autocast
        self.layer = model.get_output_embeddings()
        self.is_plain = self._gives_the_models_logits()

    def loss(self, ids: torch.Tensor, labels: torch.Tensor, loss_of: Loss, backward: Backward | None) -> torch.Tensor:
        """Sums the loss of predicting each label from the tokens before it."""
        return self.loss_on({"input_ids": ids[:, :-1]}, labels[:, 1:], loss_of, backward)

    def loss_on(
        self, inputs: dict[str, torch.Tensor], labels: torch.Tensor, loss_of: Loss, backward: Backward | None
    ) -> torch.Tensor:
        """Sums the loss of the model's outputs for these inputs, each against the label in its place.

        Give the labels on the host. On a GPU, finding the targets among them would mean a wait.
        """
        labels, device = labels.flatten(), self.model.device
        places = (labels != NO_LABEL).nonzero()[:, 0]
        places, targets = to_device(torch.stack([places, labels[places]]), device)
        inputs = {name: to_device(tensor, device) for name, tensor in inputs.items()}
        with self.autocast(), self._catching_states(places, keep=1 if self.is_plain else None) as states:
            logits = self.model(**inputs, use_cache=False).logits[0]
        if self.is_plain:
            del logits  # their graph holds another copy of the layer's weights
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
        with self.autocast():
            weights = _CastWeights(self.layer, autocast_dtype(states.device))
        for chunk, chunk_targets in zip(chunks, targets.split(rows), strict=True):
            with self.autocast():
                logits = self._finish(functional_call(self.layer, weights.copies, chunk))
            loss = loss_of(logits, chunk_targets)
            total += loss.detach()
            if backward:
                backward(loss)
                weights.collect_gradients()
        if backward:
            weights.hand_gradients_back()
            states.backward(torch.cat([chunk.grad for chunk in chunks]))  # type: ignore[misc]
        return total

    def _finish(self, logits: torch.Tensor) -> torch.Tensor:
        """Applies the cap or the scale that the model would apply to the layer's output."""
        config = self.model.config.get_text_config()
        if cap := getattr(config, "final_logit_softcapping", None):  # Gemma
            logits = (logits / cap).tanh() * cap
        if scale := getattr(config, "logit_scale", None):  # Cohere
            logits = logits * scale
        if divisor := getattr(config, "logits_scaling", None):  # Granite
            logits = logits / divisor
        return logits

    @contextmanager
    def _catching_states(self, places: torch.Tensor, keep: int | None) -> Iterator[list[torch.Tensor]]:
        """Catches the hidden states that predict a target, and lets only the first `keep` reach the head."""
        caught = []

        def select(_: Any, inputs: tuple[torch.Tensor, ...]) -> torch.Tensor:
            caught.append(inputs[0].flatten(0, 1).index_select(0, places))
            return caught[0][None, :keep]

        with self.layer.register_forward_pre_hook(select):
            yield caught

    def _gives_the_models_logits(self) -> bool:
        """Tells whether `_finish` is all that the model does. If not, the model has to make them, without chunks."""
        ids = torch.tensor([[1, 2, 3]], device=self.model.device)
        inputs = {"input_ids": ids} | ({"decoder_input_ids": ids} if self.model.config.is_encoder_decoder else {})
        with torch.no_grad(), self.autocast():
            with self._catching_states(torch.arange(3, device=ids.device), keep=None) as states:
                logits = self.model(**inputs, use_cache=False).logits
            return torch.equal(logits.float(), self._finish(self.layer(states[0][None])).float())


class _CastWeights:
    """A layer's fp32 matrices in half precision. Autocast would cast them and their gradients for every chunk."""

    def __init__(self, layer: torch.nn.Module, dtype: torch.dtype) -> None:
        self.originals = {
            name: weight
            for name, weight in layer.named_parameters()
            if weight.dim() == 2 and weight.dtype == torch.float32 != dtype
        }
        self.copies = {
            name: weight.detach().to(dtype).requires_grad_(weight.requires_grad)
            for name, weight in self.originals.items()
        }
        self.gradients: dict[str, torch.Tensor] = {}

    def collect_gradients(self) -> None:
        """Adds a chunk's gradients to sums in fp32. Sums in half precision would lose the later chunks."""
        for name, copy in self.copies.items():
            if copy.grad is not None:
                total = self.gradients.get(name)
                self.gradients[name] = copy.grad.float() if total is None else total.add_(copy.grad)
                copy.grad = None

    def hand_gradients_back(self) -> None:
        """Gives the sums to the layer's own weights, and frees the memory for the rest of the backward pass."""
        self.copies.clear()
        while self.gradients:
            name, gradient = self.gradients.popitem()
            self.originals[name].backward(gradient)
