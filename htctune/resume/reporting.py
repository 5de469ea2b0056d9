"""Passes what Trainer reports on to the job's progress, which goes on across starts."""

import json
from typing import Any

import torch
from transformers import PrinterCallback, ProgressCallback, TrainerCallback
from transformers.integrations import TensorBoardCallback, WandbCallback

from htctune.job.job import BaseJob
from htctune.job.machine import device, ranks
from htctune.job.progress import Progress
from htctune.job.tracking import open_tensorboard, open_wandb
from htctune.log import log
from htctune.sizes import checkpoint_bytes
from htctune.storage.record import metric_events, to_json

OF_THE_METHODS = """
    optim learning_rate lr_scheduler_type warmup_steps weight_decay adam_beta1 adam_beta2 max_grad_norm seed
""".split()


class Reporter(TrainerCallback):
    progress: Progress  # once Trainer knows the steps

    def __init__(self, trainer: Any, job: BaseJob) -> None:
        self.trainer, self.job = trainer, job
        self.has_own_optimizer = bool(trainer.optimizer or trainer.optimizer_cls_and_kwargs)

    @classmethod
    def replace_reporters(cls, trainer: Any, job: BaseJob) -> None:
        """Replaces Trainer's reporting callbacks, which draw progress bars and begin anew at each start."""
        for reporter in (ProgressCallback, PrinterCallback, WandbCallback, TensorBoardCallback):
            trainer.pop_callback(reporter)
        if ranks.is_main():
            trainer.add_callback(cls(trainer, job))

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        trainer, run, name = self.trainer, self.job.run, device.device_name(args.device)
        run.note_max_steps(state.max_steps)
        run.note_device(name, gpus=ranks.count() if args.device.type == "cuda" else 0)
        run.note_activity("evaluating" if trainer.position.owes_evaluation else "training")
        precision = "bf16" if args.bf16 else "fp16" if args.fp16 else "fp32"
        arguments = {each: getattr(args, each) for each in OF_THE_METHODS}
        if self.has_own_optimizer:  # which need not heed the arguments
            arguments = {"seed": args.seed}
        arguments |= {"precision": precision, "fit_head": getattr(trainer, "fits_head", False)}
        run.note_training(json.loads(to_json(arguments)))
        run.open()
        run.save_record()
        if trainer.position.is_final:
            log.info("The training is done, so this job takes no step.")
        else:
            log.info(f"Training on {name} in {precision}, with {torch.get_num_threads()} CPU thread(s).")
        if args.load_best_model_at_end:
            best = "highest" if args.greater_is_better else "lowest"
            log.info(f"The best model is the one with the {best} {args.metric_for_best_model}.")

        history = metric_events(state.log_history)
        trackers: list[Any] = []
        if self.job.settings.use_wandb:
            trackers.append(open_wandb(run, history, trainer.events_sent, trainer.note_events_sent))
        if "tensorboard" in args.report_to:
            trackers.append(open_tensorboard(run, history))
        size = checkpoint_bytes(trainer.get_num_trainable_parameters())
        self.progress = Progress(run, self.job.cleanup, state.global_step, state.max_steps, size)
        self.progress.begin(state.log_history, trackers)
        self.job.cleanup.callback(trainer.pop_callback, self)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.progress.end_step(state.global_step)

    def on_log(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.progress.report_latest(state.log_history)
