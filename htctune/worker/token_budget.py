"""A Trainer that takes the same rows per step on any hardware, and spends next to nothing on padding."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object
from torch.utils.data import DataLoader
from transformers import Trainer
from transformers.trainer_utils import EvalLoopOutput

from htctune.data.rows import Encoded
from htctune.errors import UserError, is_out_of_gpu_memory
from htctune.job import ranks, shards
from htctune.log import log
from htctune.worker import cpu, flat_proof, four_bits, gpu, kernels, plain, sharding
from htctune.worker.gradients import add_up_gradients, clip_if_needed
from htctune.worker.memory import Memory
from htctune.worker.micro_batches import collate, length

EVALUATION_ROWS = 128  # sorted together; a signal is heeded after each such batch


class TokenBudgetTrainer(Trainer):
    """Draws a step's rows at random, and runs them in sorted micro-batches. The gradient is that of the plain batch.

    It takes all of Trainer's hooks. plain.py says which of them rule out micro-batches.
    """

    model: Any
    eval_dataset: Any

    def __init__(self, *, task: Any, token_budget: int | None = None, **kwargs: Any) -> None:
        pad_id = kwargs["processing_class"].pad_token_id
        self.default_collator = partial(collate, pad_id=pad_id)
        kwargs["data_collator"] = kwargs.get("data_collator") or self.default_collator
        self.model_has_own_loss = plain.has_own_loss(kwargs["model"])
        self.is_sharded = getattr(kwargs["args"], "is_sharded", False)
        with gpu.explaining_out_of_memory(kwargs["model"], kwargs["args"].device):
            if self.is_sharded:
                sharding.shard(kwargs["model"], kwargs["args"], kwargs.get("optimizers", [None])[0])
            super().__init__(**kwargs)
        args = self.args
        # Trainer takes a model with **kwargs to divide by all GPUs' targets. If it does not, its loss is multiplied.
        self.model_accepts_loss_kwargs &= task.model_takes_target_count
        self.balances_classes = getattr(args, "class_weights", None) == "balanced"
        with sharding.head_made_whole(self.model):
            self.task = task(self.model, pad_id, args.label_smoothing_factor, self.accelerator.autocast)
            if self.train_dataset is not None and self._is_encoded_by_task(self.train_dataset):
                self.task.fit(self.train_dataset, self.balances_classes)
        self.memory: Memory
        if self.is_sharded:
            self.memory = sharding.ShardedMemory(self.model, args, token_budget)
            self.accelerator.prepare_model(self.model, device_placement=False, evaluation_mode=True)  # for autocast
        else:
            self.memory = Memory(self.model, args, token_budget, task.packs_rows, self._flat_width())
        if args.device.type == "cpu":
            cpu.tune_allocators(saves_memory=self.is_sharded or bool(four_bits.rounded_layers(self.model)))
        if scaler := self.accelerator.scaler:  # it sets itself up at its first loss, which a GPU with no rows never has
            scaler.scale(torch.zeros((), device=args.device))
        if ranks.count() > 1:  # NCCL takes its memory at the first use, when torch might hold all that the card has
            torch.distributed.all_reduce(torch.zeros(1, device=args.device))

    def _flat_width(self) -> int:
        if not (self.task.runs_flat and flat_proof.can_run_flat(self.args)) or self._why_plain():
            return 0
        with kernels.for_plain_batches(self.args):
            return flat_proof.proven_longest_row(self.model, self.accelerator.autocast)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        if reason := self._why_plain():
            plain.refuse_what_it_ignores(self, reason)
            log.info(f"Training on plain padded batches, which is slower, because {reason} rules out micro-batches.")
        if self.optimizer or self.optimizer_cls_and_kwargs:
            log.warning(
                "The script has an optimizer of its own. --optim, --learning_rate, --weight_decay and the like "
                "do nothing unless the script passes them on."
            )
        with gpu.explaining_out_of_memory(self.model, self.args.device):
            return super().train(*args, **kwargs)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        shards.drop_whole_copies(self.model)  # which an earlier evaluation has left
        with _blaming("--optim"):
            return super().create_optimizer(*args, **kwargs)

    def create_scheduler(self, *args: Any, **kwargs: Any) -> Any:
        with _blaming("--lr_scheduler_type and --lr_scheduler_kwargs"):
            return super().create_scheduler(*args, **kwargs)

    # What was learnt about the card shapes later steps, so `job.train` keeps it for a start on the same kind of card.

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

        is_whole_on_cpu = self.args.device.type == "cpu" and not self.is_sharded
        embeddings = cpu.sparse_embeddings(self.model) if is_whole_on_cpu else nullcontext()
        with kernels.for_micro_batches(self.args), embeddings:
            loss = self.memory.retrying(lambda: self._summed_loss(rows, backward))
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
        return None if self._is_encoded_by_task(self.train_dataset) else "the form of your train_dataset"

    def _wrap_model(self, model: Any, training: bool = True, dataloader: Any = None) -> Any:
        """Any wrapper keeps Trainer from adding DDP, whose buffers would hold a second copy of the gradients."""
        needs_no_ddp = self.is_sharded or (ranks.count() > 1 and not self._why_plain())
        return torch.nn.Sequential(model) if training and needs_no_ddp else model

    def _clip_grad_norm(self, model: Any) -> Any:
        if not self.args.use_cpu or self.is_sharded:  # to look at the norm, we would have to wait for the GPU
            return super()._clip_grad_norm(model)
        self.accelerator.unscale_gradients()
        return clip_if_needed(model, self.args.max_grad_norm)

    def _get_grad_norm(self, *args: Any, **kwargs: Any) -> Any:
        """Under --fsdp, Trainer would log that of one shard."""
        return shards.joined(super()._get_grad_norm(*args, **kwargs))

    # Evaluation

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader:
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(dataset, str):
            dataset = self.eval_dataset[dataset]
        has_hook = self.compute_metrics or plain.own_loss_or_collator(self) or plain.overrides(self, "prediction_step")
        if has_hook or dataset is None or not self._is_encoded_by_task(dataset):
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
        """The task's metrics. For `predict` and for the user's hooks, Trainer's own loop runs too."""
        if not isinstance(dataloader.dataset, plain.PlainRows):
            metrics = self._task_metrics(dataloader, metric_key_prefix)
            return EvalLoopOutput(np.empty(0), None, metrics, num_samples=len(dataloader.dataset))

        with kernels.for_plain_batches(self.args), plain.mean_for_each_batch(self.args):
            output = super().evaluation_loop(
                dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
            )
        rows, users = dataloader.dataset.rows, dict(output.metrics or {})
        if not self._is_encoded_by_task(rows):
            return output
        if not plain.own_loss_or_collator(self):
            users.pop(f"{metric_key_prefix}_loss", None)  # ours weighs all targets alike, and Trainer's all batches
        ours = self._task_metrics(self._row_loader(rows, EVALUATION_ROWS, None), metric_key_prefix)
        return EvalLoopOutput(output.predictions, output.label_ids, ours | users, output.num_samples)

    def _task_metrics(self, dataloader: DataLoader, prefix: str) -> dict[str, float]:
        def measure(rows: list[Encoded], tally: torch.Tensor, done: int) -> torch.Tensor:
            self.task.tally = tally.clone()  # a second try must not count rows twice
            del self.task.outcomes[done:]
            return self._summed_loss(rows, None)

        self._set_mode("eval")
        self.task.start_evaluation()
        self.task.outcomes = []
        loss, targets = torch.zeros((), device=self.args.device), 0
        for batch in dataloader:
            with torch.no_grad(), kernels.for_micro_batches(self.args):
                loss += self.memory.retrying(partial(measure, batch["rows"], self.task.tally, len(self.task.outcomes)))
            targets += self.task.targets(batch["rows"])
            self.callback_handler.on_prediction_step(self.args, self.state, self.control)
        self.task.tally = self.accelerator.reduce(self.task.tally, "sum")
        self.task.outcomes = gather_object(self.task.outcomes)
        metrics = self.task.metrics(self.accelerator.reduce(loss, "sum").item() / targets)
        self.scores_of_guessing = self.task.scores_of_guessing()  # which early stopping waits to see beaten
        return {f"{prefix}_{name}": value for name, value in metrics.items()}

    # What both share

    def _summed_loss(self, rows: list[Encoded], backward: Any) -> torch.Tensor:
        total = torch.zeros((), device=self.args.device)
        with cpu.weights_rounded_once() if self.args.use_cpu and not self.is_sharded else nullcontext():
            for micro_batch in self.memory.micro_batches(_own_share(rows)):
                if not micro_batch:
                    sharding.lend_shards(self.task, min(rows, key=length), backward)
                    continue
                lengths = list(map(length, micro_batch))
                with kernels.attention(self.model, self.args, self.memory.budget, lengths, is_training=bool(backward)):
                    total += self.task.loss(micro_batch, backward)
        return total

    def _row_loader(self, dataset: Any, rows: int, sampler: Any) -> DataLoader:
        """Its batches are lists of rows, which only the step splits and pads."""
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
        """Trainer makes all its loaders of plain batches here."""
        if kwargs.get("is_training"):
            batch_size //= ranks.count()  # --batch_size counts the rows of all GPUs
        return super()._get_dataloader(plain.PlainRows(dataset, self.task), description, batch_size, *args, **kwargs)

    def _is_encoded_by_task(self, dataset: Any) -> bool:
        return dataset is None or self.task.has_targets(next(iter(dataset)))

    def _set_mode(self, mode: str) -> None:
        """Some optimizers, such as the schedule-free ones, have the model's two modes too."""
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


def _own_share(rows: list[Encoded]) -> list[Encoded]:
    """Every process sees the whole step. Dealing it out by length gives each about the same work."""
    return sorted(rows, key=length, reverse=True)[ranks.rank() :: ranks.count()]
