"""What other programs export is read, and so is a folder of documents."""

import bz2
import gzip
import lzma
import shutil
import zipfile

import pandas as pd
import pyarrow as pa
import pytest

from htctune.data.formats.files import read_file
from htctune.data.rows import ReadOptions
from htctune.errors import UserError
from htctune.storage.archive import fingerprint
from htctune.storage.migrations import rules_of_begun_run
from tests.cli.test_command import htctune
from tests.harness import KIT, Job
from tests.lives import Queue
from tests.predict.rows import ROWS, predictions, read_table
from tests.tiny import CASES

LAYOUTS = [{"text": "text", "label": "label"}]
TABLE, CELLS = b"text,label\nlate,bad\nkind,good\n", [("late", "bad"), ("kind", "good")]


def cells(path, layouts=LAYOUTS, **options):
    return [tuple(map(row.text, row.cells)) for row in read_file(path, layouts, ReadOptions(**options))]


@pytest.mark.parametrize(
    ("ending", "compress"),
    [
        ("gz", gzip.compress),
        ("bz2", bz2.compress),
        ("XZ", lzma.compress),
        ("zst", lambda x: pa.compress(x, "zstd", True)),
    ],
)
def test_a_compressed_table_is_read_unless_it_is_cut_short(tmp_path, ending, compress):
    (path := tmp_path / f"a.csv.{ending}").write_bytes(compress(TABLE))
    assert cells(path) == CELLS
    for damaged in (compress(TABLE)[:-6], TABLE):
        path.write_bytes(damaged)
        with pytest.raises(UserError, match="Is it whole"):
            cells(path)


def test_a_zip_with_one_file_is_read(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "Archive.zip", "w") as archive:
        archive.writestr("data/a.csv", TABLE), archive.writestr("__MACOSX/data/._a.csv", b"\0")
    assert cells(path) == CELLS
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("data/b.csv", TABLE)
    with pytest.raises(UserError, match="holds 2 files"):
        cells(path)


def test_stata_gives_its_value_labels_and_its_missing_values(tmp_path):
    table = pd.DataFrame({"id": [1.0, None] * 750, "text": ["café", "x" * 3000] * 750, "label": [1, 2, None] * 500})
    table.to_stata(
        path := tmp_path / "a.dta", write_index=False, version=118, value_labels={"label": {1: "bad", 2: "ok"}}
    )
    rows = list(read_file(path, LAYOUTS, ReadOptions()))
    assert [row.text("label") for row in rows] == ["bad", "ok", ""] * 500
    assert rows[1200].record == {"id": 1, "text": "café", "label": "bad"} and rows[1200].place.endswith("row 1201")
    assert rows[1].record["id"] is None


def test_the_extra_headers_of_qualtrics_are_no_rows(load, bert, tmp_path):
    flags = f"--train_file {CASES}/survey-three-headers.csv --text_column Q2 --label_column Q1 --validation_share 0"
    data, _ = load(bert, flags=flags)
    assert (len(data.train), data.labels, data.summary["remarks"]) == (12, ["bad", "good"], [])
    assert len(load(bert, flags=flags, rules=rules_of_begun_run(2, {}))[0].train) == 14
    pd.read_csv(CASES / "survey-three-headers.csv").drop(1).to_excel(tmp_path / "a.xlsx", index=False)
    for path in (CASES / "survey-three-headers.csv", tmp_path / "a.xlsx"):
        assert len(cells(path, [{"text": "Q2"}], whole=True)) == 12


def test_the_row_names_of_r_shift_no_column():
    assert cells(CASES / "r-write-table.tsv")[0] == ("The bus was late", "bad")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", '"text" "label"\n"1" "say \\"hi\\", now" "a"\n"2" "two\nlines" "b"\n'),
        ("a.tsv", '"text"\t"label"\n"r1"\t"say \\"hi\\", now"\t"a"\n"r2"\t"two\nlines"\t"b"\n'),
        ("a.csv", '"text","label"\n"say \\"hi\\", now","a"\n"two\nlines","b"\n'),
        ("a.txt", 'text\tlabel\r\n"say ""hi"", now"\ta\r\n"two\nlines"\tb\r\n'),
    ],
)
def test_write_table_and_excels_text_give_the_same_rows_in_silence(tmp_path, name, content):
    (path := tmp_path / name).write_text(content, newline="")
    assert cells(path) == [('say "hi", now', "a"), ("two\nlines", "b")]
    assert cells(path, [{"text": "text"}], whole=True) == [('say "hi", now',), ("two\nlines",)]
    assert not any(row.remarks for row in read_file(path, LAYOUTS, ReadOptions()))


def test_a_separator_in_every_text_is_not_taken_for_row_names(tmp_path):
    (path := tmp_path / "a.csv").write_text("text,label\nwell, no,bad\nyes, good,good\n")
    with pytest.raises(UserError, match="found 3 cells"):
        cells(path)


def write_folder(folder, rows):
    for number, row in enumerate(rows):
        (folder / row["label"]).mkdir(parents=True, exist_ok=True)
        (folder / row["label"] / f"{number:03}.txt").write_text(row["text"])
    (folder / ".DS_Store").write_bytes(b"\xff\0")
    return folder


def test_moving_a_document_to_another_class_changes_the_data(tmp_path):
    folder = write_folder(tmp_path / "a", [{"text": "x", "label": "a"}, {"text": "y", "label": "b"}])
    before = fingerprint([folder])
    assert fingerprint([shutil.copytree(folder, tmp_path / "copy")]) == before
    (folder / "b/001.txt").rename(folder / "a/001.txt")
    assert fingerprint([folder]) != before


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("a/1.csv", r"give a pattern: '.*/\*.csv'"),
        ("a/1.pdf", "pdftotext"),
        ("train/a/1.txt", "train, which is no class"),
    ],
)
def test_a_folder_of_other_things_is_refused(tmp_path, name, message):
    (tmp_path / name).parent.mkdir(parents=True)
    (tmp_path / name).write_bytes(TABLE)
    with pytest.raises(UserError, match=message):
        cells(tmp_path)


def test_folders_are_trained_on_from_a_pack_and_tested_on(kit):
    write_folder(kit / "docs", ROWS["classification"][:40]), write_folder(kit / "held", ROWS["classification"][40:52])
    flags = "--model_name_or_path data/model --train_file docs --test_file held --max_steps 2"
    htctune(kit, "pack", *flags.split())
    shutil.rmtree(kit / "docs"), shutil.rmtree(kit / "held")
    process = Job(kit / "job", flags).finish(
        prepare=lambda sandbox: shutil.move(next(kit.glob("htctune-pack-*")), sandbox)
    )
    assert process.record["data"]["label_counts"] == dict.fromkeys(["account", "hardware", "queue", "storage"], 10)
    rows = read_table(process.results / "test_predictions.csv")
    assert process.record["test"]["scored"] == 12 and all(row["file"].startswith(f"{row['label']}/") for row in rows)


def test_each_prediction_names_its_source_and_says_if_it_was_truncated(tmp_path, bert):
    trained = Job(tmp_path / "train", f"--model_name_or_path {bert} --max_steps 1 --max_length 22").finish()

    def predicted(name, pattern):
        flags = f"--model_name_or_path {trained.results}/model --input_file {pattern}"
        process = Job(tmp_path / name, flags, script=KIT / "predict.py").finish()
        assert "not scored" not in process.output
        return predictions(process.results)

    letters = shutil.copytree(CASES / "letters", tmp_path / "letters/1999").parent
    rows = predicted("folder", letters)
    assert list(rows[0]) == ["file", "prediction", "score", "truncated"]
    assert [(row["file"], row["truncated"]) for row in rows] == [("1999/a.txt", "true"), ("1999/b.txt", "false")]
    sources = [(row["file"][-5:], row["line"]) for row in predicted("lines", f"{letters}/*/*.txt")]
    assert sources == [("a.txt", "1"), ("a.txt", "2"), ("a.txt", "3"), ("b.txt", "1")]


def test_a_folder_in_shards_keeps_its_files_names(tmp_path, bert):
    queue = Queue(tmp_path, bert)
    queue.htctune("submit m pool=local image=run.sh --no-check --model_name_or_path data/model --max_steps 1")
    queue.drain()
    folder = write_folder(
        queue.home / "corpus", [row | {"text": row["text"] + "!"} for row in ROWS["classification"][:9]]
    )
    queue.htctune("predict m corpus --jobs 2 run=p pool=local image=run.sh --no-check")
    queue.drain()
    assert "test_accuracy" in queue.htctune("status")
    names = sorted(path.relative_to(folder).as_posix() for path in folder.glob("*/*"))
    assert [row["file"] for row in predictions(queue.home / "results/p")] == names


def test_row_names_that_have_slipped_under_the_header_are_refused(load, bert, tmp_path):
    pd.read_csv(CASES / "r-write-table.tsv", sep="\t", names=range(3)).to_excel(
        tmp_path / "a.xlsx", header=False, index=False
    )
    with pytest.raises(UserError, match="every text in the train data is a number"):
        load(bert, flags=f"--train_file {tmp_path}/a.xlsx")


def test_a_text_that_r_lacks_is_empty_and_a_quoted_na_is_a_text(tmp_path):
    (path := tmp_path / "a.csv").write_text('"","text","label"\n"1",NA,"a"\n"2","NA","b"\n"3","x",NA\n')
    assert cells(path) == [("", "a"), ("NA", "b"), ("x", "NA")]
    assert cells(path, [{"text": "text"}], whole=True) == [("",), ("NA",), ("x",)]


def test_a_labelled_code_of_stata_is_refused_as_a_missing_value(load, bert, tmp_path):
    table = pd.DataFrame({"text": list("abcd") * 300, "label": [1, -2, 1, -99] * 300})
    table.to_stata(tmp_path / "a.dta", value_labels={"label": {1: "Yes", -2: "No", -99: "Refused"}})
    with pytest.raises(UserError, match="give --missing_values -99"):
        load(bert, flags=f"--train_file {tmp_path}/a.dta")
    assert load(bert, flags=f"--train_file {tmp_path}/a.dta --missing_values -99")[0].labels == ["No", "Yes"]
