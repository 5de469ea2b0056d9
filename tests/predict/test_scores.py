"""Scores and their intervals, against the libraries and against values that are known."""

import random
from functools import cache
from unittest.mock import patch

import numpy as np
import pytest
import sacrebleu
import transformers
from scipy.stats import binomtest
from sklearn.metrics import confusion_matrix, f1_score, precision_recall_fscore_support

from htctune.data.examples import Example
from htctune.models.generation import _prediction
from htctune.settings import Settings
from htctune.tasks.metrics.classes import LabelSets, OneLabel
from htctune.tasks.metrics.entities import Entities
from htctune.tasks.metrics.intervals import over_folds, over_runs, proportion_interval, resampled_counts
from htctune.tasks.metrics.numbers import Numbers
from htctune.tasks.metrics.texts import Texts, part_that_counts


def summary_of(kind, truths, answers, labels=(), pattern=None, texts=None):
    scoring = kind(list(labels), Settings("", answer_pattern=pattern))
    for number, (truth, answer) in enumerate(zip(truths, answers, strict=True)):
        scoring.add(truth, answer, Example(f"line {number}", texts[number] if texts else f"text {number}"))
    return scoring.summary()


def test_classes_have_scikit_learns_scores_and_the_binomial_interval():
    generator, labels = random.Random(0), list("abcde")
    truths = generator.choices("abcd", [1, 5, 3, 1], k=2000)
    guesses = [truth if generator.random() < 0.7 else generator.choice("abc") for truth in truths]
    answers = [{"prediction": guess, "score": generator.random()} for guess in guesses]
    summary = summary_of(OneLabel, truths, answers, labels)
    assert summary == summary_of(OneLabel, truths, answers, labels), "the bootstrap is seeded"

    expected = precision_recall_fscore_support(truths, guesses, labels=labels, zero_division=0)
    found = [[line[name] for line in summary["classes"]] for name in ("precision", "recall", "f1", "true")]
    np.testing.assert_allclose(found, expected)
    matrix = confusion_matrix(truths, guesses, labels=labels)
    assert all(matrix[labels.index(a), labels.index(b)] == count for a, b, count in summary["confusion"])
    always = f1_score(truths, ["b"] * 2000, average="macro")
    assert summary["baseline"] == {"always": "b", "accuracy": truths.count("b") / 2000, "macro_f1": always}

    interval = binomtest(int(matrix.trace()), 2000).proportion_ci()
    assert [summary["metrics"][f"test_accuracy_{end}"] for end in ("low", "high")] == pytest.approx(interval, abs=0.003)
    wrong = [answer["score"] for answer, truth in zip(answers, truths, strict=True) if answer["prediction"] != truth]
    assert [mistake["score"] for mistake in summary["mistakes"]] == sorted(wrong, reverse=True)[:10]


def test_label_sets_pair_what_was_missed_with_what_was_added():
    truths, guesses = [["a", "b"], ["a"], []], [["a", "c"], [], ["b"]]
    answers = [{"prediction": guess, "score": [0.9] * len(guess)} for guess in guesses]
    summary = summary_of(LabelSets, truths, answers, "abc")
    assert summary["confusion"] == [["a", "a", 1], ["b", "c", 1], ["a", "(none)", 1], ["(none)", "b", 1]]
    assert summary["metrics"]["test_micro_f1"] == pytest.approx(1 / 3)
    assert summary["baseline"] == pytest.approx({"always": "a", "micro_f1": 2 / 3, "macro_f1": 0.8 / 3})


def test_an_entity_counts_only_with_its_kind_and_both_ends():
    truth, guess = "B-x I-x O B-y O B-y".split(), "B-x O O B-x O B-y".split()
    summary = summary_of(Entities, [truth], [{"prediction": guess, "words": list("uvwxyz")}], "xy")
    assert [(line["true"], line["predicted"], line["f1"]) for line in summary["classes"]] == [(1, 2, 0), (2, 1, 2 / 3)]
    assert summary["metrics"]["test_f1"] == pytest.approx(1 / 3)
    assert summary["mistakes"][0]["truth"] == ["x: u v", "y: x", "y: z"]


def test_equal_numbers_have_no_correlation(monkeypatch):
    monkeypatch.setattr("htctune.tasks.metrics.bootstrap.RESAMPLES", 20)
    summary = summary_of(Numbers, [1.0, 2.0, 6.0], [{"prediction": 2.0}] * 3)
    assert summary["metrics"]["test_mae"] == pytest.approx(5 / 3) and np.isnan(summary["metrics"]["test_pearson_low"])
    assert summary["baseline"] == pytest.approx({"always": "3", "mse": 14 / 3, "mae": 2})


@pytest.mark.parametrize(
    ("text", "pattern", "part"),
    [(" 18\n", None, "18"), ("9 + 9\n#### 18 ", "#### (.*)", "18"), ("B, not C", "[A-D]", "B"), ("18", "#(.*)", None)],
)
def test_the_pattern_picks_out_the_answer(text, pattern, part):
    assert part_that_counts(text, pattern) == part


def test_an_answer_that_lacks_the_pattern_is_wrong():
    answers = [{"prediction": text} for text in ("so #### 1", "2", "#### 4")]
    summary = summary_of(Texts, ["#### 1", "#### 2", "#### 3"], answers, pattern="#### (.*)")
    assert summary["metrics"]["test_exact_match"] == pytest.approx(1 / 3)


def test_reasoning_is_not_scored():
    texts = ["<think>\nIce is frozen.\n</think>\n\nyes", "Fire burns.</think>no", "<think>yes"]
    answers = [{"prediction": text} for text in texts]
    summary = summary_of(Texts, ["yes", "<think>Hot.</think> no", "yes"], answers, pattern="yes|no")
    assert summary["metrics"]["test_exact_match"] == pytest.approx(2 / 3)


def test_each_input_is_scored_once_against_all_its_references():
    cafe, pub = ["The cafe is cheap.", "Prices are low here."], ["The pub is loud.", "It is a noisy pub."]
    answers = [{"prediction": text} for text in [cafe[1], "A loud pub."] * 2]
    summary = summary_of(Texts, [cafe[0], pub[0], cafe[1], pub[1]], answers, texts=["cafe", "pub"] * 2)
    expected = sacrebleu.corpus_chrf([cafe[1], "A loud pub."], list(zip(cafe, pub, strict=True))).score
    assert summary["metrics"]["test_chrf"] == pytest.approx(expected)
    assert (summary["metrics"]["test_exact_match"], summary["inputs"]) == (0.5, 2)


def test_a_space_before_a_question_mark_stays():
    tokenizer = transformers.ByT5Tokenizer(clean_up_tokenization_spaces=True)
    ids = tokenizer("Quelle gare ?")["input_ids"]
    assert _prediction(ids, [tokenizer.eos_token_id], tokenizer) == {"prediction": "Quelle gare ?"}


def test_a_perfect_score_has_the_exact_interval():
    metrics = summary_of(OneLabel, ["a", "b"] * 15, [{"prediction": "a"}, {"prediction": "b"}] * 15, "ab")["metrics"]
    expected = binomtest(30, 30).proportion_ci()
    assert (metrics["test_accuracy_low"], metrics["test_accuracy_high"]) == pytest.approx(expected)


def test_copies_of_the_rows_do_not_narrow_the_interval():
    labels, answers = ["a"] * 80 + ["b"] * 20, [{"prediction": "a"}] * 100
    texts = [f"text {number}" for number in range(100)]
    once, often = (summary_of(OneLabel, labels * n, answers * n, "ab", texts=texts * n)["metrics"] for n in (1, 9))
    assert all(often[name] == pytest.approx(once[name], abs=0.01) for name in once if "accuracy" in name)


@pytest.mark.parametrize("accuracy", [0.6, 0.9, 0.99])
@pytest.mark.parametrize(("rows", "group_size"), [(30, 1), (300, 1), (3000, 1), (30, 3), (300, 10), (3000, 30)])
def test_the_interval_covers_the_true_accuracy(accuracy, rows, group_size):
    """Each group has an accuracy of its own, so that two of its rows have a correlation of one third."""
    generator, groups, covered = np.random.default_rng(0), np.arange(rows) // group_size, []
    for seed in range(400):
        chances = generator.beta(2 * accuracy, 2 * (1 - accuracy), rows // group_size)
        is_wrong = (generator.random(rows) >= chances[groups]).astype(int)
        values = [counts[0] / counts.sum() for counts in resampled_counts(is_wrong, groups, 60, seed)]
        low, high = proportion_interval(1 - is_wrong.mean(), values, rows, len(chances))
        covered.append(low <= accuracy <= high)
    assert np.mean(covered) >= 0.93


def interval_of(is_right, groups):
    values = [counts[0] / counts.sum() for counts in resampled_counts((~is_right).astype(int), groups, 30, 0)]
    return is_right.mean(), *proportion_interval(is_right.mean(), values, len(groups), groups.max() + 1)


@pytest.mark.parametrize("accuracy", [0.6, 0.9, 0.99])
@pytest.mark.parametrize(
    ("rows", "group_size", "seeds", "folds"),
    [(30, 1, 2, 1), (300, 10, 3, 1), (3000, 1, 2, 1), (3000, 1, 5, 1), (30, 1, 1, 3), (300, 1, 1, 5), (3000, 30, 2, 2)],
)
def test_the_interval_of_a_mean_covers_the_true_accuracy(accuracy, rows, group_size, seeds, folds):
    """All seeds find the same rows hard, and their numbers of mistakes have a standard deviation of 15%."""
    generator, groups, covered = np.random.default_rng(0), np.arange(rows // folds) // group_size, []
    for _ in range(300):
        errors = generator.beta(2 * (1 - accuracy), 2 * accuracy, (folds, groups.max() + 1))[:, groups]
        draws, factors = generator.random(errors.shape), generator.normal(1, 0.15 * (seeds > 1), seeds)
        truth = 1 - _mean_error(accuracy) if seeds > 1 else accuracy  # one seed cannot speak for others
        runs = [over_folds([interval_of(fold, groups) for fold in draws >= errors * factor]) for factor in factors]
        _, low, high = over_runs(runs)
        covered.append(low <= truth <= high)
    assert np.mean(covered) >= 0.93


@cache
def _mean_error(accuracy):
    generator = np.random.default_rng(1)
    errors = generator.beta(2 * (1 - accuracy), 2 * accuracy, 10**6) * generator.normal(1, 0.15, 10**6)
    return errors.clip(max=1).mean()


def test_a_perfect_score_on_few_entities_or_a_rare_class_is_not_certain():
    tags = [["B-name"]] * 4 + [["O"]] * 300
    metrics = summary_of(Entities, tags, [{"prediction": each} for each in tags], ["name"])["metrics"]
    assert metrics["test_recall_low"] == metrics["test_f1_low"] == pytest.approx(binomtest(4, 4).proportion_ci().low)
    labels = ["rare"] * 2 + ["usual"] * 300
    metrics = summary_of(OneLabel, labels, [{"prediction": each} for each in labels], ["rare", "usual"])["metrics"]
    assert metrics["test_macro_f1_low"] < 0.7 and metrics["test_accuracy_low"] > 0.98


def test_many_entities_in_each_row_narrow_the_interval_and_it_still_covers():
    generator, covered, widths = np.random.default_rng(0), [], []
    for _ in range(200):
        right = generator.binomial(12, generator.beta(9, 1, 40))
        metrics = Entities(["a"], Settings(""))
        for row, count in enumerate(right):
            metrics.count(["B-a"] * 12, {"prediction": ["B-a"] * count + ["O"] * (12 - count)}, row)
        with patch("htctune.tasks.metrics.bootstrap.RESAMPLES", 50):
            _, low, high = metrics.intervals(lambda: None)["recall"]
        covered.append(low <= 0.9 <= high), widths.append(high - low)
    assert np.mean(covered) >= 0.93 and np.mean(widths) < 0.14  # 40 single trials would give 0.21
