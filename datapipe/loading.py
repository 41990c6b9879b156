"""`load` and `load_splits`: any source as data sets."""

from __future__ import annotations

import contextlib
import copy
import functools
import importlib
import os
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import NDArray

from datapipe.core.columns import BaseColumn, Column, IndirectColumn, LazyColumn, SampleTable
from datapipe.core.errors import DataError
from datapipe.core.images import (
    check_layout,
    create_image_column,
    has_image_extent,
    validate_layout,
)
from datapipe.core.labels import create_label_column
from datapipe.core.schema import FieldKind
from datapipe.core.validation import validate_boolean, validate_integer
from datapipe.sources.formats.idx import create_missing_file_error, find_idx_source
from datapipe.sources.source import (
    DECODE_MODES,
    RESIZE_MODES,
    CachePolicy,
    Query,
    ReadOptions,
    Source,
)
from datapipe.sources.split_names import STANDARD_SPLITS, get_standard_split, is_evaluation_split
from datapipe.sources.split_reader import SplitReader

if TYPE_CHECKING:  # `Loader` imports these while it reads.
    from datapipe.dataset import DataSet, Splits
    from datapipe.pipeline.options import ResolvedOptions
    from datapipe.sources.photos.column import EncodedColumn

_CHOICES: dict[str, tuple[Any, ...]] = {
    "channels": (1, 3),
    "on_error": ("raise", "skip"),
    "resize_mode": RESIZE_MODES,
    "decode": DECODE_MODES,
}


def load(path: Any, split: str | None = None, *, size: Any = None, **options: Any) -> DataSet:
    """Load one split of a source.

    A validation or test split is an evaluation set if it is requested by name, or by its own path
    beside a training split.

    Args:
        path: A file or directory, a list of image paths, an Arrow table, a pandas or Polars
            DataFrame, a Hugging Face Dataset, or a map-style torch Dataset.
        split: The default is the only split, or else the training split.
        size: (height, width), or one integer for a square: images are fitted to it, by cropping
            unless `resize_mode` is "pad" or "stretch".
        **options: The fields of `ReadOptions`, `name`, `format`, and the options of `DataSet`.

    Raises:
        DataError: The source is missing, corrupt or ambiguous.
        TypeError, ValueError: An option is invalid.
    """
    loader = Loader(path, {"size": size, **options}, split)
    if split is not None:
        return loader.load_dataset(str(split))
    source = loader.reader.source
    if source.default_split not in (None, "train"):
        return loader.load_dataset(source.default_split or "", "train" not in source.splits)
    splits = loader.reader.split_names
    return loader.load_dataset(splits[0] if len(splits) == 1 else "train", is_training=True)


def load_splits(path: Any, *, size: Any = None, **options: Any) -> Splits:
    """Load the train, validation and test splits of a source, with one seed.

    The arguments and errors are those of `load`. Random transforms and weights apply to `train`.
    """
    loader = Loader(path, {"size": size, **options})
    source, names = loader.reader.source, list(STANDARD_SPLITS)
    default_split = source.default_split
    if source.is_single_split:  # The split column of a train split may give the others.
        derived = set(names) - source.splits.keys() if default_split == "train" else set()
        names = [name for name in names if name == default_split or name in derived]
    names = [name for name in names if loader.reader.find_split(name)]
    if default_split and not names:
        return create_splits(loader.load_dataset(default_split), None, None)
    datasets = {name: loader.load_dataset(name) for name in names or ["train"]}
    return create_splits(*map(datasets.get, STANDARD_SPLITS))


def create_splits(*datasets: DataSet | None) -> Splits:
    from datapipe.dataset import Splits

    return Splits(*datasets)


class Loader:
    """A source, with the options of its reader and of its data sets separated."""

    def __init__(self, path: Any, options: dict[str, Any], split: str | None = None) -> None:
        self._start_time, self._dataset_options = perf_counter(), dict(options)
        name, format_name = (self._dataset_options.pop(key, None) for key in ("name", "format"))
        self._read_options = _pop_read_options(self._dataset_options)
        self._import_thread: threading.Thread | None = None
        self._options: ResolvedOptions | None = None
        is_imported = "datapipe.dataset" in sys.modules
        fields: tuple[str, ...] = ()
        if is_imported or self._dataset_options.get("fields") is not None:
            fields = self._get_options().fields or ()  # This fails before a slow search or read.
        omits_images = bool(fields) and "image" not in fields
        self._read_options = self._read_options._replace(omits_images=omits_images)
        source = self._find_source(path, Query(name, format_name, split, self._read_options))
        if any(handle.cache_policy is CachePolicy.ALWAYS for handle in source.splits.values()):
            self._get_options()
        elif not is_imported:  # Importing LLVM takes as long as reading such a source.
            with contextlib.suppress(RuntimeError):  # No thread can be started.
                (thread := threading.Thread(target=_import_dataset_module)).start()
                self._import_thread = thread
        self.reader = SplitReader(source, self._read_options, fields)

    def _find_source(self, path: Any, query: Query) -> Source:
        from datapipe.sources.discovery import find_source  # `IdxLoader` needs no other format.

        return find_source(path, query)

    def _get_options(self) -> ResolvedOptions:
        if self._import_thread:
            self._import_thread.join()
        from datapipe.pipeline.options import resolve_options

        self._options = self._options or resolve_options(self._dataset_options)
        return self._options

    def load_dataset(self, split: str, is_training: bool = False) -> DataSet:
        is_training = is_training or not is_evaluation_split(split)
        loaded = self.reader.load_split(split)
        data = self.build_dataset(
            *loaded, is_training, image_alias=self.reader.find_image_alias(split)
        )
        if self.reader.find_split(split) in STANDARD_SPLITS:
            data.skipped = {**self.reader.list_nonstandard_splits(), **data.skipped}
        return data

    def build_dataset(
        self,
        table: SampleTable,
        skipped: Mapping[str, str],
        is_training: bool,
        rows: slice = slice(None),
        image_alias: str | None = None,
    ) -> DataSet:
        options, optional = self._get_options(), dict(table.optional_columns)
        from datapipe.dataset import DataSet
        from datapipe.pipeline.image_fields import omit_unreadable_samples

        try:
            columns = {
                name: self._prepare_column(column, table, rows)
                for name, column in table.columns.items()
            }
            if (labels := columns.get("label")) and not labels.field.are_names_labels:
                names = labels.field.class_names  # They are defaults of an option.
                if names and not options.class_names and options.num_classes in (None, len(names)):
                    options = options._replace(class_names=names)
                columns["label"] = labels.replace_field(class_names=None)
            if rows != slice(None):
                row_indices = np.arange(table.sample_count)[rows]
                optional = {name: lazy.select_rows(row_indices) for name, lazy in optional.items()}
            if image_alias:
                create_alias = functools.partial(copy.copy, columns["image"])
                optional[image_alias] = LazyColumn(create_alias, repeats_pixels=True)
            options = options if is_training else options._replace(weights=None)
            table = table._replace(columns=columns, optional_columns=optional)
            if self._read_options.decode == "once":
                table = omit_unreadable_samples(table)
            data = DataSet._from_table(table, options)
        except DataError as error:
            raise DataError(f"{self.reader.source}: {error}") from None
        data = data if is_training else data.for_evaluation()
        data.skipped, data.stopwatch.load_seconds = skipped, perf_counter() - self._start_time
        data.split_names = self.reader.list_known_splits()
        return data

    def _prepare_column(self, column: BaseColumn, table: SampleTable, rows: slice) -> BaseColumn:
        """Return these rows of a column, validated, and with images at the requested size."""
        field, size = column.field, self._read_options.size
        if field.kind is FieldKind.IMAGE and isinstance(column, Column):
            has_known_layout = field.has_known_layout or bool(self._read_options.input_layout)
            images = column.replace_field(has_known_layout=has_known_layout)
            values = self._resize_images(images, table)
            layout = "NHWC" if has_known_layout and values.ndim == 4 else None
            return create_image_column(values[rows], layout)
        if field.kind is FieldKind.CLASS_LABEL:
            return create_label_column(column.read_rows(rows)).replace_field(
                class_names=field.class_names,
                class_count=field.class_count,
                are_names_labels=field.are_names_labels and bool(field.class_names),
            )
        if field.kind is FieldKind.IMAGE and size and isinstance(column, IndirectColumn):
            column = _resize_ragged_images(column, self._read_options)
        elif field.kind is FieldKind.IMAGE and not isinstance(column, IndirectColumn):
            from datapipe.sources.photos.selection import apply_load_options

            column = apply_load_options(cast("EncodedColumn", column), self._read_options)
        return (
            column if rows == slice(None) else column.select_rows(np.arange(column.row_count)[rows])
        )

    def _resize_images(self, images: Column, table: SampleTable) -> NDArray[Any]:
        """Return arrays at the requested size. Image files have it from their decoder."""
        shape, (size, channel_count) = images.field.shape, self._read_options[:2]
        if channel_count and shape[2:] != (channel_count,):
            raise DataError(
                f"channels= converts image files, but these are arrays of shape {shape}"
            )
        if size is None or shape[:2] == size:
            return images.values
        if len(shape) != 3:
            raise DataError(f"size= requires images, got samples of shape {shape}")
        check_layout(images.field, "size=")
        for field in table.schema.values():
            is_exempt = field.kind is FieldKind.IMAGE or field.ignores_geometry or field.is_ragged
            if not is_exempt and len(field.shape) > 1 and has_image_extent(field.shape, shape):
                raise DataError(
                    f"size= resizes images, but not their labels of shape {field.shape}"
                )
        return _resize_array(images.values, size, self._read_options.resize_mode)


class IdxLoader(Loader):
    """Reads only IDX files, so that a program imports no other format."""

    def _find_source(self, path: Any, query: Query) -> Source:
        return find_idx_source(path, query.name)

    def load_split(self, split: str) -> tuple[SampleTable, dict[str, str]]:
        if not self.reader.find_split(split) and (standard := get_standard_split(split)):
            raise create_missing_file_error(self.reader.source.path or Path(), standard, "images")
        return self.reader.load_split(split)


def _import_dataset_module() -> None:
    with contextlib.suppress(Exception):  # The caller's own import raises it again.
        importlib.import_module("datapipe.dataset")


def _resize_array(images: NDArray[Any], size: tuple[int, int], resize_mode: str) -> NDArray[Any]:
    """Fit images to `size`, keeping the scale of the values."""
    from datapipe.dataset import DataSet
    from datapipe.sources.store.spool import SpooledArrayWriter
    from datapipe.transforms.geometry import CenterCrop
    from datapipe.transforms.resampling import Resize

    stored_size, padding = images.shape[1:3], np.zeros((4, 2), np.int64)
    factors = [new / old for new, old in zip(size, stored_size, strict=True)]
    transforms: list[Any] = [Resize(size)]
    if resize_mode == "crop":
        transforms.insert(0, CenterCrop([max(1, round(side / max(factors))) for side in size]))
    elif resize_mode == "pad":
        transforms = [Resize(scaled := [max(1, round(s * min(factors))) for s in stored_size])]
        margins = np.subtract(size, scaled)
        padding[1:3] = np.column_stack([margins // 2, margins - margins // 2])
    float_dtype = "float32" if np.can_cast(images.dtype, np.float32) else "float64"
    dtype = "uint8" if images.dtype == np.uint8 else float_dtype
    resized = DataSet(images, input_layout="NHWC", dtype=dtype, transforms=transforms)
    byte_count = len(images) * images.shape[3] * size[0] * size[1]
    with SpooledArrayWriter("the resized set", byte_count) as writer:
        for block in resized.batches(64, shuffle=False):
            block = np.pad(block, padding) if padding.any() else block
            is_scaled = images.dtype == np.uint16
            writer.append(np.rint(block * 65535).astype(np.uint16) if is_scaled else block)
        return writer.finish()


def _resize_ragged_images(images: IndirectColumn, options: ReadOptions) -> BaseColumn:
    from datapipe.sources.images.arrays import resize_pixels
    from datapipe.sources.store.spool import SpooledArrayWriter

    with SpooledArrayWriter("the resized set") as writer:
        for index in range(images.row_count):
            [pixels] = images.read_rows([index])
            writer.append(resize_pixels(np.atleast_3d(pixels), options)[np.newaxis])
        return create_image_column(writer.finish(), "NHWC")


def _pop_read_options(options: dict[str, Any]) -> ReadOptions:
    """Remove the reader's options from `options`, and validate them."""
    values = {
        name: value
        for name in ReadOptions._fields
        if name != "omits_images" and (value := options.pop(name, None)) is not None
    }
    for name, counts, minimum, maximum in [
        ("size", (2,), 1, 8192),
        ("background", (3,), 0, 255),
        ("image_shape", (2, 3), 1, 1 << 20),
    ]:
        if name in values:
            value = values[name]
            items = list(value) if np.ndim(value) else [value] * counts[-1] * (len(counts) == 1)
            if len(items) not in counts:
                raise ValueError(
                    f"{name} takes {' or '.join(map(str, counts))} integers, got {value!r}"
                )
            values[name] = tuple(validate_integer(name, item, minimum, maximum) for item in items)
    for name, choices in _CHOICES.items():
        if values.get(name, choices[0]) not in choices:
            expected = f"{', '.join(map(repr, choices[:-1]))} or {choices[-1]!r}"
            raise ValueError(f"{name} must be {expected}, got {values[name]!r}")
    if "resize_mode" in values and "size" not in values:
        raise ValueError(f"resize_mode={values['resize_mode']!r} requires size=")
    for name, validate in {
        "header": validate_boolean,
        "input_layout": validate_layout,
        "image_column": _validate_column,
        "label_column": _validate_label_column,
        "annotations": _validate_annotations,
        "masks": _validate_masks,
    }.items():
        if name in values:
            values[name] = validate(name, values[name])
    return ReadOptions(**values)


def _validate_column(name: str, value: Any) -> str | int:
    return value if isinstance(value, str) else validate_integer(name, value, -(2**31))


def _validate_label_column(name: str, value: Any) -> str | int | tuple[str | int, ...]:
    if value is False:
        return False
    if not isinstance(value, list | tuple | range):
        return _validate_column(name, value)
    if not value:
        raise ValueError(f"{name} must name at least one column, got {value!r}")
    return tuple(_validate_column(name, item) for item in value)


def _validate_annotations(name: str, value: Any) -> str | bool:
    if value is False:
        return False
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{name} must be the path of a table, or False, got {value!r}")
    path = Path(os.fsdecode(value)).expanduser()
    return str(path.absolute() if path.exists() else path)  # Otherwise it is within the source.


def _validate_masks(name: str, value: Any) -> bool:
    if value is not False:
        raise ValueError(f"{name} must be False, since masks cannot be read yet, got {value!r}")
    return False
