"""A plain PyTorch loop, with shuffling and dropout, that ends with the same weights however often it is evicted.

condor_submit train.sub script=examples/without_trainer.py run=loop
"""

import argparse
from pathlib import Path

import torch
from torch import nn

import htctune

ROWS, BATCH_SIZE = 2048, 32
STEPS_PER_EPOCH = ROWS // BATCH_SIZE


def main() -> None:
    job = htctune.start()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--rate", type=float, default=0.01)
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    job.begin(vars(flags))  # a later start with other values is refused

    # Every start builds the same data and the same first weights.
    torch.manual_seed(flags.seed)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    points = torch.randn(ROWS, 2).to(device)
    labels = (points.norm(dim=1) > 1).long()  # whether a point lies outside a circle
    model = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 2)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=flags.rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, flags.epochs * STEPS_PER_EPOCH)

    # A checkpoint needs everything that a step changes.
    parts = {"model": model, "optimizer": optimizer, "schedule": schedule}

    def save(folder: Path) -> None:
        torch.save({name: part.state_dict() for name, part in parts.items()}, folder / "state.pt")

    if job.resume_from:
        for name, state in torch.load(job.resume_from / "state.pt", map_location=device).items():
            parts[name].load_state_dict(state)

    # Random draws follow from the step's number, so their state needs no saving.
    for step in range(job.step, flags.epochs * STEPS_PER_EPOCH):
        epoch, position = divmod(step, STEPS_PER_EPOCH)
        order = torch.randperm(ROWS, generator=torch.Generator().manual_seed(hash((flags.seed, epoch))))
        batch = order.split(BATCH_SIZE)[position]
        torch.manual_seed(hash((flags.seed, epoch, position)))  # for dropout

        nn.functional.cross_entropy(model(points[batch]), labels[batch]).backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        job.end_step(save)  # saves when the clock or a signal says so

    accuracy = (model.eval()(points).argmax(1) == labels).float().mean().item()
    torch.save(model.state_dict(), job.results / "model.pt")
    job.finish(save, metrics={"eval_accuracy": accuracy})


if __name__ == "__main__":
    main()
