"""Whatever a file holds, a reader gives rows or one message. What a library wrote is read back as it was."""

import csv
import io
import json
import random
from contextlib import suppress

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from htctune.data.chats.renderer import ChatRenderer
from htctune.errors import UserError
from tests import tiny
from tests.data.test_files import FORMS, read
from tests.tiny import CASES

SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=150)
SAMPLES = FORMS | {path.name: path.read_bytes() for path in CASES.glob("*.*")}
PIECES = [*(bytes([byte]) for byte in b"\"',;\t|\n\r\0\xff[]{}:\\ "), b"null", b"1e999", b'"\\ud800"']

cells = st.text(" \"',;|\t\nab1é", min_size=1, max_size=8).filter(str.strip)
words = st.sampled_from(
    "role content from value user assistant system tool function_call tool_calls function name arguments weight type "
    "text reasoning_content parameters <think>a</think>b {} [] \ud800".split()
)
values = st.recursive(
    st.none() | st.booleans() | st.integers(0, 1) | words,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=4),
    max_leaves=8,
)
turns = st.fixed_dictionaries(
    {"role": st.sampled_from(["user", "assistant", "assistant", "system", "tool"]), "content": words | values},
    optional=dict.fromkeys(["tool_calls", "weight", "reasoning", "name"], values),
)
sides = dict.fromkeys(["system", "history", "tools", "context", "chat_template_kwargs"], values)
chats = st.fixed_dictionaries({"messages": st.lists(turns, max_size=4)}, optional=sides)
exchanges = st.fixed_dictionaries({"prompt": values | turns, "completion": values | turns}, optional=sides)


@pytest.mark.parametrize("name", sorted(SAMPLES))
def test_a_damaged_file_gives_rows_or_a_message(tmp_path, name):
    draw, sample = random.Random(name), SAMPLES[name]
    task = (
        "causal" if name in [path.name for path in CASES.glob("*.jsonl")] and "label" not in name else "classification"
    )
    for _ in range(60):
        content = bytearray(sample if isinstance(sample, bytes) else sample.encode())
        for _ in range(draw.randint(1, 3)):
            start = draw.randrange(len(content))
            content[start : start + draw.choice([0, 1, 1, 5])] = draw.choice([*PIECES, draw.randbytes(1)])
        try:
            read(tmp_path, name, bytes(content), task=task)
        except UserError as error:
            assert name in str(error)


@SEEDED
@given(
    st.lists(st.tuples(cells, st.sampled_from("xy")), min_size=1, max_size=5), st.sampled_from(",;\t|"), st.booleans()
)
def test_a_table_is_read_as_it_was_written(tmp_path_factory, rows, separator, says_quote):
    csv.writer(output := io.StringIO(), delimiter=separator).writerows([("text", "label"), *rows])
    try:
        examples = read(
            tmp_path_factory.getbasetemp(), "a.csv", output.getvalue(), quote="double" if says_quote else None
        )
    except UserError as error:
        assert "give --quote double" in str(error) and not says_quote
    else:
        assert [(example.text, example.label) for example in examples] == rows


def test_any_json_gives_a_conversation_or_a_message(tmp_path):
    model = tiny.make_decoder(tmp_path / "model", tiny.trl_templates()["qwen3"].read_text())
    renderer, rendered = ChatRenderer(transformers.AutoTokenizer.from_pretrained(model)), []

    @settings(SEEDED, max_examples=500)
    @given(chats | exchanges)
    def check(row):
        with suppress(UserError):
            for example in filter(None, read(tmp_path, "a.jsonl", json.dumps(row), task="causal")):
                text, spans = renderer.render(example)
                rendered.append(text.encode())
                assert all(text[start:end].endswith("<|im_end|>\n") for start, end in spans)

    check()
    assert len(rendered) > 5
