"""Tiny models that train in milliseconds, made from the bundled samples with no download."""

from importlib.util import find_spec
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

DATA = Path(__file__).parent.parent / "data"
# Like most published templates, this one has no generation markers.
CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
CASES = Path(__file__).parent / "cases"
SIZE = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}


def trl_templates():
    """Published chat templates, by name."""
    return {
        path.stem: path for path in sorted((Path(find_spec("trl").origin).parent / "chat_templates").glob("*.jinja"))
    }


def trained_text(row, tokenizer):
    return tokenizer.decode([token for token, is_on in zip(row["input_ids"], row["trained"], strict=True) if is_on])


def byte_pairs(special):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=700, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train([str(DATA / "sample.csv"), str(DATA / "chat.jsonl")], trainer)
    return tokenizer


def make_bert(folder, **changes):
    """With dropout, and with the weight names of bert-base-cased, which stock Trainer loses on resume."""
    pairs = byte_pairs(["[PAD]", "[CLS]", "[SEP]"])
    pairs.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", [("[CLS]", 1), ("[SEP]", 2)]
    )
    inputs = ["input_ids", "token_type_ids", "attention_mask"]
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=pairs, pad_token="[PAD]", model_input_names=inputs
    )
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.BertConfig(vocab_size=len(tokenizer), max_position_embeddings=128, **SIZE, **changes)
    transformers.BertForMaskedLM(config).save_pretrained(folder)
    weights = load_file(folder / "model.safetensors")
    renamed = {
        name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta"): tensor.clone()
        for name, tensor in weights.items()
    }
    save_file(renamed, folder / "model.safetensors", {"format": "pt"})
    return folder


def make_encoder_decoder(folder, family="T5"):
    """With dropout and tied weights."""
    pairs = byte_pairs(["<pad>", "</s>"])
    pairs.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=pairs, pad_token="<pad>", eos_token="</s>")
    tokenizer.save_pretrained(folder)
    options = {"vocab_size": len(tokenizer), "d_model": 32, "pad_token_id": 0, "eos_token_id": 1}
    if family == "T5":
        options |= {"d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0}
    else:
        sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 64}
        options |= {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()}
        options |= {"decoder_start_token_id": 1, "max_position_embeddings": 128}
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**options)
    transformers.AutoModelForSeq2SeqLM.from_config(config).save_pretrained(folder)
    return folder


def make_decoder(folder, template=CHATML, config_class=transformers.LlamaConfig, special=(), **changes):
    """With dropout and tied weights, and without a padding token."""
    pairs = byte_pairs(["<|im_end|>", "<|im_start|>", *special])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=pairs, eos_token="<|im_end|>")
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    options = {"num_key_value_heads": 2, "attention_dropout": 0.1, "tie_word_embeddings": True, "eos_token_id": 0}
    config = config_class(vocab_size=len(tokenizer), max_position_embeddings=256, **SIZE, **options | changes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder
