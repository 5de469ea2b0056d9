"""The overrides that make any Trainer stop at once and resume exactly.

Each step ends in the same order: log, evaluate, save. A signal cuts in before or during the evaluation,
which is then done first thing after the restart.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import torch
from transformers import DefaultFlowCallback, Trainer, TrainerCallback

from htctune.errors import UserError
from htctune.job.job import BaseJob
from htctune.job.machine import device, fsdp_tensors, ranks, slot
from htctune.job.progress import list_scores, write_metrics
from htctune.log import log, with_intervals
from htctune.resume.extras import TrainerExtras
from htctune.resume.health import Health, require_one_precision
from htctune.resume.randomness import ReplayableSampler, reseed
from htctune.resume.reporting import Reporter
from htctune.resume.result import TrainResult
from htctune.resume.saving import Saving
from htctune.resume.weights import load_weights
from htctune.settings import Settings
from htctune.settings.declarations import step_of_pause
from htctune.storage.record import metric_events, without_timings


def make_resumable(trainer: Any, job: BaseJob) -> "Resumable":
    """Puts the overrides in front of the trainer's own class.

    The user has built the trainer already, from any subclass, so changing its class is the only way to reach it.
    """
    own_class = type(trainer)
    saves_own_optimizer = own_class._save_optimizer_and_scheduler is not Trainer._save_optimizer_and_scheduler
    trainer.__class__ = type(own_class.__name__, (Resumable, own_class), {})
    trainer._set_up(job, saves_own_optimizer)
    return trainer


class Resumable(Saving):
    def _set_up(self, job: BaseJob, saves_own_optimizer: bool) -> None:
        super()._set_up(job, saves_own_optimizer)
        self.health = Health(self.model, self.accelerator.scaler)
        self.is_evaluating = False

    def train_to_the_end(self, export: Callable[[Path], None] | None) -> TrainResult:
        job, args, position = self.job, self.args, self.position
        self._adjust_arguments()
        Reporter.replace_reporters(self, job)
        self.add_callback(_Hooks(self))

        with self._writing_to(job.results):  # so that what a callback saves comes home
            self.train(resume_from_checkpoint=str(job.resume_from) if job.resume_from else None)
            if not position.is_final:
                self._evaluate_if(self.eval_dataset is not None)
                self._load_best_weights()
                self._review()
                position.is_over = position.is_final = args.save_only_model = True
                job.checkpoints.save(self.state.global_step, self.write_checkpoint, is_last=True)
            with fsdp_tensors.whole_on_main(self.model):
                seconds = ranks.on_main(lambda: self._deliver(export or self._export))
        unlogged_loss = sum(position.unlogged_loss) / len(position.unlogged_loss)
        return TrainResult(position.metrics, self.state, unlogged_loss, seconds)

    def _adjust_arguments(self) -> None:
        args = self.args
        settings = self.job.settings
        if (
            isinstance(settings, Settings)
            and settings.fsdp
            and ranks.count() > 1
            and not fsdp_tensors.is_sharded(self.model)
        ):
            raise UserError("--fsdp needs the kit's TokenBudgetTrainer, which shards the model. Leave it out.")
        if not args.use_cpu:
            device.usable_gpu()
        require_one_precision(args)
        args.restore_callback_states_from_checkpoint = True  # early stopping's counter, for one
        args.eval_on_start = args.eval_on_start and not self.job.resume_from
        args.logging_nan_inf_filter = args.ignore_data_skip = args.save_only_model = False
        args.dataloader_persistent_workers = args.auto_find_batch_size = False
        if args.dataloader_num_workers and slot.lacks_shared_memory():
            log.warning("/dev/shm is too small for data-loader workers, so the main process loads the data.")
            args.dataloader_num_workers, args.dataloader_prefetch_factor = 0, None
            args.dataloader_multiprocessing_context = None

    def catch_up(self) -> None:
        """Restores the position, and does what the last start left undone.

        It is called when all is loaded, before the first step.
        """
        position, losses = self.position, self.position.unlogged_loss
        self.state.compute_steps(self.args, self.state.max_steps)  # or the checkpoint's logging_steps would win
        self._globalstep_last_logged = position.logged_step
        self._tr_loss += losses[ranks.rank()] if len(losses) == ranks.count() else sum(losses) / len(losses)
        self.health.watch(self.model, self.accelerator.scaler)
        self.job.defers_signals = True
        self.control.should_training_stop = position.is_over
        self._evaluate_if(position.owes_evaluation)
        self._pause_if_due()
        if position.is_in_epoch and self._is_at_end_of_epoch():  # Trainer would go on without telling the callbacks
            self.callback_handler.on_epoch_end(self.args, self.state, self.control)
            self._evaluate_if(self.control.should_evaluate)

    def _is_at_end_of_epoch(self) -> bool:
        return self.control.should_training_stop or float(self.state.epoch or 0).is_integer()

    # Steps

    def _get_train_sampler(self, *args: Any, **kwargs: Any) -> Any:
        sampler = super()._get_train_sampler(*args, **kwargs)
        if sampler is None or self.args.train_sampling_strategy == "batch_rebalance":
            return sampler
        seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
        return ReplayableSampler(sampler, seed, self._train_batch_size, lambda: int(self.state.epoch or 0))

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        if not self.control.should_training_stop:  # Trainer asks only after taking another step
            super()._run_epoch(*args, **kwargs)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        batches = super().get_batch_samples(*args, **kwargs)
        reseed(self.args.seed, "step", self.state.global_step, ranks.rank())
        return batches

    def training_step(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        try:
            loss = super().training_step(*args, **kwargs)
        except UserError:
            # A row that does not fit the GPU leaves the last step whole, and worth keeping.
            if ranks.count() == 1 and self.state.global_step != self.job.checkpoints.saved_step:
                self.job.checkpoints.save(self.state.global_step, self.write_checkpoint, is_last=True)
            raise
        self.health.see(loss)
        return loss

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        """Logs, evaluates and saves, and heeds a signal.

        Trainer calls this after each step, and once more after each epoch.
        """
        control, step = self.control, self.state.global_step
        if self._is_at_end_of_epoch():
            # A resume from an epoch's last step skips the second call, so its work is done in the first.
            DefaultFlowCallback().on_epoch_end(self.args, self.state, control)
        should_evaluate, should_save = control.should_evaluate, control.should_save
        control.should_evaluate = control.should_save = False
        super()._maybe_log_save_evaluate(*args, **kwargs)  # now it only logs
        if self._globalstep_last_logged == step:
            self._tr_loss.zero_()  # Trainer subtracts the sum from itself, which keeps an overflow's NaN for ever

        checkpoints = self.job.checkpoints
        stop_signal, is_timed = checkpoints.poll()
        if stop_signal:
            self.position.owes_evaluation = should_evaluate
            self.stop_for(stop_signal)

        self._evaluate_if(should_evaluate)
        self._pause_if_due()
        is_worth_saving = step != checkpoints.saved_step and not (control.should_training_stop or self.health.bad_steps)
        if is_worth_saving and (is_timed or should_save):
            checkpoints.save_and_go_on(step, self.write_checkpoint, is_timed)

    def heed_signal(self) -> None:
        if stop_signal := ranks.highest(self.job.stop_signal)[0]:
            self.stop_for(stop_signal)

    def stop_for(self, stop_signal: int) -> NoReturn:
        self.job.checkpoints.save_and_stop(self.state.global_step, self.write_checkpoint, stop_signal)

    def _pause_if_due(self) -> None:
        step, wanted = self.state.global_step, self.job.pause_at_step
        if wanted and step == step_of_pause(wanted, self.state.max_steps) and not self.control.should_training_stop:
            self.job.checkpoints.save_and_pause(step, self.write_checkpoint, self._evaluate_for_pause)

    # Evaluation and the best model

    def _evaluate_for_pause(self) -> None:
        """Evaluates for run.json alone.

        An unbroken run might not evaluate here, so the log of metrics must not get it.
        """
        step, history = self.state.global_step, self.state.log_history
        if self.eval_dataset is None:
            return
        if self.position.evaluated_step != step:
            self.pop_callback(Reporter)
            reseed(self.args.seed, "evaluation", step)
            self.is_evaluating = True
            log.info(f"At the pause: {list_scores(without_timings(self.evaluate()))}")
        if ranks.is_main():
            for event in metric_events([event for event in history if event["step"] == step]):
                self.job.run.note_event(event)

    def _evaluate_if(self, is_due: bool) -> None:
        position, step = self.position, self.state.global_step
        if is_due and position.evaluated_step != step:
            reseed(self.args.seed, "evaluation", step)
            position.owes_evaluation = self.is_evaluating = True
            if ranks.is_main():
                self.job.run.note_activity("evaluating")
            metrics = self._evaluate(None, None)
            self._require_watched_metric(metrics)
            position.evaluated_step, self.is_evaluating = step, False
            is_best = self._determine_best_metric(metrics, None) and self.args.load_best_model_at_end
            self.state.best_global_step = None  # or Trainer would look for a folder that is long gone
            if self._is_only_guessing():
                self.state.best_metric = None  # or the first steps would use up the patience
            if is_best:
                position.best_step = step
                self.best.keep(self.model)
            if is_best or position.best_step is None:
                position.metrics = metrics
        position.owes_evaluation = False

    def _is_only_guessing(self) -> bool:
        """Tells whether the watched score has yet to leave 0, or what always giving the commonest labels scores."""
        name, best = str(self.args.metric_for_best_model).removeprefix("eval_"), self.state.best_metric
        guessing = self.scores_of_guessing if isinstance(self, TrainerExtras) else {}
        return bool(self.args.greater_is_better) and best is not None and 0 <= best <= guessing.get(name, 0)

    def _require_watched_metric(self, metrics: dict[str, float]) -> None:
        name = self.args.metric_for_best_model
        if name and name not in metrics and f"eval_{name}" not in metrics:
            raise UserError(
                f"metric_for_best_model is {name}, but an evaluation gives {', '.join(without_timings(metrics))}."
            )

    def _load_best_weights(self) -> None:
        if self.position.best_step is None:
            return
        if self.state.best_metric is None:
            name = self.args.metric_for_best_model
            log.warning(f"{name} never rose above that of guessing. Train for longer, or raise --learning_rate.")
        if ranks.is_main():
            self.best.write()
        ranks.wait_for_all()  # the others read the file
        load_weights(self.model, self.best.path)

    # The end

    def _review(self) -> None:
        if isinstance(self, TrainerExtras):
            review = self.review(self.position.metrics, self.heed_signal)
            self.position.metrics, self.position.warnings = self.position.metrics | review.intervals, review.warnings

    def _export(self, folder: Path) -> None:
        self.save_model(str(folder))
        (folder / "training_args.bin").unlink(missing_ok=True)  # a pickle, full of this slot's paths

    def _deliver(self, export: Callable[[Path], None]) -> float:
        """Delivers the model, and returns how long the run has taken, in all its starts."""
        run, position, step = self.job.run, self.position, self.state.global_step
        write_metrics(run, self.state.log_history)  # whole, whatever a full disk did to it on the way
        run.deliver(export, position.metrics)
        run.note_model(position.best_step, position.warnings)
        for line in with_intervals(position.metrics).values():
            log.info(line)
        for warning in position.warnings:
            log.warning(warning)
        why = "stopped early" if step < self.state.max_steps else f"all {self.state.epoch:.3g} epochs are done"
        if self.args.max_steps == step:
            why = "max_steps is reached"
        best = f" The best model is that of step {position.best_step}." if position.best_step is not None else ""
        where = f"{'goes to' if run.model_url else 'is in'} {run.record.delivered_to}"
        log.info(f"Finished at step {step}: {why}.{best} The model {where}.")
        return sum(start.seconds for start in run.record.starts)


class _Hooks(TrainerCallback):
    """The moments that Trainer offers only to callbacks."""

    def __init__(self, trainer: Resumable) -> None:
        self.trainer = trainer

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.trainer.catch_up()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.trainer.position.is_in_epoch = True
        self.trainer.health.end_step(state.global_step, is_last=control.should_training_stop)

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        self.trainer.position.is_in_epoch = False

    def on_prediction_step(self, *_: Any, **__: Any) -> None:
        if self.trainer.is_evaluating:
            self.trainer.heed_signal()
