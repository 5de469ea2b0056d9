"""A classifier's metrics and predictions are those that its user would compute."""

import math

import pytest
from datasets import Dataset
from transformers import pipeline

from tests.harness import KIT, Job, ask_pipeline
from tests.predict.rows import near_copy
from tests.trainers import build, plain_batch


def test_metrics_are_those_of_the_plain_batch(tmp_path, bert):
    trainer, _ = build(tmp_path, bert, "--token_budget 60")
    trainer.model.classifier.weight.data *= 300
    rows, metrics = list(trainer.eval_dataset), trainer.evaluate()
    expected = plain_batch(trainer, rows)
    pairs = [
        (trainer.model.config.label2id[r["label"]], g)
        for r, g in zip(rows, expected.logits.argmax(-1).tolist(), strict=True)
    ]
    f1 = [2 * pairs.count((c, c)) / sum((truth == c) + (guess == c) for truth, guess in pairs) for c in range(4)]
    assert metrics["eval_loss"] == pytest.approx(expected.loss.item(), rel=1e-4)
    assert metrics["eval_accuracy"] == pytest.approx(sum(truth == guess for truth, guess in pairs) / len(pairs))
    assert metrics["eval_macro_f1"] == pytest.approx(sum(f1) / 4)


@pytest.mark.parametrize("flags", ["", "--lora_rank 4"])
@pytest.mark.parametrize("model", ["bert", "decoder"])
def test_pipeline_loads_a_classifier_and_scores_as_the_run_did(tmp_path, request, model, flags):
    sample = near_copy(KIT / "data/sample.csv", tmp_path)
    flags += f" --model_name_or_path {request.getfixturevalue(model)} --validation_file {sample}"
    flags += " --train_file data/sample.csv"
    process = Job(tmp_path, f"{flags} --batch_size 4 --learning_rate 0.01 --num_train_epochs 2 --bf16 false").finish()
    rows = Dataset.from_csv(str(sample), cache_dir=tmp_path / "cache")
    classifier = pipeline("text-classification", model=str(process.results / "model"))
    scored = list(zip(classifier(list(rows["text"]), batch_size=8, top_k=None), rows["label"], strict=True))
    accuracy = sum(scores[0]["label"] == label for scores, label in scored) / len(rows)
    loss = -sum(math.log(s["score"]) for scores, label in scored for s in scores if s["label"] == label) / len(rows)
    assert accuracy == pytest.approx(process.record["metrics"]["eval_accuracy"])
    assert process.record["metrics"]["eval_loss"] == pytest.approx(loss, rel=1e-4)


def test_its_predictions_are_the_pipelines(tmp_path, bert):
    trainer, rows = build(tmp_path, bert, "--validation_share 0")
    trainer.model.eval().classifier.weight.data *= 300
    trainer.save_model(str(tmp_path / "model"))
    texts = [trainer.processing_class.decode(row["input_ids"], skip_special_tokens=True) for row in rows]
    expected = ask_pipeline("text-classification", tmp_path / "model", texts)
    assert trainer.task.predict(rows) == [
        {"prediction": answer["label"], "score": pytest.approx(answer["score"], abs=1e-5)} for answer in expected
    ]
