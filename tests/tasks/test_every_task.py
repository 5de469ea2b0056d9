"""What each of the tasks has: the plain batch's gradient, exact resume, LoRA, and several GPUs."""

from functools import partial

import numpy as np
import pytest
import torch
import transformers
from sklearn.utils.class_weight import compute_class_weight
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from htctune.errors import UserError
from htctune.models.pretrained import output_layer
from htctune.trainer.plain import PlainRows
from tests.harness import EVALUATION, STEP, At, Job
from tests.models.test_delivered import make
from tests.trainers import assert_is_the_plain_batch, build, take_gradients

MODELS = {"multi_label": "bert", "regression": "bert", "token_classification": "bert", "seq2seq": "t5"}
OTHER_MODELS = dict.fromkeys(MODELS, "decoder") | {"seq2seq": "bart"}
COLLATORS = {
    "token_classification": transformers.DataCollatorForTokenClassification,
    "seq2seq": transformers.DataCollatorForSeq2Seq,
}


def stock_batch(trainer, task, rows):
    """By Hugging Face's collator, for the model's own loss."""
    collator = COLLATORS.get(task, transformers.DataCollatorWithPadding)(trainer.processing_class)
    return collator(list(PlainRows(rows, trainer.task)))


def assert_is_the_models_own_loss(trainer, task, rows):
    variance = np.var([float(row["label"]) for row in trainer.train_dataset]) if task == "regression" else 1
    assert_is_the_plain_batch(trainer, rows, lambda: trainer.model(**stock_batch(trainer, task, rows)).loss / variance)


@pytest.mark.parametrize("flags", ["--token_budget 1", "--token_budget 150 --lora_rank 2", ""])
@pytest.mark.parametrize(("task", "model"), [*MODELS.items(), *OTHER_MODELS.items()])
def test_loss_and_gradient_are_those_of_the_plain_batch(tmp_path, request, monkeypatch, task, model, flags):
    monkeypatch.setattr("htctune.trainer.output_head.LOGITS_PER_CHUNK", {"cpu": 700 * 30})
    trainer, rows = build(tmp_path, request.getfixturevalue(model), f"--task {task} {flags}")
    assert_is_the_models_own_loss(trainer, task, rows)


@pytest.mark.parametrize("task", ["classification", "multi_label", "regression"])
@pytest.mark.parametrize("flags", ["", "--text_pair_column second"])
def test_the_cards_lines_run_and_give_a_model_of_pairs_a_pair(tmp_path, bert, task, flags, capsys):
    (tmp_path / "rows.csv").write_text("text,second,label\n" + "held,job,1\nidle,slot,2\n" * 4)
    flags += f" --task {task} --model_name_or_path {bert} --train_file {tmp_path}/rows.csv --max_steps 1"
    model = Job(tmp_path, flags).finish().results / "model"
    lines = (model / "README.md").read_text().split("```python")[1].split("```")[0]
    exec(lines.replace("model=folder", f"model={str(model)!r}"))
    assert capsys.readouterr().out and ("text_pair" in lines) == ("second" in flags)


@pytest.mark.parametrize("task", ["multi_label", "token_classification"])
@pytest.mark.parametrize("family", ["Bert", "Roberta", "XLMRoberta", "Camembert", "Electra"])
def test_packed_rows_do_not_see_each_other(tmp_path, bert, family, task):
    trainer, rows = build(tmp_path, make(tmp_path / "model", family, bert), f"--task {task}")
    shapes = []
    first_layer = trainer.model.base_model.encoder.layer[0]
    first_layer.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    assert_is_the_models_own_loss(trainer, task, rows)
    packed, padded = shapes
    assert packed[0] < padded[0]


@pytest.mark.parametrize("task", ["multi_label", "regression", "token_classification"])
def test_packed_rows_that_stay_in_bf16_give_the_gradient_of_fp32_but_for_rounding(tmp_path, bert, task):
    trainer, rows = build(tmp_path, bert, f"--task {task}")
    kinds, gradients = [], []
    trainer.model.base_model.encoder.layer[-1].register_forward_pre_hook(lambda _, args: kinds.append(args[0].dtype))
    for trainer.args.bf16 in (False, True):
        trainer.task.autocast = partial(torch.autocast, "cpu", torch.bfloat16, enabled=trainer.args.bf16)
        trainer.training_step(trainer.model, {"rows": rows})
        gradients.append(torch.cat([each.flatten() for each in take_gradients(trainer.model).values()]))
    exact, rounded = gradients
    assert kinds == [torch.float32, torch.bfloat16]
    assert (rounded - exact).norm() < 0.05 * exact.norm()


@pytest.mark.parametrize(
    "family", ["Bert", "Roberta", "XLMRoberta", "Electra", "MPNet", "DistilBert", "DebertaV2", "ModernBert", "Llama"]
)
def test_under_an_adapter_the_head_that_runs_is_the_one_that_is_trained(tmp_path, bert, family):
    trainer, rows = build(tmp_path, make(tmp_path / "model", family, bert), "--task regression --lora_rank 2")
    trainer.training_step(trainer.model, {"rows": rows})
    assert [name for name, p in trainer.model.named_parameters() if p.requires_grad and p.grad is None] == []
    assert output_layer(trainer.model)[1].weight.grad.any()


@pytest.mark.parametrize("budget", [1, 150])
@pytest.mark.parametrize("task", ["classification", "multi_label", "token_classification"])
def test_class_weights_give_the_gradient_of_torchs_weighted_loss(tmp_path, bert, task, budget):
    flags = f"--task {task} --class_weights balanced --token_budget {budget} --validation_share 0.65"
    trainer, rows = build(tmp_path, bert, flags)
    all_labels = stock_batch(trainer, task, trainer.train_dataset)["labels"]
    batch = stock_batch(trainer, task, rows)
    labels = batch.pop("labels")

    def weighted_loss():
        logits = trainer.model(**batch).logits
        if task == "multi_label":
            return binary_cross_entropy_with_logits(logits, labels, pos_weight=1 / all_labels.mean(0) - 1)
        seen = all_labels[all_labels >= 0].numpy()
        weights = torch.tensor(compute_class_weight("balanced", classes=np.unique(seen), y=seen)).float()
        assert weights.max() > 1.05 * weights.min()
        return cross_entropy(logits.flatten(0, -2), labels.flatten(), weights)

    assert_is_the_plain_batch(trainer, rows, weighted_loss)


def test_class_weights_are_refused_beside_a_loss_of_ones_own(tmp_path, bert):
    trainer, _ = build(tmp_path, bert, "--class_weights balanced", compute_loss_func=lambda *_, **__: 0)
    with pytest.raises(UserError, match="class_weights would do nothing"):
        trainer.train()


@pytest.mark.parametrize("flags", ["", "--lora_rank 2 --lora_dropout 0.2"])
@pytest.mark.parametrize("task", MODELS)
def test_an_evicted_run_ends_with_an_unbroken_runs_bytes(tmp_path, request, task, flags):
    flags += f" --task {task} --model_name_or_path {request.getfixturevalue(MODELS[task])} --learning_rate 0.01"
    flags += " --num_train_epochs 2 --load_best_model_at_end"
    job = Job(tmp_path / "evicted", flags)
    job.start("", At(STEP, 2)).wait(143)
    job.start("", At(EVALUATION, 1)).wait(143)
    last = job.finish()
    assert last.outcome == Job(tmp_path / "whole", flags).finish().outcome
    assert len(last.record["starts"]) == 3 and "predicts as the trained one does" in last.output
    best = {"multi_label": "highest micro_f1", "regression": "lowest mse", "token_classification": "highest f1"}
    assert f"the one with the {best.get(task, 'lowest loss')}" in last.output
    if "--lora_dropout" in flags:
        assert '"lora_dropout": 0.2' in (last.results / "model/adapter/adapter_config.json").read_text()


def test_two_processes_score_all_the_rows(tmp_path, bert):
    flags = f"--task regression --model_name_or_path {bert} --learning_rate 0 --max_steps 2 --bf16 false"
    one = Job(tmp_path / "one", flags).finish()
    two, _ = Job(tmp_path / "two", flags, staging=False).run_ranks(2)
    assert two.record["metrics"] == pytest.approx(one.record["metrics"], rel=1e-3)


@pytest.mark.parametrize("task", MODELS)
def test_trainers_own_evaluation_gives_the_same_loss_and_takes_a_metric(tmp_path, request, task):
    model = request.getfixturevalue(MODELS[task])
    plain, _ = build(tmp_path, model, f"--task {task}")
    hooked, _ = build(tmp_path, model, f"--task {task}", compute_metrics=lambda found: {"rows": len(found.label_ids)})
    expected, found = plain.evaluate(), hooked.evaluate()
    assert (found["eval_loss"], found["eval_rows"]) == (expected["eval_loss"], len(plain.eval_dataset))


@pytest.mark.parametrize("task", ["multi_label", "regression", "token_classification"])
def test_t5_is_delivered_for_the_tasks_with_a_head_too(tmp_path, t5, task):
    process = Job(tmp_path, f"--task {task} --model_name_or_path {t5} --max_steps 1").finish()
    assert "predicts as the trained one does" in process.output
