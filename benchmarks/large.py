"""Each process's peak private memory, with and without --fsdp and --load_in_4bit. The models have random weights."""

import tempfile
from pathlib import Path

import torch
import transformers

from benchmarks.measure import KIT, RUN_SH, measure, print_header, print_row
from tests.tiny import make_decoder

FLAGS = f"--task causal --train_file {KIT}/data/chat.jsonl --max_steps 2 --batch_size 4 --max_length 64 --use_cpu"
WHOLE = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 12, "num_attention_heads": 16}
ADAPTED = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_attention_heads": 32}
# The model's shape, and for each run its processes and flags.
WORK = [
    (WHOLE, [(1, ""), (2, ""), (2, "--fsdp"), (3, "--fsdp"), (4, "--fsdp")]),
    (
        ADAPTED,
        [(1, f"--lora_rank 16 {flags}".strip()) for flags in ("", "--load_in_4bit", "--load_in_4bit --merge_lora")],
    ),
]


def write_model(shape: dict[str, int], folder: Path) -> int:
    """In bf16, as most are published. Returns its number of parameters."""
    small = transformers.AutoConfig.from_pretrained(make_decoder(folder))
    config = transformers.LlamaConfig(vocab_size=small.vocab_size, eos_token_id=0, **shape)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    return model.num_parameters()


def main() -> None:
    print_header("Parameters", "Processes", "Flags", "Peak private memory of each process")
    for shape, runs in WORK:
        with tempfile.TemporaryDirectory() as model:
            parameters = write_model(shape, Path(model))
            for processes, flags in runs:
                command = [RUN_SH, "large", "--model_name_or_path", model, *f"{FLAGS} --bf16 false {flags}".split()]
                with tempfile.TemporaryDirectory() as folder:
                    found = measure(command, Path(folder), HTCTUNE_GPUS=str(processes), HTCTUNE_ALLOW_CPU="1")
                peaks = ", ".join(f"{peak / 1e9:.2f}" for peak in found.bytes_of_ranks or [found.private_bytes])
                print_row(f"{parameters / 1e6:,.0f}M", processes, f"`{flags}`" if flags else "", f"{peaks} GB")


if __name__ == "__main__":
    main()
