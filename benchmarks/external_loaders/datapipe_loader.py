"""datapipe, with its default options."""

import functools

import datapipe as dp
from benchmarks.cifar import make_recipe
from benchmarks.external_loaders.workloads import BATCH_SIZE


def configure_plain(workload):
    images = workload.images.reshape(-1, 28, 28)
    dataset = dp.DataSet(images, workload.labels, one_hot=True, reshape=True)
    yield f"batches({BATCH_SIZE})", functools.partial(dataset.batches, BATCH_SIZE)


def configure_augmented(workload):
    dataset = dp.DataSet(workload.images, workload.labels, transforms=make_recipe(), layout="NCHW")
    yield f"batches({BATCH_SIZE})", functools.partial(dataset.batches, BATCH_SIZE)
