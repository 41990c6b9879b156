"""A shuffled, float32, one-hot epoch, against hand-written code and against torchvision."""

import ctypes
import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

import datapipe as dp
from benchmarks.baselines import (
    flatten_raw_images,
    make_dataloader_baselines,
    make_indexing_baselines,
)
from benchmarks.harness import MNIST, ComparisonTable, find_dataset_directories, measure_interleaved
from benchmarks.internals import CHUNK_BYTES, get_thread_limit

BATCH_SIZES = 32, 64, 128, 256, 512, 1024


def make_interface_epochs(dataset):
    """Return an epoch function for each of the two batch interfaces of `dataset`."""

    def iterate_next_batch(batch_size):
        for _ in range(-(-len(dataset) // batch_size)):
            yield dataset.next_batch(batch_size)

    return {"next_batch": iterate_next_batch, "batches": dataset.batches}


def run_epoch(epoch, batch_size, step=None):
    for x, y in epoch(batch_size):
        if step:
            step(x, y)


def bind_epochs(epochs, batch_size, step=None):
    """Return a function without arguments that runs one epoch, for each of `epochs`."""
    return {
        name: functools.partial(run_epoch, epoch, batch_size, step)
        for name, epoch in epochs.items()
    }


def compare_interfaces(table, name, dataset, baselines, batch_size, target, step=None, **options):
    """Add a row for each batch interface. `options` are those of `measure_interleaved`."""
    epochs = make_interface_epochs(dataset)
    timings = measure_interleaved(bind_epochs(epochs | baselines, batch_size, step), **options)
    baseline_timings = {baseline: timings[baseline] for baseline in baselines}
    for interface in epochs:
        row_name = f"{name}, {interface}({batch_size})"
        table.add_row(row_name, timings[interface], baseline_timings, target)


def make_plain_workload(directory, xp=np, device="cpu"):
    """Return the flattened, one-hot data set in `directory`, and its baselines."""
    dataset = dp.MnistDataSet(directory, one_hot=True, reshape=True, device=device)
    images, labels = flatten_raw_images(dataset), dataset.raw_labels
    return dataset, make_indexing_baselines(images, labels, 10, xp=xp, device=device)


def compare_with_indexing(name, directory, iteration_table, read_table):
    def read_pixels(x, y):
        np.asarray(x).max()

    dataset, baselines = make_plain_workload(directory)
    for batch_size in BATCH_SIZES:
        compare_interfaces(iteration_table, name, dataset, baselines, batch_size, target=2)
    for batch_size in 128, 1024:
        compare_interfaces(read_table, name, dataset, baselines, batch_size, None, read_pixels)


def compare_with_torchvision(name, directory, table):
    def encode_labels(x, y):
        torch.nn.functional.one_hot(y, 10).float()

    dataset = dp.MnistDataSet(directory, one_hot=True)
    implementations = bind_epochs({"datapipe": dataset.batches}, 128)
    implementations |= bind_epochs(make_dataloader_baselines(directory), 128, encode_labels)
    timings = measure_interleaved(implementations, trial_count=5)
    table.compare_timings(f"{name}, batches(128)", timings, target=200)


def compare_with_bandwidth_bound(name, dataset):
    """Compare an epoch with reading its input sequentially and writing as many bytes as it returns.

    As in an epoch, the writes go to memory that stays in the CPU cache, and all threads are used.
    """
    thread_count = get_thread_limit()
    output_bytes = sum(array.nbytes for array in dataset[:1]) * len(dataset)
    partitions = np.array_split(dataset.raw_images.reshape(-1), thread_count)
    buffers = [np.ones(CHUNK_BYTES, np.uint8) for _ in partitions]

    def transfer_bytes(partition, buffer):
        partition.max()
        for _ in range(output_bytes // thread_count // buffer.nbytes):
            ctypes.memset(buffer.ctypes.data, 1, buffer.nbytes)

    with ThreadPoolExecutor(thread_count) as pool:
        timings = measure_interleaved(
            {
                "datapipe": functools.partial(run_epoch, dataset.batches, 128),
                "bandwidth bound": lambda: list(pool.map(transfer_bytes, partitions, buffers)),
            }
        )
    table = ComparisonTable("Memory bandwidth bound", f"{name}, against the bandwidth bound")
    table.compare_timings(name, timings)
    table.print_rows()


def run_suite() -> None:
    iteration_table = ComparisonTable(
        "Iterating over an epoch", "plain epoch, batch 32 to 1,024, against hand-written code"
    )
    read_table = ComparisonTable(
        "Iterating over an epoch and reading every pixel",
        "plain epoch, reading every pixel, against hand-written code",
    )
    torchvision_table = ComparisonTable(
        "Against torchvision", "plain epoch, against torchvision's DataLoader"
    )
    for name, directory in find_dataset_directories().items():
        compare_with_indexing(name, directory, iteration_table, read_table)
        compare_with_torchvision(name, directory, torchvision_table)
    for table in iteration_table, read_table, torchvision_table:
        table.print_rows()
    compare_with_bandwidth_bound("plain epoch", dp.MnistDataSet(MNIST, one_hot=True))
