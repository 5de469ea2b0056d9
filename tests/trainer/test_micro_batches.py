"""The micro-batches of a step fit the device, and add up to the plain batch."""

import functools
import random

import pytest
import torch
import transformers

from htctune.trainer.micro_batches import Budget, budget_for, length, split_into_micro_batches
from tests.trainers import assert_is_the_plain_batch, build


@pytest.mark.parametrize("budget", [1, 150, 10_000])
@pytest.mark.parametrize(
    ("model", "flags"),
    [
        ("bert", ""),
        ("bert", "--lora_rank 2"),
        ("decoder", ""),
        ("decoder", "--task causal"),
        ("decoder", "--task causal --lora_rank 2"),
        ("bert", "--lora_rank 2 --lora_modules word_embeddings query"),
    ],
)
def test_loss_and_gradient_are_those_of_the_plain_batch(tmp_path, request, monkeypatch, model, flags, budget):
    monkeypatch.setattr("htctune.trainer.output_head.LOGITS_PER_CHUNK", {"cpu": 700 * 30})
    assert_is_the_plain_batch(*build(tmp_path, request.getfixturevalue(model), f"{flags} --token_budget {budget}"))


def test_dropout_is_on_from_the_first_step_under_an_adapter(tmp_path, decoder):
    trainer, rows = build(tmp_path, decoder, "--task causal --lora_rank 2")
    trainer.training_step(trainer.model, {"rows": rows})
    assert all(module.training for module in trainer.model.modules())


def test_micro_batches_hold_every_row_once_within_budget_and_with_little_padding():
    generator = random.Random(0)
    for _ in range(200):
        rows = [{"input_ids": [0] * generator.randint(1, 300), "id": n} for n in range(generator.randint(0, 60))]
        budget = Budget(generator.randint(1, 2000), 64)
        micro_batches = split_into_micro_batches(rows, budget)
        assert all(len(batch) * max(map(length, batch)) <= budget.tokens for batch in micro_batches if len(batch) > 1)
        assert sorted(row["id"] for micro_batch in micro_batches for row in micro_batch) == list(range(len(rows)))
        assert all(
            sum(length(micro_batch[0]) - length(row) for row in micro_batch) <= 64 for micro_batch in micro_batches
        )
    assert list(map(len, split_into_micro_batches([{"input_ids": [0] * 10}] * 7, Budget(30, 64)))) == [3, 3, 1]


def test_the_budget_grows_with_the_card(monkeypatch):
    with torch.device("meta"):
        model = transformers.BertModel(transformers.BertConfig())
    budgets = []
    for gigabytes in (2, 10, 16, 141):
        monkeypatch.setattr(
            torch.cuda, "get_device_properties", lambda _, n=gigabytes: type("Card", (), {"total_memory": n * 1e9})
        )
        budgets.append(budget_for(model, torch.device("cuda"), half_precision=True).tokens)
    assert budgets[0] == 1 and 4096 < budgets[1] < budgets[2] < budgets[3] == 32_768


@pytest.mark.parametrize(("width", "micro_batches"), [(384, 1), (4096, 4)])
def test_on_a_gpu_a_narrow_model_pads_rather_than_launch_another_micro_batch(monkeypatch, width, micro_batches):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: type("Card", (), {"total_memory": 141e9}))
    with torch.device("meta"):
        model = transformers.BertModel(transformers.BertConfig(hidden_size=width, num_attention_heads=8))
    rows = [{"input_ids": [0] * (16 * n)} for n in range(1, 33)]
    assert (
        len(split_into_micro_batches(rows, budget_for(model, torch.device("cuda"), half_precision=True)))
        == micro_batches
    )


def test_the_budget_counts_frozen_weights_in_fp32_and_checkpointed_activations(monkeypatch):
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig()).requires_grad_(False)  # 6.7B parameters
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: type("Card", (), {"total_memory": 24e9}))
    budget = functools.partial(budget_for, model, torch.device("cuda"))
    assert budget(half_precision=False).tokens == 1  # the weights alone take 27 GB
    assert budget(True, checkpoints_activations=True).tokens > 5 * budget(True).tokens > 4000
