"""The baseline beside a test, the validation rows' predictions, and --all_scores."""

import json
import re
import sys

import pyarrow as pa
import pyarrow.parquet
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.svm import LinearSVC

from htctune.data.examples import Example
from htctune.predict import baseline
from tests.cli.test_command import htctune
from tests.harness import KIT, At, Job
from tests.predict.rows import ROWS, predictions, read_table, write_csv

ROWS_WITH_IDS = [{"Doc ID": f"d{number}"} | row for number, row in enumerate(ROWS["classification"])]
TRAIN, TEST = [row for index, row in enumerate(ROWS_WITH_IDS) if index % 3], ROWS_WITH_IDS[::3]
together = pytest.mark.xdist_group("baseline")


@pytest.fixture(scope="module")
def poor(tmp_path_factory, bert):
    """A model that has hardly trained. It is evicted during the baseline, and again among the validation rows."""
    root = tmp_path_factory.mktemp("poor")
    pyarrow.parquet.write_table(pa.Table.from_pylist(TRAIN), root / "train.parquet")
    test = write_csv(root / "test.csv", [*TEST, TRAIN[0], TEST[0] | {"text": "", "Doc ID": "empty"}])
    flags = f"--model_name_or_path {bert} --max_steps 1 --fit_head false --all_scores --validation_share 0.25"
    job = Job(root, f"{flags} --train_file {root}/train.parquet --test_file {test}", staging=False)
    job.start("", At("htctune.data.reader:Reader.read_again", 1)).wait(143)
    impatient = At("htctune.data.reader:Reader.read_again", 1, _lose_patience)
    second = job.start("", At("htctune.data.reader:Reader.read_again", 3), impatient).wait(143)
    last = job.finish()
    assert "tested on this data already" in second.output and "TF-IDF" not in last.output
    return last, second.output


def _lose_patience(_):
    sys.modules["htctune.predict.testing"].PATIENCE_SECONDS = 0


@together
def test_the_baseline_is_that_of_scikit_learn_on_the_same_rows(poor):
    process, log = poor
    validation = {row["Doc ID"] for row in read_table(process.results / "validation_predictions.csv")}
    train = [row for row in TRAIN if row["Doc ID"] not in validation]
    assert len(train) == process.record["test"]["baseline_rows"] == len(TRAIN) - process.record["data"]["held_out"]
    test = TEST + [TRAIN[0]] * (TRAIN[0] not in train)
    tfidf = TfidfVectorizer(sublinear_tf=True, token_pattern=r"\w+|\S").fit(row["text"] for row in train)
    features = [tfidf.transform(row["text"] for row in rows) for rows in (train, test)]
    model = LinearSVC(class_weight="balanced").fit(features[0], [row["label"] for row in train])
    accuracy = model.score(features[1], [row["label"] for row in test])
    metrics = process.record["metrics"]
    assert metrics["baseline_accuracy_low"] < metrics["baseline_accuracy"] == pytest.approx(accuracy)
    assert "Warning: The model does not beat the TF-IDF baseline in accuracy" in log


@together
def test_every_table_has_the_baseline_and_compare_finds_it(poor):
    folder, metrics = poor[0].folder, poor[0].record["metrics"]
    for form in ("table", "markdown", "latex"):
        row = re.search("TF-IDF baseline.*", htctune(folder, "report", "--format", form))[0]
        assert f"{metrics['baseline_accuracy']:.2f}" in row and " to " in row
    (each_run,) = json.loads(htctune(folder, "report", "--format=json"))
    _, row = json.loads(htctune(folder, "report", "--format=json", "--by=setting"))
    assert each_run["baseline_accuracy"] == row["test_accuracy"] == metrics["baseline_accuracy"]
    assert row["test_accuracy_low"] == pytest.approx(metrics["baseline_accuracy_low"])
    line, _ = json.loads(htctune(folder, "compare", "run", "baseline", "--format=json"))
    assert [line["a"], line["b"]] == pytest.approx([metrics["test_accuracy"], metrics["baseline_accuracy"]])


@together
def test_the_page_opens_with_the_result_and_says_only_what_applies(poor):
    htctune(poor[0].folder, "report")
    page = (poor[0].folder / "results/report.html").read_text()
    assert page.index("TF-IDF baseline: ") < page.index("<table") and "does not beat" in page
    assert re.search(r"<td>d\d+</td>", page) and "test.csv, line" not in page and "GPU hours" not in page
    for words in ("AdamW", "linear schedule", "in fp32", "The seed was 42", "htctune 0."):
        assert words in page.partition("<h2>Methods")[2]


@together
def test_all_scores_are_in_every_file_of_predictions(poor, tmp_path):
    results = poor[0].results
    flags = f"--model_name_or_path {results}/model --input_file {KIT}/data/sample.csv --all_scores"
    process = Job(tmp_path, flags, script=KIT / "predict.py").finish()
    assert "htctune estimate run" in process.output
    tables = [read_table(results / f"{name}_predictions.csv") for name in ("test", "validation")]
    for rows in [*tables, predictions(process.results)]:
        for row in filter(lambda row: row["prediction"], rows):
            scores = {name: float(row[f"score_{name}"]) for name in poor[0].record["data"]["labels"]}
            assert sum(scores.values()) == pytest.approx(1) and max(scores, key=scores.get) == row["prediction"]


def examples(*texts):
    return [Example("", *[text] if isinstance(text, str) else text) for text in texts]


@pytest.mark.parametrize(
    ("kind", "texts", "labels"),
    [
        (baseline.Baseline, ["我很高兴", "我很难过", "🙂"], ["a", "b", "c"]),
        (baseline.Baseline, [("a", "a"), ("b", "b"), ("a", "b"), ("b", "a")], ["same", "same", "other", "other"]),
        (baseline.Baseline, ["up", "down"], ["a", "a"]),
        (baseline.LabelSetBaseline, ["up", "down"], [["x"], []]),
        (baseline.LabelSetBaseline, ["up", "down", "left"], [["x", "y"], ["y"], ["y", "z"]]),
    ],
)
def test_the_baseline_learns_any_script_pairs_and_sets(kind, texts, labels):
    model = kind(zip(examples(*texts) * 5, labels * 5, strict=True), 3)
    assert [each["prediction"] for each in model.predict(examples(*texts))] == labels


def test_too_many_rows_give_a_sample_of_all_parts(monkeypatch):
    monkeypatch.setattr(baseline, "ALL_CHARACTERS", 50 * (baseline.ROW_OVERHEAD + 1))
    model = baseline.Baseline(((Example("", label), label) for label in "a" * 500 + "b" * 500), 2)
    assert model.rows == 50 and model.predict(examples("a", "b")) == [{"prediction": "a"}, {"prediction": "b"}]
