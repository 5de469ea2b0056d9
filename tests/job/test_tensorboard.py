"""TensorBoard shows one run, however many starts it took."""


def test_tensorboard_shows_validation_loss_across_restarts(job):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    job.evict_at(10, "--report_to tensorboard")
    board = EventAccumulator(str(job.finish("--report_to tensorboard").results / "tensorboard")).Reload()
    assert [event.step for event in board.Scalars("eval/loss")] == [7, 14, 21]
    assert [event.step for event in board.Scalars("train/loss")] == list(range(2, 21, 2))
