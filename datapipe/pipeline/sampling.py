"""Sampling weights, and splitting samples the same way in every run and release."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from datapipe.core.columns import Column
from datapipe.core.errors import DataError
from datapipe.core.schema import I64
from datapipe.core.validation import to_host_array
from datapipe.devices.cpu import CPU
from datapipe.kernels.gather import GatherKernel, RowIndex
from datapipe.kernels.order import OrderArguments

_SPLIT_EPOCH = -1  # No pass has this index, so the split is independent of the training order.


def validate_weights(value: Any) -> "NDArray[np.float64] | str | None":
    if value is None or (isinstance(value, str) and value == "balanced"):
        return value
    weights = to_host_array("weights", value)
    if weights.ndim != 1 or weights.dtype.kind not in "biuf":
        actual = f"{weights.shape} {weights.dtype}" if weights.ndim else repr(value)
        raise ValueError(f"weights must be 'balanced' or a number for each sample, got {actual}")
    if (is_invalid := ~np.isfinite(weights) | (weights < 0)).any():
        index = is_invalid.argmax()
        raise DataError(
            f"weight {index} is {weights[index]}: weights must be finite and at least 0"
        )
    return weights.astype(np.float64)


def compute_cumulative_weights(
    weights: "NDArray[np.float64] | str", sample_count: int, class_indices: NDArray[Any] | None
) -> Column:
    """Return the cumulative sum of the weights, normalized to end at 1."""
    if isinstance(weights, str):
        if class_indices is None:
            raise DataError("weights='balanced' requires class labels")
        _, inverse, counts = np.unique(class_indices, return_inverse=True, return_counts=True)
        weights = 1 / counts[inverse]
    if len(weights) != sample_count:
        raise DataError(f"there are {sample_count:,} samples, but {len(weights):,} weights")
    if not weights.any():
        raise DataError("weights are all zero, so no sample can be selected")
    sums = np.cumsum(weights / weights.max())
    return Column(sums / sums[-1])


def compute_row_indices(
    order: OrderArguments, count: int, keep_alive: object = None
) -> NDArray[np.int64]:
    """Return the first `count` rows of an order whose addresses are on the host."""
    row_indices = np.empty(count, I64)
    kernel = CPU.compile(GatherKernel((RowIndex(I64),), order.cumulative_weights != 0))
    kernel.run(
        count, *order, 0, 0, CPU.get_address(row_indices), keep_alive=(keep_alive, row_indices)
    )
    return row_indices


def compute_split_mask(
    sample_count: int, fraction: float, seed: int, class_indices: NDArray[Any] | None
) -> NDArray[np.bool_]:
    """Return a mask of `fraction` of the samples, and of each class too if classes are given."""
    target_count = round(fraction * sample_count)
    if not 0 < target_count < sample_count:
        raise ValueError(f"fraction={fraction} of {sample_count:,} samples leaves one part empty")
    arguments = OrderArguments(epoch=_SPLIT_EPOCH, shuffle_size=sample_count, seed=seed)
    order = compute_row_indices(arguments, sample_count)
    is_selected = np.arange(sample_count) < target_count
    if class_indices is not None:
        # Evenly spaced through the sorted classes: each gets its fraction to within one sample.
        order = order[np.argsort(class_indices[order], kind="stable")]
        scaled = np.arange(sample_count + 1) * target_count + sample_count // 2
        is_selected = np.diff(scaled // sample_count) > 0
    mask = np.empty(sample_count, np.bool_)
    mask[order] = is_selected
    return mask
