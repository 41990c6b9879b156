"""Passes over all images of a column, whose results the cache shares between ranks and runs."""

import hashlib
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from datapipe.core.columns import Column, IndirectColumn
from datapipe.core.schema import U8, FieldKind
from datapipe.sources.photos.capacity import fits_cache, fits_memory
from datapipe.sources.photos.images import ImageDescription, decode_image
from datapipe.sources.photos.options import MinimumSize, select_reduction
from datapipe.sources.photos.stores import ImageError, Store
from datapipe.sources.source import SplitData
from datapipe.sources.store.cache import read_cached
from datapipe.sources.store.spool import SpooledArrayWriter

if TYPE_CHECKING:
    from datapipe.sources.photos.column import EncodedColumn

SAMPLE_ROW_COUNT = 128
_CHECKS_PER_DECODE = 200  # How many calls of `stat` take as long as decoding a photo.
_SIZE_DTYPE = np.dtype("<i8")
_results: "weakref.WeakKeyDictionary[Store, dict[Any, SplitData]]" = weakref.WeakKeyDictionary()


class _CapacityError(Exception):
    """The decoded images do not fit."""


def sample_images(column: "EncodedColumn") -> list[ImageDescription]:
    """Describe some evenly spaced rows, omitting faulty ones."""
    rows = np.unique(np.linspace(0, column.row_count - 1, SAMPLE_ROW_COUNT).astype(np.int64))
    return [image for image in column.describe_rows(rows) if not isinstance(image, ImageError)]


def estimate_decoded_bytes(column: "EncodedColumn", minimum_size: MinimumSize | None) -> int:
    if not column.field.is_ragged:
        return column.row_count * column.field.byte_count
    pixel_counts = [
        height
        * width
        / select_reduction(height, width, minimum_size if is_reducible else None) ** 2
        for height, width, _, _, is_reducible in sample_images(column)
    ]
    return int(np.mean(pixel_counts or [0]) * column.row_count * column.options.channels)


def decode_all(column: "EncodedColumn", minimum_size: MinimumSize | None) -> IndirectColumn | None:
    options = column.options
    minimum_size = minimum_size if options.allows_reduction and not options.fixed_size else None
    byte_count = estimate_decoded_bytes(column, minimum_size)
    if options.is_mode_automatic and not fits_memory(byte_count):
        return None

    def decode_rows() -> SplitData:
        if options.is_mode_automatic and not fits_cache(byte_count):
            raise _CapacityError
        sizes, total_bytes = [], 0
        with SpooledArrayWriter(column.stores[0].name, byte_count) as writer:
            for pixels in column.decode_rows(None, minimum_size, "decoding"):
                sizes.append(pixels.shape[:2])
                writer.append(pixels.reshape(-1))
                is_underestimated = (total_bytes := total_bytes + pixels.size) > byte_count
                if options.is_mode_automatic and is_underestimated and not fits_memory(total_bytes):
                    raise _CapacityError
            # The columns of a cache entry have one length, so the sizes follow the pixels.
            writer.append(np.array(sizes, _SIZE_DTYPE).reshape(-1).view(U8))
            return SplitData({"image": Column(writer.finish(), FieldKind.IMAGE)})

    key = minimum_size and tuple(map(float, minimum_size))
    try:
        data = _read_cached(column, "decoded", column.get_rows(None), key, decode_rows)
    except _CapacityError:
        return None
    except ImageError:
        if options.on_error == "skip":
            return None
        raise
    content = data.columns["image"].read_rows()
    pixel_bytes = len(content) - 2 * _SIZE_DTYPE.itemsize * column.row_count
    sizes = content[pixel_bytes:].view(_SIZE_DTYPE).reshape(-1, 2)
    pixels = content[:pixel_bytes].reshape(-1, options.channels)
    return IndirectColumn.from_sizes(pixels, sizes, FieldKind.IMAGE, has_known_layout=True)


def find_faults(column: "EncodedColumn", rows: NDArray[np.int64]) -> dict[int, str]:
    """Return the cause for each of these rows that cannot be decoded."""

    def check_image(store: Store, index: int) -> None:
        # The largest reduction still reads all of the entropy-coded data.
        decode_image(store, index, column.options, MinimumSize(1, 1, 1))

    def check_rows() -> SplitData:
        results = zip(rows.tolist(), column.map_images(rows, check_image, "checking"), strict=True)
        faults = {str(row): error.cause for row, error in results if error}
        return SplitData({"count": Column(np.array([len(faults)]))}, faults)

    # Validating an entry examines every file, which takes longer than decoding a few.
    is_small = _CHECKS_PER_DECODE * len(rows) < column.row_count
    data = check_rows() if is_small else _read_cached(column, "checked", rows, None, check_rows)
    faults = data.skipped
    return {int(row): cause for row, cause in faults.items()}


def count_channels(column: "EncodedColumn") -> int:
    """Return 1 if all images are gray, and 3 otherwise."""

    def read_headers() -> SplitData:
        images = (image for image in column.describe_rows() if not isinstance(image, ImageError))
        has_color = any(image.channels == 3 for image in images)
        return SplitData({"count": Column(np.array([3 if has_color else 1]))})

    data = _read_cached(column, "channels", column.get_rows(None), None, read_headers)
    return int(data.columns["count"].values[0])


def _read_cached(
    column: "EncodedColumn",
    purpose: str,
    rows: NDArray[np.int64],
    parameters: Any,
    read: Callable[[], SplitData],
) -> SplitData:
    """Return the result of `read`, from the cache while the column's files are unchanged."""
    files = [store.list_files() for store in column.stores]
    digest = hashlib.sha256(column.locations[rows].tobytes() + rows.tobytes())
    for store in column.stores:
        digest.update(store.compute_digest())
    options = column.options._replace(on_error="", decode_mode="", is_mode_automatic=False)
    key: Any = digest.hexdigest(), options, parameters
    if not all(files):  # Bytes in memory have no version, so only this process can reuse it.
        results, key = _results.setdefault(column.stores[0], {}), (purpose, key, column.stores[1:])
        results[key] = results.get(key) or read()
        return results[key]
    all_files = [file for store_files in files for file in store_files]
    return read_cached(Path(column.stores[0].name), f"({purpose})", all_files, key, read)
