"""The column of images that stay encoded."""

import collections
import copy
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from datapipe.core.columns import BaseColumn, Column, IndirectColumn
from datapipe.core.errors import DataError
from datapipe.core.schema import U8, Field, FieldKind
from datapipe.sources.path_list import PathList
from datapipe.sources.photos import cached_passes
from datapipe.sources.photos.batch import Allocate, BatchDecoder, DecodedBatch, FindRegions
from datapipe.sources.photos.images import ImageDescription, decode_image, describe_image
from datapipe.sources.photos.options import DecodeOptions, MinimumSize
from datapipe.sources.photos.stores import (
    FileStore,
    ImageError,
    RangeStore,
    Store,
    describe_error,
)
from datapipe.sources.photos.threads import DecodeFuture, Job, count_decoding_threads, map_in_order
from datapipe.sources.store.column_codec import PLAIN_CODEC, TILED_CODEC, EncodedValues

__all__ = ["DecodeFuture", "DecodeOptions", "DecodedBatch", "EncodedColumn", "MinimumSize"]

Result = TypeVar("Result")

# Those that a packed file records. The others are arguments of `load`.
STORED_OPTIONS = "channels", "background", "size", "resize_mode", "allows_reduction", "common_size"
SKIP_REMEDY = "on_error='skip' omits such images"
_MAX_SUBSTITUTIONS = 100  # Of one sample.
_HEADERS_PER_JOB = 64


class EncodedColumn(BaseColumn):
    """Images in files or in ranges of bytes, which are decoded when they are read.

    Args:
        stores: The images, which become the rows in this order.
        options: How to decode them.

    Attributes:
        skipped: The cause for each image that was substituted. Derived columns share it.
    """

    def __init__(self, stores: Sequence[Store], options: DecodeOptions) -> None:
        self.stores, self.options, self.skipped = tuple(stores), options, dict[str, str]()
        shape = *(options.fixed_size or (None, None)), options.channels
        self.field = Field(FieldKind.IMAGE, U8, shape, has_known_layout=True)
        counts = [len(store) for store in stores]
        # For each row, its store's index and its index in that store.
        self.locations = np.empty((sum(counts), 2), np.int32)
        for index, block in enumerate(np.split(self.locations, np.cumsum(counts)[:-1])):
            block[:, 0], block[:, 1] = index, np.arange(len(block), dtype=np.int32)

    @classmethod
    def from_paths(cls, paths: Iterable[str | os.PathLike[str]], **options: Any) -> Self:
        """Return a column of files. `options` are the attributes of `DecodeOptions`."""
        return cls([FileStore(PathList.from_paths(paths))], DecodeOptions(**options))

    @property
    def decode_mode(self) -> str:
        return self.options.decode_mode

    @property
    def is_tiled(self) -> bool:
        return all(store.is_tiled for store in self.stores)

    @property
    def row_count(self) -> int:
        return len(self.locations)

    @property
    def segments(self) -> Sequence[Column]:
        return ()

    def get_name(self, row_index: int) -> str:
        store_index, index = self.locations[row_index].tolist()
        return self.stores[int(store_index)].get_name(index)

    def replace_options(self, **options: Any) -> Self:
        column = copy.copy(self)
        column.options = new = self.options._replace(**options)
        return column.replace_field(shape=(*(new.fixed_size or (None, None)), new.channels))

    def select_rows(self, row_indices: NDArray[np.int64]) -> "EncodedColumn":
        column = copy.copy(self)
        column.locations = self.locations[row_indices]
        return column

    def concatenate(self, others: Sequence[BaseColumn]) -> "EncodedColumn":
        column, locations = copy.copy(self), [self.locations]
        for other in others:
            if not isinstance(other, EncodedColumn):
                raise DataError(
                    "encoded and decoded images cannot be combined: use one decode= mode"
                )
            for name in "channels", "background", "size", "resize_mode", "on_error":
                if (value := getattr(other.options, name)) != getattr(self.options, name):
                    raise DataError(
                        f"images that are decoded together must have the same {name}=, "
                        f"got {getattr(self.options, name)!r} and {value!r}"
                    )
            options = column.options
            is_same_size = options.common_size == other.options.common_size
            column.options = options._replace(
                decode_mode=options.decode_mode if other.decode_mode == "once" else "per_batch",
                is_mode_automatic=options.is_mode_automatic or other.options.is_mode_automatic,
                common_size=options.common_size if is_same_size else None,
                allows_reduction=options.allows_reduction and other.options.allows_reduction,
            )
            locations.append(other.locations + np.array([len(column.stores), 0], np.int32))
            column.stores += other.stores
        column.locations = np.concatenate(locations)
        return column

    def compute_checksum(self, row_indices: Any) -> int:
        """Return a CRC-32 that identifies these rows wherever their directory is."""
        checksum = 0
        for store_index, index in self.locations[row_indices].tolist():
            checksum = self.stores[store_index].update_checksum(index, checksum)
        return checksum

    def submit_rows(
        self,
        row_indices: Any,
        minimum_size: MinimumSize | None,
        find_regions: FindRegions | None,
        allocate: Allocate | None,
        finish: Callable[[DecodedBatch], Result],
        substitutes_rows: Callable[[int, int], int] | None = None,
        thread_count: int | None = None,
    ) -> DecodeFuture[Result]:
        """Start decoding rows. The functions are called on decoding threads.

        Threads take the tasks of the oldest future first. Two calls of `finish` may overlap.

        Args:
            row_indices: The rows.
            minimum_size: Limits DCT scaling. None disables it.
            find_regions: Maps the `(n, 2)` reduced sizes to the `(n, 4)` top, left, height and
                width to decode, which are clipped to the images. None decodes whole images.
                It is called again, as `allocate` is, after a fault that only decoding reveals.
            allocate: Returns a uint8 array of at least a length, which then holds exactly the
                regions. For None, the buffer is pooled memory and may hold larger regions.
            finish: Returns the future's result.
            substitutes_rows: With on_error="skip", maps a requested row and an attempt number,
                from 0, to the row that replaces it. For None, a fault raises `DataError`.
            thread_count: The default is this process's share of the cores.
        """
        requested = np.array(row_indices, np.int64)
        thread_count = thread_count or count_decoding_threads()

        def run_job() -> Job[Result]:
            rows, attempts = requested.copy(), collections.Counter[int]()
            locations, pending = self.locations[rows], list(range(len(rows)))
            batch = BatchDecoder(self.stores, locations, self.options, minimum_size, thread_count)
            while True:
                yield from batch.open_images(pending)
                if not batch.faults:
                    decoded = yield from batch.decode_images(rows, find_regions, allocate)
                    if not batch.faults:
                        break
                for index in (pending := sorted(batch.faults)):
                    name, cause = batch.get_name(index), batch.faults.pop(index)
                    if self.options.on_error != "skip":
                        raise ImageError.from_cause(name, cause, SKIP_REMEDY)
                    if not substitutes_rows:
                        raise ImageError.from_cause(name, cause)
                    if attempts[index] == _MAX_SUBSTITUTIONS:
                        remedy = (
                            f"Nor can the {_MAX_SUBSTITUTIONS} images that were tried before it"
                        )
                        raise ImageError.from_cause(name, cause, remedy)
                    self.skipped[name] = cause
                    rows[index] = substitutes_rows(int(requested[index]), attempts[index])
                    locations[index] = self.locations[rows[index]]
                    attempts[index] += 1
            del batch  # Its encoded bytes can be reused while `finish` runs.
            return finish(decoded)

        return DecodeFuture(run_job, thread_count)

    def get_rows(self, row_indices: Any) -> NDArray[np.int64]:
        """Return the indices that integers, a slice or a mask select, or all for None."""
        if isinstance(row_indices, np.ndarray) and row_indices.dtype == np.int64:
            return row_indices
        rows = np.arange(self.row_count, dtype=np.int64)
        return rows if row_indices is None else np.asarray(rows[row_indices])

    def map_images(
        self,
        row_indices: Any,
        read: Callable[[Store, int], Result],
        description: str | None = None,
        **options: int,
    ) -> Iterator[Result | ImageError]:
        """Yield `read(store, index)` for each row, or else its fault, as `map_in_order` does."""
        locations = self.locations[self.get_rows(row_indices)]

        def read_image(position: int) -> Result | ImageError:
            store, index = self.stores[locations.item(position, 0)], locations.item(position, 1)
            store.prefetch(locations[position : position + 1, 1])
            try:
                result: Result | ImageError = read(store, index)
            except (OSError, ValueError) as error:
                remedy = "" if self.options.on_error == "skip" else SKIP_REMEDY
                result = ImageError.from_cause(store.get_name(index), describe_error(error), remedy)
            store.check_unchanged()
            return result

        return map_in_order(read_image, len(locations), description, **options)

    def decode_rows(
        self, row_indices: Any, minimum_size: MinimumSize | None, description: str | None = None
    ) -> Iterator[NDArray[np.uint8]]:
        """Yield the pixels of each row, or raise `ImageError`."""
        decode = functools.partial(decode_image, options=self.options, minimum_size=minimum_size)
        for result in self.map_images(row_indices, decode, description):
            if isinstance(result, ImageError):
                raise result
            yield result

    def read_rows(self, row_indices: Any = None) -> NDArray[Any]:
        rows = self.get_rows(row_indices)
        dtype = np.dtype(object if self.field.is_ragged else (U8, self.field.shape))
        images = np.fromiter(self.decode_rows(rows.reshape(-1), None), dtype, rows.size)
        result: NDArray[Any] = images if rows.ndim else images[0]
        return result

    def describe_rows(self, row_indices: Any = None) -> Iterator[ImageDescription | ImageError]:
        describe = functools.partial(describe_image, options=self.options)
        return self.map_images(row_indices, describe, items_per_job=_HEADERS_PER_JOB)

    def read_sizes(self, row_indices: Any = None) -> NDArray[np.int64]:
        """Return the `(n, 2)` height and width of the rows, after orientation.

        With on_error="skip", an image whose header cannot be read has the size (0, 0).
        """
        rows = self.get_rows(row_indices)
        if self.options.size:
            return np.tile(np.array(self.options.size, np.int64), (len(rows), 1))
        sizes = np.zeros((len(rows), 2), np.int64)
        for index, result in enumerate(self.describe_rows(rows)):
            if not isinstance(result, ImageError):
                sizes[index] = result[:2]
            elif self.options.on_error == "skip":
                self.skipped[result.name] = result.cause
            else:
                raise result
        return sizes

    def find_unreadable_rows(self, row_indices: Any = None) -> NDArray[np.int64]:
        """Decode these rows. Return those that are faulty, and add them to `skipped`."""
        faults = cached_passes.find_faults(self, self.get_rows(row_indices))
        self.skipped.update({self.get_name(row): cause for row, cause in faults.items()})
        return np.array(list(faults), np.int64)

    def decode_all(self, minimum_size: MinimumSize | None) -> IndirectColumn | None:
        """Return every row's pixels, mapped from the cache, as `submit_rows` decodes them.

        Return None if the rows must be decoded per batch: if the mode is automatic and they do
        not fit, or if on_error="skip" and an image needs a substitute.
        """
        return cached_passes.decode_all(self, minimum_size)

    def get_encoded_values(self) -> EncodedValues:
        """Return the form for a packed file. The images must be in one `RangeStore`."""
        [store], indices = self.stores, self.locations[:, 1]
        assert isinstance(store, RangeStore)
        starts, stops = store.starts[indices], store.stops[indices]
        content = IndirectColumn(
            Field(FieldKind.ARRAY, U8, (None,)),
            [store.content],
            np.column_stack([np.zeros_like(starts), starts]),
            (stops - starts)[:, np.newaxis],
        )
        options = {name: getattr(self.options, name) for name in STORED_OPTIONS}
        codec = TILED_CODEC if store.is_tiled else PLAIN_CODEC
        return EncodedValues(self.field, codec, {**options, "source": store.name}, content)
