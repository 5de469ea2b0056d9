"""Numbers on any scale are learnt alike, and the model answers in their units."""

import csv

import numpy as np
import pytest
import torch
import transformers

from htctune.data.labels.missing import Numbers
from htctune.errors import UserError
from tests.harness import KIT, Job, ask_pipeline
from tests.predict.rows import near_copy, write_csv
from tests.trainers import build

with (KIT / "data/minutes.csv").open() as file:
    TEXTS, CELLS = zip(*list(csv.reader(file))[1:], strict=True)
MINUTES = np.array(CELLS, float)


def train(folder, model, numbers, flags=""):
    folder.mkdir()
    rows = write_csv(folder / "rows.csv", [{"text": t, "label": n} for t, n in zip(TEXTS, numbers, strict=True)])
    flags += f" --task regression --model_name_or_path {model} --train_file {rows}"
    flags += f" --validation_file {near_copy(rows, folder)} --learning_rate 0.005 --max_steps 40 --eval_strategy no"
    return Job(folder, f"{flags} --bf16 false").finish()


def test_any_scale_is_learnt_alike(tmp_path, bert):
    scales = {"minutes": MINUTES, "years": 2000 + MINUTES / 50, "prices": MINUTES * 1e6, "tiny": MINUTES * 1e-9}
    losses = [train(tmp_path / name, bert, scale).record["metrics"]["eval_loss"] for name, scale in scales.items()]
    assert losses[0] < 0.5 and losses == pytest.approx([losses[0]] * 4, rel=0.05)


def test_pipeline_answers_in_years_from_a_merged_adapter_on_a_bf16_base(tmp_path, bert):
    transformers.AutoModel.from_pretrained(bert, dtype="bfloat16").save_pretrained(tmp_path / "base")
    transformers.AutoTokenizer.from_pretrained(bert).save_pretrained(tmp_path / "base")
    years = 2000 + MINUTES / 50
    process = train(tmp_path / "job", tmp_path / "base", years, "--lora_rank 8")
    answers = ask_pipeline("text-classification", process.results / "model", [text + "." for text in TEXTS])
    guesses = np.array([answer["score"] for answer in answers])
    metrics = process.record["metrics"]
    assert metrics["eval_mse"] == pytest.approx(np.mean((guesses - years) ** 2), rel=1e-2)
    assert metrics["eval_mae"] == pytest.approx(np.abs(guesses - years).mean(), rel=1e-2)
    assert metrics["eval_pearson"] == pytest.approx(np.corrcoef(guesses, years)[0, 1], abs=1e-2)
    assert metrics["eval_mse"] < years.var()


@pytest.mark.parametrize("model", ["bert", "decoder"])
def test_trainers_own_save_and_predict_are_in_the_users_units(tmp_path, request, model):
    trainer, rows = build(tmp_path, request.getfixturevalue(model), "--task regression")
    trainer.save_model(str(tmp_path / "saved"))
    saved = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "saved")
    expected = saved(torch.tensor([rows[0]["input_ids"]])).logits.item()
    assert trainer.predict(rows[:1]).predictions.item() == pytest.approx(expected, rel=1e-3)
    assert trainer.task.predict(rows[:1]) == [{"prediction": pytest.approx(expected, rel=1e-3)}]


def test_numbers_as_they_are_typed(load_text):
    data = load_text("regression", "a.csv", "text;label\na;3,5\nb;\N{MINUS SIGN}2\nc;NA\nd;1e2\ne; 0 \nf;\n")
    assert list(map(float, data.train["label"])) == [3.5, -2, 100, 0]
    assert data.summary["train"]["dropped_empty"] == 2


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["1,200"], "thousands or a fraction"),
        (["$5"], "not a plain number"),
        (["inf"], "not a plain number"),
        (["1e999"], "not a plain number"),
        (["good"], "--task classification"),
        ([[1, 2]], "--task multi_label"),
        ([3, 3], "Every training row has the number 3"),
        ([1e9, 1e9 + 1], "Subtract"),
    ],
)
def test_what_cannot_be_learnt_is_refused(load, bert, labels, message):
    with pytest.raises(UserError, match=message):
        load(bert, [{"text": "x", "label": label} for label in labels], "--task regression")


def test_a_head_without_a_bias_is_refused_for_years(load, decoder):
    with pytest.raises(UserError, match="choose an encoder"):
        load(decoder, [{"text": "x", "label": year} for year in (1990, 2020)], "--task regression")


def test_a_head_without_a_bias_is_warned_of_ratings_far_from_zero(load, decoder):
    data, _ = load(decoder, [{"text": f"x{rating}", "label": rating} for rating in (2.5, 3.5)], "--task regression")
    assert "around 3. Subtract" in data.summary["remarks"][0]


@pytest.mark.parametrize(
    ("numbers", "code", "is_doubted"),
    [
        ([1, 3, 4, 4, 4, 5], 9, True),
        (range(1, 8), 9, True),
        (range(200, 2800, 200), -999, True),
        ([1, 2, 3, 4, 5, 97], 99, True),
        ([1, 2, 3, 4, 5, -7, -8], -9, True),
        (range(11), 88, True),
        ([0.5, 12.25, 30], -999.9, True),
        (range(18, 90), -1, True),
        (range(20_000, 200_000, 5000), -99, True),
        ([0] * 30 + [1], 999, True),
        ([0, 1], -1, False),
        ([1], -1, False),
        ([5], 5, False),
        (range(-9, 9), 9, False),
        (range(0, 100, 11), 99, False),
        (range(1, 9), 9, False),
        (range(200, 2800, 200), 999, False),
    ],
)
def test_a_code_is_doubted_if_it_lies_apart(numbers, code, is_doubted):
    assert bool(Numbers(dict.fromkeys([*numbers, code], "")).stray_codes()) == is_doubted


def test_a_code_among_the_validation_or_test_rows_alone_is_refused(tmp_path, bert):
    train, held = tmp_path / "train.csv", tmp_path / "held.csv"
    train.write_text("text,label\n" + "held,1\nidle,3\ndone,5\n" * 4)
    held.write_text(near_copy(train, tmp_path).read_text() + "running,-999\n")
    flags = f"--task regression --model_name_or_path {bert} --train_file {train} --max_steps 1"
    for role in ("validation", "test"):
        output = Job(tmp_path / role, f"{flags} --{role}_file {held}").start().wait(2).output
        assert "held.csv, line 14: '-999' is how a missing value" in output


def test_points_for_thousands_in_the_test_file_alone_are_refused_before_training(tmp_path, bert):
    (tmp_path / "test.csv").write_text("text,label\nheld,950\nidle,1.200\n")
    flags = f"--task regression --model_name_or_path {bert} --test_file {tmp_path}/test.csv"
    output = Job(tmp_path, flags).start().wait(2).output
    assert "'1.200' stands beside whole numbers" in output and "Training on" not in output


def test_points_that_may_mark_thousands_are_refused(load_text):
    with pytest.raises(UserError, match=r"'1\.200' stands beside whole numbers"):
        load_text("regression", "a.csv", "text,label\nw,950\nx,1.200\ny,2.500\nz,800\n")
    for cells in (["3", "1.200", "2.500"], ["950", "1.200", "2.5"]):
        assert load_text("regression", "b.csv", "text,label\n" + "".join(f"x{cell},{cell}\n" for cell in cells))
