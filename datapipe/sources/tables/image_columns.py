"""Reading a table's column of image files: decoded into one array, or kept encoded."""

import contextlib
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from datapipe.sources.files import get_file_version
from datapipe.sources.images.decoding import decode_images
from datapipe.sources.path_list import PathList
from datapipe.sources.photos.cached_passes import SAMPLE_ROW_COUNT
from datapipe.sources.photos.column import DecodeOptions, EncodedColumn
from datapipe.sources.photos.selection import ImageSample
from datapipe.sources.photos.stores import FileStore, RangeStore, Store
from datapipe.sources.source import (
    ID_PREFIX,
    ReadOptions,
    SizeMismatchError,
    SplitData,
    wrap_encoded,
    wrap_paths,
    wrap_text,
)
from datapipe.sources.store.spool import SpooledArrayWriter
from datapipe.sources.tables.record_batches import RowIterator


class ImageColumnReader:
    """Reads cells that are bytes, or structs of bytes and a path.

    Args:
        create_rows: Starts a pass over the table.
        row_count: The table's length.
        directory: What relative paths are resolved against.
        mappings: Holds the mapped file that the latest batch lies in, if there is one.
    """

    rows: RowIterator  # The latest pass.

    def __init__(
        self,
        create_rows: Callable[[], RowIterator],
        row_count: int,
        directory: Path,
        mappings: Sequence[NDArray[np.uint8]],
    ) -> None:
        self._create_rows, self._row_count = create_rows, row_count
        self._directory, self._mappings = directory, mappings
        self._paths: list[str] = []  # A sidecar table may label the images by these.

    def read_images(self, options: ReadOptions) -> tuple[SplitData, Any]:
        """Return the images, and the indices of the rows that are used."""
        with contextlib.closing(self._iterate_cells()) as cells:
            first_cells = _take_rows(cells, SAMPLE_ROW_COUNT)
            sample_column = self._collect_files(first_cells, DecodeOptions(3, options.background))
        sample, data = ImageSample.from_column(sample_column), None
        row_indices: Any = slice(None)
        if is_dense := sample.prefers_dense(self._row_count, options):
            with contextlib.suppress(*[SizeMismatchError] * (not sample.is_wide)):
                data, row_indices = self._decode_files(options)
        if data is None:
            column = self._collect_files(self._iterate_cells(), DecodeOptions())
            data = wrap_encoded(sample.configure_column(column, options, is_dense))
            [store, *others] = column.stores
            is_copied = isinstance(store, RangeStore) and not (others or store.list_files())
            data = data._replace(is_cacheable=is_copied)
        if any(self._paths) and not self.rows.roles.labels:
            data = data.add_columns({f"{ID_PREFIX}path": wrap_text(self._paths)}, row_indices)
        if all(self._paths) and "path" not in self.rows.table.names:
            used_rows = np.arange(len(self._paths))[row_indices].tolist()
            data = data._replace(optional_columns=wrap_paths(self._paths, used_rows))
        return data, row_indices

    def _iterate_cells(self) -> Generator[tuple[Any, Sequence[str]], None, None]:
        """Yield each batch's bytes as an Arrow array, and its paths."""
        self.rows, self._paths = self._create_rows(), []
        for _, batch in self.rows:
            contents, paths = getattr(batch[0], "storage", batch[0]), [""] * len(batch)
            if pa.types.is_dictionary(contents.type):
                contents = contents.dictionary_decode()
            if pa.types.is_struct(contents.type):
                if contents.type.get_field_index("path") >= 0:
                    cells = pc.struct_field(contents, "path").to_pylist()
                    paths = [str(cell or "").strip() for cell in cells]
                contents = pc.struct_field(contents, "bytes")
            self._paths += paths
            yield contents, paths

    def _decode_files(self, options: ReadOptions) -> tuple[SplitData, list[int]]:
        dependencies: dict[str, Sequence[int]] = {}

        def iterate_files() -> Generator[bytes | str | None, None, None]:
            for contents, paths in self._iterate_cells():
                for file, path in zip(contents.to_pylist(), paths, strict=True):
                    if file is None and path:
                        file = os.path.join(self._directory, path)
                        dependencies[file] = get_file_version(file)
                    yield file

        name = self.rows.table.source_name
        with contextlib.closing(iterate_files()) as files:
            data, row_indices = decode_images(
                name, files, self._row_count, lambda i: f"row {i + 1:,}", options, {}
            )
        return data._replace(dependencies=dependencies), row_indices

    def _collect_files(
        self, cells: Iterable[tuple[Any, Sequence[str]]], options: DecodeOptions
    ) -> EncodedColumn:
        """Refer to bytes that lie in a mapped file, and copy the others to a spool."""
        arrays: list[Any] = [None]  # The spool, and then each mapped file.
        blocks, files, file_rows = [], list[str](), list[int]()
        row_count = spooled_bytes = 0
        with SpooledArrayWriter("the column of images") as spool:
            for contents, paths in cells:
                content, offsets = _get_buffers(contents)
                mapped = self._mappings[-1] if self._mappings else content[:0]
                if 0 <= (start := content.ctypes.data - mapped.ctypes.data) < len(mapped):
                    arrays += [mapped] * (arrays[-1] is not mapped)
                    array_index, offsets = len(arrays) - 1, offsets + start
                else:
                    spool.append(content[offsets[0] : offsets[-1]])
                    array_index, offsets = 0, offsets - offsets[0] + spooled_bytes
                    spooled_bytes = offsets[-1]
                is_null = contents.is_null().to_numpy(zero_copy_only=False)
                stops = np.where(is_null, offsets[:-1], offsets[1:])
                blocks.append([np.full(len(stops), array_index), offsets[:-1], stops])
                for index in np.flatnonzero(is_null).tolist():
                    if paths[index]:
                        files.append(os.path.join(self._directory.absolute(), paths[index]))
                        file_rows.append(row_count + index)
                row_count += len(stops)
            arrays[0] = spool.finish() if spooled_bytes else np.zeros(0, np.uint8)
        array_indices, starts, stops = np.concatenate(blocks, axis=1)
        array_indices[file_rows] = -1
        name, stores = str(self.rows.table.source_name), list[Store]()
        row_groups = [np.flatnonzero(array_indices == index) for index in range(len(arrays))]
        for array, rows in zip(arrays, row_groups, strict=True):
            if len(rows):
                stores.append(RangeStore(name, array, starts[rows], stops[rows], row_indices=rows))
        stores += [FileStore(PathList.from_paths(files))] if files else []
        order = np.concatenate([*row_groups, np.array(file_rows, np.int64)])
        return EncodedColumn(stores, options).select_rows(np.argsort(order))


def _take_rows(cells: Iterator[Any], row_count: int) -> Iterator[tuple[Any, Sequence[str]]]:
    for contents, paths in cells:
        yield contents[:row_count], paths
        if (row_count := row_count - len(contents)) <= 0:
            return


def _get_buffers(contents: Any) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """Return the bytes of a binary array, and the offset of each cell and of their end."""
    if contents.type != pa.binary():
        contents = contents.cast(pa.large_binary())
    dtype = np.dtype(np.int32 if contents.type == pa.binary() else np.int64)
    _, offset_buffer, content = contents.buffers()
    offsets = np.frombuffer(
        offset_buffer, dtype, len(contents) + 1, contents.offset * dtype.itemsize
    )
    return np.frombuffer(content or b"", np.uint8), offsets.astype(np.int64)
