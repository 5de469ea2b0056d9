"""`job.map` gives a user's function each row, and writes each answer once and in order, whatever interrupts it."""

import datetime
import json
import signal
import subprocess
import sys
import time

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.harness import KIT, At, Job
from tests.predict.rows import corpus, predictions, write_csv, write_jsonl

BATCH = "htctune.predict.function:Function._call"
SCRIPT = """
import os, sys, time, htctune
job = htctune.start(htctune.MapSettings)

def answer(rows):
    print("Batch of", len(rows), flush=True)
    {body}

job.map(answer, {options})
"""
ROWS = corpus(100)
LENGTHS = 'return [{"length": len(row["text"])} for row in rows]'
EXPECTED = [row | {"length": len(row["text"])} for row in ROWS]


def write_script(path, body=LENGTHS, options="batch_size=8"):
    path.write_text(SCRIPT.format(body=body.replace("\n", "\n    "), options=options))
    return path


def job_for(folder, body=LENGTHS, options="batch_size=8", source=None, form="jsonl"):
    source = source or write_csv(folder / "rows.csv", ROWS)
    script = write_script(folder / "script.py", body, options)
    return Job(folder / "job", f"--input_file '{source}' --output_format {form}", script=script)


def batches(process):
    return [int(line.split()[-1]) for line in process.output.splitlines() if line.startswith("Batch of")]


def _in_small_windows(*_):
    sys.modules["htctune.predict.loop"].WINDOW_ROWS = 20


SMALL = At("htctune.predict.loop:PredictionLoop.predicted", 1, _in_small_windows)


@pytest.mark.parametrize("form", ["jsonl", "parquet"])
@pytest.mark.parametrize("options", ["batch_size=8", "batch_size=8, sort_by=lambda row: len(row['text'])"])
def test_each_row_is_answered_once_through_evictions(tmp_path, options, form):
    job = job_for(tmp_path, options=options, form=form)
    starts = [job.start("", SMALL, At(BATCH, calls)).wait(143) for calls in (2, 1, 5)] + [job.finish("", SMALL)]
    assert [size for start in starts for size in batches(start)] == [8] * 12 + [4]
    assert predictions(starts[-1].results) == EXPECTED and not batches(job.finish())


def test_a_kill_costs_only_the_rows_since_the_clock_saved(tmp_path):
    job = job_for(tmp_path, f"job.checkpoints.publisher.wait()\n{LENGTHS}")
    job.start("--checkpoint_minutes 0", At(BATCH, 6, signal.SIGKILL)).wait(-9)
    last = job.finish()
    assert predictions(last.results) == EXPECTED and 32 <= last.record["starts"][-1]["from_step"] <= 40


def test_a_batch_that_would_outlast_the_grace_period_is_cut_short(tmp_path):
    body = "sys.modules['htctune.api.mapping'].SECONDS_FOR_LAST_BATCH = 0.1\n"
    job = job_for(tmp_path, f"{body}if job.step and not job.resume_from: time.sleep(1000)\n{LENGTHS}")
    job.start("", At(BATCH, 2)).wait(143)
    last = job.finish()
    assert predictions(last.results) == EXPECTED and last.record["starts"][-1]["from_step"] == 8


def test_other_input_flags_or_named_files_are_refused(tmp_path):
    (prompt := tmp_path / "prompt.txt").write_text("one")
    job = job_for(tmp_path, f"open('{tmp_path}/trace.txt', 'a').write('x')\n{LENGTHS}")
    time.sleep(0.1)
    flags = f"--prompt {prompt} --trace {tmp_path}/trace.txt --scale 2"
    job.start(flags, At(BATCH, 2)).wait(143)
    job.start(flags, At(BATCH, 2)).wait(143)
    assert "--scale 3" in job.start(f"{flags[:-1]}3").wait(2).output
    prompt.write_text("two")
    time.sleep(0.1)  # what is newer than a start counts as its own work
    assert "prompt.txt has changed" in job.start(flags).wait(2).output
    prompt.write_text("one")
    write_csv(tmp_path / "rows.csv", ROWS[::-1])
    assert "input: was content" in job.start(flags).wait(2).output
    write_csv(tmp_path / "rows.csv", ROWS)
    assert predictions(job.finish(f"--scale=2 {flags.removesuffix(' --scale 2')}").results) == EXPECTED
    write_script(job.script, "return [{'length': 0} for row in rows]")
    assert "script.py has changed" in job.start(flags).wait(2).output


def test_a_failing_row_is_named_and_a_mended_script_goes_on(tmp_path):
    job = job_for(tmp_path, f"[1 / (row['id'] != '00043') for row in rows]\n{LENGTHS}")
    output = job.start("", SMALL).wait(2).output
    assert "rows.csv, line 45: ZeroDivisionError" in output and 'script.py", line 7' in output
    write_script(job.script, options="batch_size=3")
    last = job.finish("", SMALL)
    assert predictions(last.results) == EXPECTED and sum(batches(last)) == 60


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return [{}] * (len(rows) - 1)", "gave 7 answer(s) for the batch of 8 row(s) that begins with"),
        ("return {'a': rows}", "must return a list of dictionaries, but gave dict"),
        ("return [1 for row in rows]", "line 2: the answer must be such as"),
        ("return [{'a' if row['id'] < '00009' else 'b': 1} for row in rows]", "line 11: the answer has the keys ['b']"),
        ("return [{'a': object()} for row in rows]", "line 2: the answer holds a value of the type object"),
        ("return [{'a': chr(0xD800)} for row in rows]", "half of a character"),
        ("assert len(rows) == 1", "failed on the batch of 8 row(s)"),
        ("rows.reverse(); return rows", "changed the order of its rows"),
        ("sys.exit(0)", "line 2: SystemExit"),
        ("raise RuntimeError('CUDA error: out of memory')", "line 2: The GPU ran out of memory"),
    ],
    ids=range(10),
)
def test_a_wrong_answer_is_a_clear_error(tmp_path, body, message):
    failed = job_for(tmp_path, body).start().wait(2)
    assert message in failed.output and not (failed.results / "predictions").exists()


def test_the_keys_must_stay_after_an_eviction_too(tmp_path):
    job = job_for(tmp_path, "return [{str(bool(job.resume_from)): 1} for row in rows]")
    job.start("", At(BATCH, 2)).wait(143)
    assert "the earlier ones have ['False']" in job.start().wait(2).output


def test_a_full_gpu_halves_the_batch_and_a_broken_one_keeps_the_work(tmp_path):
    body = "import torch\nif len(rows) > 2: raise torch.OutOfMemoryError()\n"
    body += "if job.step == 10 and not job.resume_from: raise RuntimeError('CUDA error: unknown error')\n"
    job = job_for(tmp_path, body + LENGTHS)
    assert batches(job.start().wait(75)) == [8, 4, *[2] * 6]
    last = job.finish()
    assert predictions(last.results) == EXPECTED and last.record["starts"][-1]["from_step"] == 10


def test_vectors_have_a_fixed_size_in_parquet_and_keep_every_digit(tmp_path):
    body = "import numpy, torch\nreturn [{'a': torch.full((3,), 0.1), "
    body += "'b': [0.1, 1], 'c': numpy.ones(len(row['text']) + 1), "
    body += "'d': numpy.int64(1), 'e': [1, 2], 'f': [0.5] if row['text'] else None} for row in rows]"
    job = job_for(tmp_path, body, form="parquet")
    job.start("", SMALL, At(BATCH, 4)).wait(143)
    table = pq.read_table(job.finish("--keep_columns id").results / "predictions")
    single, double = pa.float32(), pa.float64()
    kinds = [pa.list_(single, 3), pa.list_(double, 2), pa.list_(single), pa.int64(), pa.list_(pa.int64())]
    assert table.schema.types == [pa.string(), *kinds, pa.list_(single, 1)]
    assert {tuple(cell) for cell in table["b"].to_pylist()} == {(0.1, 1.0)}
    first = predictions(job.finish("--output_format csv").results)[0]
    assert json.loads(first["a"]) == table["a"][0].as_py() == [pytest.approx(0.1)] * 3


SEEN = "seen = [repr(row) for row in rows]\n[row.clear() for row in rows]\nreturn [{'seen': each} for each in seen]"
TWO_ROWS = [{"id": "1", "text": "a, b"}, {"id": "2", "text": "é"}]


@pytest.mark.parametrize(
    ("name", "content", "flags"),
    [
        ("a.csv", '\ufeffid,text\r\n1,"a, b"\r\n\r\n2,é\r\n', ""),
        ("a.csv", "sep=;\nid;text\n1;a, b\n2;é\n", ""),
        ("a.csv", 'My title,\n,\nid,text\n1,"a, b"\n2,é\n', ""),
        ("a.csv", "Survey of 2024\n\nid;text\n1;a, b\n2;é\n", ""),
        ("a.csv", 'Exported,2024-01-01\nid,text\n1,"a, b"\n2,é\n', "--keep_columns id,text"),
        ("a.tsv", "id\ttext\n1\ta, b\n2\té\n", ""),
        ("a.txt", "id\ttext\n1\ta, b\n2\té\n", ""),
        ("a.dat", "1|a, b\n2|é\n", "--columns id text"),
        ("a.csv", 'id,text\n1,"a, b"\n2,é\n'.encode("cp1252"), "--encoding cp1252"),
        ("a.json", json.dumps(TWO_ROWS), ""),
    ],
    ids=range(10),
)
def test_a_table_is_read_as_people_save_it(tmp_path, name, content, flags):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    found = predictions(job_for(tmp_path, SEEN, source=tmp_path / name).finish(flags).results)
    assert found == [row | {"seen": repr(row)} for row in TWO_ROWS]


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ("3,c\n4,d\n", "cannot tell whether the header is '3', 'c'"),
        ("Title,,\nBy Ann,today,\nid,text,x\n1,a,b\n2,c,d\n", "cannot tell whether the header is 'By Ann'"),
        ("id,body\n3,c\n", "has other columns than the files before it"),
        ("Text, ID\ncc, 3\n", None),
    ],
)
def test_tables_need_one_clear_header(tmp_path, second, message):
    (tmp_path / "1.csv").write_text("id,TEXT\n1,a\n")
    (tmp_path / "2.csv").write_text(second)
    process = job_for(tmp_path, source=tmp_path / "?.csv").start().wait(2 if message else 0)
    if message:
        assert message in process.output
    else:
        assert predictions(process.results)[1] == {"id": "3", "TEXT": "cc", "length": 2}


def test_numbers_dates_and_lines_reach_the_function(tmp_path):
    def seen(path):
        (folder := tmp_path / path.suffix[1:]).mkdir()
        return [row["seen"] for row in predictions(job_for(folder, SEEN, source=path).finish().results)]

    assert seen(write_jsonl(tmp_path / "a.jsonl", [{"n": 1.5}, {"m": [2]}])) == [
        "{'n': 1.5, 'm': None}",
        "{'n': None, 'm': [2]}",
    ]
    book = openpyxl.Workbook()
    for cells in (["A title"], ["n", "day"], [3, datetime.date(2020, 1, 2)]):
        book.active.append(cells)
    book.save(tmp_path / "a.xlsx")
    assert seen(tmp_path / "a.xlsx") == ["{'n': 3, 'day': '2020-01-02 00:00:00'}"]
    book.create_sheet("Read me", 0).append(["About this file"])
    book.save(tmp_path / "a.xlsx")
    job = job_for(tmp_path, SEEN, source=tmp_path / "a.xlsx")
    assert "several sheets" in job.start().wait(2).output
    assert predictions(job.finish("--keep_columns n").results)[0]["n"] == 3
    (tmp_path / "a.txt").write_text("one; two\n\n")
    assert seen(tmp_path / "a.txt")[0] == repr({"file": f"{tmp_path}/a.txt", "line": 1, "text": "one; two"})
    (tmp_path / "a.csv").write_text("text\none; two\n")
    assert seen(tmp_path / "a.csv") == ["{'text': 'one; two'}"]


def test_files_are_rows_and_a_table_among_them_is_refused(tmp_path):
    for name, content in {"b/1.wav": "x", "a.txt": "a\nb", ".DS_Store": ""}.items():
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "in" / name).write_text(content)
    body = "return [{'size': os.path.getsize(row['file']), 'read': row.get('text')} for row in rows]"
    job = job_for(tmp_path, body, source=tmp_path / "in")
    expected = [{"file": "a.txt", "size": 3, "read": "a\nb"}, {"file": "b/1.wav", "size": 1, "read": None}]
    assert predictions(job.finish().results) == expected
    (tmp_path / "in/c.csv").write_text("id\n1\n2\n")
    assert "give --whole_files" in job.start("--start_over").wait(2).output
    assert len(predictions(job.finish("--start_over --whole_files").results)) == 3


def test_it_needs_no_library_but_two(tmp_path):
    job = job_for(tmp_path)
    (packages := tmp_path / "packages").mkdir()
    for name in ("xxhash", "dotenv"):
        (packages / name).symlink_to(__import__(name).__path__[0])

    def run(*flags):
        command = [sys.executable, "-S", job.script, "run", "--input_file", "rows.csv", *flags]
        return subprocess.run(command, cwd=tmp_path, env={"PYTHONPATH": f"{KIT}:{packages}"}, capture_output=True)

    assert b"needs the package pyarrow" in run("--output_format", "parquet").stderr
    assert b"--whole_files" in run("--help").stdout
    done = run("--output_format", "jsonl")
    assert done.returncode == 0 and predictions(tmp_path / "results/run") == EXPECTED, done.stderr
