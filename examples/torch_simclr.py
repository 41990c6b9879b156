"""Learn features of MNIST without labels by SimCLR, and classify by the nearest neighbor."""

import argparse
from pathlib import Path

import torch
from torch import nn

import datapipe as dp

MNIST = Path(__file__).resolve().parent.parent / "datasets" / "mnist"
TEMPERATURE = 0.2


def compute_contrastive_loss(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """Each view must select the other view of its image, among all others in the batch."""
    projections = nn.functional.normalize(torch.cat([first, second]))
    logits = (projections @ projections.T / TEMPERATURE).fill_diagonal_(-torch.inf)
    return nn.functional.cross_entropy(logits, torch.arange(len(logits)).roll(len(first)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--samples", type=int, help="the maximum number of training samples")
    options = parser.parse_args()

    view = [
        dp.RandomResizedCrop(28, scale=(0.5, 1)),
        dp.RandomRotation(20, interpolation="bilinear"),
        dp.RandomApply([dp.ColorJitter(0.4, 0.4)], p=0.8),
        dp.RandomApply([dp.GaussianBlur(3)], p=0.5),
    ]
    train, _, test = dp.load_splits(MNIST, reshape=True, framework="torch", seed=0)
    train = train.subset(slice(options.samples))
    pairs = train.with_options(transforms=[dp.MultiView([view, view])], fields=["image"])

    torch.manual_seed(0)
    encoder = nn.Sequential(nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 128), nn.ReLU())
    model = nn.Sequential(encoder, nn.Linear(128, 64))
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    for epoch in range(options.epochs):
        for (views,) in pairs.batches(256, drop_last=True):
            loss = compute_contrastive_loss(*map(model, views))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}  loss {loss.item():.3f}")

    with torch.no_grad():
        features, labels = nn.functional.normalize(encoder(train.images)), train.labels
        correct_count = sum(
            (labels[(encoder(x) @ features.T).argmax(1)] == y).sum() for x, y in test.batches(500)
        )
    print(f"test accuracy {correct_count / len(test):.2%}")


if __name__ == "__main__":
    main()
