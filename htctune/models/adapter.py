"""Gives a model its LoRA adapter."""

import warnings
from typing import Any

from peft import LoraConfig, get_peft_model
from peft.tuners.tuners_utils import BaseTunerLayer

from htctune.errors import UserError
from htctune.log import log
from htctune.models.facts import stop_tokens
from htctune.models.heads import Head
from htctune.models.pretrained import linear_layers, output_layer
from htctune.models.source import ModelSource
from htctune.settings import Settings
from htctune.storage.migrations import Rules

UNTRAINED_FRACTION = 0.1  # of a usual token's norm


def add_adapter(
    model: Any, source: ModelSource, settings: Settings, tokenizer: Any, new_layers: list[str], head: Head, rules: Rules
) -> Any:
    targets: Any = settings.lora_modules or "all-linear"
    unreached = []
    if rules.chooses_adapter_layers:
        unreached = _not_for_text(model)
        # peft trains all of a "classifier" by itself. Told its parts too, it would train copies that never run.
        new_layers = [name for name in new_layers if not name.startswith("classifier.")]
        if head.lora_type == "TOKEN_CLS":  # peft would adapt a head that is kept, and then refuse to train it whole
            new_layers = sorted({*new_layers, output_layer(model)[0]})
        if head.generates and _has_to_learn(tokenizer.eos_token_id, model, source):
            log.info(f"The model has not learnt to end with {tokenizer.eos_token}, so its output layer is adapted too.")
            targets = _with_output_layer(settings.lora_modules, model)
    config = LoraConfig(
        task_type=head.lora_type,
        r=settings.lora_rank,
        lora_alpha=settings.lora_alpha or 2 * settings.lora_rank,
        lora_dropout=settings.lora_dropout or 0.0,
        target_modules=targets,
        exclude_modules=unreached or None,
        modules_to_save=new_layers or None,
        revision=source.revision,
    )
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Model has `tie_word_embeddings")  # merging.py unties them to merge
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # which peft then sets as GPT-2 needs it
            model = get_peft_model(model, config)
    except ValueError as error:
        raise UserError(f"lora_modules: {error}\nName the layers to adapt with --lora_modules.") from None
    config.target_modules = sorted(config.target_modules or [])  # a set would be saved in a changing order
    config.exclude_modules = unreached or None
    # peft cannot load an adapter that names both a layer and a part of it, which can happen on RoBERTa.
    whole = config.modules_to_save or []
    config.modules_to_save = [name for name in whole if name.rpartition(".")[0] not in whole] or None
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    for module in model.modules():
        if isinstance(module, BaseTunerLayer):
            # peft would copy each input to fp32, only for autocast to copy it back.
            module.cast_input_dtype_enabled = False  # type: ignore[attr-defined]
    return model


def _not_for_text(model: Any) -> list[str]:
    """Lists the layers for images and sound, which would get no gradient."""
    if model.config.get_text_config() is model.config:
        return []
    in_decoder, in_body = set(model.get_decoder().modules()), set(model.base_model.modules())
    return [name for name, layer in linear_layers(model).items() if layer in in_body and layer not in in_decoder]


def _with_output_layer(chosen: list[str] | None, model: Any) -> list[str]:
    layers = linear_layers(model)
    output = [name for name, layer in layers.items() if layer is model.get_output_embeddings()]
    return [*chosen, *output] if chosen else list(layers)


def _has_to_learn(token: int, model: Any, source: ModelSource) -> bool:
    """Tells whether pretraining never saw the token.

    Its output row is then near zero, or the same as others have. No change in the layers below can single it out.
    """
    if token not in stop_tokens(source):
        return True
    rows = model.get_output_embeddings().weight.detach()
    usual = rows[:: max(1, len(rows) // 1000)].float().norm(dim=1).median()
    neighbours = rows[max(0, token - 64) : token + 64].float()
    distances = (neighbours - rows[token].float()).norm(dim=1).sort().values
    return bool(min(rows[token].float().norm(), distances[1]) < UNTRAINED_FRACTION * usual)
