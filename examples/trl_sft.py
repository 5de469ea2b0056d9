"""TRL's SFTTrainer, made safe against eviction by the three marked lines.

htctune submit sft script=examples/trl_sft.py      (add trl to requirements-extra.txt first)
"""

import argparse

from datasets import Dataset
from peft import LoraConfig
from transformers import set_seed
from trl import SFTConfig, SFTTrainer

import htctune  # 1


def main() -> None:
    job = htctune.start()  # 2: takes the run's name from the command line, and leaves the rest to you

    parser = argparse.ArgumentParser()
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", default="data/chat.jsonl")
    options = parser.parse_args()

    set_seed(42)
    trainer = SFTTrainer(
        options.model,
        args=SFTConfig(num_train_epochs=3, learning_rate=5e-4, logging_steps=1, bf16=False),
        train_dataset=Dataset.from_json(options.data),
        peft_config=LoraConfig(r=8, lora_dropout=0.1, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    job.train(trainer)  # 3: in place of trainer.train()


if __name__ == "__main__":
    main()
