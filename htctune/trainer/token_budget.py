"""A Trainer that takes the same rows per step on any hardware, and spends next to nothing on padding."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from accelerate.utils import gather_object
from torch.utils.data import DataLoader
from transformers import EarlyStoppingCallback, Trainer
from transformers.trainer_utils import EvalLoopOutput

from htctune.data.rows import Encoded
from htctune.errors import UserError, is_out_of_gpu_memory
from htctune.job.machine import fsdp_tensors, ranks
from htctune.log import log
from htctune.resume.extras import Review, TrainerExtras
from htctune.settings.arguments import PLAIN_HOOKS, idle_arguments
from htctune.settings.flags import raise_all
from htctune.settings.mistakes import unknown_metric
from htctune.trainer import fsdp, plain
from htctune.trainer.gradients import add_up_gradients
from htctune.trainer.head_fit import can_fit_head, fit_head
from htctune.trainer.memory import Memory
from htctune.trainer.micro_batches import collate, length
from htctune.trainer.review import review
from htctune.trainer.speed import cpu, flat_proof, gpu, kernels
from htctune.trainer.task_loss import Backward, TaskLoss

T = TypeVar("T")
EVALUATION_ROWS = 128  # sorted together; a signal is heeded after each such batch


class TokenBudgetTrainer(Trainer, TrainerExtras):
    """Draws a step's rows at random, and runs them in sorted micro-batches. The gradient is that of the plain batch.

    It takes all of Trainer's hooks. plain.py says which of them rule out micro-batches.
    """

    model: Any
    eval_dataset: Any

    def __init__(self, *, task: TaskLoss, **kwargs: Any) -> None:
        model, tokenizer, settings = kwargs["model"], kwargs["processing_class"], task.settings
        self.default_collator = partial(collate, pad_id=tokenizer.pad_token_id)
        kwargs["data_collator"] = kwargs.get("data_collator") or self.default_collator
        self.model_has_own_loss = plain.has_own_loss(model)
        self.is_sharded = fsdp.is_wanted(settings)
        self.scores_of_guessing = {}
        if type(self) is TokenBudgetTrainer and not (kwargs.get("compute_metrics") or kwargs.get("callbacks")):
            raise_all(list(unknown_metric(settings, type(task))))
        with gpu.explaining_out_of_memory(model, kwargs["args"].device):
            if self.is_sharded:
                fsdp.shard(model, kwargs["args"], kwargs.get("optimizers", [None])[0])
            super().__init__(**kwargs)
        args = self.args
        if settings.early_stopping_patience:
            self.add_callback(EarlyStoppingCallback(settings.early_stopping_patience))
        # Trainer takes a model with **kwargs to divide by all GPUs' targets. If it does not, its loss is multiplied.
        self.model_accepts_loss_kwargs &= task.model_takes_target_count

        self.task = task
        task.smoothing = args.label_smoothing_factor
        with fsdp.head_made_whole(self.model):
            task.attach(self.model, tokenizer, self.accelerator.autocast)
            if self.train_dataset is not None and self.is_encoded_by_task(self.train_dataset):
                task.fit(self.train_dataset)

        self.memory: Memory
        if self.is_sharded:
            self.memory = fsdp.ShardedMemory(self.model, args, settings.token_budget)
            self.accelerator.prepare_model(self.model, device_placement=False, evaluation_mode=True)  # for autocast
        else:
            self.memory = Memory(self.model, args, settings.token_budget, task.packs_rows, self._flat_width())
        if args.device.type == "cpu":
            cpu.keep_kernels(64)
        if scaler := self.accelerator.scaler:  # it sets itself up at its first loss, which a GPU with no rows never has
            scaler.scale(torch.zeros((), device=args.device))
        if ranks.count() > 1:  # NCCL takes its memory at the first use, when torch might hold all that the GPU has
            torch.distributed.all_reduce(torch.zeros(1, device=args.device))

    def _flat_width(self) -> int:
        if not (self.task.runs_flat and flat_proof.can_run_flat(self.args)) or self._why_plain():
            return 0
        with kernels.for_plain_batches(self.args):
            return flat_proof.proven_longest_row(self.model, self.accelerator.autocast)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("resume_from_checkpoint"):  # a run that has begun keeps its flags
            hooks = ["compute_metrics"] * bool(self.compute_metrics) + PLAIN_HOOKS * bool(self._why_plain())
            raise_all(list(idle_arguments(self.task.settings.trainer, hooks)))
        if reason := self._why_plain():
            plain.refuse_what_it_ignores(self, reason)
            log.info(f"Training on plain padded batches, which is slower, because {reason} rules out micro-batches.")
        if self.optimizer or self.optimizer_cls_and_kwargs:
            log.warning(
                "The script has an optimizer of its own. --optim, --learning_rate, --weight_decay and the like "
                "do nothing unless the script passes them on."
            )
        self.fits_head = bool(self.task.settings.fit_head) and can_fit_head(self)
        with gpu.explaining_out_of_memory(self.model, self.args.device):
            if self.fits_head and not (args or kwargs.get("resume_from_checkpoint")):
                fit_head(self)
            return super().train(*args, **kwargs)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        fsdp_tensors.drop_whole_copies(self.model)  # which an earlier evaluation has left
        with _blaming("--optim"):
            return super().create_optimizer(*args, **kwargs)

    def create_scheduler(self, *args: Any, **kwargs: Any) -> Any:
        with _blaming("--lr_scheduler_type and --lr_scheduler_kwargs"):
            return super().create_scheduler(*args, **kwargs)

    # What was learnt about the GPU shapes later steps, so `job.train` keeps it for a start on the same kind of GPU.

    def device_state(self) -> list[Any]:
        return self.memory.state()

    def restore_device_state(self, state: list[Any]) -> None:
        self.memory.restore(state)

    # Training

    def get_train_dataloader(self) -> DataLoader:
        if self._why_plain():
            return super().get_train_dataloader()
        return self._row_loader(self.train_dataset, self._train_batch_size, self._get_train_sampler())

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        if "rows" not in inputs:
            return self._plain_step(self.model if self.is_sharded else model, inputs, num_items_in_batch)
        rows = inputs["rows"]
        targets = self.task.weight_of(rows)
        self._set_mode("train")

        def backward(loss: torch.Tensor) -> None:
            # FSDP takes the mean of the processes' gradients, where their sum is wanted.
            self.accelerator.backward(loss / (targets / ranks.count() if self.is_sharded else targets))

        with kernels.for_micro_batches(self.args):
            losses = self.memory.retrying(partial(self._each_micro_batch, rows, self.task.loss, backward))
        loss = sum(losses, torch.zeros((), device=self.args.device))
        if ranks.count() > 1 and not self.is_sharded:
            add_up_gradients(self.model)
        return loss / targets * ranks.count()  # Trainer averages this over the processes

    def _plain_step(self, model: Any, inputs: Any, num_items_in_batch: Any) -> torch.Tensor:
        try:
            with kernels.for_plain_batches(self.args):
                return super().training_step(model, inputs, num_items_in_batch)
        except RuntimeError as error:
            if not is_out_of_gpu_memory(error):
                raise
            raise UserError(
                "A plain batch does not fit this GPU. Submit again with a larger gpu_memory= or with "
                "--gradient_checkpointing, or start a run with a lower --batch_size or --max_length."
            ) from None

    def _why_plain(self) -> str | None:
        if hook := plain.own_loss_or_collator(self):
            return f"your {hook}"
        if self.args.optim in ("lomo", "adalomo"):  # which steps during the backward pass
            return "that optimizer"
        return None if self.is_encoded_by_task(self.train_dataset) else "the form of your train_dataset"

    def _wrap_model(self, model: Any, training: bool = True, dataloader: Any = None) -> Any:
        """Wraps the model in anything, to keep Trainer from adding DDP, which would copy the gradients."""
        needs_no_ddp = self.is_sharded or (ranks.count() > 1 and not self._why_plain())
        return torch.nn.Sequential(model) if training and needs_no_ddp else model

    def _get_grad_norm(self, *args: Any, **kwargs: Any) -> Any:
        """Joins the shards' norms, since under --fsdp Trainer would log that of one."""
        return fsdp_tensors.joined(super()._get_grad_norm(*args, **kwargs))

    # Evaluation

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader:
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(dataset, str):
            dataset = self.eval_dataset[dataset]
        has_hook = self.compute_metrics or plain.own_loss_or_collator(self) or plain.overrides(self, "prediction_step")
        if has_hook or dataset is None or not self.is_encoded_by_task(dataset):
            return super().get_eval_dataloader(dataset)
        return self._row_loader(dataset, EVALUATION_ROWS, None)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        """Computes the task's metrics. For `predict` and for the user's hooks, Trainer's own loop runs too."""
        if not isinstance(dataloader.dataset, plain.PlainRows):
            metrics = self._task_metrics(dataloader, metric_key_prefix)
            return EvalLoopOutput(np.empty(0), None, metrics, num_samples=len(dataloader.dataset))

        with kernels.for_plain_batches(self.args), plain.mean_for_each_batch(self.args):
            output = super().evaluation_loop(
                dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
            )
        rows, users = dataloader.dataset.rows, dict(output.metrics or {})
        if not self.is_encoded_by_task(rows):
            return output
        if not plain.own_loss_or_collator(self):
            users.pop(f"{metric_key_prefix}_loss", None)  # ours weighs all targets alike, and Trainer's all batches
        ours = self._task_metrics(self._row_loader(rows, EVALUATION_ROWS, None), metric_key_prefix)
        return EvalLoopOutput(output.predictions, output.label_ids, ours | users, output.num_samples)

    def _task_metrics(self, dataloader: DataLoader, prefix: str) -> dict[str, float]:
        self._set_mode("eval")
        loss, targets, scored = torch.zeros((), device=self.args.device), 0, []
        for batch in dataloader:
            for summed_loss, rows in self.without_gradients(batch["rows"], self.task.evaluate):
                loss += summed_loss
                scored += rows
            targets += self.task.count_targets(batch["rows"])
            self.callback_handler.on_prediction_step(self.args, self.state, self.control)
        scored = gather_object(scored)
        metrics = self.task.validation_metrics(self.accelerator.reduce(loss, "sum").item() / targets, scored)
        self.scores_of_guessing = self.task.scores_of_guessing(scored)
        return {f"{prefix}_{name}": value for name, value in metrics.items()}

    def review(self, metrics: dict[str, float], heed_signal: Callable[[], None]) -> Review:
        self._set_mode("eval")
        return review(self, metrics, heed_signal)

    def evaluation_batches(self) -> DataLoader:
        return self._row_loader(self.eval_dataset, EVALUATION_ROWS, None)

    # What both share

    def without_gradients(self, rows: list[Encoded], work: Callable[[list[Encoded]], T]) -> list[T]:
        with torch.no_grad(), kernels.for_micro_batches(self.args):
            return self.memory.retrying(partial(self._each_micro_batch, rows, work))

    def _each_micro_batch(
        self, rows: list[Encoded], work: Callable[..., T], backward: Backward | None = None
    ) -> list[T]:
        """Does the work on each micro-batch of this process's rows. In training, the work is given `backward` too."""
        results = []
        for micro_batch in self.memory.micro_batches(_own_rows(rows)):
            if not micro_batch:
                fsdp.lend_shards(self.task, min(rows, key=length), backward)
                continue
            lengths = list(map(length, micro_batch))
            with kernels.attention(self.model, self.args, self.memory.budget, lengths, is_training=bool(backward)):
                results.append(work(micro_batch, backward) if backward else work(micro_batch))
        return results

    def _row_loader(self, dataset: Any, rows: int, sampler: Any) -> DataLoader:
        """Makes a loader whose batches are lists of rows, which only the step splits and pads."""
        return DataLoader(
            dataset,
            rows,
            sampler=sampler,
            collate_fn=_as_batch,
            drop_last=sampler is not None and self.args.dataloader_drop_last,
            num_workers=self.args.dataloader_num_workers,
            prefetch_factor=self.args.dataloader_prefetch_factor,
            multiprocessing_context=self.args.dataloader_multiprocessing_context,
        )

    def _get_dataloader(self, dataset: Any, description: str, batch_size: int, *args: Any, **kwargs: Any) -> DataLoader:
        """Adapts the rows for plain batches. Trainer makes all its loaders here."""
        if kwargs.get("is_training"):
            batch_size //= ranks.count()  # --batch_size counts the rows of all GPUs
        return super()._get_dataloader(plain.PlainRows(dataset, self.task), description, batch_size, *args, **kwargs)

    def is_encoded_by_task(self, dataset: Any) -> bool:
        return dataset is None or self.task.has_targets(next(iter(dataset)))

    def _set_mode(self, mode: str) -> None:
        """Switches the model, and an optimizer that has modes too, as the schedule-free ones do."""
        getattr(self.model, mode)()
        if hasattr(self.optimizer, mode):
            getattr(self.optimizer, mode)()


@contextmanager
def _blaming(flags: str) -> Iterator[None]:
    try:
        yield
    except (ImportError, TypeError, ValueError) as error:
        raise UserError(f"Check {flags}: {error}") from None


def _as_batch(rows: list[Encoded]) -> dict[str, list[Encoded]]:
    return {"rows": rows}


def _own_rows(rows: list[Encoded]) -> list[Encoded]:
    """Picks this process's rows of the step. Dealing them out by length gives each about the same work."""
    return sorted(rows, key=length, reverse=True)[ranks.rank() :: ranks.count()]
