"""Giving stored images the shape (N, H, W, C), and one channel count and scale in all splits.

A data set divides uint8 and uint16 by their largest value, and only casts other dtypes. So equal
values in two dtypes would reach the model at different scales.
"""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from datapipe.core.errors import DataError
from datapipe.core.images import to_channels_last
from datapipe.sources.source import (
    PixelOrigin,
    PixelSample,
    ReadOptions,
    Source,
    SplitData,
    wrap_images,
)
from datapipe.sources.split_names import STANDARD_SPLITS
from datapipe.sources.store.spool import SpooledArrayWriter, iterate_blocks

FEATURE_NAME = re.compile(r"feature|token|embed|logit|latent|(?<![a-z])(ids?|embs?)(?![a-z])", re.I)
# The pixel word is the head noun in "raw_image" and "pixel_values", but not in "image_embedding".
_PIXEL_NAME = re.compile(
    r".*(pixel|pix|px|image|img)s?"
    r"(\d|[rgbcxy]|red|green|blue|row|col|data|arr(ay)?|val(ues?)?|bytes|flat|raw|train|test)*"
    r"|\d+x\d+|r\d+c\d+"
)
_ANONYMOUS_NAME = re.compile(r"(x|p|c|v|col|column|unnamed|data|arr)?\d*")
_SAMPLE_ROW_COUNT, _SAMPLE_COLUMN_COUNT = 256, 1 << 16
_MIN_CORRELATION = 0.2
_MIN_MEASURED_SIDE = 8  # Smaller images have too few rows to show their structure.
MAX_SAMPLE_VALUES = 1 << 16
_TABLE_ORIGINS = PixelOrigin.TYPED_TABLE, PixelOrigin.TABLE_VALUES


def find_square_shape(value_count: int) -> tuple[int, ...] | None:
    """Return the square gray or RGB shape with this many values. No count fits both."""
    for channels in 1, 3:
        if (side := math.isqrt(value_count // channels)) ** 2 * channels == value_count > 0:
            return side, side, channels
    return None


def classify_names(names: Sequence[str]) -> str:
    """Return "pixels", "anonymous" or "other" for the names of the columns or arrays."""
    names = [re.sub(r"[\W_]", "", name.lower()) for name in names]
    if all(map(_PIXEL_NAME.fullmatch, names)):
        return "pixels"
    return "anonymous" if all(map(_ANONYMOUS_NAME.fullmatch, names)) else "other"


def are_image_rows(rows: NDArray[Any], name_class: str, dtype: np.dtype[Any] | None) -> bool:
    """Return whether flat rows are images. A square length alone does not show that.

    Args:
        rows: An `(N, D)` array.
        name_class: The result of `classify_names`.
        dtype: The declared type of an array or a list column. None for other columns.
    """
    if name_class == "pixels":
        return True
    sample, shape = _sample_rows(rows), find_square_shape(rows.shape[1])
    is_measurable = rows.shape[1] >= _MIN_MEASURED_SIDE**2 and len(rows) > 1
    with np.errstate(all="ignore"):
        if name_class == "anonymous" and are_bytes(sample):
            # Token ids have a wider integer type or a small range, and do not correlate.
            is_wide_integer = dtype is not None and dtype.kind in "iu" and dtype.itemsize > 1
            if not is_measurable and (dtype == np.uint8 or sample.max() >= 128):
                return True
            if is_measurable and (
                (sample.max() >= 128 and not is_wide_integer)
                or (sample.max() <= 1 and (dtype is None or not sample.any()))
                or max(_correlate_columns(sample, lag) for lag in (1, 3)) > _MIN_CORRELATION
            ):
                return True
        return (
            is_measurable and shape is not None and _has_similar_lines(sample, shape[0], shape[2])
        )


def _sample_rows(rows: NDArray[Any]) -> NDArray[np.float64]:
    return rows[:: -(-len(rows) // _SAMPLE_ROW_COUNT), :_SAMPLE_COLUMN_COUNT].astype(np.float64)


def _has_similar_lines(sample: NDArray[np.float64], side: int, channels: int) -> bool:
    """Return whether values correlate more with those a line away than half a line away."""
    return side >= _MIN_MEASURED_SIDE and any(
        _correlate_columns(sample, step * side)
        > max(_MIN_CORRELATION, _correlate_columns(sample, step * (side // 2)) + 0.1)
        for step in {1, channels}  # Planar or interleaved.
    )


def _correlate_columns(sample: NDArray[np.float64], lag: int) -> float:
    """Return the mean correlation of columns that are `lag` apart."""
    centered = sample - sample.mean(axis=0)
    centered /= np.maximum(centered.std(axis=0), np.finfo(np.float64).tiny)
    return float((centered[:, lag:] * centered[:, :-lag]).mean() / (centered**2).mean())


def convert_to_unscaled(rows: NDArray[Any]) -> NDArray[Any]:
    """Return rows that are not images in a dtype that a data set does not scale."""
    return rows.astype(f"i{2 * rows.itemsize}") if _is_scaled(rows) else rows


def reshape_images(
    source_name: object, samples: NDArray[Any], options: ReadOptions
) -> NDArray[Any]:
    """Return a view of flat, channels-first or samples-last images as `(N, H, W, C)`."""
    if samples.ndim < 2 or not samples.size:
        raise DataError(f"{source_name} holds no images: its shape is {samples.shape}")
    value_count, shape = math.prod(samples.shape[1:]), options.image_shape
    if shape is None and samples.ndim == 2:
        shape = _infer_shape(source_name, samples, options.input_layout)
    if shape is not None:
        if math.prod(shape) != value_count:
            raise DataError(
                f"image_shape={shape} needs {math.prod(shape):,} values, "
                f"but {source_name} has {value_count:,} for each sample"
            )
        samples = samples.reshape(len(samples), *shape)
    if samples.ndim == 3:
        return samples[..., np.newaxis]
    if options.input_layout or samples.ndim != 4:
        return to_channels_last(samples, options.input_layout)
    count, first, middle, last = samples.shape
    if middle in (1, 3) and last > 4 < count == first:
        return samples.transpose(3, 0, 1, 2)  # Samples last, as in SVHN's MATLAB files.
    if first in (1, 3) and last > (3 if middle == last else 4):
        return to_channels_last(samples, "NCHW")
    return samples


def _infer_shape(source_name: object, rows: NDArray[Any], layout: str | None) -> tuple[int, ...]:
    if (shape := find_square_shape(rows.shape[1])) is None:
        raise DataError(
            f"{source_name} has {rows.shape[1]:,} values for each sample, which is no square "
            "image: pass image_shape=(height, width) or (height, width, channels)"
        )
    planar_shape = shape[2], *shape[:2]
    if layout is None and shape[2] == 3 and _is_likely_planar(rows, shape[0]):
        raise DataError(
            f"{source_name} seems to store all red values first, then green, then blue: pass "
            f"image_shape={planar_shape} if so, or image_shape={shape} if not"
        )
    return planar_shape if layout == "NCHW" else shape


def _is_likely_planar(rows: NDArray[Any], side: int) -> bool:
    """Return whether vertical neighbors are `side` values apart, as opposed to `3 * side`."""
    sample = _sample_rows(rows)
    if side < _MIN_MEASURED_SIDE or sample.size < 2000:
        return False
    planar_difference, interleaved_difference = (
        abs(sample[:, lag:] - sample[:, :-lag]).mean() for lag in (side, 3 * side)
    )
    return bool(planar_difference < 0.9 * interleaved_difference)


def transpose_emnist(source: Source, data: SplitData) -> SplitData:
    """Swap the axes of EMNIST's images, which are stored column by column."""
    if "image" not in data.columns or "emnist" not in re.split("[-/]", source.name):
        return data
    if (images := data.columns["image"].values).ndim != 4:
        return data
    if pixels := data.pixel_columns:
        axes = [{1: 2, 2: 1}.get(axis, axis) for axis in pixels.axes]
        data = data._replace(pixel_columns=pixels._replace(axes=axes))
    return data._replace(columns={**data.columns, "image": wrap_images(images.swapaxes(1, 2))})


def sample_pixels(images: NDArray[Any], origin: PixelOrigin) -> PixelSample:
    row_count = max(1, MAX_SAMPLE_VALUES // images[0].size)
    values = images[:: -(-len(images) // row_count)]
    if origin in _TABLE_ORIGINS and images.dtype == np.uint8 and values.max() <= 1:
        values = images.max(keepdims=True)  # Whether a table is binary depends on every value.
    return PixelSample(images.shape, values, origin)


def unify_pixels(
    source_name: object,
    images: NDArray[Any],
    origin: PixelOrigin,
    sample_other_splits: Callable[[], Mapping[str, PixelSample]],
    decode_as_rgb: Callable[[], NDArray[Any]] | None,
) -> NDArray[Any]:
    """Convert one split's images to the form that suits all splits.

    Args:
        source_name: For error messages.
        images: The images to convert.
        origin: What decided their dtype.
        sample_other_splits: Called only if it can matter, because it may decode them.
        decode_as_rgb: Reads this split again with three channels. None if the user set `channels`.
    """
    is_decoded = origin == PixelOrigin.IMAGE_FILES
    if images.ndim != 4:
        return images
    if is_decoded and _is_scaled(images) and (images.shape[3] == 3 or not decode_as_rgb):
        return images
    others = {s: other for s, other in sample_other_splits().items() if len(other.shape) == 4}
    standard_others = {s: other for s, other in others.items() if s in STANDARD_SPLITS}
    if decode_as_rgb and images.shape[3] == 1 and any(o.shape[3] == 3 for o in others.values()):
        images = (
            decode_as_rgb() if is_decoded else _convert_blocks(images, lambda b: b.repeat(3, 3))
        )
    for split, other in standard_others.items():
        if other.shape[3] != images.shape[3] and {other.shape[3], images.shape[3]} != {1, 3}:
            raise DataError(
                f"the {split} split of {source_name} has images of shape {other.shape[1:]}, but "
                f"another has {images.shape[1:]}: their channel counts must be equal"
            )
    if not (standard_others or origin in _TABLE_ORIGINS):
        return images
    dtype = _select_dtype(sample_pixels(images, origin), list(standard_others.values()))
    return _cast_exactly(source_name, images, dtype)


def _is_scaled(values: NDArray[Any]) -> bool:
    return values.dtype.kind == "u" and values.itemsize <= 2


def _is_in_unit_range(values: NDArray[Any]) -> bool:
    return bool(0 <= values.min() <= values.max() <= 1)


def are_bytes(values: NDArray[Any]) -> bool:
    with np.errstate(invalid="ignore"):
        return np.array_equal(values.astype(np.uint8), values)


def _select_dtype(sample: PixelSample, others: list[PixelSample]) -> np.dtype[Any]:
    values = sample.values
    unscaled = [other.values for other in others if not _is_scaled(other.values)]
    # A table's uint8 that was inferred from its values follows the other splits.
    scaled = [
        other.values
        for other in others
        if _is_scaled(other.values) and other.origin != PixelOrigin.TABLE_VALUES
    ]
    if values.dtype == np.uint8:
        is_binary = sample.origin in _TABLE_ORIGINS and _is_in_unit_range(values)
        if sample.origin == PixelOrigin.TABLE_VALUES and unscaled:
            if is_binary or not all(map(_is_in_unit_range, unscaled)):
                return np.dtype(np.float32)
        elif is_binary and all(_is_in_unit_range(other.values) for other in others):
            return np.dtype(np.bool_) if values.any() or others else values.dtype
        return values.dtype
    if _is_scaled(values):
        is_widened = sample.origin != PixelOrigin.IMAGE_FILES and are_bytes(values)
        return min([values, *scaled * is_widened], key=lambda array: array.itemsize).dtype
    is_same_binary = scaled and are_bytes(values) and _is_in_unit_range(scaled[0])
    if values.dtype.kind not in "iu" and _is_in_unit_range(values) and not is_same_binary:
        return values.dtype  # It is scaled already.
    if scaled:
        return scaled[0].dtype.newbyteorder("=")
    has_fractions = any(_is_in_unit_range(other) and not are_bytes(other) for other in unscaled)
    is_byte_range = are_bytes(values) and values.max() > 1
    return np.dtype(np.uint8) if has_fractions and is_byte_range else values.dtype


def _cast_exactly(source_name: object, images: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    if dtype == images.dtype:
        return images
    if dtype == np.bool_:
        return images.view(dtype)

    def cast_block(block: NDArray[Any]) -> NDArray[Any]:
        with np.errstate(invalid="ignore"):
            result = block.astype(dtype)
        if (is_changed := result != block).any():
            raise DataError(
                f"the splits of {source_name} differ in pixel scale: one is {dtype}, which is "
                f"scaled to 0..1, and another is {block.dtype} with the value "
                f"{block[is_changed][0]}. Store them in one dtype"
            )
        return result

    return _convert_blocks(images, cast_block)


def _convert_blocks(
    images: NDArray[Any], convert: Callable[[NDArray[Any]], NDArray[Any]]
) -> NDArray[Any]:
    with SpooledArrayWriter("the converted split") as spool:
        for block in iterate_blocks(images):
            spool.append(convert(block))
        return spool.finish()
