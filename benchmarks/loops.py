"""Training loops: end-to-end training, overlap, resuming, and export to frameworks."""

import functools
import statistics
import time

import jax
import numpy as np
import torch

import datapipe as dp
from benchmarks.baselines import make_dataloader_baselines, make_jax_baselines, make_torch_baselines
from benchmarks.epoch import run_epoch
from benchmarks.harness import MNIST, ComparisonTable, measure_interleaved, measure_per_call

BATCH_SIZE = 128
TRAINING_EPOCH_COUNT = 3


def train_mlp(epoch):
    torch.manual_seed(0)
    layers = torch.nn.Linear(784, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10)
    model = torch.nn.Sequential(torch.nn.Flatten(), *layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def run_step(x, y):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()

    for _ in range(TRAINING_EPOCH_COUNT):
        run_epoch(epoch, BATCH_SIZE, run_step)


def compare_training(table):
    dataset = dp.MnistDataSet(MNIST, reshape=True, framework="torch")
    for description, baselines, trial_count, target in [
        ("DataLoader", make_dataloader_baselines(MNIST), 3, 5),
        ("tensor indexing", make_torch_baselines(dataset), 21, 1),
    ]:
        epochs = {"datapipe": dataset.batches, **baselines}
        timings = measure_interleaved(
            {name: functools.partial(train_mlp, epoch) for name, epoch in epochs.items()},
            trial_count,
        )
        table.compare_timings(f"training a 784-128-10 MLP, against {description}", timings, target)


def compare_overlap(table):
    images = np.random.default_rng(0).integers(0, 256, (8192, 64, 64, 3), np.uint8)
    resampling = [dp.RandomResizedCrop(64), dp.RandomAffine(15)]
    recipes = {
        "an expensive recipe": ([*resampling, dp.ColorJitter(0.4, 0.4, 0.4), dp.MixUp()], 10),
        "a sort in Apply": ([dp.Apply(lambda x, y: (np.sort(x.reshape(len(x), -1)), y))], None),
    }
    for name, (recipe, target) in recipes.items():
        dataset = dp.DataSet(images, np.arange(len(images)) % 10, transforms=recipe)
        batches = dataset.batches(BATCH_SIZE)
        timings = []
        for _ in range(15):
            # The host's speed drifts, so every trial calibrates `step_seconds` again.
            run_epoch(dataset.batches, BATCH_SIZE)
            step_seconds = dataset.stopwatch.laps[-1].seconds / len(batches)
            for _ in batches:
                time.sleep(step_seconds)
            timings.append(dataset.stopwatch.laps[-1])
        wait_ms = 1000 * statistics.median(timing.data_seconds for timing in timings)
        epoch_ms = 1000 * statistics.median(timing.seconds for timing in timings)
        table.add_row(f"epoch time over wait time, {name}", wait_ms, {"epoch": epoch_ms}, target)


def compare_resuming(table):
    # All samples are views of one row, so the data set needs no memory.
    dataset = dp.DataSet(np.broadcast_to(np.ones(784, np.uint8), (120_000_000, 784)), seed=0)
    dataset.next_batch(1)

    def make_resume_function(position):
        state = dataset.state_dict()
        state["next_batch"]["position"] = position

        def resume_epoch():
            dataset.load_state_dict(state)
            dataset.next_batch(BATCH_SIZE)

        return resume_epoch

    implementations = {
        "datapipe": make_resume_function(100_000_000),
        "at sample 0": make_resume_function(0),
    }
    timings = measure_per_call(implementations, call_count=50)
    # The target is equal time, with a tolerance for measurement noise.
    table.compare_timings("resuming at sample 100 million, against sample 0", timings, target=0.9)


def compare_framework_export(table):
    def run_synchronized_epoch(epoch, synchronize):
        for batch in epoch(BATCH_SIZE):  # noqa: B007
            pass
        synchronize(batch)

    for framework, make_baselines, synchronize in [
        ("torch", make_torch_baselines, len),  # CPU tensors need no synchronization.
        ("jax", make_jax_baselines, jax.block_until_ready),
    ]:
        dataset = dp.MnistDataSet(MNIST, reshape=True, framework=framework)
        implementations = {
            name: functools.partial(run_synchronized_epoch, epoch, synchronize)
            for name, epoch in {"datapipe": dataset.batches, **make_baselines(dataset)}.items()
        }
        name = f"an epoch for {framework}, against {framework} indexing"
        table.compare_timings(name, measure_interleaved(implementations), target=2)


def run_suite() -> None:
    table = ComparisonTable(f"Training loops, batch {BATCH_SIZE}")
    compare_training(table)
    compare_overlap(table)
    compare_resuming(table)
    # JAX runs last: DataLoader forks, which is unsafe after JAX has started its threads.
    compare_framework_export(table)
    table.print_rows()
