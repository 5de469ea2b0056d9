"""What can be seen in a user's own Trainer that would change its result."""

from typing import Any

import xxhash
from datasets import Dataset

from htctune.settings.arguments import fixed_arguments


def identity_of(trainer: Any, pinned: dict[str, Any]) -> dict[str, Any]:
    """`pinned` is the identity that the run has begun with, if it has."""
    args, data = trainer.args, trainer.train_dataset
    plain = {name: value for name, value in args.to_dict().items() if not name.endswith(("token", "_dir"))}
    by_hardware = ("bf16", "fp16", "tf32", "per_device_train_batch_size", "gradient_accumulation_steps")
    identity = {name: value for name, value in fixed_arguments(plain).items() if name not in by_hardware}
    identity["rows per step"] = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
    identity["train rows"] = len(data) if hasattr(data, "__len__") else None
    if isinstance(data, Dataset) and "input_ids" in data.column_names:
        checksum = xxhash.xxh64()
        for batch in data.with_format(None).select_columns("input_ids").iter(1000):
            checksum.update(repr(batch).encode())
        identity["train tokens"] = checksum.hexdigest()
    # Rates such as the dropout, which the weights do not show. Other versions of a library have other ones.
    config = getattr(getattr(trainer.model, "config", None), "__dict__", {})
    rates = {f"model's {name}": value for name, value in config.items() if isinstance(value, float)}
    return identity | {name: value for name, value in rates.items() if name in pinned or not pinned}
