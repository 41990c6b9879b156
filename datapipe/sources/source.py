"""The interface between the formats and their readers, and searching a directory with it."""

import dataclasses
import enum
import functools
import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from datapipe.core.columns import BaseColumn, Column, IndirectColumn, LazyColumn, SampleTable
from datapipe.core.errors import DataError
from datapipe.core.fields import create_text_column
from datapipe.core.schema import FieldKind
from datapipe.sources.files import COMMON_IMAGE_SUFFIXES, format_name_list, list_directory
from datapipe.sources.split_names import assign_split_names, find_split_word, parse_name

Lister = Callable[[Path], list[os.DirEntry[str]]]  # Such as `list_directory`.
ID_PREFIX = "id:"  # Of the names of the columns that a sidecar table may be joined on.
RESIZE_MODES, DECODE_MODES = ("crop", "pad", "stretch"), ("auto", "once", "per_batch")
_MAX_DEPTH = 2  # Of the directories that archives and libraries put around a data set's files.
_MAX_STRAY_IMAGES = 20


class ReadOptions(NamedTuple):
    """The options of `load` that decide what a source's samples are."""

    size: tuple[int, int] | None = None
    channels: int | None = None
    background: tuple[int, int, int] = (255, 255, 255)
    on_error: str = "raise"
    image_shape: tuple[int, ...] | None = None
    input_layout: str | None = None
    image_column: str | int | None = None
    label_column: str | int | tuple[str | int, ...] | None = None  # False: there are no labels.
    header: bool | None = None
    annotations: str | bool | None = None  # The one label table to use, or False for none.
    masks: bool | None = None  # False: mask files are left out.
    resize_mode: str = "crop"
    decode: str = "auto"
    omits_images: bool = False  # Not an option itself: `fields=` is given, without "image".


class SizeMismatchError(DataError):
    """Images that were expected to form one array differ in size."""


class PixelOrigin(enum.StrEnum):
    """What decided the dtype and the channels, and so which conversions keep their meaning."""

    ARRAY = "array"
    IMAGE_FILES = "image files"
    TYPED_TABLE = "typed table"
    TABLE_VALUES = "table values"  # Stored as uint8 only if every value fits.


def wrap_images(values: NDArray[Any], has_known_layout: bool = False) -> Column:
    """Return a column of `(N, H, W, C)` images. Only a split that is loaded is made contiguous."""
    return Column(values, FieldKind.IMAGE, defers_copy=True, has_known_layout=has_known_layout)


def wrap_labels(values: NDArray[Any], **attributes: Any) -> Column:
    """Return a column of numbers, or of strings in an array of objects.

    Args:
        values: The labels as they are stored.
        **attributes: The `class_names` and the `class_count`, if the source declares them.
            `are_names_labels` marks a matrix with a column of 0 and 1 for each class.
    """
    return Column(values, FieldKind.CLASS_LABEL, **attributes)


def wrap_text(cells: Sequence[str]) -> Column:
    return Column(np.array(cells, object))


def wrap_paths(paths: Sequence[str], row_indices: Sequence[int]) -> dict[str, LazyColumn]:
    """Return the optional column "path", of these rows."""
    return {
        "path": LazyColumn(functools.partial(create_text_column, [paths[i] for i in row_indices]))
    }


NO_ROW, SEVERAL_ROWS = -1, -2  # Among the `row_indices` of a `StoredTable`.


class StoredTable(NamedTuple):
    """A copy of a table's columns, which are converted only if `fields=` names them."""

    source_name: str
    names: Sequence[str]
    content: Column | Sequence[Sequence[str]]  # An Arrow stream, or the cells of each column.
    row_indices: NDArray[np.int64]  # The row of each sample.
    has_declared_types: bool = False
    class_names: Mapping[str, Sequence[str]] = {}  # Of each column that declares them.
    is_sample_table: bool = (
        False  # It holds the samples, so it overrides tables that describe them.
    )


class PixelColumns(NamedTuple):
    """The columns of a table that became "image". Their values are not stored again."""

    names: Sequence[str]  # One for each pixel, or one for whole samples.
    dtypes: Sequence[str | None]  # The declared ones.
    axes: Sequence[int]  # The permutation that restores the order of a row's values.


class ColumnType(NamedTuple):
    """What the splits of a source must agree on."""

    dtype: np.dtype[Any] | None = None  # Of the numbers, or `object` for text.
    class_names: Sequence[str] = ()
    # Returns the distinct lengths of a list column's rows. It is picklable, and may read a file.
    read_lengths: Callable[[], Collection[int]] = tuple


class SplitTables(NamedTuple):
    """Everything that converting a stored column needs."""

    split: str
    tables: Sequence[StoredTable]
    selection: NDArray[np.int64] | None  # The samples that a split column assigns to the split.
    other_splits: Mapping[str, Sequence[StoredTable] | Mapping[str, ColumnType]]
    options: ReadOptions


class SplitData(NamedTuple):
    """One split as it was read, before the splits are unified.

    The column "split", if there is one, holds the name of each sample's split.
    """

    columns: Mapping[str, Column]
    skipped: Mapping[str, str] = {}  # The cause for each input that is left out.
    pixel_origin: PixelOrigin = PixelOrigin.ARRAY
    # The `get_file_version` of each file that was read, other than those of its handle.
    dependencies: Mapping[str, Sequence[int]] = {}
    optional_columns: Mapping[str, LazyColumn] = {}  # These are not unified.
    stored_tables: Sequence[StoredTable] = ()
    pixel_columns: PixelColumns | None = None
    default_names: Sequence[str] = ()  # The fields of a batch, if they are not just `columns`.
    has_dict_batches: bool = False
    is_cacheable: bool = True  # False if a column refers to the source's own files.

    @property
    def sample_count(self) -> int:
        if self.columns:
            return next(iter(self.columns.values())).row_count
        if self.stored_tables:
            return len(self.stored_tables[0].row_indices)
        return self.optional_columns[self.default_names[0]].column.row_count

    def add_tables(
        self, tables: Sequence[StoredTable], row_indices: Any = slice(None)
    ) -> "SplitData":
        """Return the split with these samples of further tables."""
        added = [t._replace(row_indices=t.row_indices[row_indices]) for t in tables if t.names]
        return self._replace(stored_tables=[*self.stored_tables, *added])

    def add_columns(
        self, columns: Mapping[str, Column | None], row_indices: Any = slice(None)
    ) -> "SplitData":
        """Return the split with these rows of further columns. None removes a column."""
        added = {n: c and c.replace_values(c.values[row_indices]) for n, c in columns.items()}
        return self._replace(columns={n: c for n, c in {**self.columns, **added}.items() if c})


def wrap_encoded(images: BaseColumn) -> SplitData:
    """Return a split of images that stay encoded. Of all its columns, only they lack `values`."""
    return SplitData({"image": cast(Column, images)}, pixel_origin=PixelOrigin.IMAGE_FILES)


def wrap_table(table: SampleTable) -> SplitData:
    """Return columns of any kind as a split, whose dense images and class labels are unified."""
    unified = {
        name: cast(Column, column)
        for name, column in table.columns.items()
        if not isinstance(column, IndirectColumn)
        and column.field.kind in (FieldKind.IMAGE, FieldKind.CLASS_LABEL)
        if name != "split" and not name.startswith(ID_PREFIX)
    }
    others = {n: LazyColumn.from_column(c) for n, c in table.columns.items() if n not in unified}
    return SplitData(
        unified,
        optional_columns={**table.optional_columns, **others},
        default_names=list(table.columns) if others else (),
        has_dict_batches=table.has_dict_batches,
    )


class PixelSample(NamedTuple):
    """Enough of a split's images to compare their channels and scale with another split's."""

    shape: tuple[int, ...]
    values: NDArray[Any]  # Some of the pixels, in the stored dtype.
    origin: PixelOrigin = PixelOrigin.ARRAY


class CachePolicy(enum.Enum):
    ALWAYS = enum.auto()
    WITH_SEVERAL_RANKS = enum.auto()  # Quick to read, but the ranks of a host can share one copy.
    NEVER = enum.auto()


class SplitHandle(NamedTuple):
    """A split that has not been read yet. The optional functions are shortcuts for `read`."""

    read: Callable[[ReadOptions], SplitData]
    files: Sequence[str | Path] = ()
    cache_policy: CachePolicy = CachePolicy.WITH_SEVERAL_RANKS
    # A "label" column that shows every class of the split, in any order. None falls back on `read`.
    read_classes: Callable[[ReadOptions], Column | None] | None = None
    sample_pixels: Callable[[ReadOptions], PixelSample] | None = None  # Of the "image" column.
    read_column_types: Callable[[], Mapping[str, ColumnType]] | None = None  # Of its stored tables.
    directory: Path | None = None  # If the split has a directory of its own.
    # Returns the split with its images left in their files, or None if `read` suits them better.
    # The flag says that `read` has raised `SizeMismatchError`.
    read_encoded: Callable[[ReadOptions, bool], SplitData | None] | None = None


class Query(NamedTuple):
    """The arguments of `load` that select a data set."""

    name: str | None = None
    format_name: str | None = None
    split: str | None = None
    options: ReadOptions = ReadOptions()


class Listing(NamedTuple):
    """The directory that a format searches."""

    directory: Path
    query: Query = Query()
    lister: Lister = list_directory
    paths: Collection[Path] = ()  # Its entries, without image files.
    is_format_forced: bool = False  # The user named the format, so file suffixes do not matter.


class SourceFormat(NamedTuple):
    """How to find the data sets of one format, and which of the common rules apply to them."""

    name: str  # The value of `format=`.
    title: str  # For messages.
    find_sources: Callable[["SourceFormat", Listing], list["Source"]]
    # These detect the format of a file that the user passed. Without them, it needs a directory.
    filename_pattern: re.Pattern[str] | None = None
    signatures: tuple[bytes, ...] = ()
    open_file: Callable[["SourceFormat", Path], "Source"] | None = None  # Else `find_file_source`.
    scans_tree: bool = False  # A data set is a whole directory tree, and may use any file in it.
    is_exclusive: bool = False  # Its directories contain no data set of another format.
    is_fallback: bool = False  # It is tried for files that no format recognizes.
    is_self_contained: bool = False  # Images and tables beside its files are unrelated.
    has_paired_files: bool = False  # The path of one file stands for its whole data set.
    may_have_split_column: bool = True  # If not, listing the splits reads none of them.
    has_inferred_types: bool = False  # Labels are parsed from text, so numbers may be names.
    uses_original_class_maps: bool = False  # Those of CIFAR-10, EMNIST and KMNIST.
    convert_split: Callable[["Source", SplitData], SplitData] | None = None  # After `read`.

    @property
    def uses_sidecars(self) -> bool:
        return not (self.is_self_contained or self.scans_tree)


@dataclasses.dataclass
class Source:
    """One data set. Samples that are in no named split are its "train"."""

    format: SourceFormat
    name: str
    path: Path | None
    splits: dict[str, SplitHandle] = dataclasses.field(default_factory=dict)
    is_definite_match: bool = True  # False for files that may be unrelated to the data.
    default_split: str | None = None  # The split whose own path the user passed.
    is_single_split: bool = False  # The other splits lie outside that path, and are only consulted.
    # Stored split names -> keys of `splits`.
    aliases: dict[str, str] = dataclasses.field(default_factory=dict)
    # A slower test, to choose between sources. False for a table of anything but images.
    may_contain_images: Callable[[], bool] = lambda: True
    label_tables: Sequence[Path] = ()  # Files that describe its images, and are no data sets.
    error: DataError | None = None  # Raised if this source is the one that is selected.

    @property
    def format_name(self) -> str:
        return self.format.title

    def __str__(self) -> str:
        return str(self.path or f"the {self.format_name}")


def search_directory(
    listing: Listing, formats: Sequence[SourceFormat], depth: int = 0
) -> list[Source]:
    """Return the data sets in this directory's files, or else those of its subdirectories.

    Subdirectories that are named as splits are always searched, and all are for `name=`.
    """
    directory, entries = listing.directory, listing.lister(listing.directory)
    if not entries:
        return []
    paths = [Path(entry) for entry in entries if not entry.name.endswith(COMMON_IMAGE_SUFFIXES)]
    sources = [s for f in formats for s in f.find_sources(f, listing._replace(paths=paths))]
    sources = [source for source in sources if source.format.is_exclusive] or sources
    if depth == _MAX_DEPTH or len(entries) - len(paths) > _MAX_STRAY_IMAGES:
        return sources
    children = sorted(path for path in paths if path.is_dir())
    if listing.query.name is None and any(source.is_definite_match for source in sources):
        children = [child for child in children if find_split_word(child.name)]
    handles = [handle for source in sources for handle in source.splits.values()]
    claimed = {Path(file).parent for handle in handles for file in handle.files}
    claimed |= {handle.directory for handle in handles if handle.directory}
    found = [
        (child.name, source)
        for child in children
        if child not in claimed
        for source in search_directory(listing._replace(directory=child), formats, depth + 1)
    ]
    splits = assign_split_names({name for name, _ in found})
    # Named splits come first, so that a directory with any other name can join their data set.
    for name, source in sorted(found, key=lambda pair: not find_split_word(pair[0])):
        if not _merge_split(sources, source, directory / name, splits[name]) and (
            source.is_definite_match
        ):
            sources.append(dataclasses.replace(source, name=f"{name}/{source.name}".strip("/")))
    return sources


def _merge_split(sources: list[Source], inner: Source, directory: Path, split: str) -> bool:
    """Add the data set of a split's directory to its siblings'. Return whether it is one split."""
    split_word, parent = find_split_word(directory.name), directory.parent
    if set(inner.splits) not in ({"train"}, {split_word}):
        return False
    name = "" if inner.name == parse_name(directory.name).dataset_name else inner.name
    key = inner.format, name, parent
    source = next((s for s in sources if (s.format, s.name, s.path) == key), None)
    if source is None or split in source.splits:
        if not split_word:
            return False
        source = dataclasses.replace(inner, name=name, path=parent, splits={}, aliases={})
        sources.append(source)
    [handle] = inner.splits.values()
    source.splits[split] = handle._replace(directory=directory)
    source.aliases[directory.name] = split
    return True


def select_source(directory: Path, sources: list[Source], name: str | None) -> Source:
    """Return the only data set, or the one that `name` identifies."""
    if name is None and len(sources) > 1:
        sources = [source for source in sources if source.may_contain_images()] or sources
    sources = [source for source in sources if source.is_definite_match] or sources
    if name is None and len(sources) == 1:
        return sources[0]
    counts = Counter(source.name for source in sources)
    names = [
        s.name if counts[s.name] == 1 and s.name else f"{s.name} {s.format_name}".strip().lower()
        for s in sources
    ]
    for matches in (
        [candidate == name for candidate in names],
        [_join_words(name or "") in _join_words(candidate) for candidate in names],
    ):
        if name and matches.count(True) == 1:
            return sources[matches.index(True)]
    problem = f"no unique data set named {name!r}" if name else "several data sets"
    options = "format= or name=" if len({s.format_name for s in sources}) > 1 else "name="
    raise DataError(
        f"{directory} contains {problem}: pass {options} one of {format_name_list(sorted(names))}, "
        "or the path of one"
    )


def _join_words(name: str) -> str:
    words = re.findall(r"\d+|[^\W\d_]+", parse_name(name).dataset_name)
    return f"-{'-'.join(words)}-"


def find_file_source(path: Path, source_format: SourceFormat) -> Source | None:
    """Return the data set that contains a file, whose labels or images may be in another one."""
    prefix, pattern = parse_name(path.name).prefix, source_format.filename_pattern
    related = [
        Path(entry)
        for entry in list_directory(path.parent)
        if pattern and pattern.fullmatch(entry.name) and parse_name(entry.name).prefix == prefix
    ]
    listing = Listing(path.parent, paths=dict.fromkeys([path, *related]), is_format_forced=True)
    for source in source_format.find_sources(source_format, listing):
        if splits := [split for split, handle in source.splits.items() if path in handle.files]:
            source.default_split = splits[0] if len(splits) == 1 else None
            return source
    return None
