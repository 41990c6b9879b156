"""Named fields: extra columns beside images, a feature table, and ragged token rows."""

import functools

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

import datapipe as dp
from benchmarks.epoch import make_interface_epochs
from benchmarks.harness import (
    MNIST,
    ComparisonTable,
    consume_batches,
    measure_interleaved,
    record_result,
)

RNG = np.random.default_rng(0)


def make_gather_baselines(arrays):
    """Return hand-written epochs that gather a batch from each array, in their fastest forms."""
    count, tensors = len(arrays[0]), list(map(torch.from_numpy, arrays))

    def take_each_batch(batch_size):
        order = RNG.permutation(count)
        for start in range(0, count, batch_size):
            indices = order[start : start + batch_size]
            yield [array.take(indices, axis=0) for array in arrays]

    def select_each_batch(batch_size):
        for indices in torch.randperm(count).split(batch_size):
            yield [tensor.index_select(0, indices) for tensor in tensors]

    def select_whole_epoch(batch_size):
        order = torch.randperm(count)
        return zip(*(t.index_select(0, order).split(batch_size) for t in tensors), strict=True)

    return {
        "NumPy, take": take_each_batch,
        "torch, index_select": select_each_batch,
        "torch, one shuffle": select_whole_epoch,
    }


def measure_epochs(epochs, batch_size, trial_count=15):
    def run_epoch(epoch):
        consume_batches(epoch(batch_size))

    bound = {name: functools.partial(run_epoch, epoch) for name, epoch in epochs.items()}
    return measure_interleaved(bound, trial_count)


def add_interface_rows(table, name, dataset, baselines, batch_size, target, trial_count=15):
    epochs = make_interface_epochs(dataset)
    timings = measure_epochs(epochs | baselines, batch_size, trial_count)
    baseline_timings = {baseline: timings[baseline] for baseline in baselines}
    for interface in epochs:
        row_name = f"{name}, {interface}({batch_size})"
        table.add_row(row_name, timings[interface], baseline_timings, target, name)


def compare_mnist(table):
    plain = dp.MnistDataSet(MNIST, reshape=True)
    weights = RNG.random(len(plain), np.float32)
    fields = "image", "label", "index", "weight"
    data = plain.with_fields(weight=weights).with_options(fields=fields)
    arrays = [plain.images.copy(), plain.labels.copy(), np.arange(len(plain)), weights]
    for batch_size in 32, 128, 1024:
        name = "MNIST with index and weight"
        add_interface_rows(table, name, data, make_gather_baselines(arrays), batch_size, 2)
        timings = measure_epochs({"plain": plain.batches, "fields": data.batches}, batch_size, 41)
        excess = timings["fields"] / timings["plain"] - 1
        status = record_result(f"{name}, over plain", excess, "{:+.0%}", "10%", excess <= 0.1)
        print(f"{name}, batch {batch_size}: {excess:+.0%} over the plain epoch (target {status})")


def compare_table(table):
    count = 1_000_000
    values = {
        "dense": RNG.random((count, 13), np.float32),
        "ids": RNG.integers(0, 100_000, (count, 26)),
        "target": RNG.random(count, np.float32),
    }
    data, baselines = dp.DataSet(values), make_gather_baselines(list(values.values()))
    for batch_size in 256, 1024, 4096:
        add_interface_rows(table, "13 floats, 26 ids, a target", data, baselines, batch_size, 2, 7)


def compare_tokens(table):
    lengths = RNG.integers(1, 129, 200_000)
    rows = np.split(RNG.integers(1, 50_000, lengths.sum()), np.cumsum(lengths)[:-1])
    tensors = list(map(torch.from_numpy, rows))

    def collate_rows(batch):
        return pad_sequence(batch, batch_first=True), torch.tensor([len(row) for row in batch])

    def collate_each_batch(batch_size):
        for indices in torch.randperm(len(rows)).split(batch_size):
            yield collate_rows([tensors[index] for index in indices.tolist()])

    def iterate_dataloader(batch_size):
        return torch.utils.data.DataLoader(tensors, batch_size, True, collate_fn=collate_rows)

    data = dp.DataSet({"tokens": dp.Array(rows, max_length=128)}, framework="torch")
    baselines = {"pad_sequence": collate_each_batch, "DataLoader": iterate_dataloader}
    for batch_size in 32, 256:
        add_interface_rows(table, "ragged tokens", data, baselines, batch_size, 5, 5)


def run_suite() -> None:
    table = ComparisonTable("An epoch of named fields")
    for compare in compare_mnist, compare_table, compare_tokens:
        compare(table)
    table.print_rows()
