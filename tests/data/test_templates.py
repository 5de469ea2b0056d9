"""For each published chat template that TRL has a copy of, the trained tokens are TRL's, or differ as the docs say."""

import re
from functools import cache

import pytest
import transformers
from tokenizers import AddedToken
from transformers.utils.chat_template_utils import render_jinja_template
from trl.chat_template_utils import get_training_chat_template

from htctune.data.chats.renderer import ChatRenderer
from htctune.data.examples import Example
from htctune.errors import UserError
from tests import tiny

TEMPLATES = {name: path.read_text() for name, path in tiny.trl_templates().items() if not name.endswith("_training")}
TAG = re.compile(r"<[|\uff5c][^<>\s]+?>|<[a-z_]+\|>|</?(?:think|assistant|\w+_of_\w+)>|\[/?[A-Z_]+\]")
TURNS = zip(["user", "assistant"] * 2, ["Why so?", "It is.", "And then?", "No more."], strict=True)
CHAT = [{"role": role, "content": content} for role, content in TURNS]

# What we train of the two answers, where TRL's assistant_only_loss trains otherwise. docs/data.md has the reasons.
DIFFERENT = {
    "deepseekv4_1_flash": ("</think>It is.{0}", "</think>No more.{0}"),
    "nemotron_3": ("</think>It is.{0}\n", "</think>No more.{0}\n"),
    "qwen3_(5_think|6|8|thinking)": ("\n</think>\n\nIt is.{0}\n", "\n</think>\n\nNo more.{0}\n"),
    "mistral_v2": (" It is.{0}", " No more.{0}"),
    "llava_next": (" It is.{0} ", " No more.{0} "),
    "olmo3": ("It is.", "No more.{0}"),
    "gptoss": ("<|channel|>final<|message|>It is.", "<|channel|>final<|message|>No more.{0}"),
    "llama3_1_v2": ("It is.{0}<|start_header_id|>", "No more.{0}<|start_header_id|>assistant<|end_header_id|>\n\n"),
    "gemma4_v[26]": ("It is.{0}\n", "No more.{0}\n"),  # TRL refuses these two
    "tinyllama": ("It is.{0}\n", "No more.{0}\n"),
}


@cache
def byte_pairs():
    return tiny.byte_pairs(["<s>", "</s>"])


def tokenizer_with(name):
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=byte_pairs(), bos_token="<s>", eos_token="</s>")
    tokenizer.add_tokens([AddedToken(tag, special=True) for tag in sorted(set(TAG.findall(TEMPLATES[name])))])
    tokenizer.chat_template = TEMPLATES[name]
    return tokenizer


def ours(renderer, messages):
    example = Example("row", messages=messages)
    text, spans = renderer.render(example)
    return [text[start:end] for start, end in spans], example.remarks


def trls(tokenizer, takes_parts):
    chat = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in CHAT] if takes_parts else CHAT
    template = get_training_chat_template(tokenizer, require_prefix_preservation=False) or tokenizer.chat_template
    options = {"chat_template": template, "return_assistant_tokens_mask": True} | tokenizer.special_tokens_map
    (text,), (spans,) = render_jinja_template([chat], **options)
    return "".join(text[start:end] for start, end in spans)


@pytest.mark.parametrize("name", TEMPLATES)
def test_answers_and_their_reasoning(name):
    renderer = ChatRenderer(tokenizer := tokenizer_with(name))
    answers, _ = ours(renderer, CHAT)
    if different := [parts for pattern, parts in DIFFERENT.items() if re.match(pattern, name)]:
        assert answers == [part.format(renderer.template.end_token) for part in different[0]]
    else:
        assert "".join(answers) == trls(tokenizer, renderer.template.takes_parts)
    assert renderer.template.end_token in answers[-1]

    answers, remarks = ours(
        renderer, [turn | {"reasoning": "Let me see."} if n % 2 else turn for n, turn in enumerate(CHAT)]
    )
    is_trained = all("Let me see." in answer for answer in answers)
    assert is_trained != any("leaves reasoning out" in remark for remark in remarks)


@pytest.mark.parametrize(("name", "date"), [("llama3_2", "01 Jan 2025"), ("gptoss", "2025-01-01")])
def test_the_date_is_the_same_at_every_start(name, date):
    assert date in ChatRenderer(tokenizer_with(name)).render(Example("row", messages=CHAT))[0]


def test_a_system_prompt_that_the_template_skips_is_refused():
    late = [*CHAT[:2], {"role": "system", "content": "Be brief."}, *CHAT[2:]]
    with pytest.raises(UserError, match="would leave out this row's system prompt"):
        ours(ChatRenderer(tokenizer_with("gptoss")), late)


def test_a_conversation_may_begin_with_an_answer():
    assert ours(ChatRenderer(tokenizer_with("smollm2")), CHAT[1:])[0] == ["It is.<|im_end|>\n", "No more.<|im_end|>\n"]
