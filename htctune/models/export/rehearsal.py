"""Finds, before the first step, what would stop the model from being saved after the last."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

from htctune.errors import MachineError, UserError, explain, first_line
from htctune.log import size
from htctune.models.export.form import delivers_all_weights, merges_adapter
from htctune.models.heads import Head
from htctune.models.source import ModelSource
from htctune.settings import Settings


def rehearse_saving(model: Any, tokenizer: Any, source: ModelSource, settings: Settings, head: Head) -> None:
    """Saves all but the weights, whose size is enough to know."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            model.config.save_pretrained(folder)
            tokenizer.save_pretrained(folder)
        except Exception as error:  # each library has errors of its own
            raise explain(error) or UserError(
                f"{source.name} loads, but could not be saved after the training: "
                f"{first_line(error.__cause__ or error)} Correct that in a copy of its folder."
            ) from None
    needed = sum(parameter.nbytes for parameter in model.parameters())
    if settings.load_in_4bit and merges_adapter(settings, head, source):
        needed = model.num_parameters() * model.dtype.itemsize
    free = shutil.disk_usage(Path.cwd()).free
    if needed > free and delivers_all_weights(settings, head, source, tokenizer):
        raise MachineError(
            f"The model will take {size(needed)}, and {size(free)} are free. Submit with a larger disk=."
        )
