"""A task that the kit does not have, on a stock Trainer: a small ResNet tells upright stripes from level ones.

condor_submit train.sub script=examples/image_classification.py run=stripes
"""

import torch
from transformers import ResNetConfig, ResNetForImageClassification, Trainer, TrainingArguments, set_seed

import htctune


class Stripes(torch.utils.data.Dataset):
    """Fresh noise at each reading stands for random augmentation, which a resume replays exactly."""

    def __init__(self, size: int) -> None:
        self.size = size

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> dict:
        level = (torch.arange(16) // 2 % 2).float()[:, None].expand(3, 16, 16)
        picture = level.mT if index % 2 else level
        return {"pixel_values": picture + torch.randn(3, 16, 16), "labels": index % 2}


def main() -> None:
    job = htctune.start()

    set_seed(42)
    labels = {0: "level", 1: "upright"}
    config = ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic", id2label=labels)
    trainer = Trainer(
        model=ResNetForImageClassification(config),
        args=TrainingArguments(
            num_train_epochs=4,
            learning_rate=1e-2,
            gradient_accumulation_steps=2,
            eval_strategy="epoch",
            logging_steps=2,
        ),
        train_dataset=Stripes(128),
        eval_dataset=Stripes(32),
        compute_metrics=lambda result: {"accuracy": (result.predictions.argmax(-1) == result.label_ids).mean()},
    )
    print(job.train(trainer))


if __name__ == "__main__":
    main()
