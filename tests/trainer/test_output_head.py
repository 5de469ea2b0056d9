"""A language model's logits are made sparingly, and are still its own."""

from functools import partial

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from htctune.trainer import output_head
from htctune.trainer.micro_batches import split_into_micro_batches
from tests import tiny
from tests.trainers import assert_is_the_plain_batch, build, plain_batch, take_gradients


@pytest.mark.parametrize(
    ("family", "options", "is_chunked"),
    [
        ("Gemma2", {"final_logit_softcapping": 0.1, "head_dim": 16}, True),
        ("Cohere", {"logit_scale": 0.3}, True),
        ("Granite", {"logits_scaling": 3.0}, True),
        ("Llama", {"logit_scale": 0.3}, False),  # which Llama ignores
    ],
)
def test_a_model_that_caps_or_scales_its_logits_keeps_doing_so(tmp_path, family, options, is_chunked):
    options = options | {"config_class": getattr(transformers, f"{family}Config"), "pad_token_id": None}
    trainer, rows = build(tmp_path, tiny.make_decoder(tmp_path / "model", **options), "--task causal")
    assert trainer.task.output_head.is_plain == is_chunked
    assert_is_the_plain_batch(trainer, rows)


def test_logits_are_made_in_chunks_and_only_for_trained_tokens(tmp_path, decoder, monkeypatch):
    monkeypatch.setattr("htctune.trainer.output_head.LOGITS_PER_CHUNK", {"cpu": 700 * 30})
    trainer, rows = build(tmp_path, decoder, "--task causal")
    sizes = []
    trainer.task.output_head.layer.register_forward_hook(lambda *call: sizes.append(call[2].numel() // 700))
    trainer.training_step(trainer.model, {"rows": rows})
    assert max(sizes) == 30
    assert sum(sizes) == sum(sum(row["trained"]) for row in rows) + len(
        split_into_micro_batches(rows, trainer.memory.budget)
    )


class Casts(TorchDispatchMode):
    """Counts the copies to another type that have this many numbers."""

    def __init__(self, size):
        super().__init__()
        self.size, self.count = size, 0

    def __torch_dispatch__(self, operator, _, args=(), kwargs=None):
        self.count += operator is torch.ops.aten._to_copy.default and args[0].numel() == self.size
        return operator(*args, **kwargs or {})


def test_more_chunks_cast_the_layer_no_more_often_and_give_the_same_gradient(tmp_path, decoder, monkeypatch):
    trainer, rows = build(tmp_path, decoder, "--task causal")
    head, found = trainer.task.output_head, []
    head.autocast = partial(torch.autocast, "cpu", torch.bfloat16)
    for tokens in (10_000, 3):
        monkeypatch.setitem(output_head.LOGITS_PER_CHUNK, "cpu", 700 * tokens)
        with Casts(head.layer.weight.numel()) as casts:
            trainer.task.loss(rows, torch.Tensor.backward)
        found.append((casts.count, take_gradients(trainer.model)))
    (in_one_chunk, expected), (in_many, gradients) = found
    assert 0 < in_one_chunk == in_many

    plain_batch(trainer, rows).loss.mul(trainer.task.count_targets(rows)).backward()
    for name, exact in take_gradients(trainer.model).items():
        assert max((each[name] - exact).norm() for each in (expected, gradients)) < 0.02 * exact.norm(), name
