"""A language model learns the right tokens, and loads as it is delivered."""

import json

import pytest
import torch
from datasets import Dataset
from transformers import pipeline

from htctune.tasks import TASKS
from htctune.tasks.causal import Causal
from tests.harness import KIT, Job, ask_pipeline, events
from tests.trainers import build


def test_trained_tokens_and_loss_agree_with_trl(tmp_path, decoder):
    from trl import SFTConfig, SFTTrainer

    trainer, _ = build(tmp_path, decoder, "--task causal --validation_share 0")
    chats = [json.loads(line)["messages"] for line in (KIT / "data/chat.jsonl").read_text().splitlines()]
    rows = Dataset.from_list([{"prompt": chat[:1], "completion": chat[1:]} for chat in chats])
    ours = trainer.evaluate()
    args = SFTConfig(tmp_path / "trl", use_cpu=True, bf16=False, per_device_eval_batch_size=len(rows))
    theirs = SFTTrainer(str(decoder), args=args, train_dataset=rows, eval_dataset=rows)
    for row, their_row in zip(trainer.eval_dataset, theirs.eval_dataset, strict=True):
        assert (row["input_ids"], row["trained"]) == (
            their_row["input_ids"],
            [label != -100 for label in their_row["labels"]],
        )
    assert ours["eval_loss"] == pytest.approx(theirs.evaluate()["eval_loss"], rel=1e-5)


def test_full_adapter_and_merged_language_models_load_in_pipeline(tmp_path, decoder):
    answers = {}
    for name, flags in {"full": "", "adapter": "--lora_rank 8", "merged": "--lora_rank 8 --merge_lora"}.items():
        process = Job(tmp_path / name, f"--task causal --model_name_or_path {decoder} --learning_rate 0.01 {flags}")
        process = process.finish("--batch_size 4 --num_train_epochs 6")
        losses = [event["eval_loss"] for event in events(process.results) if "eval_loss" in event]
        assert losses[-1] < losses[0]
        assert process.record["metrics"]["eval_perplexity"] == pytest.approx(torch.e ** losses[-1])
        generate = pipeline("text-generation", model=str(process.results / "model"))
        answers[name] = generate([{"role": "user", "content": "What is a slot?"}], max_new_tokens=8, do_sample=False)
    assert answers["adapter"] == answers["merged"]
    config = json.loads((process.results / "model/adapter/adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"]) == (8, 16)


def test_its_predictions_are_the_pipelines(tmp_path, decoder):
    trainer, rows = build(tmp_path, decoder, "--task causal --validation_share 0 --learning_rate 0.02 --max_steps 40")
    trainer.train()
    trainer.save_model(str(tmp_path / "model"))
    questions = [json.loads(line)["messages"][:1] for line in (KIT / "data/chat.jsonl").read_text().splitlines()[:4]]
    answers = ask_pipeline("text-generation", tmp_path / "model", questions, max_new_tokens=8, do_sample=False)
    expected = [answer[0]["generated_text"][-1]["content"] for answer in answers]
    ours = trainer.task.predict(rows[:4], max_new_tokens=8)
    assert [answer["prediction"] for answer in ours] == expected
    assert all(text.strip() for text in expected)


def test_a_subclass_decides_the_labels_and_counts_them(tmp_path, decoder, monkeypatch):
    class EveryToken(Causal):
        counted = 0

        def target(self, row):
            return row["input_ids"]

        def summed_loss(self, logits, targets):
            self.counted += len(targets)
            return super().summed_loss(logits, targets)

        def validation_metrics(self, loss, scored):
            return {"tokens": self.counted}

    monkeypatch.setitem(TASKS, "causal", EveryToken)
    trainer, _ = build(tmp_path, decoder, "--task causal")
    assert trainer.evaluate()["eval_tokens"] == sum(len(row["input_ids"]) - 1 for row in trainer.eval_dataset)
