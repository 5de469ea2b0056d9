"""Generates greedily, for many rows at once. A decoder spends nothing on the rows that have ended."""

import copy
import inspect
import warnings
from typing import Any

import torch
from torch.nn.functional import pad
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

TOKENS_PER_CALL = 4  # tokens that are generated before the rows that have ended are taken out
READING_TOKENS = {"cpu": 2048, "cuda": 16_384}  # of the prompts, in one pass
NEW_TOKENS = 256  # unless the model's generation_config says how many


def generate_seq2seq(model: Any, tokenizer: Any, inputs: dict[str, torch.Tensor]) -> list[dict[str, Any]]:
    """Generates greedily with an encoder and a decoder."""
    config = _greedy(model, tokenizer)
    generated = model.generate(**inputs, generation_config=config)[:, 1:]  # after the decoder's start
    return [_prediction(ids, config.eos_token_id, tokenizer) for ids in generated.tolist()]


@torch.no_grad()
def generate_causal(
    model: Any, tokenizer: Any, prompts: list[list[int]], max_new_tokens: int | None = None
) -> list[dict[str, Any]]:
    """Generates what one call of `generate` would, in several calls that hand their cache on."""
    config = _greedy(model, tokenizer)
    left = max_new_tokens or config.max_new_tokens or NEW_TOKENS
    config.return_dict_in_generate = True
    config.min_new_tokens = config.forced_eos_token_id = config.begin_suppress_tokens = None  # these apply per call
    stops = torch.tensor(config.eos_token_id, device=model.device)
    # Padded on the left, by the row's own first token: a penalty on repeats would count a padding token too.
    gaps = [max(map(len, prompts)) - len(prompt) for prompt in prompts]
    ids = stops.new_tensor([prompt[:1] * gap + prompt for prompt, gap in zip(prompts, gaps, strict=True)])
    mask = (torch.arange(ids.shape[1]) >= torch.tensor(gaps)[:, None]).to(ids)

    generated: list[list[int]] = [[] for _ in prompts]
    going_on, per_call = generated, TOKENS_PER_CALL
    cache = _with_room(_read_in_groups(model, ids, mask), left)
    while left and going_on:
        config.max_new_tokens = min(per_call, left)
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # older versions lack the newer name
            handed_on = {"past_key_values": cache} if cache else {}
            output = model.generate(input_ids=ids, attention_mask=mask, generation_config=config, **handed_on)
        new = output.sequences[:, ids.shape[1] :]
        for row, tokens in zip(going_on, new.tolist(), strict=True):
            row += tokens
        left -= new.shape[1]
        kept = _rows_going_on(torch.isin(new, stops).any(1).tolist())
        going_on = [going_on[index] for index in kept]
        ids, mask = output.sequences[kept], pad(mask, (0, new.shape[1]), value=1)[kept]
        cache = _with_room(output.past_key_values, left) if kept and left else None
        if cache and len(kept) < len(new):
            cache.reorder_cache(ids.new_tensor(kept))
        per_call = (
            TOKENS_PER_CALL if cache else left
        )  # without a cache, the rows are read once more, and generated to their end
    return [_prediction(row, config.eos_token_id, tokenizer) for row in generated]


def _rows_going_on(has_ended: list[bool]) -> list[int]:
    """Lists the rows that have not ended.

    The last take the places of those that have, so that little of the cache has to move.
    """
    rows = [row for row, ended in enumerate(has_ended) if not ended]
    return [rows.pop() if has_ended[place] else place for place in range(len(rows))]


class _RoomyLayer(DynamicLayer):
    """Has room for all that may be generated. transformers' own layer copies all that it holds for each new token."""

    keys: torch.Tensor
    values: torch.Tensor

    def __init__(self, layer: Any, new_tokens: int) -> None:
        super().__init__()
        self.lazy_initialization(layer.keys, layer.values)
        self.rooms = [pad(states, (0, 0, 0, new_tokens)) for states in (layer.keys, layer.values)]
        self._fill_to(layer.get_seq_length())

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *_: Any, **__: Any) -> Any:
        start = self.get_seq_length()
        self._fill_to(start + key_states.shape[2])
        self.keys[:, :, start:] = key_states
        self.values[:, :, start:] = value_states
        return self.keys, self.values

    def reorder_cache(self, rows: torch.Tensor) -> None:
        for place, row in enumerate(rows.tolist()):
            if place != row:
                self.keys[place] = self.keys[row]
                self.values[place] = self.values[row]
        self.rooms = [room[: len(rows)] for room in self.rooms]
        self._fill_to(self.get_seq_length())

    def _fill_to(self, end: int) -> None:
        self.keys, self.values = (room[:, :, :end] for room in self.rooms)


def _read_in_groups(model: Any, ids: torch.Tensor, mask: torch.Tensor) -> Any:
    """Returns a cache of all but the prompts' last tokens, or None to leave them to `generate`.

    Each group of rows is read with only the padding that it needs.
    """
    cache: Any = DynamicCache(config=model.config)
    rows = max(1, READING_TOKENS[model.device.type] // ids.shape[1])
    is_plain = set(map(type, cache.layers)) == {DynamicLayer} and not hasattr(model.config, "vision_config")
    takes_positions = {"position_ids", "logits_to_keep"} <= inspect.signature(model.forward).parameters.keys()
    if rows >= len(ids) or mask.sum(1).min() < 2 or not (is_plain and takes_positions):
        return None
    wholes: list[torch.Tensor] = []  # each layer's keys, then its values
    for start in range(0, len(ids), rows):
        group = slice(start, start + rows)
        width = int(mask[group].sum(1).max())
        own_ids, own_mask = ids[group, -width:-1], mask[group, -width:-1]
        positions = (own_mask.cumsum(1) - 1).clamp(min=0)
        output = model(own_ids, attention_mask=own_mask, position_ids=positions, use_cache=True, logits_to_keep=1)
        parts = [states for layer in output.past_key_values.layers for states in (layer.keys, layer.values)]
        wholes = wholes or [part.new_zeros(len(ids), part.shape[1], ids.shape[1] - 1, part.shape[3]) for part in parts]
        for whole, part in zip(wholes, parts, strict=True):
            whole[group, :, 1 - width :] = part
    for layer in cache.layers:
        layer.update(wholes.pop(0), wholes.pop(0))
    return cache


def _with_room(cache: Any, new_tokens: int) -> Any:
    """Gives the cache room for the new tokens.

    Returns None if it holds more than attention's keys and values, as Mamba's does.
    """
    layers: list[Any] = cache.layers if type(cache) is DynamicCache else []
    kinds = set(map(type, layers))
    if not (kinds and kinds <= {DynamicLayer, DynamicSlidingWindowLayer, _RoomyLayer}):
        return None
    for index, layer in enumerate(layers):
        if type(layer) is DynamicLayer and layer.get_seq_length():
            layers[index] = _RoomyLayer(layer, new_tokens)
    return cache


def _greedy(model: Any, tokenizer: Any) -> Any:
    config = copy.deepcopy(model.generation_config)
    config.do_sample, config.num_beams, config.num_return_sequences = False, 1, 1
    config.use_cache, config.cache_implementation = True, None
    stops = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
    config.eos_token_id = [token for token in (tokenizer.eos_token_id, *stops) if token is not None]
    if config.pad_token_id is None:
        config.pad_token_id = tokenizer.pad_token_id
    return config


def _prediction(ids: list[int], stops: list[int], tokenizer: Any) -> dict[str, Any]:
    end = next((index for index, token in enumerate(ids) if token in stops), None)
    text = tokenizer.decode(ids[:end], skip_special_tokens=True, clean_up_tokenization_spaces=False)
    prediction = {"prediction": text}
    return prediction | {"is_unfinished": True} if end is None else prediction
