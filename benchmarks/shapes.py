"""Cases without specific tuning: other shapes, dtypes, batch sizes and sampling modes.

The target is an overhead of at most 5 microseconds per call over plain NumPy or torch code.
"""

import functools
import itertools

import numpy as np

import datapipe as dp
from benchmarks.baselines import make_indexing_baselines
from benchmarks.epoch import make_interface_epochs
from benchmarks.harness import ComparisonTable, consume_batches, measure_per_call

RNG = np.random.default_rng(0)
MNIST_SAMPLE_COUNT = 60_000
# sample count, sample shape, input dtype, output dtype, one-hot class count, batch size
CASES = [
    (100, (28, 28), "uint8", "float32", 10, 32),
    (100, (4,), "float32", "float32", None, 10),
    (10_000, (28, 28), "uint8", "float32", 10, 1),
    (60_000, (28, 28), "uint8", "float32", 10, 16_384),
    (60_000, (28, 28), "uint8", "uint8", None, 128),
    (60_000, (28, 28), "uint8", "float16", 10, 128),
    (60_000, (28, 28), "uint8", "float64", 10, 128),
    (60_000, (28, 28), "float32", "float32", None, 128),
    (600_000, (28, 28), "uint8", "float32", 10, 128),
    (50_000, (32, 32, 3), "uint8", "float32", 100, 256),
    (20_000, (37, 41), "uint16", "float32", 1000, 100),
    (5_000, (16, 16), "uint8", "float32", 20_000, 64),
    (1_000, (224, 224, 3), "uint8", "float32", None, 64),
    (300, (224, 224, 3), "float32", "float32", None, 8),
    (10_000_000, (4,), "uint8", "float32", 2, 4096),
]


def compare_overhead(table, name, epochs, baselines, batch_count, epoch_count=1):
    """Add a row for each of `epochs`. A trial is `epoch_count` epochs of `batch_count` batches."""
    implementations = {
        key: lambda epoch=epoch: consume_batches(epoch())
        for key, epoch in (epochs | baselines).items()
    }
    timings = measure_per_call(implementations, epoch_count, trial_count=9)
    baseline_timings = {baseline: timings[baseline] for baseline in baselines}
    for interface in epochs:
        row_name = f"{name}, {interface}"
        table.add_row(row_name, timings[interface], baseline_timings, call_count=batch_count)


def bind_interfaces(dataset, batch_size):
    return {
        f"{interface}({batch_size})": functools.partial(epoch, batch_size)
        for interface, epoch in make_interface_epochs(dataset).items()
    }


def compare_shapes(table):
    for sample_count, shape, input_dtype, output_dtype, class_count, batch_size in CASES:
        images = RNG.integers(0, 256, (sample_count, *shape), np.uint8).astype(input_dtype)
        labels = RNG.integers(0, class_count or 10, sample_count)
        dataset = dp.DataSet(
            images, labels, one_hot=bool(class_count), num_classes=class_count, dtype=output_dtype
        )
        baselines = make_indexing_baselines(images, labels, class_count, output_dtype)
        baselines = {key: functools.partial(epoch, batch_size) for key, epoch in baselines.items()}
        name = f"{sample_count:,} x {'x'.join(map(str, shape))} {input_dtype} to {output_dtype}"
        batch_count = -(-sample_count // batch_size)
        # One epoch of 100 samples is too short to time.
        epoch_count = 200 // batch_count if sample_count <= 100 else 1
        epochs = bind_interfaces(dataset, batch_size)
        compare_overhead(table, name, epochs, baselines, batch_count, epoch_count)


def compare_sampling_modes(table, dataset, images, float_images, labels):
    count = MNIST_SAMPLE_COUNT
    subset_indices, weights = RNG.permutation(count)[: count // 2], RNG.random(count)

    def make_baselines(sample_order, batch_sizes):
        def iterate_epoch(source):
            order, start = sample_order(), 0
            for batch_size in batch_sizes:
                indices, start = order[start : start + batch_size], start + batch_size
                x = source.take(indices, 0)
                yield x if source is float_images else x * np.float32(1 / 255), labels.take(indices)

        return {
            f"numpy {source.dtype}": functools.partial(iterate_epoch, source)
            for source in (images, float_images)
        }

    for mode, view, sample_order in [
        ("a subset", dataset.subset(subset_indices), lambda: RNG.permutation(subset_indices)),
        ("a shard", dataset.shard(0, 2), lambda: RNG.permutation(count)[::2]),
        (
            "weights",
            dataset.with_options(weights=weights),
            lambda: RNG.choice(count, count, p=weights / weights.sum()),
        ),
    ]:
        batch_count = -(-len(view) // 128)
        baselines = make_baselines(sample_order, [128] * batch_count)
        name = f"60,000 x 784, {mode}"
        compare_overhead(table, name, bind_interfaces(view, 128), baselines, batch_count)

    for size_limit in 16, 256:
        batch_sizes = RNG.integers(1, size_limit, min(2000, 100_000 // size_limit)).tolist()
        epochs = {"next_batch": functools.partial(map, dataset.next_batch, batch_sizes)}
        sample_order = functools.partial(RNG.integers, 0, count, sum(batch_sizes))
        baselines = make_baselines(sample_order, batch_sizes)
        name = f"60,000 x 784, random batch sizes below {size_limit}"
        compare_overhead(table, name, epochs, baselines, len(batch_sizes))


def compare_small_calls(table, dataset, images, labels):
    identity, fused = np.eye(10, dtype=np.float32), dp.fuse(lambda a: abs(a + 10))
    operations = {  # datapipe's and NumPy's implementations, as functions of the row indices `i`.
        "indexing": (lambda i: dataset[i], lambda i: (images[i], labels[i])),
        "take": (lambda i: dp.take(images, i), lambda i: images.take(i, 0)),
        "one_hot": (lambda i: dp.one_hot(labels[i], 10), lambda i: identity[labels[i]]),
        "abs(a + 10)": (lambda i: fused(images[: len(i)]), lambda i: abs(images[: len(i)] + 10)),
    }

    def bind_indices(function, index_arrays):
        next_indices = index_arrays.__next__
        return lambda: function(next_indices())

    for row_count in 1, 128:
        index_arrays = itertools.cycle(RNG.integers(0, len(images), (5000, row_count)))
        for name, (datapipe_function, numpy_function) in operations.items():
            implementations = {
                "datapipe": bind_indices(datapipe_function, index_arrays),
                "numpy": bind_indices(numpy_function, index_arrays),
            }
            table.compare_timings(
                f"one call of {name}, {row_count} rows",
                measure_per_call(implementations, call_count=200),
                summary_name="one small call, against NumPy",
                call_count=1,
            )


def run_suite() -> None:
    table = ComparisonTable("Untuned cases", "other shapes, dtypes and sampling modes")
    compare_shapes(table)
    images = RNG.integers(0, 256, (MNIST_SAMPLE_COUNT, 784), np.uint8)
    labels = RNG.integers(0, 10, MNIST_SAMPLE_COUNT)
    dataset, float_images = dp.DataSet(images, labels, seed=0), images * np.float32(1 / 255)
    compare_sampling_modes(table, dataset, images, float_images, labels)
    compare_small_calls(table, dataset, float_images, labels)
    table.print_rows()
