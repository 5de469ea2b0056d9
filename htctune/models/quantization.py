"""QLoRA: holds a frozen model's layers in 4 bits, through bitsandbytes."""

import re
from copy import deepcopy
from importlib.util import find_spec
from typing import Any

import torch
from transformers import BitsAndBytesConfig

from htctune.errors import MachineError, UserError, first_line
from htctune.models.pretrained import linear_layers

# NF4 spaces its 16 values to suit weights. Each block of them has a scale, which is itself quantized to 8 bits.
QUANTIZATION = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
TOLERANCE = 0.2  # as a fraction of the plain result. Quantization alone gives half of that.


def loading_options(model_class: Any, config: Any, device: torch.device) -> dict[str, Any]:
    """Returns the options with which `from_pretrained` quantizes each weight as it reads it, unless it was saved so."""
    if not find_spec("bitsandbytes"):
        raise UserError("4 bits need the package bitsandbytes. Build the image again, or run `make install`.")
    _prove_kernels(device)
    # From the weights as they are stored, so that every kind of GPU gets the same 4 bits.
    options: dict[str, Any] = {"dtype": "auto", "device_map": {"": device}, "config": config}
    with torch.device("meta"):
        skeleton = model_class.from_config(deepcopy(config), attn_implementation="eager", experts_implementation=None)
    spared = _spared(skeleton)
    if not (saved := getattr(config, "quantization_config", None)):
        return options | {"quantization_config": BitsAndBytesConfig(**QUANTIZATION, llm_int8_skip_modules=spared)}
    head = {name for name in spared if not name.startswith(f"{skeleton.base_model_prefix}.")}  # perhaps a new one
    saved["llm_int8_skip_modules"] = sorted(head.union(saved.get("llm_int8_skip_modules") or []))
    return options


def _prove_kernels(device: torch.device) -> None:
    """Compares a product with quantized weights, and its gradient, with the plain ones.

    There is nothing to fall back on.
    """
    import bitsandbytes

    generator = torch.Generator().manual_seed(0)
    weights, inputs, upstream = torch.randn(3, 128, 128, generator=generator).to(device)
    try:
        with torch.enable_grad():
            quantized, state = bitsandbytes.functional.quantize_4bit(
                weights, compress_statistics=True, quant_type="nf4"
            )
            outputs = bitsandbytes.matmul_4bit(inputs.requires_grad_(), quantized, state)
            (gradient,) = torch.autograd.grad(outputs, inputs, upstream)
    except RuntimeError as error:
        raise MachineError(f"bitsandbytes does not run on this machine: {first_line(error)}") from None
    for found, plain in [(outputs, inputs @ weights.T), (gradient, upstream @ weights)]:
        if not (found - plain).norm() <= TOLERANCE * plain.norm():
            raise MachineError("bitsandbytes gives wrong results on this machine.")


def _spared(model: Any) -> list[str]:
    """Lists the linear layers that are not quantized: those outside the numbered ones.

    They are few, and a head among them has yet to be trained.
    """
    return [name for name in linear_layers(model) if not re.search(r"\.\d+\.", name)]


def compute_in(dtype: torch.dtype, model: Any) -> None:
    """Makes the quantized layers compute in `dtype`, and casts the other weights to it."""
    stored = model.dtype
    for parameter in model.parameters():
        if parameter.dtype == stored:
            parameter.data = parameter.data.to(dtype)
    model.config.dtype = model.config.quantization_config.bnb_4bit_compute_dtype = dtype
    for layer in quantized_layers(model).values():
        layer.compute_dtype = layer.weight.quant_state.dtype = dtype
        # On some CPUs, an evaluation would lay the weights out in a way through which no gradient flows.
        layer.support_avx512bf16_for_cpu = False


def quantized_layers(model: Any) -> dict[str, Any]:
    """Returns the quantized layers by name. A model that is not in 4 bits has none."""
    return {name: layer for name, layer in model.named_modules() if is_quantized(layer)}


def is_quantized(layer: Any) -> bool:
    """Tells whether the layer is in 4 bits.

    It goes by the class's name, since importing bitsandbytes takes a second. peft calls its wrapper the same.
    """
    return (type(layer).__module__, type(layer).__name__) == ("bitsandbytes.nn.modules", "Linear4bit")


def count_quantized(model: Any) -> int:
    return sum(layer.in_features * layer.out_features for layer in quantized_layers(model).values())


def unpacked(layer: Any) -> torch.Tensor:
    """Dequantizes a layer's weight."""
    from bitsandbytes.functional import dequantize_4bit

    return dequantize_4bit(layer.weight.data, layer.weight.quant_state)


def usage(model: Any) -> str:
    """Returns the lines of the model card that load an adapter on its base, quantized as in training."""
    used = model.config.quantization_config.to_dict()
    options = QUANTIZATION | {name: used[name] for name in ("bnb_4bit_compute_dtype", "llm_int8_skip_modules")}
    arguments = "".join(f"    {name}={value!r},\n" for name, value in options.items())
    return (
        "from transformers import BitsAndBytesConfig, pipeline\n\n"
        "# The adapter was trained on its base in 4 bits. Without this, it gives other predictions and other scores.\n"
        f"in_4_bits = BitsAndBytesConfig(\n{arguments})\n"
        'write = pipeline("text-generation", folder, tokenizer=folder, model_kwargs={"quantization_config": in_4_bits})'
    )
