"""Completes the user's TrainingArguments with what the hardware and the kit decide."""

from typing import Any

from transformers import TrainingArguments

from htctune.errors import UserError
from htctune.log import log
from htctune.models.precision import Hardware
from htctune.settings.task_facts import TaskFacts
from htctune.storage.store import run_folder
from htctune.trainer import fsdp


def arguments_for(task: TaskFacts, hardware: Hardware, has_validation: bool) -> TrainingArguments:
    settings = task.settings
    is_sharded = fsdp.is_wanted(settings)
    if settings.fsdp and not is_sharded:
        log.warning("The job has one process, so --fsdp shards nothing. Submit with gpus=2 or more.")
    arguments: dict[str, Any] = {
        "save_strategy": "steps" if "save_steps" in settings.trainer else "no",  # the clock saves too
        **settings.trainer,
        "per_device_train_batch_size": settings.batch_size,  # TokenBudgetTrainer deals a step out to the GPUs
        "use_cpu": not hardware.has_gpu,
        "bf16": hardware.precision == "bf16",
        "fp16": hardware.precision == "fp16" and not is_sharded,
        "tf32": hardware.tf32 or None,
        "output_dir": str(run_folder(settings.run)),  # what a script saves there comes home
    }
    keeps_best = arguments.pop("load_best_model_at_end", False) or bool(settings.early_stopping_patience)
    if keeps_best:
        arguments.setdefault("metric_for_best_model", task.watched_metric())
    metric = arguments.get("metric_for_best_model", "").removeprefix("eval_")
    if metric in task.directions():
        arguments.setdefault("greater_is_better", task.directions()[metric])
    if not has_validation:
        arguments |= {"eval_strategy": "no", "eval_on_start": False}
    try:
        args = TrainingArguments(**arguments)
    except ValueError as error:
        raise UserError(str(error)) from None
    args.load_best_model_at_end = keeps_best  # set late, since Trainer would demand a save at each evaluation
    args._n_gpu = min(args.n_gpu, 1)  # one GPU for each process, never DataParallel
    return args
