"""Running out of memory changes no result."""

import pytest
import torch

from htctune.errors import UserError
from tests.harness import STEP, At, Job
from tests.trainers import build, take_gradients


def limit_memory(trainer, tokens, with_checkpointing, error=torch.OutOfMemoryError):
    """Fails in the last layer, when earlier micro-batches have left gradients behind."""
    passed = []

    def check(_, inputs, output):
        limit = with_checkpointing if trainer.memory.checkpoints_activations else tokens
        if passed and output.shape[0] * output.shape[1] > limit:
            raise error
        passed.append(True)

    return trainer.model.bert.encoder.layer[-1].register_forward_hook(check)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED")])
@pytest.mark.parametrize(("tokens", "needs_checkpointing"), [(60, False), (5, True)])
def test_out_of_memory_redoes_the_step_with_the_same_result(tmp_path, bert, tokens, needs_checkpointing, error):
    trainer, rows = build(tmp_path, bert, "--token_budget 200")
    expected = trainer.training_step(trainer.model, {"rows": rows}), take_gradients(trainer.model)
    limit_memory(trainer, tokens, with_checkpointing=60, error=error)
    redone = trainer.training_step(trainer.model, {"rows": rows}), take_gradients(trainer.model)
    torch.testing.assert_close(redone, expected, atol=1e-6, rtol=1e-4)
    assert 30 <= trainer.memory.budget.tokens <= 60 and trainer.memory.checkpoints_activations == needs_checkpointing


def test_a_row_that_cannot_fit_says_what_to_request(tmp_path, bert):
    trainer, rows = build(tmp_path, bert, "")
    limit_memory(trainer, 5, with_checkpointing=5)
    with pytest.raises(UserError, match=r"does not fit this GPU. Submit again with gpu_memory=\d+GB"):
        trainer.training_step(trainer.model, {"rows": rows})


def test_a_budget_that_was_lowered_survives_a_restart(tmp_path, classify):
    out_of_memory = At("htctune.tasks.classification:Classification.loss", 2, torch.OutOfMemoryError())
    job = Job(tmp_path / "evicted", classify)
    assert "Redoing the step in micro-batches" in job.start("", out_of_memory, At(STEP, 5)).wait(143).output
    assert job.finish().outcome == Job(tmp_path / "whole", classify).finish("", out_of_memory).outcome


@pytest.mark.parametrize(("saved", "restored"), [(50, 50), (5000, 200)])
def test_a_state_without_settings_only_lowers_the_budget(tmp_path, bert, saved, restored):
    trainer, _ = build(tmp_path, bert, "--token_budget 200")
    trainer.restore_device_state([saved, False])
    assert trainer.memory.budget.tokens == restored


def test_a_budget_from_a_start_with_shards_is_not_taken_over(tmp_path, bert, monkeypatch):
    trainer, _ = build(tmp_path, bert, "")
    with monkeypatch.context() as sharded:
        sharded.setattr("htctune.trainer.memory.is_sharded", lambda _: True)
        _, *rest = trainer.device_state()
    usual = trainer.memory.budget.tokens
    trainer.restore_device_state([4 * usual, *rest])
    assert trainer.memory.budget.tokens == usual
