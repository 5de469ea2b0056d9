"""A label is a label only if the user meant it. What can be read in two ways is refused, with the flag for each."""

import re

import pytest

from htctune.data.labels.missing import Numbers
from htctune.errors import UserError
from htctune.storage.migrations import rules_of_begun_run
from tests.cli.test_command import htctune
from tests.data.test_labels import rows_with
from tests.harness import KIT, Job
from tests.predict.rows import predictions, write_csv
from tests.tiny import CASES


@pytest.mark.parametrize(
    "mark", ["NA", "N/A", "n/a", "#N/A", "#DIV/0!", "<NA>", "nan", "NULL", ".", ".a", "-99", "999"]
)
def test_a_mark_for_a_missing_value_is_refused_and_both_flags_work(load, bert, mark):
    rows = rows_with(["good", "bad", mark] * 2)
    with pytest.raises(UserError, match=rf"line 3: '{re.escape(mark)}' is how a missing value") as refusal:
        load(bert, rows)
    dropping, keeping = re.findall(r"--missing_values \S+(?=\.(?: |$))", str(refusal.value))
    data, _ = load(bert, rows, dropping)
    assert data.labels == ["bad", "good"] and data.summary["train"]["dropped_empty"] == 2
    assert mark in load(bert, rows, keeping)[0].labels


def test_the_na_of_r_is_no_class_except_in_a_run_that_began_with_it(load, bert):
    flags = f"--train_file {CASES}/r-write-csv.csv"
    with pytest.raises(UserError, match="give --missing_values NA"):
        load(bert, flags=flags)
    assert load(bert, flags=f"{flags} --missing_values NA")[0].labels == ["bad", "good"]
    assert load(bert, flags=flags, rules=rules_of_begun_run(2, {}))[0].labels == ["NA", "bad", "good"]


def test_naming_one_mark_does_not_let_another_through(load, bert):
    rows = rows_with(["1", "2", "3", "NA", "-99.0"] * 2)
    with pytest.raises(UserError, match=r"--missing_values NA,-99\. .* --missing_values NA,\.$"):
        load(bert, rows, "--missing_values NA")
    assert load(bert, rows, "--missing_values NA,-99")[0].labels == ["1", "2", "3"]
    assert len(load(bert, rows, "--missing_values NA,")[0].labels) == 4


@pytest.mark.parametrize(
    "labels",
    [["None", "Some", "Much"], [-1, 0, 1], [-1, 1], range(1, 10), [7, 8, 9], [1, 3, 5, 7, 9], [*range(1, 22), 99]],
    ids=str,
)
def test_ordinary_labels_pass_in_silence(load, bert, labels):
    data, _ = load(bert, rows_with([*labels] * 2))
    assert len(data.labels) == len(labels) and not data.summary["remarks"]


@pytest.mark.parametrize(
    ("numbers", "codes"),
    [
        ([1, 2, 3, 4, 5, 9], ["9"]),
        ([1, 2, 3, 4, 5, 7, 8, 9], ["7", "8", "9"]),
        ([0, 1, 2, -1], ["-1"]),
        ([*range(18, 90), -9, 999], ["-9", "999"]),
        ([-30.5, 12.25, 40, -999.9], ["-999.9"]),
        ([*range(101)], []),
        ([-1, -0.5, 0.25, 1], []),
        ([1, 3, 10, 250, 1_000_000], []),
        ([number / 1000 for number in range(30_000)] + [-99], ["-99"]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_code_is_one_that_lies_apart(numbers, codes):
    found = Numbers()
    for number in numbers:
        found.see(float(number), "")
    assert list(found.stray_codes()) == codes and len(found) <= 10_000
    assert (min(found), max(found)) == (min(numbers), max(numbers))


def test_check_finds_a_code_beyond_the_rows_that_it_tokenizes(kit):
    rows = [{"text": f"t{number}", "label": number % 5 + 1} for number in range(3000)]
    write_csv(kit / "data/a.csv", [*rows, {"text": "last", "label": -99}])
    words = "check image=run.sh --task regression --model_name_or_path data/model --train_file data/a.csv".split()
    assert "line 3002: '-99' is how a missing value" in " ".join(htctune(kit, *words, code=2).split())
    assert "The numbers range from 1 to 5." in htctune(kit, *words, "--missing_values", "-99")


@pytest.mark.parametrize("joint", ["#", "/", " + ", " and ", " ", "_", "::"])
@pytest.mark.parametrize("task", ["classification", "multi_label"])
def test_labels_made_of_labels_are_refused_and_both_flags_work(load, bert, task, joint):
    rows = rows_with(["late", "dear", f"late{joint}dear"] * 2)
    with pytest.raises(UserError, match=r"line 3: .* is made of other labels") as refusal:
        load(bert, rows, f"--task {task}")
    several = re.search(r"give (--task.*)\. If it is one", str(refusal.value))[1]
    assert load(bert, rows, several)[0].train[2]["classes"] == ["dear", "late"]
    assert len(load(bert, rows, f"--task {task} --label_separator ''")[0].labels) == 3


def test_the_hashes_of_doccano_part_three_labels(load, bert):
    flags = f"--task multi_label --train_file {CASES}/labels-hash.csv"
    with pytest.raises(UserError, match="--label_separator '#'"):
        load(bert, flags=flags)
    assert load(bert, flags=f"{flags} --label_separator '#'")[0].labels == ["delay", "dirt", "price"]


def test_a_missing_value_drops_a_row_of_several_labels_and_an_empty_cell_does_not(load, bert):
    data, _ = load(bert, rows_with(["a;b", "a", "", "NA", "a;NA", ["NA"]]), "--task multi_label --missing_values NA")
    assert list(data.train["classes"]) == [["a", "b"], ["a"], []]


def test_several_labels_in_long_form_are_refused(load, bert):
    rows = [{"text": text, "label": label} for text, label in ["xa", "ya", "xb", "zb"]]
    with pytest.raises(UserError, match=r"line 3 repeats .*line 1.*Give each text one row"):
        load(bert, rows, "--task multi_label")


@pytest.mark.parametrize(
    ("labels", "message"),
    [(["not_spam", "not spam", "spam"], "look alike"), (range(100, 130), "a number of their own.*--task regression")],
)
def test_other_doubtful_labels_are_refused(load, bert, labels, message):
    with pytest.raises(UserError, match=message):
        load(bert, rows_with(labels))


def test_half_of_a_pair_is_refused_until_a_flag_says_which(load, bert):
    rows = [{"premise": "p", "hypothesis": label, "label": label} for label in "ab"]
    with pytest.raises(UserError, match="give --text_pair_column hypothesis"):
        load(bert, rows, "--text_column premise")
    assert len(load(bert, rows, "--text_column premise --text_pair_column ''")[0].train) == 2


def test_a_row_of_totals_is_refused(load, bert, tmp_path):
    (tmp_path / "a.csv").write_text("text,label\nx,1\ny,2\nTotal,3\n,\n")
    with pytest.raises(UserError, match="line 4: the last row looks like a total"):
        load(bert, flags=f"--task regression --train_file {tmp_path}/a.csv")


def test_check_shows_classes_lengths_and_contradictions(kit):
    rows = [{"text": f"text {number}", "label": label} for label in "ab" for number in range(60)]
    write_csv(kit / "data/a.csv", [*rows, {"text": "other", "label": "b"}])
    output = htctune(kit, *"check image=run.sh --model_name_or_path data/model --train_file data/a.csv".split())
    output = " ".join(output.split())
    assert "b: 61, a: 60" in output and re.search(r"Rows have \d+ to \d+ tokens, and the median is \d", output)
    assert "60 row(s) have the text of an earlier row, but another label (data/a.csv, line 62 repeats" in output


def test_the_model_remembers_its_missing_values_for_the_test_and_a_prediction(tmp_path, bert):
    held = write_csv(tmp_path / "held.csv", rows_with(["good", "NA", "bad"]))
    flags = f"--model_name_or_path {bert} --train_file {CASES}/r-write-csv.csv --missing_values NA --max_steps 1"
    trained = Job(tmp_path / "train", f"{flags} --test_file {held}").finish()
    job = Job(
        tmp_path / "predict",
        f"--model_name_or_path {trained.results}/model --input_file {held}",
        script=KIT / "predict.py",
    )
    predicted = job.finish()
    assert trained.record["test"]["scored"] == predicted.record["test"]["scored"] == 2
    assert [row["prediction"] in ("good", "bad") for row in predictions(predicted.results)] == [True] * 3
