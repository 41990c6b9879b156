"""Hugging Face datasets: an in-memory Arrow table, read in batches."""

import functools

import numpy as np
import pyarrow as pa
from numpy.lib.stride_tricks import sliding_window_view

import datasets
from benchmarks.cifar import IMAGE_SIZE, sample_crop_parameters
from benchmarks.external_loaders.workloads import BATCH_SIZE, RNG, normalize_pixels, scale_pixels


def _make_dataset(images, labels):
    def make_column(array):
        if array.ndim == 1:
            return pa.array(array)
        return pa.FixedSizeListArray.from_arrays(array.ravel(), array[0].size)

    return datasets.Dataset(pa.table({"x": make_column(images), "y": make_column(labels)}))


def _to_numpy(column):
    array = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if pa.types.is_fixed_size_list(array.type):
        return array.flatten().to_numpy().reshape(len(array), -1)
    return array.to_numpy()


def _iterate_with_shuffle(dataset, postprocess):
    for batch in dataset.shuffle(keep_in_memory=True).with_format("arrow").iter(BATCH_SIZE):
        yield postprocess(_to_numpy(batch["x"])), _to_numpy(batch["y"])


def _iterate_with_take(workload, dataset, postprocess):
    """Gather each batch in one `take` call. `shuffle` and `iter` slice each row separately."""
    for indices in workload.sample_index_batches():
        batch = dataset.data.table.take(indices)
        yield postprocess(_to_numpy(batch["x"])), _to_numpy(batch["y"])


def _make_configurations(workload, variant, dataset, postprocess):
    for method, epoch in [
        ("Table.take", functools.partial(_iterate_with_take, workload, dataset, postprocess)),
        ("shuffle and iter", functools.partial(_iterate_with_shuffle, dataset, postprocess)),
    ]:
        yield f"{variant}, {method}", epoch


def configure_plain(workload):
    for variant, images, postprocess in [
        ("float32", workload.float_images, lambda x: x),
        ("uint8", workload.images, scale_pixels),
    ]:
        dataset = _make_dataset(images, workload.one_hot_labels)
        yield from _make_configurations(workload, variant, dataset, postprocess)


def configure_augmented(workload):
    shape = 2, *workload.planar_images.shape[1:]

    def postprocess(rows):
        flips, tops, lefts = sample_crop_parameters(len(rows), RNG)
        windows = sliding_window_view(
            rows.reshape(-1, *shape), (IMAGE_SIZE, IMAGE_SIZE), axis=(3, 4)
        )
        return normalize_pixels(windows[np.arange(len(rows)), flips, :, tops, lefts])

    dataset = _make_dataset(
        np.ascontiguousarray(workload.flip_stack.swapaxes(0, 1)), workload.labels
    )
    yield from _make_configurations(workload, "NumPy windows", dataset, postprocess)
