"""Builds the trainer as train.py does, in this process, and holds it to a plain padded batch."""

import shlex
import tempfile
from pathlib import Path

import torch

from htctune.data.preparation import prepare
from htctune.data.reader import Reader
from htctune.data.sources import find_data
from htctune.models.loading import load_for_training
from htctune.models.precision import Hardware
from htctune.models.source import find_model
from htctune.storage.migrations import NEW_RUN
from htctune.tasks import TASKS
from htctune.tasks.model_tokenization import ModelTokenization
from htctune.trainer.token_budget import TokenBudgetTrainer
from htctune.trainer.training_arguments import arguments_for
from tests.flags import read_settings

FP32 = Hardware(has_gpu=False, precision="fp32")


def seeded_mask():
    return torch.empty(64).bernoulli_(0.5, generator=torch.Generator().manual_seed(0))


TORCHS_MASK = seeded_mask()


def build(folder, model, flags, trainer_class=TokenBudgetTrainer, **hooks):
    """The trainer that train.py builds, without dropout, and the rows of one step."""
    folder = Path(tempfile.mkdtemp(dir=folder))
    settings = read_settings(["run", "--model_name_or_path", str(model), *shlex.split(flags)])
    source, task = find_model(settings, {}), TASKS[settings.task](settings)
    tokenization = ModelTokenization(source, task)
    prepare(Reader(find_data(settings, {}), task, NEW_RUN), tokenization, folder)
    data = tokenization.open_data(folder)
    model = load_for_training(source, settings, task.head, data.labels, tokenization.tokenizer, FP32.dtype, NEW_RUN)
    for module in model.modules():
        for name in ("p", "dropout", "attention_dropout"):
            if isinstance(getattr(module, name, None), float):
                setattr(module, name, 0.0)
    args = arguments_for(task, FP32, has_validation=True)
    args.output_dir = str(folder)
    options = {"processing_class": tokenization.tokenizer, "task": task}
    datasets = {"train_dataset": data.train, "eval_dataset": data.train}
    return trainer_class(model=model, args=args, **datasets, **options, **hooks), list(data.train)[:24]


def plain_batch(trainer, rows):
    """One padded batch through the model's own loss."""
    batch = trainer.processing_class.pad([{"input_ids": row["input_ids"]} for row in rows], return_tensors="pt")
    if rows[0].get("label") is not None:
        return trainer.model(**batch, labels=torch.tensor([trainer.model.config.label2id[r["label"]] for r in rows]))
    trained = torch.nn.utils.rnn.pad_sequence([torch.tensor(row["trained"]) for row in rows], batch_first=True)
    return trainer.model(**batch, labels=batch["input_ids"].masked_fill(~trained, -100))


def uses_torchs_kernels():
    """Our dropout draws other masks from a seed than torch's, and our softmax lasts as long as our dropout."""
    return torch.equal(seeded_mask(), TORCHS_MASK)


def take_gradients(model):
    gradients = {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}
    model.zero_grad()
    return gradients


def assert_is_the_plain_batch(trainer, rows, plain_loss=None):
    loss, gradients = trainer.training_step(trainer.model, {"rows": rows}), take_gradients(trainer.model)
    assert uses_torchs_kernels()  # or a fault of ours would be on both sides
    expected = plain_loss() if plain_loss else plain_batch(trainer, rows).loss
    expected.backward()
    torch.testing.assert_close(loss, expected.detach())
    torch.testing.assert_close(gradients, take_gradients(trainer.model), atol=1e-6, rtol=1e-4)
    assert any(gradient.abs().max() > 1e-4 for gradient in gradients.values())
