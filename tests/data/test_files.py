"""The same rows, however they were saved."""

import csv
import gzip
import io
import json
import zipfile

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from htctune.data.columns import advice_on_columns
from htctune.data.formats.files import read_file, read_options, refuse_idle_options
from htctune.data.rows import MAX_LINE_CHARACTERS
from htctune.errors import UserError
from htctune.settings import Settings
from htctune.storage.migrations import rules_of_begun_run
from htctune.tasks import TASKS

ROWS = [("NA", "None"), ("007", "1"), ('Süß, "gut"; a\tb\nzweite Zeile', "-1"), ("null", "01"), ("1.50", "true")]
RECORDS = [{"text": text, "label": label} for text, label in ROWS]


def table(header=("text", "label"), rows=ROWS, **dialect):
    output = io.StringIO()
    csv.writer(output, **{"lineterminator": "\n"} | dialect).writerows([header, *rows])
    return output.getvalue()


def workbook():
    book, output = openpyxl.Workbook(), io.BytesIO()
    book.active.append(["Notes come first"])
    sheet = book.create_sheet()
    for row in [["Survey"], [], ["Text", "Label", "Note"], *ROWS[:1], ("007", 1.0), [], *ROWS[2:]]:
        sheet.append(row)
    book.save(output)
    return output.getvalue()


def zipped(parts):
    with zipfile.ZipFile(output := io.BytesIO(), "w") as archive:
        for name, content in parts.items():
            archive.writestr(zipfile.ZipInfo(name), content)
    return output.getvalue()


def with_part(name, content):
    book = zipfile.ZipFile(io.BytesIO(workbook()))
    return zipped({part: book.read(part) for part in book.namelist()} | {name: content})


def parquet():
    output = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row | {"extra": [{"a": 1}]} for row in RECORDS]), output)
    return output.getvalue()


def read(folder, name, content, **settings):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    settings = Settings("run", **settings)
    task = TASKS[settings.task](settings)
    refuse_idle_options(settings, [folder / name], task.columns())
    with advice_on_columns(task.advice_for):
        return list(map(task.parse, read_file(folder / name, task.columns(), read_options(settings))))


FORMS = {
    "plain.csv": table(),
    "semicolons.csv": table(delimiter=";"),
    "tabs.csv": table(delimiter="\t"),
    "tabs.tsv": table(delimiter="\t"),
    "excel.CSV": "\ufeffsep=,\r\n" + table().replace("\n", "\r\n"),
    "old-mac.csv": table().replace("\n", "\r"),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "header.csv": table((" TEXT", "Label ")),
    "title.csv": 'My "survey, 2025\n\n' + table(),
    "empty-rows.csv": table(rows=[(), ROWS[0], ("", ""), *ROWS[1:], (" ",)]),
    "unused.csv": table(("", "label", "x", "x", "text"), [("", b, "@", "", a) for a, b in ROWS]),
    "twice-the-header.csv": table(rows=[*ROWS[:2], ("text", "label"), *ROWS[2:]]),
    "form.csv": table(("text", "label", "Comments\n(age, sex, other)"), [(*row, "") for row in ROWS]),
    "zipped.csv.gz": gzip.compress(table().encode(), mtime=0),
    "lines.jsonl": "\ufeff" + "\r\n\r\n".join(json.dumps(row | {"x": [n, {}][n % 2]}) for n, row in enumerate(RECORDS)),
    "numbers.json": json.dumps(RECORDS, indent=2)
    .replace('"1.50"', "1.50")
    .replace('"true"', "true")
    .replace('"-1"', "-1"),
    "lines.json": "\n".join(json.dumps({"Label": b, "Text": a}) for a, b in ROWS),
    "book.xlsx": workbook(),
    "columns.parquet": parquet(),
}


@pytest.mark.parametrize("name", FORMS)
def test_the_same_rows_in_every_form(tmp_path, name):
    assert [(example.text, example.label) for example in read(tmp_path, name, FORMS[name])] == ROWS


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_other_encodings_are_refused_until_named(tmp_path, name, encoding):
    content = (table() if name == "a.csv" else json.dumps(RECORDS, ensure_ascii=False)).encode(encoding)
    with pytest.raises(UserError, match=rf"{name}, near b.*not UTF-8.*--encoding"):
        read(tmp_path, name, content)
    assert [example.text for example in read(tmp_path, name, content, encoding=encoding)] == [text for text, _ in ROWS]


def test_only_a_run_that_has_begun_passes_over_bad_bytes_in_an_unused_column(load, bert, tmp_path):
    (tmp_path / "a.csv").write_bytes(b"text,label,note\nheld,a,\xff\nidle,b,\n")
    flags = f"--train_file {tmp_path}/a.csv --validation_share 0"
    assert len(load(bert, flags=flags, rules=rules_of_begun_run(2, {}))[0].train) == 2
    with pytest.raises(UserError, match="not UTF-8"):
        load(bert, flags=flags)


def test_a_tsv_without_quoting_keeps_its_quotes(tmp_path):
    examples = read(tmp_path, "a.tsv", 'text\tlabel\n"Great" film\tgood\n"unclosed\tbad\n')
    assert [example.text for example in examples] == ['"Great" film', '"unclosed']


@pytest.mark.parametrize(
    ("name", "content", "settings"),
    [
        ("a.csv", table(ROWS[0], ROWS[1:]), {"columns": ["text", "label"]}),
        ("a.csv", table(), {"columns": ["Text", "Label"]}),
        ("no-ending", table(ROWS[0], ROWS[1:], delimiter="\t"), {"columns": ["text", "label"]}),
        ("a.txt", table(delimiter="~"), {"separator": "~"}),
        ("a.csv", table(delimiter="\t", quotechar="'"), {"separator": "tab", "quote": "single"}),
        ("a.csv", table(("text", "label", "note"), [(*row, "", "") for row in ROWS]), {}),
    ],
)
def test_tables_of_another_form(tmp_path, name, content, settings):
    assert [(example.text, example.label) for example in read(tmp_path, name, content, **settings)] == ROWS


@pytest.mark.parametrize("settings", [{"columns": ["text", "label"]}, {"quote": "none"}, {"separator": ";"}])
def test_a_setting_for_tables_is_refused_for_other_files(tmp_path, settings):
    with pytest.raises(UserError, match=next(iter(settings))):
        read(tmp_path, "a.jsonl", json.dumps(RECORDS[0]), **settings)


def test_line_breaks_in_a_workbook_are_read_as_typed(tmp_path):
    book, output = openpyxl.Workbook(), io.BytesIO()
    book.active.append(["text", "label"]), book.active.append(["one_x000D_\ntwo_x1234_", "good_x000D_\n"])
    book.save(output)
    (example,) = read(tmp_path, "a.xlsx", output.getvalue())
    assert (example.text, example.label) == ("one\ntwo_x1234_", "good")


def test_a_huge_cell_is_refused_by_its_stated_size(tmp_path, monkeypatch):
    pyarrow.parquet.write_table(pyarrow.table({"text": ["x" * 9_000_000], "label": ["a"]}), output := io.BytesIO())
    monkeypatch.setattr(pyarrow.parquet.ParquetFile, "iter_batches", None)
    with pytest.raises(UserError, match="rows 1 to 1, column 'text': a text is over the limit"):
        read(tmp_path, "a.parquet", output.getvalue())
    monkeypatch.setattr("htctune.data.formats.workbooks.MAX_UNPACKED_BYTES", 1000)
    monkeypatch.setattr(openpyxl, "load_workbook", None)
    with pytest.raises(UserError, match="over the limit of 1 GB unpacked"):
        read(tmp_path, "a.xlsx", workbook())


def test_json_rows_may_straddle_the_buffer(tmp_path):
    records = [{"text": "é\\" * (n % 700) + "x", "label": n, "flag": None} for n in range(3000)]
    examples = read(tmp_path, "a.json", json.dumps(records, indent=1))
    assert [(e.text, e.label) for e in examples] == [(row["text"], str(row["label"])) for row in records]
    assert examples[-1].place.endswith(f"line {2 + 5 * 2999}")


def test_empty_cells_drop_their_row(tmp_path):
    assert read(tmp_path, "a.csv", "text,label\n,a\nb,\n") == [None, None]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "but found none"),
        ("a.csv", "review;stars\nx;1\n", "but found 'review', 'stars'. Name yours with --text_column"),
        ("a.csv", "text,label\nx,1\nx, y,2\n", "a.csv, line 3: found 3 cells where the header has 2"),
        ("a.csv", 'text,label\nx,1\n"open,2\nx,3\n', "a.csv, line 3: a quoted cell does not end"),
        ("a.csv", "text,label,label\nx,1,2\n", "more than one column is named 'label'"),
        ("a.csv", b"text,label\nx,1\n\xe9,2\n", "a.csv, near b'text,label\\nx,1\\n\\xe9,2\\n': the text is not UTF-8"),
        ("a.csv", "text,label\n" + "x" * 1_000_001 + ",1", "line 2: the text is over the limit"),
        ("a.csv", "text,label\n" + "x" * MAX_LINE_CHARACTERS, "line 2: the row is over the limit"),
        ("a.jsonl", '{"text": "x", "label": 1}\n{"text": x}\n', "a.jsonl, line 2: the row that starts here"),
        ("a.jsonl", '{"text": "x", "label": 1}\n{"text": "y"}\n', "a.jsonl, line 2: expected the columns"),
        ("a.jsonl", '{"text": "x", "label": {"a": 1}}', "line 1, column 'label': expected a single text"),
        ("a.csv", 'text,label\n"No,bad\nfine,good\n27",good\n', "line 2: a quote here joins 3 lines"),
        ("a.csv", "text,label,note\nOh, no,bad,\nfine,good,\n", "line 2: found 4 cells"),
        ("a.xlsx", zipped({"notes.txt": "x"}), "as a workbook"),
        ("a.xlsx", with_part("xl/worksheets/sheet2.xml", "<worksheet><sheetData><row"), "as a workbook"),
        ("a.xlsx", with_part("xl/workbook.xml", "<"), "as a workbook"),
        ("a.jsonl", '{"a": ' * 100_000, "nested too deeply"),
        ("a.json", '[{"text": "x", "label": 1},', "not valid JSON"),
        ("a.csv.gz", gzip.compress(table().encode(), mtime=0)[:-9], "Cannot read"),
        ("a.xlsx", "text,label", "Cannot read"),
        ("a.parquet", "text,label", "Cannot read"),
        ("a.txt", "words", "plain text has no columns 'text' and 'label'"),
        ("a.xls", "", "unknown kind of file"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "bytes",
)
def test_a_bad_file_is_named_with_its_place(tmp_path, name, content, message):
    with pytest.raises(UserError) as caught:
        read(tmp_path, name, content)
    assert message in str(caught.value)


CHAT = [{"role": "user", "content": "Add\n\n1 and 2"}, {"role": "assistant", "content": "3"}]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": CHAT},
        {"messages": json.dumps(CHAT)},
        {"conversations": [{"from": "human", "value": CHAT[0]["content"]}, {"from": "gpt", "value": 3}]},
        {"instruction": "Add", "input": "1 and 2", "output": "3"},
        {"instruction": CHAT[0]["content"], "output": "3", "text": "a rendered copy"},
        {"prompt": CHAT[0]["content"], "completion": "3"},
        {"prompt": CHAT[:1], "completion": CHAT[1:]},
    ],
    ids=lambda row: ",".join(row),
)
def test_the_same_conversation_in_every_layout(tmp_path, row):
    (example,) = read(tmp_path, "a.jsonl", json.dumps(row), task="causal")
    assert [{"role": m["role"], "content": m["content"]} for m in example.messages] == CHAT
