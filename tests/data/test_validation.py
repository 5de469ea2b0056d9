"""Validation rows hold each class in proportion, stay as rows are added, and are never trained on."""

import random
from collections import Counter

import pytest

from htctune.errors import UserError
from htctune.storage.migrations import rules_of_begun_run
from tests.predict.rows import write_jsonl


def made_up(count, seed=0):
    labels = random.Random(seed).choices("abcd", [60, 22, 13, 5], k=count)
    return [{"text": f"row {number}", "label": label} for number, label in enumerate(labels)]


def held_out(load, bert, rows, flags="", **options):
    data, tokenizer = load(bert, rows, f"--validation_share 0.1 {flags}", **options)
    return {tokenizer.decode(row["input_ids"], skip_special_tokens=True): row["label"] for row in data.validation}


@pytest.mark.parametrize("seed", range(4))
def test_each_class_is_held_out_in_proportion(load, bert, seed):
    rows = made_up(550, seed)
    found = Counter(held_out(load, bert, rows, f"--data_seed {seed}").values())
    assert found.total() == 55
    assert all(abs(found[label] - count / 10) <= 1 for label, count in Counter(row["label"] for row in rows).items())


def test_the_rows_stay_when_others_are_added_or_the_file_is_sorted(load, bert):
    rows = made_up(650)
    first = held_out(load, bert, rows[:550])
    assert held_out(load, bert, sorted(rows[:550], key=lambda row: row["label"])) == first
    assert len(first.keys() & held_out(load, bert, rows).keys()) >= 50
    assert len(first.keys() & held_out(load, bert, rows[:550], "--data_seed 1").keys()) < 15


def test_a_validation_file_loses_the_rows_that_are_trained_on(load, bert, tmp_path):
    rows = made_up(120)
    flags = f"--validation_file {write_jsonl(tmp_path / 'validation.jsonl', rows[90:])}"
    data, _ = load(bert, rows[:100], flags)
    assert (len(data.validation), data.summary["left_out"]) == (20, 10)
    assert len(load(bert, rows[:100], flags, rules=rules_of_begun_run(2, {}))[0].validation) == 30
    with pytest.raises(UserError, match="Every validation row"):
        load(bert, rows, flags)
