"""All of a conversation reaches the model, or the user is told."""

import json
import shlex

import pyarrow
import pyarrow.parquet
import pytest
import transformers
from tokenizers import processors

from htctune.errors import UserError
from htctune.storage.migrations import rules_of_begun_run
from tests import tiny
from tests.tiny import CASES, trained_text

QUESTION, ANSWER = {"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So."}
CALL = '<tool_call>\n{"name": "dim", "arguments": {}}\n</tool_call><|im_end|>\n'
R1 = "deepseek_r1_distill"  # whose generation prompt opens the reasoning
REASONED = "<think>\nAdd two and two.\n</think>\n\nFour."


@pytest.fixture
def read(load, tmp_path):
    """The first row as the model sees it, its trained part, and the summary."""

    def read(rows, template=None, flags=""):
        model = tiny.make_decoder(
            tmp_path / "model", tiny.trl_templates()[template].read_text() if template else tiny.CHATML
        )
        flags = f"--task causal {flags}"
        if not isinstance(rows, list):
            rows, flags = None, f"{flags} --train_file {CASES / rows} --validation_share 0"
        config = json.loads((model / "config.json").read_text())
        (model / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 4096}))
        data, tokenizer = load(model, rows, f"{flags} --max_length 4096")
        return tokenizer.decode(data.train[0]["input_ids"]), trained_text(data.train[0], tokenizer), data.summary

    return read


@pytest.mark.parametrize(
    ("name", "template", "seen", "trained"),
    [
        ("system-alpaca.jsonl", None, "system\nAnswer like a pirate.", "Aye.<|im_end|>\n"),
        ("system-sharegpt.jsonl", None, "system\nAnswer like a pirate.", "Aye.<|im_end|>\n"),
        ("history.jsonl", None, "user\nMy soup is green.", "Noted.<|im_end|>\nGreen.<|im_end|>\n"),
        ("context.jsonl", None, "What colour is it?\n\nThe soup is green.", "Green.<|im_end|>\n"),
        ("weight-zero.jsonl", None, "assistant\nFive.", "Four.<|im_end|>\n"),
        ("tool-calls.jsonl", "qwen2_5", '{"type": "function", "function": {"name": "dim"}}', CALL),
        ("function-call.jsonl", "qwen2_5", "Thanks.", f"{CALL}Done.<|im_end|>\n"),
        *(
            (f"reasoning-{form}.jsonl", each, "", f"{REASONED}<|im_end|>\n")
            for form in ("field", "inline")
            for each in (None, "qwen3")
        ),
        *(
            (f"reasoning-{form}.jsonl", R1, REASONED, REASONED.removeprefix("<think>\n"))
            for form in ("field", "inline")
        ),
    ],
)
def test_each_part_reaches_the_model(read, name, template, seen, trained):
    text, answers, summary = read(name, template)
    assert seen in text and (answers.startswith(trained) if template == R1 else answers == trained)
    assert (summary["unused"], summary["remarks"]) == (["category"] * (name == "context.jsonl"), [])


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("preference.jsonl", "line 1, column 'chosen': This is preference data"),
        ([{"prompt": "a", "chosen": "b", "rejected": "c"}], "This is preference data"),
        ([{"prompt": "a", "completion": "b", "label": False}], "marked as a bad answer"),
        ("images.jsonl", "line 1, column 'images': the row has an image"),
        ([{"messages": [QUESTION | {"content": [{"type": "image_url"}]}, ANSWER]}], "of the kind 'image_url'"),
        ([{"messages": [QUESTION | {"images": ["a.png"]}, ANSWER]}], "a turn has an image"),
        ("tool-calls.jsonl", "line 1: the model's chat template would leave out this row's tool calls"),
        ([{"messages": [QUESTION, ANSWER], "tools": [{"name": "f"}]}], "would leave out this row's tools"),
        ([{"messages": [QUESTION, ANSWER], "context": "A passage."}], "this passage is not in the conversation"),
        ([{"messages": [QUESTION, ANSWER | {"weight": 0.5}]}], "weight must be 0"),
        ([{"messages": [QUESTION | {"role": "system"}, ANSWER], "system": "Other."}], "Keep one"),
        ([{"prompt": "a", "completion": "b", "history": "Had measles."}], "Rename the column if it is no history"),
        ([{"messages": [QUESTION, ANSWER], "tools": "[1]"}], "expected a list of tools"),
        ([{"messages": "[" * 5000 + "]" * 5000}], "nested more than 40 deep"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_cannot_reach_it_is_refused_by_name(read, rows, message):
    with pytest.raises(UserError, match=message):
        read(rows)


def test_half_a_character_in_a_tool_is_refused(read):
    with pytest.raises(UserError, match="line 1: a tool or a tool call holds"):
        read([{"messages": [QUESTION, ANSWER], "tools": [{"name": "f", "description": "\ud83d"}]}], "qwen2_5")


def test_the_better_answers_of_preference_data_can_be_named(read):
    rows = [{"prompt": "Why?", "chosen": [QUESTION, ANSWER], "rejected": [QUESTION, ANSWER | {"content": "No."}]}]
    text, answers, summary = read(rows, flags="--completion_column chosen")
    assert (text.count("Why?"), answers, summary["unused"]) == (1, "So.<|im_end|>\n", ["rejected"])


def test_a_completion_that_repeats_its_prompt_is_read_once(read):
    chosen = [{"role": "system", "content": "Be brief."}, QUESTION, ANSWER, QUESTION | {"content": "And?"}, ANSWER]
    text, answers, _ = read([{"prompt": "Why? ", "completion": chosen}])
    assert (text.count("Why?"), answers) == (1, "So.<|im_end|>\n") and text.startswith("<|im_start|>system")


def test_turns_may_be_json_in_both_cells(read):
    assert read([{"prompt": json.dumps([QUESTION]), "completion": json.dumps([ANSWER])}])[1] == "So.<|im_end|>\n"


@pytest.mark.parametrize("answer", [{"content": "Hm.\n</think>\n\nSo."}, {"reasoning_content": "", "reasoning": "Hm."}])
def test_the_reasoning_of_earlier_answers_is_trained(read, answer):
    answers = read([{"messages": [QUESTION, ANSWER | answer] * 2}], "qwen3_thinking_2507")[1]
    assert answers == "Hm.\n</think>\n\nSo.<|im_end|>\n" * 2


def test_a_run_of_an_earlier_release_goes_on_with_the_columns_that_it_began_with(load, decoder):
    data, _ = load(
        decoder,
        [{"messages": [QUESTION, ANSWER], "context": "billing"}],
        "--task causal",
        rules=rules_of_begun_run(1, {}),
    )
    assert data.summary["unused"] == ["context"] and "began this run without 'context'" in data.summary["remarks"][0]


def test_what_is_left_out_is_said(read):
    turns = [QUESTION | {"name": "Ann", "time": "noon"}, ANSWER | {"weight": 0, "reasoning": "Hm."}, QUESTION, ANSWER]
    summary = read([{"id": 1, "messages": [*turns, QUESTION]}] * 3, "qwen3")[2]
    assert summary["unused"] == ["id"] and len(summary["remarks"]) == 4
    for words in ("field 'time'", "the 'name' of a turn", "leaves reasoning out", "turns after the last answer"):
        assert any(words in remark and "line 1 and 2 more row(s)" in remark for remark in summary["remarks"])


@pytest.mark.parametrize("form", ["openai", "llama-factory", "parquet"])
def test_a_tool_loop_keeps_its_numbers(read, tmp_path, form):
    tool = {"name": "dim", "parameters": {"properties": {"to": {"maximum": 9}}}}
    call = {"name": "dim", "arguments": {"to": 3}}
    turns = [
        QUESTION,
        {"role": "assistant", "tool_calls": [{"function": call}]},
        {"role": "tool", "content": "ok"},
        ANSWER,
    ]
    rows = [{"messages": turns, "tools": [{"type": "function", "function": tool}]}]
    if form == "llama-factory":
        said = {"human": "Why?", "function_call": json.dumps(call), "observation": "ok", "gpt": "So."}
        rows = [
            {"conversations": [{"from": who, "value": what} for who, what in said.items()], "tools": json.dumps([tool])}
        ]
    elif form == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), rows := tmp_path / "rows.parquet")
    text, answers, _ = read(rows, "qwen2_5")
    assert '{"maximum": 9}' in text and "<tool_response>\nok\n" in text
    assert answers == CALL.replace("{}", '{"to": 3}') + "So.<|im_end|>\n"


@pytest.mark.parametrize("prompt", ["Be brief.", "Say \"{{ 7 * 7 }}\" %} 'x' \\n\né😀"])
def test_a_system_prompt_is_text_and_travels_in_the_template(load, decoder, prompt):
    rows = [{"messages": [QUESTION, ANSWER]}, {"messages": [{"role": "system", "content": "Own."}, QUESTION, ANSWER]}]
    data, tokenizer = load(decoder, rows, f"--task causal --system_prompt {shlex.quote(prompt)}")
    first, second = (tokenizer.decode(row["input_ids"]) for row in data.train)
    assert first.startswith(f"<|im_start|>system\n{prompt}<|im_end|>") and prompt not in second
    assert first == tokenizer.apply_chat_template([QUESTION, ANSWER], tokenize=False)
    assert "line 2: the row has a system prompt of its own" in data.summary["remarks"][0]


def test_a_system_prompt_suits_the_template_or_is_refused(read):
    assert "Be brief." in read([{"messages": [QUESTION, ANSWER]}], "llava_next", "--system_prompt 'Be brief.'")[0]
    with pytest.raises(UserError, match="fails on --system_prompt"):
        read([{"messages": [QUESTION, ANSWER]}], "gemma", "--system_prompt Hello")


def test_a_system_prompt_is_refused_for_plain_text(load, decoder):
    with pytest.raises(UserError, match="would do nothing"):
        load(decoder, [{"text": "x"}], "--task causal --system_prompt Hello")


@pytest.mark.parametrize("added", ["<s> $A", "<s> $A <|im_end|>"])
def test_text_that_has_its_special_tokens_gets_no_more(load, tmp_path, added):
    model = tiny.make_decoder(tmp_path / "model", special=["<s>"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(model, bos_token="<s>")
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        added, None, [("<s>", 2), ("<|im_end|>", 0)]
    )
    tokenizer.save_pretrained(model)
    path = CASES / "preformatted.jsonl"
    data, tokenizer = load(model, flags=f"--task causal --train_file {path} --validation_share 0")
    assert tokenizer("x")["input_ids"][0] == 2
    assert tokenizer.decode(data.train[0]["input_ids"]) == json.loads(path.read_text().splitlines()[0])["text"]
