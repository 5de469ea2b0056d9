"""What the kit does with each of Trainer's TrainingArguments: its defaults, and those that it refuses."""

from collections.abc import Collection, Iterator
from typing import Any

ARGUMENTS_THAT_MAY_CHANGE = (
    *("log_", "logging_", "report_to", "run_name", "project", "trackio_", "disable_tqdm", "debug"),
    *("save_", "output_dir", "resume_from_checkpoint", "hub_", "push_to_hub", "skip_memory_metrics"),
    *("use_cpu", "local_rank", "ddp_", "dataloader_num_workers", "dataloader_pin_memory"),
    *("activation_checkpointing", "gradient_checkpointing", "torch_empty_cache_steps"),
)

REFUSED_ARGUMENTS = {
    "a step has --batch_size rows on any hardware, and is split to fit the GPU": (
        "per_device_train_batch_size",
        "per_device_eval_batch_size",
        "gradient_accumulation_steps",
        "auto_find_batch_size",
        "train_sampling_strategy",
        "accelerator_config",
    ),
    "the kit keeps the two newest checkpoints and resumes by itself; see --checkpoint_minutes": (
        "output_dir",
        "resume_from_checkpoint",
        "save_total_limit",
        "enable_jit_checkpoint",
    ),
    "resume would no longer be exact": (
        "save_only_model",
        "ignore_data_skip",
        "dataloader_persistent_workers",
        "dataloader_in_order",
        "restore_callback_states_from_checkpoint",
    ),
    "evaluation runs in the precision of training": ("bf16_full_eval", "fp16_full_eval"),
    "it makes every GPU call wait; use --deterministic": ("full_determinism",),
    "the kit computes the loss itself, in micro-batches of changing shape": (
        "torch_compile",
        "torch_compile_backend",
        "torch_compile_mode",
        "use_liger_kernel",
    ),
    "--fsdp alone shards a model, and needs no configuration": ("fsdp_config", "deepspeed", "parallelism_config"),
    "anyone can read a job's arguments; put HF_TOKEN in .env": ("hub_token",),
    "a slot may have no internet; upload results/RUN/model afterwards": ("push_to_hub",),
}

# These change each number of a weight on its own, and so need only their shard of it.
SHARDED_OPTIMIZERS = ("adamw_torch_fused", "adamw_torch", "sgd", "rmsprop")

PLAIN_HOOKS = ["compute_loss_func", "data_collator"]  # with these, TokenBudgetTrainer trains on plain batches
ALL_HOOKS = ["compute_metrics", *PLAIN_HOOKS]

# Arguments that would do nothing: the reason, the hooks with which they do work, and their names.
IDLE_ARGUMENTS = [
    (
        "train.py always trains and evaluates, and predicts when it is given --test_file",
        [],
        ["do_train", "do_eval", "do_predict"],
    ),
    (
        "the kit's own metrics keep no predictions",
        ["compute_metrics"],
        "batch_eval_metrics eval_accumulation_steps eval_do_concat_batches eval_use_gather_object "
        "include_for_metrics prediction_loss_only".split(),
    ),
    (
        "micro-batches do not pass through Trainer's own data loader and step",
        PLAIN_HOOKS,
        "dataloader_pin_memory ddp_broadcast_buffers ddp_bucket_cap_mb ddp_find_unused_parameters ddp_static_graph "
        "include_num_input_tokens_seen label_names length_column_name torch_empty_cache_steps".split(),
    ),
    (
        "the kit starts its own processes, all on one machine",
        [],
        ["ddp_backend", "ddp_timeout", "local_rank", "log_on_each_node", "save_on_each_node"],
    ),
    (
        "the kit keeps its own log, under the run's name",
        [],
        "disable_tqdm logging_nan_inf_filter project run_name trackio_bucket_id trackio_space_id "
        "trackio_static_space_id".split(),
    ),
    (
        "nothing is uploaded to the Hub",
        [],
        ["hub_always_push", "hub_model_id", "hub_private_repo", "hub_revision", "hub_strategy"],
    ),
]
# These, and any other that is turned off, only ask for what happens anyway.
ALWAYS_ON = ("do_train", "do_eval", "disable_tqdm", "eval_do_concat_batches")


TRAINER_DEFAULTS = {"logging_steps": 10, "eval_strategy": "epoch"}
DERIVED_ARGUMENTS = ("learning_rate", "num_train_epochs", "warmup_steps")  # whose defaults are in defaults.py


def fixed_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    """Returns the TrainingArguments that shape the result and differ from the library's default."""
    from transformers import TrainingArguments

    return {
        name: value
        for name, value in arguments.items()
        if not name.startswith(ARGUMENTS_THAT_MAY_CHANGE) and value != getattr(TrainingArguments, name, None)
    }


def idle_arguments(arguments: dict[str, Any], hooks: Collection[str]) -> Iterator[str]:
    """Gives a message for each argument that would do nothing in a trainer with these hooks."""
    for reason, needing_hooks, names in IDLE_ARGUMENTS:
        for name in sorted(arguments.keys() & names):
            is_on = arguments[name] not in (False, "no")
            if is_on != (name in ALWAYS_ON) and not set(hooks) & set(needing_hooks):
                yield f"{name} would do nothing: {reason}. Leave it out."
