"""Decides the form in which a model is delivered: whole, merged with its adapter, or the adapter alone."""

from typing import Any

from htctune.models.facts import stop_tokens
from htctune.models.heads import Head
from htctune.models.source import ModelSource
from htctune.settings import Settings


def merges_adapter(settings: Settings, head: Head, source: ModelSource) -> bool:
    """Tells whether to merge. An adapter names one base, which can be neither another adapter nor an archive."""
    return settings.merge_lora or head.always_merges or bool(source.adapter or source.archive)


def delivers_all_weights(settings: Settings, head: Head, source: ModelSource, tokenizer: Any) -> bool:
    is_whole = not settings.lora_rank or merges_adapter(settings, head, source)
    return is_whole or (head.generates and adapter_needs_its_base(source, tokenizer))


def adapter_needs_its_base(source: ModelSource, tokenizer: Any) -> bool:
    """Tells whether the template or the end token is new. `pipeline` looks for those beside the base's weights."""
    from transformers import AutoTokenizer

    own_template = AutoTokenizer.from_pretrained(source.folder, trust_remote_code=False).chat_template
    return tokenizer.chat_template != own_template or tokenizer.eos_token_id not in stop_tokens(source)
