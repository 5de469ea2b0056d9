"""A corpus keeps every row and cell, from the file that is read to the one that is written."""

import datetime
import decimal
import json
import re
from types import SimpleNamespace

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from htctune.cli.spread.splitting import rows_of_shards
from htctune.data.corpus.items import Item, input_corpus
from htctune.data.corpus.survey import survey_input
from htctune.data.formats.writers import not_a_formula
from htctune.errors import UserError
from htctune.predict.output import OF_A_MODEL, Output
from htctune.settings.flags import parse_flags
from htctune.settings.prediction import make_prediction_settings
from htctune.storage.migrations import NEW_RUN
from htctune.tasks import TASKS
from tests.predict.rows import read_table, write_csv, write_jsonl

KNOWS_ALL = SimpleNamespace(unk_token=None, eos_token=None)


def read(path, content=None, flags="", task="classification", labels=("a", "b"), **trained):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    values = {"model_name_or_path": "model", "input_file": path.name} | parse_flags(flags.split())
    settings = make_prediction_settings("run", values)
    vars(settings).update(trained)
    kind = TASKS[task](settings)
    corpus = input_corpus(kind, [path], kind.head.classes_among(list(labels)))
    survey = survey_input(corpus, SimpleNamespace(prompt_for=str, rules=NEW_RUN, tokenizer=KNOWS_ALL))
    corpus.reads_labels = bool(survey.labelled)
    return corpus, survey


def copy(path, ending, content=None, flags=""):
    corpus, survey = read(path, content, flags)
    output, target = (
        Output(
            corpus,
            survey,
            survey.kept_columns(corpus.settings.keep_columns),
            corpus.task.prediction_types() | OF_A_MODEL,
        ),
        path.with_name(ending),
    )
    output.write(target, ((item, {"prediction": "a", "score": 1.0} if item.example else {}) for item in corpus))
    return target


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.csv", "id,text\n1,x\n2,\n\n,\nid,text\n", ["x", None, None, "text"]),
        ("a.csv", 'text\r\nx\r\n\r\n""\r\n"y\r\nz"\r\n', ["x", None, None, "y\nz"]),
        ("a.txt", "x\n\n y\n", ["x", None, " y"]),
        ("a.jsonl", '{"id": 1}\n{"text": "x"}\n{}\n{"text": null}\n', [None, "x", None, None]),
    ],
)
def test_every_row_is_one_item(tmp_path, name, content, texts):
    corpus, survey = read(tmp_path / name, content)
    assert [item.example and item.example.text for item in corpus] == texts and survey.rows == len(texts)


def test_a_sheet_keeps_its_empty_rows_but_not_those_below_the_last(tmp_path):
    book = openpyxl.Workbook()
    for row in (["id", "text"], [1, "x"], [], [3, "y"]):
        book.active.append(row)
    book.active["A90"].number_format = "0.00"
    book.save(tmp_path / "a.xlsx")
    assert [row["id"] for row in read_table(copy(tmp_path / "a.xlsx", "out.csv"))] == ["1", "", "3"]


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.text("07 ,;\t\"'\r\n=+-@é\u2028", max_size=6), min_size=1, max_size=5))
def test_kept_cells_come_out_as_they_went_in(tmp_path_factory, cells):
    rows = [{"text": "x", "id": cell} for cell in cells]
    path = write_csv(tmp_path_factory.mktemp("cells") / "in.csv", rows)
    for ending in ("out.jsonl", "out.parquet", "out.csv"):
        found = [row["id"] for row in read_table(copy(path, ending, flags="--quote double"))]
        assert found == (list(map(not_a_formula, cells)) if ending == "out.csv" else cells)


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-2+3", "@x", "\t=1", "\r=1", "'=1", "- a point"])
def test_a_formula_is_escaped_and_a_number_is_not(text):
    assert not_a_formula(text) == f"'{text}"
    assert list(map(not_a_formula, ["-1", "+1.5e3", "007", "'twas"])) == ["-1", "+1.5e3", "007", "'twas"]


def test_json_keeps_its_numbers_as_they_were_typed(tmp_path):
    cells = '"id": 12345678901234567890123, "price": 1.50, "more": {"n": [1e3, true, null]}, "mixed": '
    content = f'{{"text": "x", {cells}"007"}}\n{{"text": "y", {cells}7}}\n'
    assert copy(tmp_path / "a.jsonl", "out.jsonl", content).read_text().startswith(f'{{{cells}"007", "prediction"')
    first, second = read_table(copy(tmp_path / "a.jsonl", "out.parquet"))
    assert (first["id"], first["price"], first["mixed"], second["mixed"]) == (
        "12345678901234567890123",
        1.5,
        "007",
        "7",
    )


def test_parquet_keeps_its_types(tmp_path):
    columns = {
        "id": pa.array([2**63 + 1, None], pa.uint64()),
        "day": pa.array([datetime.date(2020, 1, 2)] * 2),
        "when": pa.array([1, 2], pa.timestamp("ns", "UTC")),
        "price": pa.array([decimal.Decimal("1.50")] * 2),
        "blob": pa.array([b"\xff", b""]),
        "more": pa.array([{"a": 1, "b": None}, None], pa.struct({"a": pa.int8(), "b": pa.string()})),
        "kind": pa.array(["x", "y"]).dictionary_encode(),
    }
    pq.write_table(pa.table(columns | {"text": ["x", None]}), tmp_path / "a.parquet")
    assert pq.read_table(copy(tmp_path / "a.parquet", "out.parquet"), columns=list(columns)) == pa.table(columns)
    first = json.loads(copy(tmp_path / "a.parquet", "out.jsonl").read_text().splitlines()[0])
    assert (first["id"], first["day"], first["price"], first["blob"]) == (2**63 + 1, "2020-01-02", "1.50", "/w==")


def test_a_column_of_the_input_is_not_overwritten(tmp_path):
    (row,) = read_table(copy(tmp_path / "a.csv", "out.csv", "text,score,input_score\nx,5,6\n"))
    assert row == {
        "input_input_score": "5",
        "input_score": "6",
        "prediction": "a",
        "score": "1.0",
        "truncated": "false",
    }
    (row,) = read_table(copy(tmp_path / "a.csv", "out.csv", flags="--keep_columns TEXT"))
    assert list(row) == ["text", "prediction", "score", "truncated"]


@pytest.mark.parametrize("label", ["a", "", "unknown"])
def test_a_table_without_an_id_gets_its_file_and_line(tmp_path, label):
    (row,) = read_table(copy(tmp_path / "a.csv", "out.csv", f"text,label\n\nx,{label}\n"))
    assert (row["file"], row["line"], row["label"]) == (f"{tmp_path}/a.csv", "3", label)


@pytest.mark.parametrize(
    ("name", "content", "flags", "message"),
    [
        ("a.csv", "id,text\n1,x\n2,y,z\n", "", "a.csv, line 3: found 3 cells"),
        ("a.csv", b"id,text\n\xe9,x\n", "", "a.csv, near .*xe9,x.*: the text is not UTF-8"),
        ("a.jsonl", '{"body": "x"}\n{"body": "y"}\n', "", "line 1: expected the columns .* but found 'body'"),
        ("a.csv", "id,text\n1,\n", "", "has no row with a text"),
        ("a.csv", "id,text\n1,x\n", "--keep_columns key", "names 'key', but the input's columns are 'id', 'text'"),
        ("a.csv", "text,gold\nx,c\n", "--label_column gold", "line 2: the label 'c' is in the input data"),
        ("a.csv", "text\nx\n", "--label_column gold", "has no labels to score"),
        ("a.csv", "text\nx\n", "--batch_size 8", "predict.py has no setting named batch_size"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, name, content, flags, message):
    with pytest.raises(UserError, match=message):
        copy(tmp_path / name, "out.csv", content, flags)


def test_answers_are_scored_if_they_are_the_models(tmp_path):
    assert [item.label for item in read(tmp_path / "a.csv", "text,label\nx, A\ny,\n")[0]] == ["a", None]
    _, survey = read(tmp_path / "a.csv", "text,label\nx,a\ny,spam\n")
    assert not survey.labelled and "not scored" in survey.remarks[-1] and "label" in survey.kept_columns(None)
    assert not read(tmp_path / "a.csv", "text,label\nx,\ny,\n", task="multi_label")[1].labelled


def test_an_interval_without_width_is_warned_of(tmp_path, monkeypatch):
    monkeypatch.setattr("htctune.tasks.metrics.bootstrap.RESAMPLES", 20)
    corpus, survey = read(tmp_path / "a.csv", "text,label\nx,1\ny,2\n", task="regression")
    output = Output(corpus, survey, [], corpus.task.prediction_types())
    output.write(tmp_path / "out.csv", ((item, {"prediction": item.label}) for item in corpus))
    assert re.search("test_mse and test_mae .*has no width", output.summary(512, 0)["remarks"][0])


def test_conll_by_another_name_is_not_taken_for_lines_of_text(tmp_path):
    with pytest.raises(UserError, match="looks like CoNLL"):
        read(tmp_path / "a.txt", "Ada B-x\nwrote O\n", task="token_classification", labels=["O", "B-x"])


def test_a_pattern_has_to_find_the_right_answers(tmp_path):
    content = "prompt,completion\nx,#1\ny,2\n"
    assert (
        "line 3: --answer_pattern" in read(tmp_path / "a.csv", content, "--answer_pattern #.", "causal")[1].remarks[0]
    )
    with pytest.raises(UserError, match="finds nothing in any true completion"):
        read(tmp_path / "a.csv", content, "--answer_pattern ##", "causal")


def test_columns_that_look_alike_are_named_and_json_stays_strict(tmp_path):
    content = '{"text": "x", "id": NaN}\n{"text": "y", "ID": 1}\n'
    assert "'id' and 'ID' stay two" in read(tmp_path / "a.jsonl", content)[1].remarks[0]
    assert "NaN" not in copy(tmp_path / "a.jsonl", "out.jsonl").read_text()


def test_the_columns_are_those_of_training_or_the_usual_ones(tmp_path):
    trained = {"text_column": "review", "label_column": "stars"}
    for content in ("text,review,stars\nno,yes,a\n", "text,label\nyes,a\n", "text,stars\nyes,a\n"):
        (item,) = read(tmp_path / "a.csv", content, **trained)[0]
        assert (item.example.text, item.label) == ("yes", "a")
    with pytest.raises(UserError, match=r"'text' and 'second'.* --text_pair_column"):
        read(tmp_path / "a.csv", "text\nx\n", text_pair_column="second")


def test_a_chats_last_answer_is_the_truth_and_never_in_the_question(tmp_path):
    turns = [{"role": role, "content": f"{role} {n}"} for n in (1, 2) for role in ("user", "assistant")]
    rows = [{"messages": turns}, {"messages": turns[:3]}, {"instruction": "Add", "input": "1 1"}, {"messages": []}]
    answered, open_ended, alpaca, empty = read(write_jsonl(tmp_path / "a.jsonl", rows), task="causal")[0]
    assert answered.example.messages == open_ended.example.messages == turns[:3]
    assert (answered.label, open_ended.label, empty.example) == ("assistant 2", None, None)
    assert alpaca.example.as_text() == "Add\n\n1 1"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.conll", "Zoë\n,\nहिन्दी\n"),
        ("a.conll", "Zoë\tB-other\n,\tO\nहिन्दी\tO\n"),
        ("a.txt", "Zoë , हिन्दी\n"),
        ("a.tsv", "id\ttext\n1\tZoë, हिन्दी\n"),
        ("a.csv", 'text\n"Zoë, हिन्दी"\n'),
        ("a.jsonl", '{"tokens": ["Zoë", ",", "हिन्दी"]}'),
    ],
)
def test_words_come_from_conll_lists_or_plain_text(tmp_path, name, content):
    (item,) = read(tmp_path / name, content, task="token_classification", labels=["O", "B-x", "I-x"])[0]
    assert (item.example.words, item.label) == (["Zoë", ",", "हिन्दी"], None)


@pytest.mark.parametrize(
    ("texts", "jobs", "rows"),
    [(["x"] * 8, 4, [2] * 4), (["", "", "x", "", "x", ""], 5, [4, 2]), (["x" * 6, *"xxxxxx"], 2, [1, 6])],
)
def test_shares_have_equal_work_and_each_has_a_text(tmp_path, texts, jobs, rows):
    assert rows_of_shards(read(tmp_path / "a.txt", "\n".join(texts) + "\n")[0], Item.characters, jobs) == rows
