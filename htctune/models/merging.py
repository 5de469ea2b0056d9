"""Adds a LoRA adapter to the weights of its base."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model, set_peft_model_state_dict
from peft.tuners.tuners_utils import BaseTunerLayer
from safetensors.torch import load_file

from htctune.errors import UserError, first_line
from htctune.models.source import ADAPTER_WEIGHTS

PEFTS_PREFIX = "base_model.model."


def merge(model: Any) -> Any:
    base = model.get_base_model()
    if base.can_generate():
        ends = [base.get_input_embeddings(), base.get_output_embeddings()]
        if any(isinstance(layer, BaseTunerLayer) for layer in ends) and ends[0].weight is ends[1].weight:
            # The two share their weights, and a change that was trained for one would reach both.
            output = getattr(ends[1], "base_layer", ends[1])
            output.weight = torch.nn.Parameter(output.weight.detach().clone())
            base.config.tie_word_embeddings = base.config.get_text_config().tie_word_embeddings = False
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Input and output embeddings are no longer tied")
        return model.merge_and_unload()


def with_earlier_adapter(base: Any, folder: Path, name: str) -> Any:
    """Merges a saved adapter into its base.

    The adapter may be of another task. Then its head stays behind, and all of its body has to fit.
    """
    config: Any = LoraConfig.from_pretrained(str(folder))
    weights = load_file(folder / ADAPTER_WEIGHTS)
    lora_weights = {key: tensor for key, tensor in weights.items() if ".lora_" in key}
    try:
        with warnings.catch_warnings(action="ignore"):  # of tied weights, which `merge` parts
            model = get_peft_model(base, replace(config, task_type=None, modules_to_save=None, init_lora_weights=True))
            report: Any = set_peft_model_state_dict(model, lora_weights)
            merged = merge(model)
    except (RuntimeError, ValueError) as error:
        raise UserError(f"The adapter {name} does not fit its base: {first_line(error)}") from None
    lost = [key for key in report.unexpected_keys if "lm_head" not in key and "classifier" not in key]
    if config.task_type not in ("SEQ_CLS", "TOKEN_CLS"):
        lost += sorted(weights.keys() - lora_weights.keys())
    if lost:
        raise UserError(
            f"The adapter {name} has weights for which this task's model has no place, such as "
            f"{lost[0].removeprefix(PEFTS_PREFIX)}. Name a merged model: --merge_lora delivers one."
        )
    return merged.requires_grad_()  # peft has frozen it
