"""The scripts that the kit is compared with. Each leaves its final metrics in metrics.json.

python benchmarks/baselines.py example|expert|trl MODEL TRAIN_FILE TEST_FILE bf16|fp16|fp32 EPOCHS
"""

import json
import sys
from importlib.util import find_spec
from pathlib import Path

import torch
from datasets import Dataset
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments


def common_arguments(precision: str, epochs: int) -> dict:
    return {
        "output_dir": "output",
        "num_train_epochs": epochs,
        "save_strategy": "no",
        "disable_tqdm": True,
        "use_cpu": not torch.cuda.is_available(),
        "bf16": precision == "bf16",
        "fp16": precision == "fp16",
    }


def classifier(name: str, train: Dataset, test: Dataset, common: dict, is_expert: bool) -> Trainer:
    """CHTC's example pads to 512 and takes 8 rows. An expert pads by batch, groups by length and takes 32."""
    tokenizer = AutoTokenizer.from_pretrained(name)

    def tokenize(rows: dict) -> dict:
        padding = False if is_expert else "max_length"
        tokens = tokenizer(rows["text"], truncation=True, max_length=512, padding=padding)
        return {**tokens, "label": [int(label == "Positive") for label in rows["label"]]}

    model = AutoModelForSequenceClassification.from_pretrained(name, num_labels=2)
    # 32 long rows of a 12-layer model take over 24 GB on a CPU, and would not fit a small GPU.
    has_room = torch.cuda.is_available() and torch.cuda.get_device_properties(0).total_memory > 14e9
    micro_batches = 2 if model.config.num_hidden_layers > 6 and not has_room else 1
    tuned = {
        "per_device_train_batch_size": 32 // micro_batches,
        "gradient_accumulation_steps": micro_batches,
        "per_device_eval_batch_size": 32,
        "train_sampling_strategy": "group_by_length",
        "learning_rate": 1e-4,
    }
    train, test = (rows.map(tokenize, batched=True, remove_columns=rows.column_names) for rows in (train, test))
    return Trainer(
        model=model,
        args=TrainingArguments(**common, **tuned if is_expert else {}),
        train_dataset=train,
        eval_dataset=test,
        processing_class=tokenizer,
        compute_metrics=lambda result: {"accuracy": (result.predictions.argmax(-1) == result.label_ids).mean()},
    )


def chat_lora(name: str, train: Dataset, test: Dataset, common: dict, is_padding_free: bool) -> Trainer:
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    def as_chat(row: dict) -> dict:
        return {
            "prompt": [{"role": "user", "content": row["question"]}],
            "completion": [{"role": "assistant", "content": row["answer"]}],
        }

    dtype = "bfloat16" if common["bf16"] else "float16" if common["fp16"] else "float32"
    attention = "flash_attention_2" if is_padding_free and find_spec("flash_attn") else "sdpa"
    args = SFTConfig(
        **common,
        per_device_train_batch_size=16,
        per_device_eval_batch_size=16,
        train_sampling_strategy="group_by_length",
        gradient_checkpointing=False,  # TRL's default trades speed for memory
        learning_rate=2e-4,
        max_length=None if is_padding_free else 512,  # TRL cannot cut such rows, and hardly any is longer
        padding_free=is_padding_free,
        model_init_kwargs={"dtype": dtype, "attn_implementation": attention},
    )
    return SFTTrainer(
        name,
        args=args,
        train_dataset=train.map(as_chat),
        eval_dataset=test.map(as_chat),
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
    )


def main(kind: str, name: str, train_file: str, test_file: str, precision: str, epochs: str) -> None:
    train, test = Dataset.from_json(train_file), Dataset.from_json(test_file)
    common = common_arguments(precision, int(epochs))
    torch.manual_seed(42)
    if kind != "example":
        # As the kit does. cuDNN's attention plans anew for each width, and a short run would mostly time that.
        torch.backends.cuda.enable_cudnn_sdp(False)
    if kind.startswith("trl"):
        trainer = chat_lora(name, train, test, common, is_padding_free=kind == "trl-padding-free")
    else:
        trainer = classifier(name, train, test, common, is_expert=kind == "expert")
    metrics = trainer.train().metrics | trainer.evaluate()
    trainer.save_model()
    Path("metrics.json").write_text(json.dumps(metrics))


if __name__ == "__main__":
    main(*sys.argv[1:])
