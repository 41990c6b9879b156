"""Train softmax regression on MNIST in NumPy, and print each epoch's loss and time."""

import argparse
from pathlib import Path

import numpy as np

import datapipe as dp

BATCH_SIZE = 100
LEARNING_RATE = 0.01
MNIST = Path(__file__).resolve().parent.parent / "datasets" / "mnist"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", nargs="?", default=MNIST, help="a directory of IDX files")
    parser.add_argument("--epochs", type=int, default=25)
    options = parser.parse_args()

    train, _, test = dp.read_data_sets(options.path, one_hot=True, seed=0)
    weights = np.zeros((test.images.shape[1], train.num_classes), np.float32)
    bias = np.zeros(train.num_classes, np.float32)
    step_count = train.num_examples // BATCH_SIZE

    for epoch in range(options.epochs):
        loss = 0.0
        with dp.Stopwatch() as stopwatch:
            for _ in range(step_count):
                x, y = train.next_batch(BATCH_SIZE)
                logits = x @ weights + bias
                logits -= logits.max(axis=1, keepdims=True)
                log_softmax = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
                loss -= float((y * log_softmax).sum()) / (BATCH_SIZE * step_count)
                update = (np.exp(log_softmax) - y) * (LEARNING_RATE / BATCH_SIZE)
                weights -= x.T @ update
                bias -= update.sum(axis=0)
        print(f"epoch {epoch:2}  loss {loss:.4f}  {stopwatch.elapsed_ms:6.1f} ms")

    is_correct = (test.images @ weights + bias).argmax(axis=1) == test.labels.argmax(axis=1)
    print(f"\n{train.stopwatch.report()}\n\ntest accuracy {is_correct.mean():.2%}")


if __name__ == "__main__":
    main()
