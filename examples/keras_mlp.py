"""Train an MLP on MNIST with Keras 3. KERAS_BACKEND selects the backend."""

import argparse
from pathlib import Path

import keras

import datapipe as dp

MNIST = Path(__file__).resolve().parent.parent / "datasets" / "mnist"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=5)
    options = parser.parse_args()

    train, validation, test = dp.read_data_sets(MNIST, seed=0)
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.layers.Dense(128, "relu"), keras.layers.Dense(10, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    model.fit(
        train.batches(128, drop_last=True).keras(),
        validation_data=validation.batches(1000, shuffle=False).keras(),
        epochs=options.epochs,
        verbose=2,
    )
    _, accuracy = model.evaluate(test.batches(1000, shuffle=False).keras(), verbose=0)
    print(f"test accuracy {accuracy:.2%}")


if __name__ == "__main__":
    main()
