"""Train a 784-128-10 MLP on MNIST in JAX."""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp

import datapipe as dp

LEARNING_RATE = 0.2
MNIST = Path(__file__).resolve().parent.parent / "datasets" / "mnist"


def initialize_layer(key, input_size, output_size):
    weights = jax.random.normal(key, (input_size, output_size)) * (2 / input_size) ** 0.5
    return weights, jnp.zeros(output_size)


def compute_logits(layers, x):
    (w1, b1), (w2, b2) = layers
    return jax.nn.relu(x @ w1 + b1) @ w2 + b2


def compute_loss(layers, x, y):
    return -(y * jax.nn.log_softmax(compute_logits(layers, x))).sum(axis=1).mean()


@jax.jit
def update_layers(layers, x, y):
    gradients = jax.grad(compute_loss)(layers, x, y)
    return jax.tree.map(lambda value, gradient: value - LEARNING_RATE * gradient, layers, gradients)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    options = parser.parse_args()

    train, _, test = dp.read_data_sets(MNIST, one_hot=True, seed=0, framework="jax")
    hidden_key, output_key = jax.random.split(jax.random.key(0))
    layers = initialize_layer(hidden_key, 784, 128), initialize_layer(output_key, 128, 10)
    for _ in range(options.epochs):
        for x, y in train.batches(128, drop_last=True):  # One batch shape, one compilation.
            layers = update_layers(layers, x, y)

    is_correct = compute_logits(layers, test.images).argmax(axis=1) == test.labels.argmax(axis=1)
    print(f"{train.stopwatch.report()}\n\ntest accuracy {is_correct.mean():.2%}")


if __name__ == "__main__":
    main()
