"""Makes sure that the weights which were loaded are the pretrained ones, and still mean what they meant."""

import re
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from htctune.data.tokenization import no_place_for
from htctune.errors import UserError


def untrained_layers(model: Any, name: str, report: dict[str, Any]) -> list[str]:
    """Lists the layers of the head that had no pretrained weights.

    If any of the body had none, the model is refused.
    """
    new = sorted([*report["missing_keys"], *(mismatch[0] for mismatch in report["mismatched_keys"])])
    # A pooler serves only a classifier's head, so many pretrained models come without one.
    if in_body := [key for key in new if key.startswith(f"{model.base_model_prefix}.") and ".pooler." not in key]:
        raise UserError(
            f"{name} lacks {len(in_body):,} weight(s) that its config.json calls for, or has them in another shape, "
            f"such as {in_body[0]}. They would start at random. Save the model again with save_pretrained."
        )
    # Other unused weights are heads for other tasks.
    in_layers = {_kind_of(key, model) for key in model.state_dict() if re.search(r"\.\d+\.", key)}
    if left_over := sorted(key for key in report["unexpected_keys"] if _kind_of(key, model) in in_layers):
        raise UserError(
            f"{name} has more layers than its config.json says, such as {left_over[0]}. They would be dropped. "
            "Correct config.json, or save the model again with save_pretrained."
        )
    return sorted({key.rpartition(".")[0] for key in new})


def require_a_place_for(token: str, model: Any, name: str, tokenizer: Any) -> None:
    if tokenizer.convert_tokens_to_ids(token) >= model.get_input_embeddings().weight.shape[0]:
        raise no_place_for(token, name)


def old_places(old_labels: list[str], labels: list[str]) -> list[int] | None:
    """Finds where each label stood in the pretrained head, or None if that head is for other labels."""
    old, new = ([re.sub(r"^label_(?=\d+$)", "", label.casefold()) for label in side] for side in (old_labels, labels))
    if sorted(old_labels) == sorted(labels):
        old, new = old_labels, labels
    is_same = sorted(old) == sorted(new) and len(set(new)) == len(new)
    return [old.index(label) for label in new] if is_same else None


def linear_layers(model: Any) -> dict[str, Any]:
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear | Conv1D)}


def output_layer(model: Any) -> tuple[str, torch.nn.Linear]:
    """Returns a classifier's last layer, with its name. Under an adapter, that is the copy which is trained."""
    return [
        (name, layer)
        for name, layer in model.named_modules()
        if isinstance(layer, torch.nn.Linear) and layer.out_features == model.config.num_labels
    ][-1]


def start_new_head_at(logits: torch.Tensor, model: Any) -> None:
    """Sets a new head's bias to the logits of the labels' frequencies.

    Otherwise the first steps would wear the body down to learn them.
    """
    bias = output_layer(model)[1].bias
    if bias is not None and not bias.any():
        bias.data.copy_(logits)


def fit_head_to_labels(model: Any, old_labels: list[str], labels: list[str]) -> list[str]:
    """Puts a pretrained head's outputs in the order of `labels`, or else starts it anew and returns its name."""
    name, head = output_layer(model)
    if places := old_places(old_labels, labels):
        for parameter in head.parameters():
            parameter.data = parameter.data[places]
        return []
    torch.nn.init.normal_(head.weight, std=getattr(model.config, "initializer_range", 0.02))
    if head.bias is not None:
        torch.nn.init.zeros_(head.bias)
    return [name]


def _kind_of(key: str, model: Any) -> str:
    """Returns a weight's name without its layer's number."""
    return re.sub(r"\.\d+\.", ".N.", key.removeprefix(f"{model.base_model_prefix}."))
