"""torch's DataLoader, fetching whole batches. The `epoch` suite measures per-sample fetching."""

import functools

import torch
from torch.utils.data import DataLoader, Dataset, Sampler, default_convert

from benchmarks.cifar import OFFSET_COUNT, SCALE, SHIFT, view_tensor_crops
from benchmarks.external_loaders.workloads import BATCH_SIZE


class _TensorIndexSampler(Sampler):
    """Batches of indices. BatchSampler is much slower, because it loops over indices in Python."""

    def __init__(self, sample_count):
        self._sample_count = sample_count

    def __iter__(self):
        return iter(torch.randperm(self._sample_count).split(BATCH_SIZE))


class _ArrayIndexSampler(Sampler):
    """For NumPy, and for worker processes, which would receive a tensor through shared memory."""

    def __init__(self, workload):
        self._workload = workload

    def __iter__(self):
        return iter(self._workload.sample_index_batches())


class _BatchDataset(Dataset):
    def __init__(self, fetch_batch):
        self._fetch_batch = fetch_batch

    def __getitem__(self, indices):
        return self._fetch_batch(indices)


def _make_configurations(workload, variant, fetch_batch):
    def iterate_epoch(loader, thread_count):
        torch.set_num_threads(thread_count)
        return loader

    loader = DataLoader(
        _BatchDataset(fetch_batch),
        None,
        sampler=_TensorIndexSampler(len(workload)),
        collate_fn=tuple,
    )
    for thread_count in workload.thread_counts:
        yield (
            f"{variant}, {thread_count} threads",
            functools.partial(iterate_epoch, loader, thread_count),
        )


def _make_multiprocess_configuration(workload, variant, fetch_batch):
    loader = DataLoader(
        _BatchDataset(lambda indices: fetch_batch(torch.from_numpy(indices))),
        batch_size=None,
        sampler=_ArrayIndexSampler(workload),
        collate_fn=tuple,
        num_workers=workload.core_count,
        prefetch_factor=4,
        persistent_workers=True,
        multiprocessing_context="fork",
    )
    return f"{variant}, {workload.core_count} workers", lambda: loader


def _make_numpy_configuration(workload, variant, fetch_batch):
    sampler = _ArrayIndexSampler(workload)
    loader = DataLoader(
        _BatchDataset(fetch_batch), None, sampler=sampler, collate_fn=default_convert
    )
    return variant, lambda: loader


def configure_plain(workload):
    raw_images, float_images, one_hot_labels = map(
        torch.from_numpy, (workload.images, workload.float_images, workload.one_hot_labels)
    )

    def gather_from_float32(indices):
        return float_images.index_select(0, indices), one_hot_labels.index_select(0, indices)

    def gather_from_uint8(indices):
        x = raw_images.index_select(0, indices).float().mul_(1 / 255)
        return x, one_hot_labels.index_select(0, indices)

    yield from _make_configurations(workload, "float32 tensor", gather_from_float32)
    yield from _make_configurations(workload, "uint8 tensor", gather_from_uint8)
    yield _make_numpy_configuration(workload, "float32 array", workload.gather_from_float32)
    yield _make_numpy_configuration(workload, "uint8 array", workload.gather_from_uint8)
    yield _make_multiprocess_configuration(workload, "float32 tensor", gather_from_float32)


def configure_augmented(workload):
    flip_stack, labels, scale, shift = map(
        torch.from_numpy, (workload.flip_stack, workload.labels, SCALE, SHIFT)
    )
    crops = view_tensor_crops(flip_stack)

    def fetch_batch(indices):
        flips = torch.randint(2, indices.shape)
        tops, lefts = torch.randint(OFFSET_COUNT, (2, len(indices)))
        x = crops[flips, indices, tops, lefts].float().mul_(scale).sub_(shift)
        return x, labels[indices]

    yield _make_numpy_configuration(workload, "NumPy windows", workload.augment_batch)
    yield from _make_configurations(workload, "torch windows", fetch_batch)
    yield _make_multiprocess_configuration(workload, "torch windows", fetch_batch)
