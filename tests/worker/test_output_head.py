"""A language model's logits are made sparingly, and are still its own."""

import pytest
import transformers

from htctune.worker.micro_batches import split_into_micro_batches
from tests import tiny
from tests.trainers import assert_is_the_plain_batch, build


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
    monkeypatch.setattr("htctune.worker.output_head.LOGITS_PER_CHUNK", {"cpu": 700 * 30})
    trainer, rows = build(tmp_path, decoder, "--task causal")
    sizes = []
    trainer.task.output_head.layer.register_forward_hook(lambda *call: sizes.append(call[2].numel() // 700))
    trainer.training_step(trainer.model, {"rows": rows})
    assert max(sizes) == 30
    assert sum(sizes) == sum(sum(row["trained"]) for row in rows) + len(
        split_into_micro_batches(rows, trainer.memory.budget)
    )
