"""Train a classifier on the numeric columns of a CSV or Parquet file."""

import argparse

import torch

import datapipe as dp


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", help="a table with a header")
    parser.add_argument("--features", nargs="+", required=True, help="numeric columns")
    parser.add_argument("--target", required=True, help="a column of 0 and 1")
    parser.add_argument("--epochs", type=int, default=10)
    options = parser.parse_args()

    fields = (*options.features, options.target)
    train, test = dp.load(options.path, fields=fields, framework="torch", seed=0).split(0.8)

    def convert_batch(batch):
        *features, target = (column.float() for column in batch)
        return torch.stack(features, dim=1), target

    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.BatchNorm1d(len(options.features)),
        torch.nn.Linear(len(options.features), 64),
        torch.nn.ReLU(),
        torch.nn.Linear(64, 1),
    )
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(options.epochs):
        for x, y in map(convert_batch, train.batches(min(256, len(train)), drop_last=True)):
            optimizer.zero_grad()
            torch.nn.functional.binary_cross_entropy_with_logits(model(x)[:, 0], y).backward()
            optimizer.step()

    x, y = convert_batch(test[:])
    is_correct = (model.eval()(x)[:, 0] > 0) == y
    print(f"test accuracy {is_correct.float().mean():.2%}")


if __name__ == "__main__":
    main()
