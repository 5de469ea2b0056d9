"""Tables and labels are read as their maker meant them, and the held-out rows are new to the model."""

import csv
import random
from collections import Counter

import datasets
import pytest

from htctune.errors import UserError
from htctune.storage.migrations import rules_of_begun_run
from tests.cli.test_command import htctune
from tests.harness import Job
from tests.tiny import CASES


@pytest.fixture
def case(load, bert):
    return lambda name, flags="", **options: load(bert, flags=f"--train_file {CASES / name} {flags}", **options)


def rows_with(labels):
    return [{"text": f"text {number}", "label": label} for number, label in enumerate(labels)]


@pytest.mark.parametrize(
    ("name", "message", "advice", "rows"),
    [
        ("no-header.tsv", "That line looks like a row.*--columns", "--columns label,text", 8),
        ("single-quotes.csv", "line 2: found 3 cells.*--quote single", "--quote single", 4),
        ("bare-quotes.tsv", "line 2: a quote here joins 4 lines.*--quote none", "--quote none", 7),
    ],
)
def test_following_the_advice_reads_every_row(case, name, message, advice, rows):
    with pytest.raises(UserError, match=message):
        case(name)
    data, tokenizer = case(name, f"{advice} --validation_share 0")
    assert (len(data.train), len(data.labels)) == (rows, 2)
    assert "'" not in tokenizer.decode(data.train[0]["input_ids"])


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("no-header.tsv", "--label_column positive --text_column 'the soup was great'", "header looks like a row"),
        ("no-header.tsv", "--columns label,text,id", "names 3 column"),
        ("spare-comma.csv", "", "line 3: found 4 cells where the header has 3"),
        ("multi-label.tsv", "", "line 4: the label '0,1' is made of other labels.*multi_label"),
    ],
)
def test_what_would_be_misread_is_refused(case, name, flags, message):
    with pytest.raises(UserError, match=message):
        case(name, flags)


@pytest.mark.parametrize(
    ("name", "labels"), [("label-spelling.csv", ["0", "1"]), ("label-list.jsonl", ["negative", "positive"])]
)
def test_the_cases_have_two_classes(case, name, labels):
    assert case(name)[0].labels == labels


@pytest.mark.parametrize(
    "spellings",
    [("Very good", "very  GOOD"), ("é", "e\u0301"), ("a", "a\u200b"), ("2", "+2.00"), ("a", "['a']"), ("a", "\uff41")],
)
def test_spellings_of_a_label_are_one_class_and_said(load, bert, spellings):
    data, _ = load(bert, rows_with([*spellings, "z", "z"]))
    assert list(data.train["label"]) == [spellings[0], spellings[0], "z", "z"]
    assert f"line 2: the label {spellings[1]!r} is read as {spellings[0]!r}" in data.summary["remarks"][0]


@pytest.mark.parametrize("labels", [("01", "1"), ("1.1", "1.10"), ("A", "A-"), ("+", "-")])
def test_labels_that_may_be_codes_stay_apart(load, bert, labels):
    data, _ = load(bert, rows_with(labels * 2))
    assert len(data.labels) == 2 and not data.summary["remarks"]


@pytest.mark.parametrize(
    ("labels", "task"),
    [
        ([round(1 + number / 10, 1) for number in range(30)], "regression"),
        ([f"3,{number}" for number in range(30)], "regression"),
        ([number / 7 for number in range(10_001)], "regression"),
        ([["a"], ["a", "b"]], "multi_label"),
        (["a", "b", "a; b"], "multi_label"),
        (["['a']", "['b', 'c']"], "multi_label"),
        (["('a', 'b')", "('b', 'c')"], "multi_label"),
        (["{a,b}", "{b,c}"], "multi_label"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_labels_of_another_task_get_its_name(load, bert, labels, task):
    with pytest.raises(UserError, match=rf"rows.jsonl, line \d.*--task {task}"):
        load(bert, rows_with(labels))


def test_a_label_that_its_annotator_rejected_is_refused(load, bert):
    rows = [row | {"answer": answer} for row, answer in zip(rows_with("ab"), ("accept", "reject"), strict=True)]
    with pytest.raises(UserError, match=r"line 2.*was not accepted"):
        load(bert, rows)
    assert load(bert, rows, "--label_column answer")[0].labels == ["accept", "reject"]


@pytest.mark.parametrize("labels", [["Law", "Law, Crime and Family"], ["[0, 18]", "(18, 65]"], ["[0, 18)", "[18, 65)"]])
def test_a_class_may_have_a_comma_in_its_name(load, bert, labels):
    assert len(load(bert, rows_with(labels * 2))[0].labels) == 2


def test_lines_that_quotes_join_are_refused(load, bert, tmp_path):
    (tmp_path / "a.csv").write_text('text, label, source\ngood, pos, shop\nbad, neg, "\nnice, pos, "\n')
    with pytest.raises(UserError, match="line 3: a quote here joins 2 lines"):
        load(bert, flags=f"--train_file {tmp_path}/a.csv --validation_share 0")


def test_a_declared_class_may_have_outer_spaces(load, bert, tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    features = datasets.Features(
        text=datasets.Value("string"), label=datasets.ClassLabel(names=[" b", "a "]), id=datasets.Value("int8")
    )
    datasets.Dataset.from_dict({"text": ["x", "y"], "label": [0, 1], "id": [1, 2]}, features).to_parquet(
        tmp_path / "set/train.parquet"
    )
    data, _ = load(bert, flags=f"--dataset_name {tmp_path}/set --validation_share 0")
    assert data.labels == list(data.train["label"]) == ["b", "a"] and data.summary["unused"] == ["id"]


def test_what_is_unused_is_named_in_check_the_log_and_the_record(kit, tmp_path):
    lines = ["My survey", "id,text,label,context,", *(f"{n},text {n},{'ab'[n % 2]}\x1b[2J,more,x" for n in range(8))]
    (kit / "data/a.csv").write_text("\n".join(lines))
    flags = f"--model_name_or_path {kit}/data/model --train_file {kit}/data/a.csv --max_steps 1"
    process = Job(tmp_path / "job", flags).finish()
    assert process.record["data"]["unused"] == ["id", "context", "column 5"]
    assert len(process.record["data"]["remarks"]) == 1
    for output in (process.output, htctune(kit, "check", "image=run.sh", *flags.replace(f"{kit}/", "").split())):
        output = " ".join(output.split())
        assert "Not used: 'id', 'context', 'column 5'." in output and "\x1b" not in output
        assert "1 line(s) above the header" in output


# The split


def texts(rows):
    return {tuple(row["input_ids"]) for row in rows}


@pytest.mark.parametrize("seed", range(12))
def test_copies_stay_together_and_each_class_is_trained(case, seed):
    data, _ = case("duplicates.csv", f"--data_seed {seed}")
    assert not texts(data.train) & texts(data.validation) and 8 <= len(data.validation) <= 12
    data, _ = case("rare-class.csv", f"--data_seed {seed} --validation_share 0.6")
    assert len(set(data.train["label"])) == 3 and len(data.validation) == 24


@pytest.mark.parametrize("seed", range(20))
def test_any_split_is_whole_and_honest(load, bert, seed):
    draw = random.Random(seed)
    rows = [
        {"text": f"t{draw.randrange(2 + 3 * seed)}", "label": "abcde"[n % 2 or draw.randrange(5)]} for n in range(60)
    ]
    data, _ = load(bert, rows, f"--validation_share {draw.choice([0.05, 0.3, 0.9])}")
    held_out = list(data.validation or [])
    assert Counter(row["label"] for row in [*data.train, *held_out]) == Counter(row["label"] for row in rows)
    assert set(data.train["label"]) == set(data.labels) and not texts(data.train) & texts(held_out)
    assert held_out or "There are no validation rows" in data.summary["remarks"][-1]


def test_answers_to_one_question_stay_together_unless_all_have_it(load, decoder):
    def questions(count):
        rows = [{"prompt": f"q{n % count}", "completion": f"a{n}"} for n in range(60)]
        data, _ = load(decoder, rows, "--task causal --validation_share 0.1")
        assert len(data.validation) == 6
        return [
            {tuple(row["input_ids"][: row["trained"].index(True)]) for row in part}
            for part in (data.train, data.validation)
        ]

    assert not set.intersection(*questions(20)) and set.intersection(*questions(1))


def test_the_rows_of_a_growing_conversation_stay_together(load, decoder):
    turns = [[[f"q{chat} {turn}", f"a{chat} {turn}"] for turn in range(3)] for chat in range(20)]
    rows = [{"history": chat[:n], "prompt": chat[n][0], "completion": chat[n][1]} for chat in turns for n in range(3)]
    data, tokenizer = load(decoder, rows, "--task causal --validation_share 0.1")
    trained = "".join(tokenizer.decode(row["input_ids"]) for row in data.train)
    assert len(data.validation) == 6 and not any(
        tokenizer.decode(row["input_ids"]) in trained for row in data.validation
    )


def test_overlap_with_a_validation_file_is_left_out(case, tmp_path):
    with (tmp_path / "test.csv").open("w") as file:
        csv.writer(file).writerows([("text", "label"), ("The soup was  great ", "Positive"), ("new", "negative")])
    summary = case("reviews.csv", f"--validation_file {tmp_path}/test.csv")[0].summary
    assert summary["left_out"] == 1 and "1 validation row(s) are left out" in summary["remarks"][-1]


def test_a_run_of_an_earlier_release_keeps_its_rows_labels_and_split(case):
    data, _ = case("duplicates.csv", rules=rules_of_begun_run(1, {}))
    assert len(data.validation) == 12 and texts(data.train) & texts(data.validation)
    assert len(case("label-spelling.csv", rules=rules_of_begun_run(1, {}))[0].labels) == 4
    assert case("bare-quotes.tsv", rules=rules_of_begun_run(1, {}))[0].summary["train"]["rows"] == 4
    with pytest.raises(UserError, match="run began on 39 rows"):
        case("reviews.csv", rules=rules_of_begun_run(1, {"train": {"rows": 39}}))
