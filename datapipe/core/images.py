"""The rules for images: their scale, and telling channels-first arrays from channels-last ones."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from datapipe.core.columns import BaseColumn, Column, IndirectColumn, SampleTable, check_samples
from datapipe.core.errors import DataError
from datapipe.core.schema import DType, Field, FieldKind
from datapipe.core.validation import to_host_array

LAYOUTS = "NHWC", "NCHW"
_MAX_USUAL_CHANNELS = 4
_MIN_RESCALED_HEIGHT = 8  # A smaller label is more likely a matrix than an image.
_PIXEL_SCALES: dict[DType, float] = {np.dtype(np.uint8): 1 / 255, np.dtype(np.uint16): 1 / 65535}
_CHECK_BLOCK_ELEMENTS = 1 << 20


def create_image_column(images: Any, input_layout: str | None) -> BaseColumn:
    """Return `images` as a column in NHWC order, which shares the memory of a NumPy array."""
    if isinstance(images, np.ndarray) and images.dtype == object and images.ndim == 1:
        images = list(images)
    if isinstance(images, list | tuple) and any(
        hasattr(i, "__array_interface__") or hasattr(i, "shape") for i in images[:1]
    ):
        images = [to_host_array("images", image) for image in images]
        if len({image.shape for image in images}) > 1:
            return _create_ragged_column(images, input_layout)
    values = to_host_array("images", images)
    check_samples("images", values)
    if input_layout is not None:
        values = to_channels_last(values, validate_layout("input_layout", input_layout))
    return Column(values, FieldKind.IMAGE, has_known_layout=input_layout is not None)


def _create_ragged_column(images: list[NDArray[Any]], input_layout: str | None) -> IndirectColumn:
    if input_layout is not None and validate_layout("input_layout", input_layout) == "NCHW":
        images = [image.transpose(1, 2, 0) if image.ndim == 3 else image for image in images]
    first = images[0]
    for index, image in enumerate(images):
        if image.ndim not in (2, 3) or not image.size:
            raise DataError(
                f"images must all have one shape, or be (H, W) or (H, W, C) arrays, "
                f"got shape {image.shape} for image {index}"
            )
        if (image.shape[2:], image.dtype) != (first.shape[2:], first.dtype):
            raise DataError(
                f"images may differ in height and width only, got {first.shape} {first.dtype} "
                f"and, for image {index}, "
                f"{image.shape} {image.dtype}"
                + ". If the channels come first, pass input_layout='NCHW'"
                * (input_layout is None and image.ndim == 3)
            )
    sizes = np.array([image.shape[:2] for image in images])
    if input_layout is None and first.ndim == 3 and np.ptp(sizes[:, 0]) == 0:
        check_layout(Field(FieldKind.IMAGE, first.dtype, first.shape), "a list of images")
    pixels = np.concatenate([image.reshape(-1, *first.shape[2:]) for image in images])
    check_samples("images", pixels)
    return IndirectColumn.from_sizes(pixels, sizes, FieldKind.IMAGE, has_known_layout=True)


def get_pixel_scale(dtype: DType) -> float:
    """Return the factor that converts stored pixels to floats."""
    return _PIXEL_SCALES.get(dtype, 1.0)


def check_fits_uint8(table: SampleTable, name: str) -> None:
    """Raise `DataError` if a cast would change a value, as it would 0.7 and 256."""
    field = table.get_column(name).field
    step = 1 if field.is_ragged else max(1, _CHECK_BLOCK_ELEMENTS // field.element_count)
    for start in range(0, table.sample_count, step):
        block = table.read_samples(name, slice(start, start + step))
        block = block[0][None] if field.is_ragged else block
        with np.errstate(invalid="ignore"):
            is_changed = block.astype(np.uint8) != block
        if is_changed.any():
            index = np.unravel_index(is_changed.argmax(), block.shape)
            raise DataError(
                f"dtype='uint8' requires integers from 0 to 255, "
                f"but image {start + index[0]} holds {block[index]}"
            )


def validate_layout(name: str, value: Any) -> str:
    if not isinstance(value, str) or value not in LAYOUTS:
        raise ValueError(f"{name} must be 'NHWC' or 'NCHW', got {value!r}")
    return value


def to_channels_last(images: NDArray[Any], input_layout: str | None) -> NDArray[Any]:
    """Return a view of `images` in NHWC order. `(N, H, W)` is the same in both layouts."""
    if input_layout is not None and images.ndim not in (3, 4):
        raise DataError(
            f"input_layout={input_layout!r} requires 3 or 4 axes, got shape {images.shape}"
        )
    return images.transpose(0, 2, 3, 1) if input_layout == "NCHW" and images.ndim == 4 else images


def may_be_channels_first(sample_shape: tuple[int, ...]) -> bool:
    """Return whether `(C, H, W)` is a plausible reading of a shape that is assumed `(H, W, C)`."""
    if len(sample_shape) != 3:
        return False
    first, middle, last = sample_shape
    if last <= _MAX_USUAL_CHANNELS:
        return first in (1, 3) and middle == last == _MAX_USUAL_CHANNELS
    # Equal first axes are a square patch with many bands.
    return first != middle and (middle == last or first < min(middle, last) or first in (1, 3))


def check_layout(field: Field, operation: str) -> None:
    """Raise `DataError` if an array without an `input_layout` may have its channels first."""
    if not field.has_known_layout and may_be_channels_first(field.shape):
        raise DataError(
            f"{operation} depends on the channel axis, and samples of shape {field.shape} may be "
            "(C, H, W) or (H, W, C): pass input_layout='NCHW' or 'NHWC' to DataSet or load"
        )


def has_image_extent(label_shape: tuple[int, ...], image_shape: tuple[int, ...]) -> bool:
    """Return whether a label covers an `(H, W[, C])` image: as it is, rescaled or flattened."""
    height, width = image_shape[:2]
    if len(label_shape) == 1:
        return height * width > 1 and label_shape[0] in (height * width, math.prod(image_shape))
    return any(
        rows * width == columns * height and (rows == height or rows >= _MIN_RESCALED_HEIGHT)
        for rows, columns in (label_shape[:2], label_shape[-2:])
    )
