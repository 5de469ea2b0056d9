"""Refuses a version of transformers whose Trainer differs where the kit reaches into it.

An override of a method that was renamed is never called, and nothing says so: a run would just save no checkpoints.
"""

import importlib
import inspect
import re
from collections.abc import Iterator

from htctune.errors import UserError

TESTED_VERSIONS, OLDEST = "5.17 to 5.27", (5, 17)

# The private methods that the kit overrides or calls, with their parameters.
METHODS = {
    "_determine_best_metric": "metrics trial",
    "_evaluate": "trial ignore_keys_for_eval skip_scheduler",
    "_get_dataloader": "dataset description batch_size sampler_fn is_training dataloader_key",
    "_get_grad_norm": "model grad_norm",
    "_get_train_sampler": "train_dataset",
    "_load_callback_state": "",
    "_load_from_checkpoint": "resume_from_checkpoint model",
    "_load_optimizer_and_scheduler": "checkpoint",
    "_load_rng_state": "checkpoint",
    "_load_scaler": "checkpoint",
    "_maybe_log_save_evaluate": "tr_loss grad_norm model trial epoch ignore_keys_for_eval start_time learning_rate",
    "_run_epoch": "model epoch train_dataloader steps_in_epoch num_update_steps_per_epoch trial ignore_keys_for_eval "
    "start_time resume_from_checkpoint epochs_trained steps_trained_in_current_epoch",
    "_save_checkpoint": "model trial",
    "_save_optimizer_and_scheduler": "output_dir",
    "_save_rng_state": "output_dir",
    "_wrap_model": "model training dataloader",
    "save_model": "output_dir _internal_call",
}
# The private names that the kit reads or assigns, by the module that has to use them.
ATTRIBUTES = {
    "trainer": ["self._globalstep_last_logged", "self._tr_loss", "self._train_batch_size"],
    "configuration_utils": ["self._attn_implementation"],
    "cache_utils": ["DynamicLayer", "DynamicSlidingWindowLayer", "lazy_initialization"],
    "models.bert.modeling_bert": ["self.LayerNorm", "self.encoder", "self.attention", "self.output"],
    "training_args": ["self._n_gpu"],
    "integrations.sdpa_attention": ["use_gqa_in_sdpa"],
    "masking_utils": ["_ignore_causal_mask_sdpa", "_ignore_bidirectional_mask_sdpa", "find_packed_sequence_indices"],
}


def require_known_trainer() -> None:
    import transformers

    if tuple(map(int, re.findall(r"\d+", transformers.__version__)[:2])) < OLDEST:
        raise UserError(f"job.train needs transformers {TESTED_VERSIONS}, and this is {transformers.__version__}.")
    if changes := list(_changes()):
        raise UserError(
            f"htctune cannot resume safely with transformers {transformers.__version__}: {'; '.join(changes)}. "
            f"It is tested with {TESTED_VERSIONS}. Use an image with one of those, or update the kit."
        )


def _changes() -> Iterator[str]:
    from transformers import Trainer

    sources = {module: inspect.getsource(importlib.import_module(f"transformers.{module}")) for module in ATTRIBUTES}
    for name, parameters in METHODS.items():
        if not hasattr(Trainer, name):
            yield f"Trainer.{name} is gone"
            continue
        found = list(inspect.signature(getattr(Trainer, name)).parameters)
        only_passes_on = found[-2:] == ["args", "kwargs"] and len(found) <= 3  # a profiler's wrapper, for one
        if found[1:] != parameters.split() and not only_passes_on:
            yield f"Trainer.{name} takes other parameters"
        elif not _is_used(f"self.{name}", sources["trainer"]):
            yield f"Trainer.{name} is no longer called"
    for module, names in ATTRIBUTES.items():
        yield from (f"{name} is gone from {module}" for name in names if not _is_used(name, sources[module]))


def _is_used(name: str, source: str) -> bool:
    return bool(re.search(rf"{re.escape(name)}\b", source))
