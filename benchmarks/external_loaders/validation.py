"""Verification, from the batches that a loader returns, that it computes the whole workload."""

import numpy as np

from benchmarks.cifar import (
    CLASS_COUNT,
    IMAGE_SIZE,
    OFFSET_COUNT,
    PADDING,
    SCALE,
    SHIFT,
    pad_images,
)
from benchmarks.external_loaders.workloads import (
    BATCH_SIZE,
    AugmentedWorkload,
    EpochFunction,
    PlainWorkload,
    Workload,
    normalize_pixels,
)

_CENTER = IMAGE_SIZE // 2
_MARKER_REGION = slice(_CENTER - PADDING - 1, _CENTER + PADDING + 1)  # Has the center of any crop.
_COMPARISON_INTERVAL = 10  # One augmented batch in this many is compared pixel by pixel.


class WorkloadMismatchError(Exception):
    """A loader's batches differ from those that the workload specifies."""


def write_markers(images: np.ndarray) -> None:
    """Encode the sample index, row and column in each pixel of `_MARKER_REGION`."""
    sample_indices = np.arange(len(images))[:, None, None]
    coordinates = np.arange(_MARKER_REGION.stop - _MARKER_REGION.start)
    region = images[:, _MARKER_REGION, _MARKER_REGION]
    region[..., 0] = sample_indices & 255
    region[..., 1] = sample_indices >> 8
    region[..., 2] = 16 * coordinates[:, None] + coordinates


def validate_epochs(workload: Workload, epoch: EpochFunction, view_as_numpy) -> None:
    """Check two consecutive epochs. `view_as_numpy` converts the loader's tensors to arrays."""
    is_plain = isinstance(workload, PlainWorkload)
    decode_epoch = _decode_plain_epoch if is_plain else _decode_augmented_epoch
    (first_ids, first_variants), (second_ids, second_variants) = (
        decode_epoch(workload, _iterate_batches(workload, epoch, view_as_numpy)) for _ in range(2)
    )
    _check_below(np.mean(first_ids == second_ids), 0.01, "the fraction of repeated positions")
    # Reordering the same batches, or a small shuffle buffer, would pass the check above.
    first_positions = np.argsort(first_ids, kind="stable")
    second_positions = np.argsort(second_ids, kind="stable")
    correlation = abs(np.corrcoef(first_positions, second_positions)[0, 1])
    _check_below(correlation, 0.05, "the correlation of sample positions between epochs")
    is_adjacent = np.diff(second_positions[np.argsort(first_positions)]) == 1
    _check_below(np.mean(is_adjacent), 0.01, "the fraction of samples that stay adjacent")
    if not is_plain:
        is_repeated = first_variants[first_positions] == second_variants[second_positions]
        _check_below(np.mean(is_repeated), 0.02, "the fraction of repeated crops and flips")


def _check_condition(condition, message: str) -> None:
    if not condition:
        raise WorkloadMismatchError(message)


def _check_below(value: float, limit: float, name: str) -> None:
    _check_condition(value < limit, f"{name} must be below {limit}, got {value:.3g}")


def _check_equal(actual, expected, name: str) -> None:
    _check_condition(actual == expected, f"{name} must be {expected}, got {actual}")


def _check_samples_occur_once(ids: np.ndarray, expected_ids: np.ndarray) -> None:
    is_permutation = np.array_equal(np.sort(ids), np.sort(expected_ids))
    _check_condition(is_permutation, "every sample must occur exactly once per epoch")


def _iterate_batches(workload: Workload, epoch: EpochFunction, view_as_numpy):
    batch_sizes = []
    for x, y in epoch():
        x, y = view_as_numpy(x), view_as_numpy(y)
        _check_equal(x.dtype, np.dtype(np.float32), "the image dtype")
        _check_condition(
            x.flags.c_contiguous, f"images must be contiguous, got strides {x.strides}"
        )
        batch_sizes.append(len(x))
        yield x, y
    full_count, remainder = divmod(len(workload), BATCH_SIZE)
    expected_sizes = [remainder] * bool(remainder) + [BATCH_SIZE] * full_count
    _check_equal(sorted(batch_sizes), expected_sizes, "the batch sizes")


def _decode_plain_epoch(workload: PlainWorkload, batches) -> tuple[np.ndarray, None]:
    """Return a fingerprint of each sample's pixels and label, in epoch order."""
    weights = np.random.default_rng(0).integers(1, 1 << 30, workload.images.shape[1])

    def compute_fingerprints(rows, labels):
        return np.einsum("ij,j->i", rows, weights) * CLASS_COUNT + labels

    fingerprints, identity = [], np.eye(CLASS_COUNT, dtype=np.float32)
    for x, y in batches:
        _check_equal(x.shape[1:], workload.images.shape[1:], "the sample shape")
        _check_range(x, 1, "pixels")
        scaled = x * 255
        rows, labels = np.rint(scaled), y.argmax(1)
        _check_below(np.abs(scaled - rows).max(), 1e-3, "the rounding error of pixels * 255")
        _check_equal(y.dtype, np.dtype(np.float32), "the label dtype")
        _check_condition(np.array_equal(y, identity[labels]), "labels must be one-hot rows")
        fingerprints.append(compute_fingerprints(rows.astype(np.uint8), labels))
    fingerprints = np.concatenate(fingerprints)
    _check_samples_occur_once(fingerprints, compute_fingerprints(workload.images, workload.labels))
    return fingerprints, None


def _check_range(values: np.ndarray, maximum: int, name: str) -> None:
    low, high = values.min(), values.max()
    message = f"{name} must be in [0, {maximum}], got [{low}, {high}]"
    _check_condition(low >= 0 and high <= maximum, message)


def _decode_augmented_epoch(workload: AugmentedWorkload, batches) -> tuple[np.ndarray, np.ndarray]:
    """Return each sample's index, and the index of its crop and flip variant, in epoch order."""
    sample_indices, variants = [], []
    for batch_index, (x, y) in enumerate(batches):
        _check_equal(x.shape[1:], (3, IMAGE_SIZE, IMAGE_SIZE), "the sample shape")
        center_pixels = x[:, :, _CENTER : _CENTER + 1, _CENTER - 1 : _CENTER + 1]
        markers = np.rint((center_pixels + SHIFT) / SCALE).astype(int)[:, :, 0]
        low_bytes, high_bytes, coordinates = markers.transpose(1, 0, 2)
        indices = low_bytes[:, 0] + 256 * high_bytes[:, 0]
        flips = coordinates[:, 0] > coordinates[:, 1]
        tops, lefts = coordinates[:, 0] // 16 - 1, coordinates.min(1) % 16
        _check_range(indices, len(workload) - 1, "decoded sample indices")
        _check_range(np.stack([tops, lefts]), OFFSET_COUNT - 1, "decoded crop offsets")
        _check_condition(y.dtype.kind in "iu", f"labels must be integers, got {y.dtype}")
        do_labels_match = np.array_equal(y.ravel(), workload.labels[indices])
        _check_condition(do_labels_match, "labels must match their images")
        if batch_index % _COMPARISON_INTERVAL == 0:
            _compare_pixels(x, workload.images[indices], flips, tops, lefts)
        sample_indices.append(indices)
        variants.append(np.ravel_multi_index((flips, tops, lefts), (2, OFFSET_COUNT, OFFSET_COUNT)))
        is_varied = 0 < flips.mean() < 1 and len(set(variants[-1])) > len(x) / 3
        _check_condition(is_varied, "crops and flips must vary within a batch")
    sample_indices, variants = np.concatenate(sample_indices), np.concatenate(variants)
    _check_samples_occur_once(sample_indices, np.arange(len(workload)))
    counts = np.bincount(variants, minlength=2 * OFFSET_COUNT**2)
    deviation = np.abs(counts / counts.mean() - 1).max()
    _check_below(deviation, 0.4, "the deviation of crops and flips from a uniform distribution")
    return sample_indices, variants


def _compare_pixels(x, images, flips, tops, lefts) -> None:
    crops = [
        image[top : top + IMAGE_SIZE, left : left + IMAGE_SIZE][:, :: -1 if flip else 1]
        for image, flip, top, left in zip(pad_images(images), flips, tops, lefts, strict=True)
    ]
    expected = normalize_pixels(np.stack(crops).transpose(0, 3, 1, 2))
    _check_below(np.abs(x - expected).max(), 1e-3, "the pixel error against the recipe")
