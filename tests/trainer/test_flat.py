"""Flat micro-batches give the plain batch's loss and gradient, with no padding and no wait for the device.

Flash attention needs a GPU, so its sums are done row by row here. On torch's meta device, which has shapes and no
values, the real operator is called, and whatever would have to wait for a value fails.
"""

import itertools
import random
import sys
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from htctune.resume.health import Health
from htctune.trainer import gradients, output_head
from htctune.trainer.micro_batches import FLAT_TO_PADDED, Budget, length, split_into_micro_batches
from htctune.trainer.speed import flat, flat_proof, packing
from tests import tiny
from tests.trainers import assert_is_the_plain_batch, build, take_gradients

FLASH = flat.within_rows
TASKS = ["classification", "multi_label", "regression", "token_classification"]


def row_by_row(query, key, value, bounds, longest, dropout, is_causal, scale):
    parts = []
    for start, end in itertools.pairwise(bounds.tolist()):
        assert end - start <= longest
        row = (each[start:end].transpose(0, 1) for each in (query, key, value))
        options = {"dropout_p": dropout, "is_causal": is_causal, "scale": scale, "enable_gqa": True}
        parts.append(torch.nn.functional.scaled_dot_product_attention(*row, **options).transpose(0, 1))
    return torch.cat(parts)


@pytest.fixture(autouse=True)
def as_on_a_recent_card(monkeypatch):
    monkeypatch.setattr(flat, "within_rows", row_by_row)
    monkeypatch.setattr(flat_proof, "can_run_flat", lambda _: True)


def decoder_of(folder, family, **changes):
    options = {"num_key_value_heads": 1, "head_dim": 16, "pad_token_id": None, "initializer_range": 0.2} | changes
    options["special"] = ["<|endoftext|>"]  # which Qwen's tokenizer would add
    return tiny.make_decoder(folder / "model", config_class=transformers.CONFIG_MAPPING[family], **options)


@pytest.mark.parametrize("family", flat.DECODERS)
def test_each_decoder_gives_the_plain_batch(tmp_path, family):
    trainer, rows = build(tmp_path, decoder_of(tmp_path, family, initializer_range=0.05), "--task causal")
    assert trainer.memory.flat_width >= max(map(length, rows))
    assert_is_the_plain_batch(trainer, rows)


@pytest.mark.parametrize("family", packing.FAMILIES)
def test_each_encoder_gives_the_plain_batch(tmp_path, bert, family):
    transformers.AutoTokenizer.from_pretrained(bert).save_pretrained(tmp_path / "model")
    config = transformers.AutoConfig.for_model(family, vocab_size=700, pad_token_id=0, **tiny.SIZE)
    transformers.AutoModel.from_config(config).save_pretrained(tmp_path / "model")
    trainer, rows = build(tmp_path, tmp_path / "model", "")
    assert trainer.memory.flat_width
    assert_is_the_plain_batch(trainer, rows)


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        *(("bert", f"--task {task} --lora_rank 2") for task in TASKS),
        ("decoder", "--task classification"),
        ("decoder", "--task causal --lora_rank 2"),
    ],
)
def test_each_task_with_checkpointed_activations_too(tmp_path, request, model, flags):
    trainer, rows = build(tmp_path, request.getfixturevalue(model), f"{flags} --token_budget 200")
    trainer.memory.restore([200, True])
    assert trainer.memory.flat_width
    found = trainer.training_step(trainer.model, {"rows": rows}), take_gradients(trainer.model)
    trainer.memory.budget = Budget(10_000, 10_000)
    expected = trainer.training_step(trainer.model, {"rows": rows}), take_gradients(trainer.model)
    torch.testing.assert_close(found, expected, atol=1e-6, rtol=1e-4)


def test_rows_that_outgrow_a_sliding_window_stay_padded(tmp_path):
    model = decoder_of(tmp_path, "mistral", sliding_window=40, initializer_range=0.05)
    trainer, rows = build(tmp_path, model, "--task causal --token_budget 200")
    assert min(map(length, rows)) < trainer.memory.flat_width == 40 < max(map(length, rows))
    assert_is_the_plain_batch(trainer, rows)


def across_rows(query, key, value, bounds, _, *rest):
    return row_by_row(query, key, value, bounds[[0, -1]], sys.maxsize, *rest)


def without_a_gradient(query, key, value, *rest):
    return row_by_row(query.detach() + 0 * query, key.detach() + 0 * key, value.detach() + 0 * value, *rest)


@pytest.mark.parametrize("kernel", [across_rows, without_a_gradient, FLASH], ids=["leaks", "backward", "is absent"])
def test_a_kernel_that_fails_its_test_is_not_used(tmp_path, monkeypatch, kernel):
    warnings = []
    monkeypatch.setattr(flat, "within_rows", kernel)
    monkeypatch.setattr(flat_proof.log, "warning", warnings.append)
    trainer, _ = build(tmp_path, decoder_of(tmp_path, "llama"), "--task causal")
    assert trainer.memory.flat_width == 0 and trainer.model.config._attn_implementation == "sdpa"
    assert len([line for line in warnings if "stay padded" in line and "\n" not in line]) == 1


def test_a_leak_is_found_also_in_a_model_that_hardly_feels_it(tmp_path, bert, monkeypatch):
    monkeypatch.setattr(flat, "within_rows", across_rows)
    trainer, _ = build(tmp_path, bert, "")
    assert flat_proof._model_error(trainer.model, flat_proof.LENGTHS, nullcontext) < 0.01
    assert trainer.memory.flat_width == 0


def test_rounding_is_no_failure_in_a_model_whose_gradient_feels_it():
    """In bf16, its first layer's gradient differs by about a quarter between the two ways."""
    torch.manual_seed(0)
    shape = tiny.SIZE | {"num_hidden_layers": 8, "vocab_size": 100}
    model = transformers.LlamaModel(
        transformers.LlamaConfig(**shape, initializer_range=0.5, attn_implementation="eager")
    )
    assert flat_proof.proven_longest_row(model, partial(torch.autocast, "cpu", torch.bfloat16))


def test_wrong_positions_are_found(tmp_path, monkeypatch):
    line = flat._Line.__init__

    def backwards(self, *args):
        line(self, *args)
        self.positions = -self.positions

    monkeypatch.setattr(flat._Line, "__init__", backwards)
    assert build(tmp_path, decoder_of(tmp_path, "llama"), "--task causal")[0].memory.flat_width == 0


def test_other_families_stay_padded(tmp_path):
    assert build(tmp_path, decoder_of(tmp_path, "gemma2"), "--task causal")[0].memory.flat_width == 0


class Waits(TorchDispatchMode):
    """Counts what would make the host wait: a look at a value, or a copy that blocks."""

    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_dispatch__(self, operator, _, args=(), kwargs=None):
        kwargs = kwargs or {}
        is_copy = operator is torch.ops.aten._to_copy.default and kwargs.get("device", args[0].device) != args[0].device
        self.count += (is_copy and not kwargs.get("non_blocking")) or "local_scalar" in str(operator)
        return operator(*args, **kwargs)


@pytest.mark.parametrize(
    ("model", "task"), [*(("bert", task) for task in TASKS), ("decoder", "classification"), ("decoder", "causal")]
)
def test_a_step_that_fits_is_one_micro_batch_with_no_padding_and_no_wait(tmp_path, request, monkeypatch, model, task):
    trainer, rows = build(tmp_path, request.getfixturevalue(model), f"--task {task} --token_budget 32768")
    lines = []

    def flash(query, *rest):
        lines.append(len(query))
        return FLASH(query, *rest)

    monkeypatch.setattr(flat, "within_rows", flash)
    monkeypatch.setattr(type(trainer.args), "device", torch.device("meta"))
    monkeypatch.setattr("htctune.trainer.speed.kernels.for_micro_batches", nullcontext)
    monkeypatch.setitem(output_head.LOGITS_PER_CHUNK, "meta", 700 * 100)
    trainer.args.use_cpu = False
    trainer.model.train().to("meta")
    with Waits() as waits:
        trainer.training_step(trainer.model, {"rows": rows})
    assert waits.count == 0 and len(lines) == tiny.SIZE["num_hidden_layers"]
    assert 0.98 < lines[0] / sum(map(length, rows)) <= 1


@pytest.mark.parametrize(
    ("model", "task"),
    [("bert", "classification"), ("decoder", "classification"), ("decoder", "causal"), ("t5", "seq2seq")],
)
def test_padded_micro_batches_have_no_wait_either(tmp_path, request, monkeypatch, model, task):
    trainer, rows = build(tmp_path, request.getfixturevalue(model), f"--task {task} --token_budget 150")
    monkeypatch.setattr("htctune.trainer.speed.kernels.for_micro_batches", nullcontext)
    trainer.memory.budget.flat_width, found = 0, []
    for is_on_cpu in (True, False):
        trainer.args.use_cpu = is_on_cpu
        with Waits() as waits:
            trainer.training_step(trainer.model, {"rows": rows})
        found.append((waits.count, take_gradients(trainer.model)))
    (usual, expected), (left, gradients) = found
    assert usual > 1 and left == 0
    torch.testing.assert_close(gradients, expected)


def test_the_one_wait_of_a_step_is_the_look_at_its_loss():
    health = Health(torch.nn.Linear(1, 1), None)
    with Waits() as waits:
        for _ in range(3):
            health.see(torch.zeros(()))
        assert waits.count == 0
        health.end_step(1, is_last=False)
    assert waits.count == 1


def test_flat_micro_batches_keep_to_the_budget():
    generator = random.Random(0)
    for _ in range(200):
        rows = [{"input_ids": [0] * int(generator.paretovariate(1))} for _ in range(generator.randint(1, 60))]
        budget = Budget(generator.randint(1, 500), 0, flat_width=sys.maxsize)
        micro_batches = split_into_micro_batches(rows, budget)
        assert sum(map(len, micro_batches)) == len(rows)
        for batch in (batch for batch in micro_batches if len(batch) > 1):
            assert sum(map(length, batch)) <= budget.tokens >= len(batch) * length(batch[0]) / FLAT_TO_PADDED


def test_gradients_travel_in_buckets(monkeypatch):
    model, sizes = torch.nn.Sequential(*(torch.nn.Linear(n, n) for n in (2, 2, 10, 2))), []
    for parameter in list(model.parameters())[1:]:
        parameter.grad = torch.rand_like(parameter)
    expected = [torch.zeros(2, 2), *(2 * parameter.grad for parameter in list(model.parameters())[1:])]
    monkeypatch.setattr(gradients, "BUCKET_BYTES", 4 * 20)
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda tensor: sizes.append(tensor.mul_(2).numel()))
    gradients.add_up_gradients(model)
    assert sizes == [12, 100, 16]
    torch.testing.assert_close([parameter.grad for parameter in model.parameters()], expected)
