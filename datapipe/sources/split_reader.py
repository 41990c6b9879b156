"""Reading a source's splits so that they agree on classes, channels and scale."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from datapipe.core.columns import BaseColumn, Column, LazyColumn, SampleTable
from datapipe.core.errors import DataError
from datapipe.core.schema import FieldKind
from datapipe.sources.classes import unify_labels
from datapipe.sources.optional_columns import create_pixel_columns, create_table_columns
from datapipe.sources.pixels import sample_pixels, unify_pixels
from datapipe.sources.source import (
    ID_PREFIX,
    CachePolicy,
    PixelOrigin,
    PixelSample,
    ReadOptions,
    SizeMismatchError,
    Source,
    SplitData,
    SplitTables,
)
from datapipe.sources.split_names import STANDARD_SPLITS, find_split, sort_splits

Result = TypeVar("Result")

_MISMATCH_NAME = "size mismatch"
_FALLBACK_SIZE = 8, 8  # To find the classes and channels of a split whose images differ in size.


class SplitReader:
    """Reads each stored split at most once. A split column can make several splits of one.

    Args:
        source: The data set.
        options: The options of `load`.
        fields: The value of `fields=`. Columns that it does not name need not be valid.
    """

    def __init__(self, source: Source, options: ReadOptions, fields: Sequence[str] = ()) -> None:
        self.source, self._options, self._fields = source, options, fields
        self._results: dict[tuple[str, ReadOptions], SplitData] = {}
        # The only stored split whose split column can assign rows to other splits.
        self._main_split = "train" if len(source.splits) > 1 else next(iter(source.splits))

    @property
    def split_names(self) -> list[str]:
        stored = self.source.splits.keys() - ({self._main_split} if self._row_groups else set())
        return sort_splits({*stored, *self._row_groups})

    def list_known_splits(self) -> tuple[str, ...]:
        """Return `split_names`, without decoding a split only to look for its split column."""
        if (self._main_split, self._options) in self._results:
            with contextlib.suppress(DataError):
                return tuple(self.split_names)
        return tuple(sort_splits(self.source.splits))

    def find_split(self, name: str) -> str | None:
        """Return the split that a user's `name` means, or None."""
        source = self.source
        split = find_split(source, name, source.splits, source.aliases)
        if split is None or split == self._main_split:
            return find_split(source, split or name, self.split_names, {})
        return split

    def load_split(
        self, name: str, omits_invalid: bool = False
    ) -> tuple[SampleTable, dict[str, str]]:
        """Return the unified columns of a split, without its ids, and the skipped inputs.

        With `omits_invalid`, the columns of a feature table that cannot be converted are optional.
        """
        if (split := self.find_split(name)) is None:
            raise DataError(
                f"{self.source} has no {name} split, only {' and '.join(self.split_names[:8])}: "
                "pass one of them as split="
            )
        is_stored = split in self.source.splits and split != self._main_split
        row_indices = None if is_stored else self._row_groups.get(split)
        stored_split = split if row_indices is None else self._main_split
        data = self._read_split(stored_split, self._options)
        if self._is_field_in_other_split(stored_split, data):
            data = self._read_split(stored_split, self._options._replace(omits_images=True))
        named_splits = set(data.columns["split"].values if "split" in data.columns else ())
        if is_stored and split in STANDARD_SPLITS and (named_splits - {split}) & {*STANDARD_SPLITS}:
            raise DataError(
                f"the {split} split of {self.source} has a column that names other splits: "
                "pass annotations=False to ignore the column"
            )
        columns: dict[str, BaseColumn] = {
            name: self._unify_column(stored_split, name, data)
            for name in data.columns
            if name != "split" and not name.startswith(ID_PREFIX)
        }
        optional = self._create_optional_columns(stored_split, data, row_indices)
        if data.default_names:
            optional |= {n: LazyColumn.from_column(column) for n, column in columns.items()}
            columns = self._select_defaults(data, optional, omits_invalid)
        optional = {name: column for name, column in optional.items() if name not in columns}
        selection = None if row_indices is None else Column(row_indices)
        return SampleTable(columns, selection, optional, data.has_dict_batches), dict(data.skipped)

    def _is_field_in_other_split(self, split: str, data: SplitData) -> bool:
        """Return whether a list column was read as flat rows, but is ragged in another split."""
        names = data.pixel_columns.names if data.pixel_columns else ()
        if len(names) != 1 or len(data.columns["image"].field.shape) != 1 or self._fields:
            return False
        default_names = self._read_from_splits(
            self.source.splits.keys() - {split},
            lambda other, _, options: self._read_split(other, options).default_names,
            "",
        )
        return any(names[0] in other_names for other_names in default_names.values())

    def _create_optional_columns(
        self, split: str, data: SplitData, row_indices: NDArray[np.int64] | None
    ) -> dict[str, LazyColumn]:
        columns = {}
        if data.stored_tables:
            # Each split of an image directory has the tables of all.
            others = () if self.source.format.scans_tree else self.source.splits.keys() - {split}
            types = self._read_from_splits(others, self._read_column_types, "")
            tables = SplitTables(split, data.stored_tables, row_indices, types, self._options)
            columns = create_table_columns(tables)
        if data.pixel_columns:
            columns |= create_pixel_columns(data.columns["image"], data.pixel_columns)
        return columns | dict(data.optional_columns)

    def _read_column_types(self, split: str, _: str, options: ReadOptions) -> Any:
        if (split, options) not in self._results and (
            read := self.source.splits[split].read_column_types
        ):
            return read()
        return self._read_split(split, options).stored_tables

    def _select_defaults(
        self, data: SplitData, optional: Mapping[str, LazyColumn], omits_invalid: bool
    ) -> dict[str, BaseColumn]:
        """Convert the default columns. For a feature table, `fields=` selects them."""
        names = data.default_names
        if data.stored_tables and data.has_dict_batches and self._fields:
            names = [name for name in names if name in self._fields or name in data.columns]
            names, omits_invalid = names or data.default_names, omits_invalid or not names
        columns = {}
        for name in names:
            with contextlib.suppress(*[DataError] * omits_invalid):
                columns[name] = optional[name].column
        return columns or {names[0]: optional[names[0]].column}

    def find_image_alias(self, name: str) -> str | None:
        """Return the table's own name for the column of images in a split that has been loaded."""
        split = self.find_split(name)
        stored_split = split if split in self.source.splits else self._main_split
        data = self._read_split(stored_split or "", self._options)
        names = data.pixel_columns.names if data.pixel_columns else ()
        is_image = len(names) == 1 and len(data.columns["image"].field.shape) == 3
        return names[0] if is_image and names[0] not in ("image", "label") else None

    def is_related_to_train(self, split: str) -> bool:
        """Return whether a stored split has the train split's image size and one of its classes."""
        data = self._read_split(split, self._options)
        if "split" in data.columns or not {"image", "label"} <= data.columns.keys():
            return False
        sample = self._read_from_splits(["train"], self._sample_pixels, "image").get("train")
        train = self._read_from_splits(["train"], self._read_classes, "label").get("train")
        if split == "train" or not (train and sample):
            return False
        classes, train_classes = (
            set(labels.field.class_names or map(str, np.unique(labels.values).tolist()))
            for labels in (data.columns["label"], train)
        )
        has_same_size = sample.shape[1:3] == data.columns["image"].field.shape[:2]
        is_decoded = data.pixel_origin == PixelOrigin.IMAGE_FILES
        return (has_same_size or is_decoded) and not classes.isdisjoint(train_classes)

    def list_nonstandard_splits(self) -> dict[str, str]:
        """Return entries for `skipped`, for the splits that only `load(path, name)` returns."""
        handles, row_groups = self.source.splits, vars(self).get("_row_groups", ())
        return {
            str((name in handles and handles[name].directory) or f"{self.source}, split {name}"): (
                f"it is the split {name!r}: pass that name to load"
            )
            for name in sort_splits([*handles, *row_groups])
            if name not in STANDARD_SPLITS
        }

    @functools.cached_property
    def _row_groups(self) -> dict[str, NDArray[np.int64]]:
        """The rows of each split that the main split's split column names."""
        source = self.source
        if self._main_split not in source.splits or not source.format.may_have_split_column:
            return {}
        row_splits = self._read_split(self._main_split, self._options).columns.get("split")
        if row_splits is None:
            return {}
        names, name_indices = np.unique(row_splits.values.astype(str), return_inverse=True)
        other_splits = source.splits.keys() - {self._main_split}
        if other_splits and set(names).isdisjoint(STANDARD_SPLITS):
            return {}  # Files that are named as splits take precedence over fold numbers.
        for name in other_splits.intersection(names.tolist()):
            raise DataError(
                f"{source} has a {name} split, and the split column of its train split also "
                "names one: remove one, or pass annotations=False to ignore the column"
            )
        order = np.argsort(name_indices, kind="stable")
        groups = np.split(order, np.cumsum(np.bincount(name_indices))[:-1])
        return dict(zip(names.tolist(), groups, strict=True))

    def _read_split(self, split: str, options: ReadOptions) -> SplitData:
        if (split, options) not in self._results:
            read: Callable[[str, ReadOptions], SplitData] = self._read_through_cache
            if self.source.format.uses_sidecars:
                from datapipe.sources.sidecar_tables import read_with_sidecars

                read = functools.partial(read_with_sidecars, self.source, read)
            try:
                self._results[split, options] = read(split, options)
            except DataError:
                other_fields = set(self._fields) - {"image", "index", "path"}
                if options.label_column is not None or "label" in other_fields or not other_fields:
                    raise
                # `fields=` selects the targets, so no column has to be the label.
                self._results[split, options] = read(split, options._replace(label_column=False))
        return self._results[split, options]

    def _read_through_cache(self, split: str, options: ReadOptions) -> SplitData:
        source, handle = self.source, self.source.splits[split]

        def read() -> SplitData:
            try:
                data, convert = handle.read(options), source.format.convert_split
            except SizeMismatchError:
                if not handle.read_encoded or not handle.read_encoded(options, True):
                    raise
                # Caching this outcome spares later loads the attempt.
                return SplitData({_MISMATCH_NAME: Column(np.zeros(1))})
            return convert(source, data) if convert else data

        uses_cache = handle.cache_policy is CachePolicy.ALWAYS or (
            handle.cache_policy is CachePolicy.WITH_SEVERAL_RANKS
            and os.environ.get("LOCAL_WORLD_SIZE", "1") != "1"
        )
        if source.path is None or not uses_cache:
            return read()
        from datapipe.sources.store.cache import has_entry, read_cached

        entry_name = f"{source.name}/{split}".lstrip("/")
        if not handle.read_encoded:
            return read_cached(source.path, entry_name, handle.files, options, read)
        # Validating an entry examines every file, which images that stay encoded must not need.
        if not has_entry(source.path, entry_name, options) and (
            encoded := handle.read_encoded(options, False)
        ):
            return encoded
        data = read_cached(source.path, entry_name, handle.files, options, read)
        return (_MISMATCH_NAME in data.columns and handle.read_encoded(options, True)) or data

    def _read_from_splits(
        self,
        splits: Iterable[str],
        read: Callable[[str, str, ReadOptions], Result | None],
        column_name: str,
    ) -> dict[str, Result]:
        """Return `read` of each of these splits, with relaxed options where the user's fail."""
        lenient = self._options._replace(on_error="skip")
        resized = lenient._replace(size=lenient.size or _FALLBACK_SIZE)
        attempts = [self._options, lenient, resized, resized._replace(label_column=False)]
        results = {}
        for split in self.source.splits.keys() & splits:
            for options in dict.fromkeys(attempts):
                with contextlib.suppress(DataError):
                    results[split] = read(split, column_name, options)
                    break
        return {split: result for split, result in results.items() if result}

    def _sample_pixels(self, split: str, name: str, options: ReadOptions) -> PixelSample | None:
        if name == "image" and (sample := self.source.splits[split].sample_pixels):
            return sample(options)
        data = self._read_split(split, options)
        images = data.columns.get(name)
        if images and not isinstance(images, Column):
            shape = images.row_count, *images.field.shape
            return PixelSample(shape, np.array([0, 255], np.uint8), PixelOrigin.IMAGE_FILES)
        return sample_pixels(images.values, data.pixel_origin) if images else None

    def _read_classes(self, split: str, name: str, options: ReadOptions) -> Column | None:
        read = self.source.splits[split].read_classes
        classes = read(options) if read and name == "label" else None
        return classes or self._read_split(split, options).columns.get(name)

    def _unify_column(self, split: str, name: str, data: SplitData) -> Column:
        """Convert a column to the form that its kind of field has in every split."""
        column, options = data.columns[name], self._options
        others = self.source.splits.keys() - {split}
        if column.field.kind is FieldKind.CLASS_LABEL:
            others &= set(STANDARD_SPLITS) if split in STANDARD_SPLITS else others
            splits = self._read_from_splits(others, self._read_classes, name)
            # The other splits see this one through `read_classes`, which includes skipped samples.
            splits[split] = (data.skipped and self._read_classes(split, name, options)) or column
            return unify_labels(self.source, column, {s: splits[s] for s in sort_splits(splits)})
        if column.field.kind is not FieldKind.IMAGE:
            return column

        if not isinstance(column, Column):  # It is encoded, and so uint8.
            is_gray = column.field.shape[2] == 1 and not options.channels
            samples = self._read_from_splits(others if is_gray else (), self._sample_pixels, name)
            has_color = any(sample.shape[3:] == (3,) for sample in samples.values())
            return column.replace_options(channels=3) if has_color else column

        def decode_as_rgb() -> NDArray[Any]:
            images = self._read_split(split, options._replace(channels=3)).columns[name]
            if not isinstance(images, Column):
                raise DataError(
                    f"the gray {split} split of {self.source} does not fit in memory as RGB, "
                    "which another split is: pass channels="
                )
            return images.values

        images = unify_pixels(
            self.source,
            column.values,
            data.pixel_origin,
            lambda: self._read_from_splits(others, self._sample_pixels, name),
            None if options.channels else decode_as_rgb,
        )
        return column.replace_values(images)
