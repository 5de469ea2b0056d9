"""Trainer's hooks work as Hugging Face documents them."""

import csv
import difflib
import json
import signal

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file
from sklearn.metrics import roc_auc_score

from htctune.errors import UserError
from htctune.trainer.token_budget import TokenBudgetTrainer
from tests import tiny
from tests.changes import LOSS, METRIC, changed
from tests.harness import EVALUATION, KIT, STEP, TWO, At, Job, ask_pipeline, events
from tests.predict.rows import near_copies
from tests.trainers import build, plain_batch

TRAIN_PY = (KIT / "train.py").read_text()
COPY = changed(TRAIN_PY, LOSS, METRIC)
with (KIT / "data/sample.csv").open() as file:
    SAMPLE = list(csv.DictReader(file))[:112]  # whole batches for two processes, or Trainer would repeat rows
LABELS = sorted({row["label"] for row in SAMPLE})
# 28 rows of the first class, and 12 of each other.
SKEWED = [row for n, row in enumerate(SAMPLE) if row["label"] == LABELS[0] or n < 48]
HELD = near_copies(SAMPLE)


@pytest.fixture
def copy(tmp_path):
    """Makes jobs of the copy of train.py that the docs show."""
    (tmp_path / "my_train.py").write_text(COPY)
    for name, rows in {"train": SKEWED, "validation": HELD}.items():
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = f"--train_file {tmp_path}/train.jsonl --validation_file {tmp_path}/validation.jsonl --bf16 false"
    return lambda name, flags, script=tmp_path / "my_train.py": Job(tmp_path / name, f"{data} {flags}", script=script)


def stock_run(model, folder):
    """The same training, with no part of the kit."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    train, validation = (
        [dict(tokenizer(row["text"]), label=LABELS.index(row["label"])) for row in rows] for rows in (SKEWED, HELD)
    )
    weights = len(train) / len(LABELS) / torch.tensor([row["label"] for row in train]).bincount()

    def loss(outputs, labels, num_items_in_batch):
        return (weights[labels] * torch.nn.functional.cross_entropy(outputs.logits, labels, reduction="none")).mean()

    def auc(evaluation):
        scores = torch.tensor(evaluation.predictions).softmax(-1)
        return {"auc": roc_auc_score(evaluation.label_ids, scores, multi_class="ovr")}

    transformers.set_seed(42)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(model, num_labels=len(LABELS))
    args = transformers.TrainingArguments(
        folder, per_device_train_batch_size=64, max_steps=12, learning_rate=0.003, adam_epsilon=1e-5, use_cpu=True
    )
    trainer = transformers.Trainer(
        model, args, None, train, validation, tokenizer, compute_loss_func=loss, compute_metrics=auc
    )
    return trainer.train().training_loss, trainer.evaluate(), model.state_dict()


def test_a_weighted_loss_and_an_auc_take_under_20_lines():
    changes = [line for line in difflib.ndiff(TRAIN_PY.splitlines(), COPY.splitlines()) if line[0] in "+-"]
    assert 0 < len(changes) < 20


def test_the_copy_gives_a_stock_trainers_result(copy, tmp_path):
    """Without dropout, and with all rows in each step, since the two draw other random numbers."""
    model = tiny.make_bert(tmp_path / "model", hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    flags = f"--model_name_or_path {model} --batch_size 64 --max_steps 12 --learning_rate 0.003 --adam_epsilon 1e-5"
    flags += " --logging_steps 1 --warmup_steps 0 --fit_head false"
    loss, metrics, weights = stock_run(model, tmp_path / "stock")
    for name, options in {"one": {}, "two": TWO}.items():
        process = copy(name, flags).finish(**options)
        assert process.output.count("because your compute_loss_func rules out micro-batches") == 1
        losses = [event["loss"] for event in events(process.results) if "loss" in event]
        assert np.mean(losses) == pytest.approx(loss, rel=1e-4)
        for metric in ("eval_loss", "eval_auc"):
            assert process.record["metrics"][metric] == pytest.approx(metrics[metric], rel=1e-3), name
        delivered = transformers.AutoModelForSequenceClassification.from_pretrained(process.results / "model")
        torch.testing.assert_close(delivered.state_dict(), weights, atol=1e-4, rtol=0)

    answers = ask_pipeline("text-classification", process.results / "model", [r["text"] for r in HELD], top_k=None)
    scores = [[score["score"] for score in sorted(answer, key=lambda score: score["label"])] for answer in answers]
    auc = roc_auc_score([row["label"] for row in SAMPLE], scores, multi_class="ovr")
    assert process.record["metrics"]["eval_auc"] == pytest.approx(auc, rel=1e-3)
    unweighted = copy("unweighted", flags, KIT / "train.py").finish().results / "model/model.safetensors"
    assert (load_file(unweighted)["classifier.bias"] - weights["classifier.bias"]).abs().max() > 1e-3


def test_the_copy_resumes_exactly_and_can_watch_its_metric(copy, bert):
    flags = f"--model_name_or_path {bert} --batch_size 8 --learning_rate 0.02 --num_train_epochs 5"
    flags += " --metric_for_best_model auc --load_best_model_at_end"
    job, whole = copy("evicted", flags), copy("whole", flags).finish()
    job.evict_at(3), job.evict_at(5)
    job.start("", At(EVALUATION, 3)).wait(143)
    assert "The best model is the one with the highest auc." in job.evict_at(10).output
    assert job.finish().outcome == whole.outcome
    assert whole.record["metrics"]["eval_auc"] == max(event.get("eval_auc", 0) for event in events(whole.results))


def trained(folder, model, flags="", **hooks):
    trainer, _ = build(folder, model, f"--max_steps 3 --optim sgd --learning_rate 0.1 {flags}", **hooks)
    trainer.train()
    return trainer


class Still(TokenBudgetTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        return (outputs.loss * 0, outputs) if return_outputs else outputs.loss * 0


@pytest.mark.parametrize(("model", "flags"), [("bert", ""), ("decoder", "--task causal --batch_size 4")])
def test_an_override_of_compute_loss_decides_the_gradient(tmp_path, request, model, flags):
    model = request.getfixturevalue(model)
    before = build(tmp_path, model, flags)[0].model.state_dict()
    trainer = trained(tmp_path, model, flags, trainer_class=Still)
    torch.testing.assert_close(trainer.model.state_dict(), before, atol=0, rtol=0)
    assert trainer.evaluate()["eval_loss"] == 0


@pytest.mark.parametrize(
    ("model", "flags", "collator"),
    [
        ("bert", "", transformers.DataCollatorWithPadding),
        ("decoder", "--task causal", transformers.DataCollatorForSeq2Seq),
    ],
)
def test_a_stock_collator_is_used_and_changes_nothing(tmp_path, request, model, flags, collator):
    model, sizes = request.getfixturevalue(model), []
    flags += " --batch_size 200"  # all rows, since only job.train fixes their order
    expected = trained(tmp_path, model, flags)

    def collate(rows):
        sizes.append(len(rows))
        return collator(expected.processing_class)(rows)

    trainer = trained(tmp_path, model, flags, data_collator=collate)
    assert sizes.count(len(trainer.train_dataset)) == 3
    torch.testing.assert_close(trainer.model.state_dict(), expected.model.state_dict())


def test_compute_metrics_keeps_the_micro_batches_and_the_tasks_metrics(tmp_path, bert):
    def accuracy(evaluation):
        return {"mine": (evaluation.predictions.argmax(-1) == evaluation.label_ids).mean()}

    trainer, expected = trained(tmp_path, bert, compute_metrics=accuracy), trained(tmp_path, bert)
    torch.testing.assert_close(trainer.model.state_dict(), expected.model.state_dict(), atol=0, rtol=0)
    metrics, usual = trainer.evaluate(), expected.evaluate()
    assert metrics["eval_mine"] == pytest.approx(usual["eval_accuracy"])
    assert all(metrics[name] == usual[name] for name in ("eval_loss", "eval_accuracy", "eval_macro_f1"))


def test_predict_gives_each_rows_logits_in_order_with_or_without_labels(tmp_path, bert):
    trainer = trained(tmp_path, bert)
    rows = list(trainer.eval_dataset)
    output = trainer.predict(trainer.eval_dataset)
    torch.testing.assert_close(torch.tensor(output.predictions), plain_batch(trainer, rows).logits)
    assert [LABELS[label] for label in output.label_ids] == [row["label"] for row in rows]
    assert output.metrics["test_accuracy"] == trainer.evaluate()["eval_accuracy"]
    unlabelled = trainer.predict([{"input_ids": row["input_ids"]} for row in rows])
    assert unlabelled.label_ids is None and np.array_equal(unlabelled.predictions, output.predictions)


def test_an_optimizer_and_a_callback_of_ones_own_are_used(tmp_path, bert):
    class StopAtTwo(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = state.global_step == 2

    optimizer = (torch.optim.Adagrad, {"lr": 0.01})
    trainer = trained(tmp_path, bert, optimizer_cls_and_kwargs=optimizer, callbacks=[StopAtTwo()])
    assert trainer.optimizer.state[trainer.model.classifier.weight]["step"] == 2
    assert "sum" in trainer.optimizer.state[trainer.model.classifier.weight]  # which only Adagrad keeps


@pytest.mark.parametrize("flag", ["token_budget 99", "label_smoothing_factor 0.1"])
def test_a_flag_that_a_loss_of_ones_own_would_ignore_is_refused(tmp_path, bert, flag):
    with pytest.raises(UserError, match=f"{flag.split()[0]} would do nothing"):
        trained(tmp_path, bert, f"--{flag}", compute_loss_func=lambda outputs, *_, **__: outputs.logits.sum())


def edited(lines="", hooks=""):
    """train.py, with some lines before its trainer, and some arguments for it."""
    return TRAIN_PY.replace(
        "    trainer = htctune.TokenBudgetTrainer(\n", f"{lines}\n    trainer = htctune.TokenBudgetTrainer({hooks}\n"
    )


CALLBACK = """
    import transformers
    from transformers.trainer_callback import ExportableState

    class Prune(transformers.TrainerCallback, ExportableState):
        epochs = 0

        def on_epoch_end(self, args, state, control, model, **_):
            self.epochs += 1
            model.classifier.weight.data[:, self.epochs] = 0
            open(f"{args.output_dir}/epochs.txt", "w").write(str(prune.epochs))

        def state(self):
            return {"args": {}, "attributes": {"epochs": self.epochs}}

    prune = Prune()
"""


def test_a_callback_keeps_its_state_hears_of_each_epochs_end_once_and_its_files_come_home(copy, tmp_path, bert):
    (tmp_path / "my_train.py").write_text(edited(CALLBACK, "callbacks=[prune],"))
    flags = f"--model_name_or_path {bert} --learning_rate 0.01 --num_train_epochs 4"  # of 4 steps each
    job, whole = copy("evicted", flags), copy("whole", flags).finish()
    job.evict_at(4), job.evict_at(2)
    job.start("", At("htctune.resume.resumable:_Hooks.on_epoch_end", 1)).wait(143)
    job.start("--save_steps 4", At(STEP, 5, signal.SIGKILL)).wait(-signal.SIGKILL)
    job.evict_at(4)
    last = job.finish()
    assert [start["from_step"] for start in last.record["starts"]] == [0, 4, 6, 8, 12, 16]
    assert last.outcome == whole.outcome
    assert (last.results / "epochs.txt").read_text() == "4"


@pytest.mark.parametrize(("task", "sharding"), [("classification", ""), ("causal", ""), ("causal", "--fsdp")])
def test_a_collator_gives_two_processes_the_same_step_as_one(tmp_path, task, sharding):
    model = tiny.make_decoder(tmp_path / "model", attention_dropout=0.0)
    collator = "DataCollatorForSeq2Seq" if task == "causal" else "DataCollatorWithPadding"
    (tmp_path / "mine.py").write_text(
        edited(f"    from transformers import {collator}", f"data_collator={collator}(data.tokenizer),")
    )
    flags = f"--task {task} --model_name_or_path {model} --batch_size 8 --max_steps 2 --logging_steps 1 --bf16 false"
    flags += " --optim sgd --learning_rate 0.1 --validation_share 0.1 --fit_head false"
    one = Job(tmp_path / "one", flags).finish()
    two, _ = Job(tmp_path / "two", flags, staging=False, script=tmp_path / "mine.py").run_ranks(2, sharding)
    torch.testing.assert_close(*(load_file(run.results / "model/model.safetensors") for run in (one, two)))
    assert events(two.results)[:2] == [pytest.approx(event, rel=1e-4) for event in events(one.results)[:2]]
    assert two.record["metrics"]["eval_loss"] == pytest.approx(one.record["metrics"]["eval_loss"], rel=0.03)


def doubled_loss(self, input_ids, attention_mask, labels=None):
    outputs = transformers.BertForSequenceClassification.forward(self, input_ids, attention_mask, labels=labels)
    return outputs if labels is None else {"loss": 2 * outputs.loss, "logits": outputs.logits}


def test_a_loss_in_the_models_own_forward_is_used(tmp_path, bert):
    def with_own_forward(model, **options):
        model.__class__ = type("Doubled", (type(model),), {"forward": doubled_loss})
        return TokenBudgetTrainer(model=model, **options)

    flags = "--batch_size 200 --max_grad_norm 0"
    expected = trained(tmp_path, bert, f"{flags} --learning_rate 0.2")
    trainer = trained(tmp_path, bert, flags, trainer_class=with_own_forward)
    torch.testing.assert_close(trainer.model.state_dict(), expected.model.state_dict())


def test_the_loss_that_balances_experts_is_kept(tmp_path):
    options = {"config_class": transformers.MixtralConfig, "num_local_experts": 2, "router_aux_loss_coef": 1.0}
    model = tiny.make_decoder(tmp_path / "model", output_router_logits=True, **options)
    trainer, _ = build(tmp_path, model, "--task causal --max_steps 1 --batch_size 200")
    expected = plain_batch(trainer, list(trainer.train_dataset))
    assert expected.aux_loss > 1
    assert trainer.train().training_loss == pytest.approx(expected.loss.item(), rel=1e-4)
