"""Takes the same step with the kit's trainer and with a plain one, and compares result and speed."""

import itertools
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoTokenizer, PrinterCallback, Trainer, TrainerCallback

from htctune.data.rows import Encoded
from htctune.models.loading import load_for_training
from htctune.models.precision import Hardware
from htctune.models.source import find_model
from htctune.selftest import made_up
from htctune.settings import Settings
from htctune.storage.migrations import NEW_RUN
from htctune.tasks import TASKS
from htctune.trainer.token_budget import TokenBudgetTrainer
from htctune.trainer.training_arguments import arguments_for

ROUNDS, ROWS, STEPS = 3, 16, 10
# The weights never move, so every step is the same one. That gives fp16 time to find its scale.
# The limit on the gradient's norm is never reached, but with a limit Trainer takes that scale off.
ARGUMENTS = {"learning_rate": 0.0, "max_grad_norm": 1e9, "max_steps": STEPS, "disable_tqdm": True, "report_to": "none"}


@dataclass
class Comparison:
    loss: float  # the difference, as a fraction of the plain one
    gradient: float
    seconds: float  # for a step
    plain_seconds: float
    is_flat: bool = False


class Watch(TrainerCallback):
    def __init__(self) -> None:
        self.step_ends: list[float] = []
        self.gradient = torch.empty(0)
        self.loss = 0.0
        self.is_flat = False

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        if state.global_step == STEPS - 1:
            self.gradient = torch.cat([p.grad.flatten().cpu() for p in model.parameters() if p.grad is not None])

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if args.device.type == "cuda":
            torch.cuda.synchronize()
        self.step_ends.append(time.perf_counter())

    def step_seconds(self) -> float:
        """Returns the median step's time, without the warm-up steps and the last, which copies the gradient."""
        return median(end - start for start, end in itertools.pairwise(self.step_ends[2:-1]))


def compare_with_trainer(task: str, hardware: Hardware, folder: Path) -> Comparison:
    size = made_up.FOR_A_GPU if hardware.has_gpu else made_up.TINY
    settings = Settings("selftest", task=task, batch_size=ROWS, lora_rank=8 if task == "causal" else 0)
    settings.model_name_or_path = str(made_up.write_model(folder, task, size))
    settings.trainer = ARGUMENTS | {"remove_unused_columns": False}
    rows = made_up.token_rows(ROWS, size.longest_row)

    plain, ours = [], []
    for _ in range(ROUNDS):  # in turns, so that a busy moment of the machine slows both
        plain.append(_train(settings, hardware, rows, partial(Trainer, data_collator=partial(_padded_batch, task))))
        ours.append(_train(settings, hardware, rows, partial(TokenBudgetTrainer, task=TASKS[task](settings))))
    expected, found = plain[0], ours[0]
    return Comparison(
        loss=abs(found.loss / expected.loss - 1),
        gradient=float((found.gradient - expected.gradient).norm() / expected.gradient.norm()),
        seconds=median(watch.step_seconds() for watch in ours),
        plain_seconds=median(watch.step_seconds() for watch in plain),
        is_flat=found.is_flat,
    )


def _train(settings: Settings, hardware: Hardware, rows: list[Encoded], make_trainer: Any) -> Watch:
    source, watch = find_model(settings, {}), Watch()
    tokenizer = AutoTokenizer.from_pretrained(source.folder)
    task = TASKS[settings.task](settings)
    args = arguments_for(task, hardware, has_validation=False)
    args.output_dir = str(source.folder)  # Trainer makes this folder, and saves nothing in it
    model = load_for_training(source, settings, task.head, made_up.LABELS, tokenizer, hardware.dtype, NEW_RUN)
    trainer = make_trainer(model=model, args=args, train_dataset=rows, processing_class=tokenizer, callbacks=[watch])
    trainer.pop_callback(PrinterCallback)
    watch.loss = trainer.train().training_loss
    watch.is_flat = isinstance(trainer, TokenBudgetTrainer) and trainer.memory.flat_width > 0
    return watch


def _padded_batch(task: str, rows: list[Encoded]) -> dict[str, torch.Tensor]:
    ids = pad_sequence([torch.tensor(row["input_ids"]) for row in rows], batch_first=True)
    if task == "causal":
        is_trained = pad_sequence([torch.tensor(row["trained"]) for row in rows], batch_first=True)
        labels = ids.masked_fill(~is_trained, -100)
    else:
        labels = torch.tensor([made_up.LABELS.index(row["label"]) for row in rows])
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels}
