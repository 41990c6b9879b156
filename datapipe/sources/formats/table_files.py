"""Finding the table files that make a data set. pyarrow is imported only when one is opened."""

import contextlib
import functools
import importlib
import itertools
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from datapipe.core.columns import Column
from datapipe.core.errors import DataError
from datapipe.core.images import to_channels_last
from datapipe.core.schema import FieldKind
from datapipe.core.sorting import get_natural_sort_key
from datapipe.sources.files import ARROW_NAME, CSV_NAME, PARQUET_NAME, wrap_read_errors
from datapipe.sources.pixels import reshape_images, transpose_emnist
from datapipe.sources.source import (
    CachePolicy,
    Listing,
    ReadOptions,
    Source,
    SourceFormat,
    SplitData,
    SplitHandle,
    wrap_images,
    wrap_table,
)
from datapipe.sources.split_names import (
    ParsedName,
    assign_split_names,
    find_split_word,
    group_by_split,
    parse_name,
)
from datapipe.sources.tables.column_roles import may_contain_images
from datapipe.sources.tables.text import TextTable

_SHARD_POSITION = re.compile(r"-(\d{5})-of-(\d{5})")
_SHARD_NUMBER = re.compile(r"((part|shard|chunk|batch)-?)?\d+(-\d+)*")


def _create_handle(source_format: SourceFormat, files: Sequence[Path]) -> SplitHandle:
    shards = [(int(m[1]), int(m[2])) for file in files if (m := _SHARD_POSITION.search(file.name))]
    if len(files) > 1 and source_format is _CSV:
        return _create_failing_handle(
            f"{files[0]} and {files[1]} are both named as one split: load one of them"
        )
    if shards and shards != [(index, shards[0][1]) for index in range(shards[0][1])]:
        return _create_failing_handle(
            f"{files[0]} is one of {shards[0][1]} shards, "
            f"but the directory has shards {[index for index, _ in shards]}"
        )
    return _create_file_handle(source_format, files)


def _import_parser(source_format: SourceFormat) -> Any:
    """Return the module with the format's `read_files` and `describe_file`."""
    module = "csv_files" if source_format is _CSV else "arrow_files"
    return importlib.import_module(f"datapipe.sources.tables.{module}")


def _create_file_handle(source_format: SourceFormat, files: Sequence[Path]) -> SplitHandle:
    if source_format is not _CSV:
        from datapipe.sources.packed_files import register_codecs  # It imports pyarrow.

        register_codecs()
    if source_format is _ARROW and len(files) == 1:
        from datapipe.sources.store.arrow_arrays import is_packed_file

        if is_packed_file(files[0]):
            read_packed = functools.partial(_read_packed_split, files[0])
            return SplitHandle(read_packed, files, CachePolicy.NEVER)

    def read_classes(options: ReadOptions) -> Any:
        return _import_parser(source_format).read_declared_classes(files[0], options)

    def read_column_types() -> Any:
        return _import_parser(source_format).read_column_types(list(files))

    return SplitHandle(
        lambda options: _import_parser(source_format).read_files(files, options),
        files,
        CachePolicy.ALWAYS,
        None if source_format is _CSV else read_classes,
        read_column_types=None if source_format is _CSV else read_column_types,
    )


def _read_packed_split(path: Path, options: ReadOptions) -> SplitData:
    from datapipe.sources.store.pack import read_packed_split

    table = read_packed_split(path)
    columns = dict(table.columns)
    if options.label_column is False and len(columns) > 1:
        columns.pop("label", None)
    if isinstance(images := columns.get("image"), Column) and images.field.kind is FieldKind.IMAGE:
        if options.image_shape:
            values = reshape_images(path, images.values, options)
        else:
            values = to_channels_last(images.values, options.input_layout)
        columns["image"] = wrap_images(values, images.field.has_known_layout)
    return wrap_table(table._replace(columns=columns))


def _create_failing_handle(message: str) -> SplitHandle:
    """Return a split whose error does not keep the others from loading."""

    def raise_error(_: ReadOptions) -> SplitData:
        raise DataError(message)

    return SplitHandle(raise_error, (), CachePolicy.NEVER)


def _find_sources(source_format: SourceFormat, listing: Listing) -> list[Source]:
    names: dict[Path, ParsedName] = {}
    for path in listing.paths:
        if not path.is_dir():
            if _is_data_file(source_format, path, listing):
                names[path] = _parse_without_shard_number(path.name)
        elif source_format is _PARQUET and parse_name(path.name).split:  # A split's shards.
            shards = [Path(e) for e in listing.lister(path) if e.name.endswith(".parquet")]
            names |= {s: parse_name(path.name) for s in shards if not s.name.startswith("_")}
    if source_format is _CSV:
        names |= _find_sibling_splits(names, listing)
    ordered = sorted(names, key=lambda path: get_natural_sort_key(str(path)))
    groups = group_by_split({path: names[path] for path in ordered})
    sources: dict[str, Source] = {}
    for (name, split), files in groups.items():
        if split is None and any(other == name and other_split for other, other_split in groups):
            name = files[0].name  # It may include the samples of the splits beside it.
        source = Source(source_format, name, listing.directory, is_definite_match=False)
        source.may_contain_images = functools.partial(_may_contain_images, source_format, files[0])
        source = sources.setdefault(name, source)
        handle = _create_handle(source_format, files)
        if files[0].parent != listing.directory:
            handle = handle._replace(directory=files[0].parent)
        source.splits[split or "train"] = handle
        source.is_definite_match |= split is not None or source_format is not _CSV
    return list(sources.values())


def _find_sibling_splits(names: dict[Path, ParsedName], listing: Listing) -> dict[Path, ParsedName]:
    """Return the other splits' CSV files that have a data file's header, or lack only its label."""
    data_paths = {name.dataset_name: path for path, name in names.items() if name.split}
    siblings = {}
    for path in listing.paths if data_paths else ():
        if path in names or not CSV_NAME.fullmatch(path.name):
            continue
        name = _parse_without_shard_number(path.name)
        if name.split and name.role != "labels" and (other := data_paths.get(name.dataset_name)):
            with contextlib.suppress(DataError):
                table, sibling = TextTable(other), TextTable(path)
                expected, actual = (set(t.head[0][1] if t.head else ()) for t in (table, sibling))
                max_missing_count = 0 if table.may_contain_pixels else 1
                if actual <= expected and len(expected - actual) <= max_missing_count:
                    siblings[path] = name
    return siblings


def _parse_without_shard_number(filename: str) -> ParsedName:
    """Sizes and shard numbers differ within one data set: mnist_train_100, part-0001."""
    name = parse_name(filename)
    if _SHARD_NUMBER.fullmatch(name.qualifier):
        return name._replace(qualifier="")
    if not name.split and name.prefix.startswith("part"):
        return name._replace(prefix=re.sub(r"-\d+$", "", name.prefix))
    return name


def _is_data_file(source_format: SourceFormat, path: Path, listing: Listing) -> bool:
    is_format_forced = listing.is_format_forced
    has_label_name = parse_name(path.name).role == "labels"
    pattern = source_format.filename_pattern or CSV_NAME
    if not (is_format_forced or pattern.fullmatch(path.name)):
        return False
    if source_format is not _CSV:
        return not has_label_name or _may_contain_images(source_format, path)
    try:
        table = TextTable(path)
    except DataError:
        return not (is_format_forced or has_label_name)  # Reading it will report the cause.
    if has_label_name:
        return table.may_contain_pixels and len(table.used_columns) > 128
    is_tiny = len(table.used_columns) > 3 and table.is_numeric and not is_format_forced
    # Feature tables are a last resort, since most tables without pixels describe other files.
    may_be_features = (
        is_format_forced and CSV_NAME.fullmatch(path.name) and len(table.used_columns) > 1
    )
    is_expected = listing.query.options.omits_images or parse_name(path.name).split
    return is_tiny or table.may_contain_pixels or bool(may_be_features and is_expected)


def _may_contain_images(source_format: SourceFormat, path: Path) -> bool:
    try:
        return may_contain_images(_import_parser(source_format).describe_file(path))
    except DataError:  # A corrupt download must be reported. A malformed CSV file may be unrelated.
        return source_format is not _CSV or bool(parse_name(path.name).split)


def _open_file(source_format: SourceFormat, path: Path) -> Source:
    name, handle = parse_name(path.name), _create_file_handle(source_format, [path])
    return Source(source_format, name.dataset_name, path, {name.split or "train": handle})


def _find_saved_datasets(source_format: SourceFormat, listing: Listing) -> list[Source]:
    """Find what Hugging Face's `save_to_disk` writes."""
    directory = listing.directory
    source = Source(source_format, "", directory)
    if (index := directory / "dataset_dict.json").is_file():
        with wrap_read_errors(index, ValueError, LookupError, TypeError, AttributeError):
            source.aliases = assign_split_names(json.loads(index.read_bytes())["splits"])
        directories = {split: directory / name for name, split in source.aliases.items()}
    elif (directory / "state.json").is_file() and (directory / "dataset_info.json").is_file():
        directories = {find_split_word(directory.name) or "train": directory}
    else:
        return []
    for split, path in directories.items():
        source.splits[split] = _open_saved_split(path / "state.json")._replace(directory=path)
    return [source] if source.splits else []


def _open_saved_split(state: Path) -> SplitHandle:
    try:
        with wrap_read_errors(state, ValueError, LookupError, TypeError):
            entries = json.loads(state.read_bytes())["_data_files"]
            files = [state.parent / entry["filename"] for entry in entries]
        for file in itertools.filterfalse(Path.is_file, files):
            raise DataError(f"{state} names the file {file.name}, which does not exist")
        if not files:
            raise DataError(f"{state} names no file")
    except DataError as error:
        return _create_failing_handle(str(error))
    return _create_file_handle(_HUGGING_FACE, files)


_HUGGING_FACE = SourceFormat(
    "huggingface", "Hugging Face", _find_saved_datasets, is_exclusive=True, is_self_contained=True
)
_ARROW = SourceFormat(
    "arrow", "Arrow", _find_sources, ARROW_NAME, (b"ARROW1", b"\xff" * 4), _open_file
)
_PARQUET = SourceFormat("parquet", "Parquet", _find_sources, PARQUET_NAME, (b"PAR1",), _open_file)
_CSV = SourceFormat(
    "csv",
    "CSV",
    _find_sources,
    open_file=_open_file,
    is_fallback=True,
    has_inferred_types=True,
    uses_original_class_maps=True,
    convert_split=transpose_emnist,
)
FORMATS = [_HUGGING_FACE, _ARROW, _PARQUET, _CSV]
