"""For scripts/gpu.sh: prints the number of GPUs, and then a line for each thing that this Python has to skip."""

import importlib
import platform
import sys
from importlib.util import find_spec

# Each module, and the package that holds it.
REQUIRED = {
    "accelerate": "accelerate",
    "datasets": "datasets",
    "dotenv": "python-dotenv",
    "jinja2": "jinja2",
    "peft": "peft",
    "psutil": "psutil",
    "pytest": "pytest",
    "torch": "torch",
    "transformers": "transformers",
    "xxhash": "xxhash",
    "yaml": "pyyaml",
}
# Each module, and what is skipped without it.
OPTIONAL = {
    "bitsandbytes": "the tests of 4 bits",
    "sacrebleu": "scoring generated text",
    "seqscore": "the test of token_classification",
    "sklearn": "the tests of multi_label and regression, and scoring classes",
    "trl": "the rival TRL",
    "xdist": "running the tests side by side",
}
DESCRIBED = ["torch", "transformers", "datasets", "peft"]


def main() -> None:
    if missing := [package for module, package in REQUIRED.items() if not find_spec(module)]:
        sys.exit(f"{sys.executable} lacks {', '.join(missing)}.")
    # Importing them also spares the first timed run a cold disk.
    versions = [f"{name} {importlib.import_module(name).__version__}" for name in DESCRIBED]
    print(f"{sys.executable}: Python {platform.python_version()}", *versions, sep=", ", file=sys.stderr)

    import torch

    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    for index in range(gpus):
        print(torch.cuda.get_device_name(index), file=sys.stderr)
    print(gpus)
    for module, what in OPTIONAL.items():
        if not find_spec(module):
            print(f"SKIPPED without {module}: {what}")


if __name__ == "__main__":
    main()
