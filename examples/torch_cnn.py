"""Train a small torch CNN on augmented MNIST, to a test accuracy of over 99%."""

import argparse
from pathlib import Path

import torch
from torch import nn

import datapipe as dp

MNIST = Path(__file__).resolve().parent.parent / "datasets" / "mnist"


def make_convolution_block(input_channels: int, output_channels: int) -> nn.Module:
    convolution = nn.Conv2d(input_channels, output_channels, 5, bias=False)
    return nn.Sequential(convolution, nn.MaxPool2d(2), nn.BatchNorm2d(output_channels), nn.ReLU())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--samples", type=int, help="the maximum number of training samples")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()

    batch_options = {"layout": "NCHW", "device": options.device, "framework": "torch"}
    train = dp.MnistDataSet(MNIST, seed=0, **batch_options).subset(slice(options.samples))
    normalize = dp.Normalize(*train.stats())
    train = train.with_options(
        transforms=[dp.RandomAffine(10, translate=(0.08, 0.08), scale=(0.9, 1.1)), normalize]
    )
    test = dp.MnistDataSet(MNIST, "test", transforms=[normalize], **batch_options)

    torch.manual_seed(0)
    head = nn.Flatten(), nn.Linear(32 * 4 * 4, 128), nn.ReLU(), nn.Linear(128, 10)
    model = nn.Sequential(make_convolution_block(1, 16), make_convolution_block(16, 32), *head)
    model.to(options.device, memory_format=torch.channels_last)
    batches = train.batches(128)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, options.epochs * len(batches))

    for _ in range(options.epochs):
        for x, y in batches:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
            scheduler.step()

    model.eval()
    with torch.inference_mode():
        test_batches = test.batches(500, shuffle=False)
        correct_count = sum((model(x).argmax(1) == y).sum() for x, y in test_batches)
    accuracy = correct_count.item() / len(test)
    print(f"{train.stopwatch.report()}\n\ntest accuracy {accuracy:.2%}")


if __name__ == "__main__":
    main()
