"""Folds cover each row once, and a group stays on one side of any split."""

import json
import random
import sys
from collections import Counter

import numpy as np
import pandas as pd
import pytest

from htctune.data.splits.folds import deal
from htctune.errors import UserError
from tests.cli.test_command import htctune
from tests.harness import Job


def speeches(count=60, speakers=10):
    return [{"text": f"t{n}", "label": "aab"[n % 3], "Speaker": f"s{n % speakers}"} for n in range(count)]


def numbers(part, tokenizer):
    return [int(tokenizer.decode(row["input_ids"], skip_special_tokens=True)[1:]) for row in part]


@pytest.fixture
def split(load, bert, tmp_path):
    def split(rows, flags, kind="jsonl"):
        path, table = tmp_path / f"data.{kind}", pd.DataFrame(rows)
        if kind == "jsonl":
            table.to_json(path, orient="records", lines=True)
        else:
            getattr(table, "to_excel" if kind == "xlsx" else f"to_{kind}")(path, index=False)
        data, tokenizer = load(bert, flags=f"--train_file {path} {flags}")
        return numbers(data.train, tokenizer), numbers(data.validation, tokenizer), data.summary

    return split


@pytest.mark.parametrize("seed", range(20))
def test_single_rows_are_dealt_evenly_by_class_and_in_all(seed):
    draw = np.random.RandomState(seed)
    count, folds = draw.randint(10, 200), draw.randint(2, 10)
    classes = draw.geometric(0.4, count)
    fold_of = deal(np.arange(count), classes, draw.permutation(count), folds)
    assert all(np.ptp(np.bincount(fold_of[classes == each], minlength=folds)) <= 1 for each in set(classes))
    assert np.ptp(np.bincount(fold_of, minlength=folds)) <= 2


def test_folds_cover_each_row_once_whatever_the_seed(split):
    parts = [split(speeches(), f"--folds 4 --fold {fold} --seed {fold}") for fold in (1, 2, 3, 4)]
    assert sorted(number for _, held_out, _ in parts for number in held_out) == list(range(60))
    for train, held_out, _ in parts:
        assert sorted(train + held_out) == list(range(60))
        assert Counter("aab"[number % 3] for number in held_out) == {"a": 10, "b": 5}
    assert split(speeches(), "--folds 4 --fold 1 --data_seed 1")[1] != parts[0][1]


def test_equal_texts_share_a_fold(split):
    train, held_out, _ = split(speeches(30) * 2, "--folds 3 --fold 2")
    assert len(held_out) == 20 and not set(train) & set(held_out)


def test_rare_labels_of_a_list_are_spread(split):
    rows = [{"text": f"t{n}", "label": ["common", "rare"] if n < 3 else ["common"] * (n % 2)} for n in range(60)]
    for fold in (1, 2, 3):
        held_out = split(rows, f"--task multi_label --folds 3 --fold {fold}")[1]
        assert (len(held_out), sum(number < 3 for number in held_out)) == (20, 1)


def test_a_class_that_lies_in_one_fold_is_named(split):
    rows = [*speeches(), {"text": "t60", "label": "rare"}]
    for fold in (1, 2):
        _, held_out, summary = split(rows, f"--folds 2 --fold {fold}")
        assert any("every row of 'rare'" in remark for remark in summary["remarks"]) == (60 in held_out)


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet", "xlsx"])
@pytest.mark.parametrize("flags", ["--validation_share 0.2", "--folds 5 --fold 3"])
def test_a_group_stays_on_one_side(split, kind, flags):
    train, held_out, summary = split(speeches(), f"--group_column speaker {flags}", kind)
    assert len(held_out) == 12 and not {n % 10 for n in train} & {n % 10 for n in held_out}
    assert "Speaker" in summary["columns"] and not summary["unused"]


@pytest.mark.parametrize("seed", range(4))
def test_uneven_groups_are_each_in_one_fold(split, seed):
    draw = random.Random(seed)
    rows = [row | {"Speaker": int(draw.expovariate(0.2))} for row in speeches()]
    parts = [split(rows, f"--group_column speaker --folds 3 --fold {fold}")[1] for fold in (1, 2, 3)]
    assert sorted(number for part in parts for number in part) == list(range(60))
    assert sum(len({rows[n]["Speaker"] for n in part}) for part in parts) == len({row["Speaker"] for row in rows})


def test_ways_of_writing_an_id_are_one_group(split):
    forms = ["{}", "{}.0", "00{}", " {} ", "{}", "{}"]
    rows = [row | {"Speaker": forms[n // 10].format(n % 10)} for n, row in enumerate(speeches())]
    train, held_out, _ = split(rows, "--group_column speaker --folds 5 --fold 1", "csv")
    assert len(held_out) == 12 and not {n % 10 for n in train} & {n % 10 for n in held_out}


def test_an_uneven_fold_and_a_question_on_both_sides_are_said(split, load, decoder, tmp_path):
    rows = [row | {"Speaker": max(n, 39)} for n, row in enumerate(speeches())]
    (remark,) = split(rows, "--group_column speaker --folds 3 --fold 1")[2]["remarks"]
    assert "has 40 rows, and even ones would have 20" in remark
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"prompt": "q", "completion": f"a{n}"}) for n in range(9)))
    assert (
        load(decoder, flags=f"--task causal --train_file {tmp_path}/a.jsonl --folds 3 --fold 1")[0].summary["overlap"]
        == 3
    )


def test_check_says_when_it_cannot_judge_the_folds(kit):
    pd.DataFrame(speeches(3000)).sort_values("Speaker").to_csv(kit / "data/big.csv", index=False)
    flags = "--model_name_or_path data/model --train_file data/big.csv --group_column speaker --folds 10 --fold 1"
    assert "Folds and groups need all rows" in htctune(
        kit, "check", "run", "pool=local", f"python={sys.executable}", *flags.split()
    )


def test_a_text_that_two_groups_share_is_not_scored(split):
    rows = [row | {"text": "t0"} if number < 10 else row for number, row in enumerate(speeches())]
    assert split(rows, "--group_column speaker")[2]["left_out"] == 1


def test_a_passage_that_names_the_group_is_still_read(load, decoder):
    rows = [{"instruction": "Who?", "context": f"Passage {n % 3}", "response": f"a{n}"} for n in range(9)]
    plain, grouped = (load(decoder, rows, f"--task causal {flags}")[0] for flags in ("", "--group_column context"))
    assert list(grouped.train) == list(plain.train)


def test_conll_may_have_the_group_on_each_line(load, bert, tmp_path):
    (tmp_path / "a.conll").write_text("".join(f"d{n % 2} Ada B-PER\nd{n % 2} {n} O\n\n" for n in range(8)))
    flags = "--task token_classification --columns doc,tokens,tags --group_column doc --folds 2 --fold 1"
    data, tokenizer = load(bert, flags=f"--train_file {tmp_path}/a.conll {flags}")
    held_out = [int(tokenizer.decode(row["input_ids"], skip_special_tokens=True)[-1]) for row in data.validation]
    assert held_out in ([0, 2, 4, 6], [1, 3, 5, 7])


def test_groups_that_given_files_share_with_training_are_counted(tmp_path, bert):
    rows = speeches(40)
    for name, part in {
        "train": rows[:8],
        "validation": rows[8:13],
        "test": [*rows[18:22], {"text": "u", "label": "a"}],
    }.items():
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, part)))
    files = " ".join(f"--{name}_file {tmp_path}/{name}.jsonl" for name in ("train", "validation", "test"))
    output = Job(tmp_path, f"--model_name_or_path {bert} {files} --group_column speaker --max_steps 1").finish().output
    assert "3 validation row(s) are of a group that is also trained on" in output
    assert "2 test row(s) are of a group that is also trained on" in output
    assert "1 test row(s) have no 'speaker'" in output


@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        (speeches(), "--folds 3", "folds and fold together"),
        (speeches(), "--fold 1", "folds and fold together"),
        (speeches(), "--folds 3 --fold 4", "counts from 1"),
        (speeches(), "--folds 3 --fold 1 --validation_share 0.2", "one of them is the validation data"),
        (speeches(), "--group_column author", "'author', but found 'text'"),
        (speeches(), "--group_column label", "Is --group_column the right column"),
        (speeches(speakers=2), "--group_column speaker --folds 3 --fold 1", "only 2 groups in 'speaker'"),
        (speeches(3), "--folds 4 --fold 1", "only 3 different rows"),
        ([*speeches(), {"text": "t", "label": "a"}], "--group_column speaker", "line 61, .*the group is empty"),
    ],
)
def test_mistakes(split, rows, flags, message):
    with pytest.raises(UserError, match=message):
        split(rows, flags)
