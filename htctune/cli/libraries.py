"""Sets the libraries up for an access point, which hundreds of people share."""

import os
import sys
from functools import cache

from htctune.secrets import load_env_file


def use_one_thread() -> None:
    """Limits the libraries to one thread, since both pools allow only light work on an access point."""
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS", "ARROW_IO_THREADS"):
        os.environ[name] = "1"
    os.environ["TOKENIZERS_PARALLELISM"] = "false"


@cache
def import_without_torch() -> None:
    """Imports transformers and datasets with torch hidden.

    They would import it if they found it, which takes seconds.
    """
    load_env_file()
    os.environ["USE_TORCH"] = "0"
    sys.modules.update(dict.fromkeys(["torch", "accelerate", "peft"]))  # type: ignore[arg-type]
    import transformers

    transformers.is_torch_available()  # it remembers the answer
    del sys.modules["torch"]
    import datasets  # noqa: F401

    del os.environ["USE_TORCH"]  # a run with --local needs torch
