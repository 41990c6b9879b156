"""The two workloads, and the forms of their data that a loader may prepare before it is timed."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks import cifar

BATCH_SIZE = 128
RNG = np.random.default_rng()

# Returns the (images, labels) batches of one new shuffle. It starts no work before it is called.
EpochFunction = Callable[[], Iterable]


@dataclass
class Workload:
    """uint8 images, class indices, the number of cores to use, and a directory for loader files."""

    images: np.ndarray
    labels: np.ndarray
    core_count: int
    directory: Path

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def thread_counts(self) -> list[int]:
        return sorted({1, self.core_count})

    def sample_index_batches(self) -> list[np.ndarray]:
        order = RNG.permutation(len(self))
        return [order[start : start + BATCH_SIZE] for start in range(0, len(self), BATCH_SIZE)]


class PlainWorkload(Workload):
    """Convert uint8 rows to float32 in [0, 1], and labels to one-hot rows."""

    @functools.cached_property
    def float_images(self) -> np.ndarray:
        return scale_pixels(self.images)

    @functools.cached_property
    def one_hot_labels(self) -> np.ndarray:
        return np.eye(cifar.CLASS_COUNT, dtype=np.float32)[self.labels]

    # These two compute a batch with NumPy, for loaders that have no built-in transforms.
    def gather_from_float32(self, indices: np.ndarray) -> tuple:
        return self.float_images.take(indices, 0), self.one_hot_labels.take(indices, 0)

    def gather_from_uint8(self, indices: np.ndarray) -> tuple:
        return scale_pixels(self.images.take(indices, 0)), self.one_hot_labels.take(indices, 0)


class AugmentedWorkload(Workload):
    """Pad, crop, flip and normalize uint8 NHWC images into contiguous float32 NCHW."""

    @functools.cached_property
    def padded_images(self) -> np.ndarray:
        return cifar.pad_images(self.images)

    @functools.cached_property
    def planar_images(self) -> np.ndarray:
        """The padded images as NCHW."""
        return cifar.to_planar(self.padded_images)

    @functools.cached_property
    def flip_stack(self) -> np.ndarray:
        return cifar.stack_flips(self.planar_images)

    @functools.cached_property
    def crops(self) -> np.ndarray:
        return cifar.view_array_crops(self.flip_stack)

    def augment_batch(self, indices: np.ndarray) -> tuple:
        """Compute a batch with NumPy, for loaders that have no built-in transforms."""
        flips, tops, lefts = cifar.sample_crop_parameters(len(indices), RNG)
        return normalize_pixels(self.crops[flips, indices, tops, lefts]), self.labels[indices]


def scale_pixels(rows: np.ndarray) -> np.ndarray:
    result = rows.astype(np.float32)
    result *= np.float32(1 / 255)
    return result


def normalize_pixels(planar_images: np.ndarray) -> np.ndarray:
    result = planar_images.astype(np.float32, order="C")
    result *= cifar.SCALE
    result -= cifar.SHIFT
    return result


WORKLOAD_TYPES = {"plain": PlainWorkload, "augmented": AugmentedWorkload}
