"""Train on a directory of images, and write a prediction for each test file to a CSV file."""

import argparse
import csv
from pathlib import Path

import numpy as np

import datapipe as dp


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", help="a directory with train/CLASS/*.png and test/*.png")
    parser.add_argument("output", type=Path, help="the CSV file to create")
    options = parser.parse_args()

    train, _, test = dp.load_splits(options.path, size=32, reshape=True, seed=0)
    train, validation = train.split(0.8, stratify=True)

    # The model assigns each image to the class whose mean is nearest.
    sums, counts = 0, 0
    for x, y in train.with_options(one_hot=True).batches(256):
        sums, counts = sums + y.T @ x, counts + y.sum(axis=0)
    means = sums / counts[:, None]

    def predict_classes(x):
        return np.argmax(x @ means.T - (means**2).sum(axis=1) / 2, axis=1)

    with options.output.open("x", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["file", "label"])
        for x, paths in test.with_options(fields=("image", "path")).batches(256):
            for path, index in zip(paths, predict_classes(x), strict=True):
                writer.writerow([Path(path).name, train.class_names[index]])

    accuracy = np.mean(predict_classes(validation.images) == validation.labels)
    print(f"validation accuracy {accuracy:.2%}")


if __name__ == "__main__":
    main()
