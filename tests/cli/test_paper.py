"""`htctune compare` and `htctune estimate` give right numbers, and refuse what would make them wrong."""

import contextlib
import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import f1_score

from htctune.cli.paper.chart import page_of
from htctune.cli.paper.compare import compare
from htctune.cli.paper.disputed import disputed_labels
from htctune.cli.paper.estimate import draw, estimate
from htctune.cli.paper.tables import decimals_of
from htctune.errors import UserError
from htctune.settings import Settings
from htctune.storage.store import Store
from htctune.tasks.metrics.classes import OneLabel
from htctune.tasks.metrics.corrected import Unlabelled, corrected_mean
from htctune.tasks.metrics.paired import differences
from tests.cli.test_command import htctune
from tests.harness import Job
from tests.predict.rows import ROWS, near_copies, read_table, write_csv, write_jsonl

CLASSES = np.array(["+", "b", "c"])  # the first of which a CSV of the kit escapes


def made_up(rows, accuracy, seed=0):
    labels = np.random.default_rng(0).choice(CLASSES, rows, p=[0.1, 0.3, 0.6])
    guesses = np.where(np.random.default_rng(seed + 1).random(rows) < accuracy, labels, "c")
    pairs = enumerate(zip(labels.tolist(), guesses.tolist(), strict=True))
    return [{"id": f"{n:04}", "year": 9 + n % 2, "label": label, "prediction": guess} for n, (label, guess) in pairs]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_two_tables_are_compared_whatever_their_order(tmp_path):
    a, b = made_up(300, 0.9), made_up(300, 0.5, seed=1)
    write_csv(tmp_path / "a.csv", a), write_jsonl(tmp_path / "b.jsonl", b[::-1])
    accuracy, macro = json.loads(htctune(tmp_path, "compare", "a.csv", "b.jsonl", "--format", "json"))
    f1s = [f1_score([row["label"] for row in a], [row["prediction"] for row in x], average="macro") for x in (a, b)]
    assert [macro["a"], macro["b"], macro["difference"]] == pytest.approx([*f1s, f1s[0] - f1s[1]])
    gains = np.subtract(*([row["label"] == row["prediction"] for row in x] for x in (a, b)), dtype=float)
    margin = 1.96 * gains.std() / 300**0.5
    assert [accuracy["low"], accuracy["high"]] == pytest.approx(gains.mean() + np.array([-1, 1]) * margin, abs=0.005)
    assert "b.jsonl did worse than a.csv in accuracy" in htctune(tmp_path, "compare", "b.jsonl", "a.csv")
    same = compare("a.csv", "a.csv", None)
    assert "did not clearly differ" in same.sentence and same.lines[0]["low"] < 0 < same.lines[0]["high"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows: rows[1:], "Test both on the same file"),
        (lambda rows: [rows[0] | {"id": "x"}, *rows[1:]], "b.csv, line 2: this row is not in a.csv"),
        (lambda rows: [rows[0] | {"label": "d"}, *rows[1:]], "has another label there"),
        (lambda rows: [{"label": row["label"], "prediction": "c"} for row in rows[::-1]], "in different orders"),
        (lambda rows: [{"prediction": "c"} for _ in rows], "Name their column with --label_column"),
    ],
)
def test_other_rows_are_refused(tmp_path, change, message):
    write_csv(tmp_path / "a.csv", made_up(40, 0.9)), write_csv(tmp_path / "b.csv", change(made_up(40, 0.5)))
    with pytest.raises(UserError, match=message):
        compare("a.csv", "b.csv", None)


def test_numbers_and_several_labels_are_told_by_their_cells(tmp_path):
    for name, error in (("a", 0.5), ("b", 1.5)):
        write_csv(tmp_path / f"{name}.csv", [{"label": n, "prediction": n + error} for n in range(30)])
        sets = [{"label": "x;y", "prediction": json.dumps(["x", "y"][: 2 * (error < 1)])} for _ in range(30)]
        write_csv(tmp_path / f"{name}-sets.csv", sets)
    assert "did better than b.csv in mse: 0.250 against 2.250" in compare("a.csv", "b.csv", None).sentence
    assert "in micro_f1: 1.000 against 0.000" in compare("a-sets.csv", "b-sets.csv", None).sentence


def test_groups_and_seeds_widen_the_interval():
    def width(accuracies, group_size):
        def counted(accuracy):
            metrics = OneLabel(list(CLASSES), Settings(""))
            for number, row in enumerate(row for row in made_up(100, accuracy) for _ in range(4)):
                metrics.count(row["label"], row, number // group_size)
            return metrics

        line = differences(list(map(counted, accuracies)), [counted(0.2)])[0]
        return line["high"] - line["low"]

    alone = width([0.8], 1)
    assert width([0.8], 4) == pytest.approx(2 * alone, rel=0.15) and width([0.6, 0.8, 1], 1) > 3 * alone


@pytest.mark.parametrize(("share", "recall", "size"), [(0.3, 0.97, 100), (0.06, 0.05, 300), (0.02, 0.8, 200)])
def test_the_corrected_interval_covers_the_truth(share, recall, size):
    generator, covered = np.random.default_rng(0), []
    labels = (generator.random(5000) < share) * 1.0
    guesses = (generator.random(5000) < np.where(labels, recall, 0.003)) * 1.0
    for _ in range(1000):
        sample, rest = np.split(generator.permutation(5000), [size])
        others = Unlabelled(len(rest), guesses[rest].mean(), guesses[rest].var())
        _, low, high = corrected_mean(labels[sample], guesses[sample], others, True)
        covered.append(low <= labels.mean() <= high)
    assert np.mean(covered) >= 0.93


def test_a_drawn_sample_corrects_the_count(tmp_path, capsys):
    rows = made_up(3000, 0.4)
    write_csv(tmp_path / "a.csv", [*rows, rows[0] | {"id": "last", "year": 11}])
    draw("a.csv", 600, tmp_path / "sample.csv", "id", 0)
    sample = read_table(tmp_path / "sample.csv")
    assert list(sample[0]) == ["id", "year", "label"] and not any(row["label"] for row in sample)
    labelled = [
        {"id": int(row["id"]), "label": rows[int(row["id"])]["label"].upper()} for row in sample if row["id"] < "l"
    ]
    result = estimate("a.csv", write_csv(tmp_path / "done.csv", labelled), "id", "year", "utf-8")
    lines, page = result.lines, page_of(result, "<a>.csv", "year")
    assert (page.count("<svg"), page.count('class="interval"'), page.count("<path")) == (3, 6, 9) and "<a>" not in page
    assert [(line["group"], line["label"]) for line in lines] == [(y, c) for y in ("9", "10", "11") for c in CLASSES]
    for line in lines[:6]:
        truth = np.mean([row["label"] == line["label"] for row in rows if str(row["year"]) == line["group"]])
        assert line["low"] < truth < line["high"] and not line["low"] < line["counted"] < line["high"]
    assert lines[-1]["estimate"] is None and "'11' has 0" in capsys.readouterr().err
    with pytest.raises(UserError, match="exists already"):
        draw("a.csv", 5, tmp_path / "sample.csv", "id", 0)


def test_the_mean_of_numbers_is_corrected(tmp_path):
    write_csv(tmp_path / "a.csv", [{"id": n, "prediction": n % 7 + 0.5} for n in range(2100)])
    sample = write_csv(tmp_path / "s.csv", [{"id": n, "label": n % 7 + 10} for n in range(30)])
    (line,) = estimate("a.csv", sample, "id", None, "utf-8").lines
    assert line["counted"] == 3.5 and line["estimate"] == pytest.approx(13, abs=0.02) and line["high"] < 13.2


@pytest.mark.parametrize(
    ("row", "message"),
    [({"id": "0001"}, "is also in"), ({"id": "x"}, "no prediction for the id 'x'"), ({"label": "NA"}, "missing value")],
)
def test_a_bad_sample_is_refused(tmp_path, row, message):
    rows = made_up(100, 0.9)
    write_csv(tmp_path / "a.csv", rows)
    with pytest.raises(UserError, match=message):
        estimate("a.csv", write_csv(tmp_path / "s.csv", [*rows[:30], rows[30] | row]), "id", None, "utf-8")


def test_a_run_knows_its_texts_and_the_rows_that_were_trained_on(kit, unbroken):
    shutil.copytree(unbroken.results / "model", kit / "results/topics/model")
    rows = [{"id": n} | row for n, row in enumerate([*near_copies(ROWS["classification"]), *ROWS["classification"]])]
    write_csv(kit / "corpus.csv", rows)
    htctune(kit, "predict", "topics", "corpus.csv", "run=all", "--local", "--no-check", "--keep_columns", "id")
    htctune(kit, "estimate", "all", "--draw", "60")
    sample = read_table(kit / "sample.csv")
    assert all(row["text"] == rows[int(row["id"])]["text"] for row in sample)
    write_csv(kit / "sample.csv", [rows[int(row["id"])] for row in sample])
    with (kit / "logs/all.submit").open("a") as note:  # as a study leaves it, once `clean` has freed its code
        note.write("script=.frozen/gone/predict.py\n")
    words = ["estimate", "all", "--labels_file", "sample.csv", "--id_column", "id"]
    assert "108 row(s) that the model has trained on are left out" in " ".join(htctune(kit, *words).split())
    assert "On 132 rows" in htctune(kit, "compare", "all", "results/all/predictions")
    write_csv(kit / "sample.csv", [{"id": row["id"], "label": row["label"]} for row in rows[100:150]])
    assert "the model has trained on this row" in htctune(kit, *words, code=2)


@pytest.mark.parametrize(
    ("predict", "label", "message"),
    [
        (lambda n: n % 5 + 0.5, lambda n: n % 5 + 1 if n else -99, "'-99' is how a missing value"),
        (lambda n: n % 2, lambda n: ["FALSE", "TRUE"][n % 2], "no label, such as 'FALSE', is one that a.csv predicts"),
        (lambda n: '["a"]', lambda n: "a" if n < 30 and n % 4 else "", "the last 20 rows all have no label"),
    ],
)
def test_labels_that_would_bias_an_estimate_are_refused(tmp_path, predict, label, message):
    write_csv(tmp_path / "a.csv", [{"id": n, "prediction": predict(n)} for n in range(200)])
    sample = write_csv(tmp_path / "s.csv", [{"id": n, "label": label(n)} for n in range(50)])
    with pytest.raises(UserError, match=message):
        estimate("a.csv", sample, "id", None, "utf-8")
    if "-99" in message:
        assert estimate("a.csv", sample, "id", None, "utf-8", missing_values="-99").lines[0]["low"] > 2.5


def test_a_garbled_text_does_no_harm_but_one_beside_another_id_is_refused(tmp_path):
    rows = [
        row | {"text": f"café {row['id']}", "side": ["Left", "left "][n % 2]} for n, row in enumerate(made_up(99, 1))
    ]
    write_csv(tmp_path / "a.csv", rows)
    garbled = write_csv(tmp_path / "s.csv", [row | {"text": row["text"].replace("é", "?")} for row in rows[:30]])
    assert {line["group"] for line in estimate("a.csv", garbled, "id", "side", "utf-8").lines} == {"Left"}
    shifted = write_csv(tmp_path / "s.csv", [row | {"id": rows[n + 1]["id"]} for n, row in enumerate(rows[:30])])
    with pytest.raises(UserError, match="this text under another id"):
        estimate("a.csv", shifted, "id", None, "utf-8")


def test_compare_agrees_with_the_test_on_a_column_named_score_and_a_label_that_no_row_has(tmp_path, bert):
    rows = [{"text": row["text"], "score": [row["label"]]} for row in ROWS["classification"]]
    train = write_jsonl(tmp_path / "train.jsonl", [*rows[::3], {"text": "odd", "score": ["rare"]}])
    flags = f"--model_name_or_path {bert} --task multi_label --label_column score --max_steps 1 --train_file {train}"
    process = Job(tmp_path, f"{flags} --test_file {write_jsonl(tmp_path / 'test.jsonl', rows[1::3])}").finish()
    _, line = json.loads(htctune(process.folder, "compare", "run", "baseline", "--format=json"))
    metrics = process.record["metrics"]
    assert [line["a"], line["b"]] == pytest.approx([metrics["test_macro_f1"], metrics["baseline_macro_f1"]])
    assert line["b"] > 0


@pytest.mark.parametrize("added", [{}, {"score": 0.9, "score_b": 0.1, "truncated": False}])
def test_a_sample_has_all_of_the_users_columns_and_none_of_the_models(tmp_path, added):
    own = {"score_total": 3, "input_score" if added else "score": 7}
    write_csv(tmp_path / "a.csv", [{"id": n} | own | {"prediction": "b"} | added | {"year": 9} for n in range(5)])
    draw("a.csv", 5, tmp_path / "sample.csv", "id", 0)
    assert list(read_table(tmp_path / "sample.csv")[0]) == ["id", *own, "year", "label"]


def test_a_disputed_number_keeps_the_users_columns_named_score_and_error(tmp_path, bert):
    rows = [{"text": f"job {n}", "score": n % 5 + 0.5, "error": "mine"} for n in range(20)]
    flags = f"--model_name_or_path {bert} --task regression --label_column score --max_steps 1 --folds 2 --fold 1"
    job = Job(tmp_path, f"{flags} --train_file {write_csv(tmp_path / 'rows.csv', rows)}", staging=False).finish()
    with contextlib.chdir(job.folder):
        disputed = disputed_labels([Store(Path("results/run")).read_record()])
    assert list(disputed[0]) == ["text", "score", "input_error", "prediction", "error"]
    errors = [abs(row["prediction"] - float(row["score"])) for row in disputed]
    assert [row["error"] for row in disputed] == errors == sorted(errors, reverse=True)


@pytest.mark.parametrize(("yes", "no"), [("TRUE", "FALSE"), (1, 0), (1.0, ""), ("Yes ", "no"), (True, None)])
def test_rows_that_were_trained_on_are_left_out_however_the_table_marks_them(tmp_path, yes, no):
    rows = [row | {"trained_on": no if int(row["id"]) % 4 else yes} for row in made_up(40, 0.9)]
    write_csv(tmp_path / "a.csv", rows), write_jsonl(tmp_path / "b.jsonl", rows)
    assert "On 30 rows" in compare("a.csv", "a.csv", None).sentence
    assert "On 30 rows" in compare("b.jsonl", "b.jsonl", None).sentence


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda row: {"trained_on": "x"}, "trained_on is 'x'"),
        (lambda row: {"prediction": "LABEL_0"}, "no label, such as .*, is one that a.csv predicts"),
        (lambda row: {"prediction": "NA"} if row["id"] == "0003" else {}, "line 5: 'NA' is how a missing value"),
        (lambda row: {"prediction": "NA", "label": "NA"} if row["id"] == "0003" else {}, "'NA' is how a missing"),
        (lambda row: {"label": "b|c"} if row["id"] == "0003" else {}, "line 5: 'b.c' is made of other labels"),
    ],
)
def test_a_table_from_elsewhere_is_held_to_the_rules_for_labels(tmp_path, change, message):
    write_csv(tmp_path / "a.csv", [row | change(row) for row in made_up(40, 0.9)])
    with pytest.raises(UserError, match=message):
        compare("a.csv", "a.csv", None)


def test_a_prediction_that_is_no_rows_label_is_named(tmp_path, capsys):
    first, *others = made_up(40, 0.9)
    write_csv(tmp_path / "a.csv", [first | {"prediction": "c."}, *others])
    compare("a.csv", "a.csv", None)
    assert "a.csv, line 2: no row has the label 'c.'" in capsys.readouterr().err


def test_the_command_after_a_draw_has_its_flags_and_leaves_out_missing_predictions(tmp_path):
    write_csv(tmp_path / "my table.csv", [{"id": n, "prediction": n % 5 or "NA"} for n in range(100)])
    flags = {"task": "regression", "label_column": "score", "missing_values": "NA"}
    command = shlex.split(draw("my table.csv", 30, tmp_path / "s.csv", None, 0, **flags).splitlines()[-1])
    write_csv(tmp_path / "s.csv", [row | {"score": int(row["id"]) % 5} for row in read_table(tmp_path / "s.csv")])
    output = " ".join(htctune(tmp_path, *command[1:]).split())
    assert "mean 2.5" in output and "The 20 row(s) without a prediction are left out" in output


@pytest.mark.parametrize(("low", "decimals"), [(-0.0012, 3), (0.0004, 4), (-0.01, 2), (0.0, 2)])
def test_an_end_near_zero_shows_its_side(low, decimals):
    assert decimals_of({"low": low, "high": 0.11}) == decimals


def test_an_empty_cell_among_several_labels_is_a_prediction_of_none(tmp_path):
    write_csv(tmp_path / "a.csv", [{"id": n, "label": "x;y", "prediction": "y;x" * (n % 2)} for n in range(30)])
    result = compare("a.csv", "a.csv", None, task="multi_label")
    assert "On 30 rows" in result.sentence and result.lines[0]["a"] == pytest.approx(2 / 3)
