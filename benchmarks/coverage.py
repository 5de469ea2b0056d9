"""How often the intervals of `compare` and `estimate` cover the truth, in seeded samples of public data."""

import argparse
from pathlib import Path

import numpy as np
import pandas
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC

from benchmarks.measure import print_header, print_row
from htctune.settings import Settings
from htctune.tasks.metrics.classes import OneLabel
from htctune.tasks.metrics.corrected import Unlabelled, corrected_mean
from htctune.tasks.metrics.paired import differences

SETS = {"congress_bills.csv": "topic", "banking77_train.csv": "category"}
TRAINING_ROWS = {"good": 0.5, "similar": 0.4, "poor": 0.03}  # as a share of the set


def predicted(path: Path, column: str) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Returns the labels of the set's second half, which is the corpus, and each model's predictions for it."""
    table = pandas.read_csv(path).sample(frac=1, random_state=0)
    corpus, models = table[len(table) // 2 :], {}
    for name, share in TRAINING_ROWS.items():
        rows = table[: int(share * len(table))]
        model = make_pipeline(TfidfVectorizer(), LinearSVC(random_state=0)).fit(rows["text"], rows[column])
        models[name] = model.predict(corpus["text"])
    return corpus[column].to_numpy(str), models


def of_estimate(labels: np.ndarray, predictions: np.ndarray, size: int, trials: int) -> list[str]:
    generator, covered, widths = np.random.default_rng(0), [], []
    marks = [((labels == name) * 1.0, (predictions == name) * 1.0) for name in np.unique(labels)]
    for _ in range(trials):
        sample, rest = np.split(generator.permutation(len(labels)), [size])
        for truth, guess in marks:
            others = Unlabelled(len(rest), guess[rest].mean(), guess[rest].var())
            _, low, high = corrected_mean(truth[sample], guess[sample], others, True)
            _, alone_low, alone_high = corrected_mean(truth[sample], guess[sample], Unlabelled(0, 0, 0), True)
            covered.append(low <= truth.mean() <= high)
            widths.append((high - low, alone_high - alone_low))
    return [f"{np.mean(covered):.1%}", f"{np.divide(*np.mean(widths, 0)):.2f}"]


def of_compare(labels: np.ndarray, a: np.ndarray, b: np.ndarray, size: int, trials: int) -> list[str]:
    def counted(predictions: np.ndarray, rows: np.ndarray) -> OneLabel:
        metrics = OneLabel(list(np.unique([labels, a, b])), Settings(""))
        for number, row in enumerate(rows):
            metrics.count(labels[row], {"prediction": predictions[row]}, number)
        return metrics

    truths = np.subtract(*(list(counted(each, np.arange(len(labels))).scores().values()) for each in (a, b)))
    generator, covered = np.random.default_rng(0), []
    for rows in generator.integers(len(labels), size=(trials, size)):
        lines = differences([counted(a, rows)], [counted(b, rows)])
        covered.append([line["low"] <= truth <= line["high"] for line, truth in zip(lines, truths, strict=True)])
    return [f"{share:.1%}" for share in np.mean(covered, 0)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--trials", type=int, default=1000)
    options = parser.parse_args()
    sets = {name: predicted(options.data / name, column) for name, column in SETS.items()}
    print_header("Corpus", "Model's accuracy", "Labels", "Coverage of estimate", "Width against the sample alone")
    for name, (labels, models) in sets.items():
        for predictions, size in ((models[model], size) for model in ("good", "poor") for size in (50, 300)):
            accuracy = f"{np.mean(predictions == labels):.0%}"
            print_row(name, accuracy, size, *of_estimate(labels, predictions, size, options.trials))
    print_header("The good model on the bills, against", "Rows", "Coverage for accuracy", "For macro F1")
    labels, models = sets["congress_bills.csv"]
    for model, size in ((model, size) for model in ("similar", "poor") for size in (100, 600)):
        print_row(model, size, *of_compare(labels, models["good"], models[model], size, options.trials))


if __name__ == "__main__":
    main()
