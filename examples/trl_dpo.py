"""Preference tuning with TRL's DPOTrainer: the model learns to prefer the chosen answers to the rejected ones.

Add trl to requirements-extra.txt first. Each line of the data is {"prompt": ..., "chosen": ..., "rejected": ...}.

condor_submit train.sub script=examples/trl_dpo.py run=dpo args="--data data/preferences.jsonl"
"""

import argparse
from pathlib import Path

from datasets import Dataset
from peft import LoraConfig
from transformers import set_seed
from trl import DPOConfig, DPOTrainer

import htctune


def main() -> None:
    job = htctune.start()

    parser = argparse.ArgumentParser()
    parser.add_argument("--data", required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--learning_rate", type=float, default=5e-5)
    parser.add_argument("--beta", type=float, default=0.1, help="higher stays closer to the model as it was")
    parser.add_argument("--seed", type=int, default=42)
    options = parser.parse_args()
    job.begin(
        vars(options) | {"data": htctune.fingerprint([Path(options.data)])}
    )  # a start with other values is refused

    set_seed(options.seed)
    rows = Dataset.from_json(options.data).train_test_split(test_size=0.1, seed=0)
    trainer = DPOTrainer(
        options.model,
        args=DPOConfig(learning_rate=options.learning_rate, beta=options.beta, seed=options.seed, bf16=False),
        train_dataset=rows["train"],
        eval_dataset=rows["test"],
        # DPO compares with the model as it was. That is this one with its adapter off, so no second copy is needed.
        peft_config=LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    job.train(trainer)


if __name__ == "__main__":
    main()
