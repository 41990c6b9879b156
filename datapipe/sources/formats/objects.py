"""Sources that are objects: tables, data frames, lists of image paths and torch data sets."""

import functools
import hashlib
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from datapipe.core.errors import DataError
from datapipe.sources.source import (
    CachePolicy,
    ReadOptions,
    Source,
    SourceFormat,
    SplitData,
    SplitHandle,
    wrap_paths,
)
from datapipe.sources.split_names import assign_split_names

_FORMAT = SourceFormat("", "", lambda source_format, listing: [], is_self_contained=True)


def open_object(value: Any) -> Source:
    """Return the source of an object, or of a mapping with one for each split."""
    if _is_instance(value, "pandas", "Series") or _is_instance(value, "polars", "Series"):
        value = value.to_list()
    if isinstance(value, list | tuple) or (
        isinstance(value, np.ndarray) and value.dtype.kind in "OTU"
    ):
        return _open_paths(list(value))
    objects = (
        {str(n): t for n, t in value.items()} if isinstance(value, Mapping) else {"train": value}
    )
    source_format = _FORMAT._replace(title=type(value).__name__)
    source = Source(source_format, "", None, aliases=assign_split_names(objects))
    for name, split_object in objects.items():
        source.splits[source.aliases[name]] = _create_handle(str(source), split_object)
    if not source.splits:
        raise DataError(f"{source} has no splits")
    return source


def _is_instance(value: Any, module_name: str, class_name: str) -> bool:
    """Test for a class of a library without importing it."""
    return isinstance(value, getattr(sys.modules.get(module_name), class_name, ()))


def _create_type_error(description: str) -> TypeError:
    return TypeError(
        "the source must be a path, a list of image paths, an Arrow table, a DataFrame, or a "
        f"Hugging Face or torch Dataset, not {description}. For arrays, use DataSet(images, labels)"
    )


def _create_handle(source_name: str, value: Any) -> SplitHandle:
    if _is_instance(value, "torch.utils.data", "IterableDataset") or _is_instance(
        value, "datasets", "IterableDataset"
    ):
        raise TypeError(
            f"{source_name} is an IterableDataset, which has no length or indices: pass a "
            "map-style Dataset, or collect its samples into arrays for DataSet({...})"
        )
    if _is_instance(value, "torch.utils.data", "Dataset"):
        from datapipe.sources.formats.torch_datasets import read_dataset

        return SplitHandle(functools.partial(read_dataset, source_name, value))
    from datapipe.sources.tables.arrow_files import read_column_types, read_in_memory

    is_data_frame = any(_is_instance(value, name, "DataFrame") for name in ("pandas", "polars"))
    if is_data_frame:
        value = value.to_arrow() if hasattr(type(value), "to_arrow") else _convert_pandas(value)
    elif not (
        hasattr(value, "__len__") and (hasattr(value, "schema") or hasattr(value, "features"))
    ):
        raise _create_type_error(type(value).__name__)
    return SplitHandle(
        functools.partial(read_in_memory, source_name, value, is_data_frame=is_data_frame),
        read_column_types=functools.partial(read_column_types, value),
    )


def _convert_pandas(frame: Any) -> Any:
    """Convert each column on its own, so that one that Arrow rejects matters only if it is used."""
    import pyarrow as pa

    from datapipe.sources.store.arrow_streams import create_placeholder

    def convert_series(series: Any) -> Any:
        try:
            if series.dtype == object and len(series) and np.ndim(series.iloc[0]) > 1:
                return pa.FixedShapeTensorArray.from_numpy_ndarray(np.stack(series.to_list()))
            return pa.array(series)
        except (pa.ArrowException, ValueError, OverflowError, TypeError):
            type_names = sorted({type(value).__name__ for value in series})
            return create_placeholder(" and ".join(type_names), len(series))

    index = frame.index
    levels = [
        (n, index.get_level_values(n).to_series()) for n in index.names if n not in (None, *frame)
    ]
    named = [*levels, *frame.items()]
    return pa.table([convert_series(s) for _, s in named], [str(name) for name, _ in named])


def _open_paths(values: Sequence[Any]) -> Source:
    if not values:
        raise DataError("the list of image paths is empty")
    for index, value in enumerate(values):
        if not isinstance(value, str | os.PathLike):
            raise _create_type_error(f"a list whose item {index} is of type {type(value).__name__}")
    directory = os.getcwd()
    paths = [os.path.join(directory, os.path.expanduser(os.fsdecode(value))) for value in values]
    # Each list has a cache entry of its own, since the order matters.
    name = hashlib.blake2b(ascii(paths).encode(), digest_size=8).hexdigest()
    source_format = _FORMAT._replace(title="list of image paths", may_have_split_column=False)
    parent = Path(os.path.dirname(os.path.commonprefix(paths)))  # noqa: RUF071
    handle = SplitHandle(functools.partial(_read_paths, paths), paths, CachePolicy.ALWAYS)
    handle = handle._replace(read_encoded=functools.partial(_select_encoded_files, paths))
    return Source(source_format, f"list-{name}", parent, {"train": handle})


def _read_paths(paths: Sequence[str], options: ReadOptions) -> SplitData:
    from datapipe.sources.images.decoding import decode_images

    data, row_indices = decode_images(
        "the list of paths", paths, len(paths), paths.__getitem__, options, {}
    )
    return data._replace(optional_columns=wrap_paths(paths, row_indices))


def _select_encoded_files(
    paths: Sequence[str], options: ReadOptions, has_size_mismatch: bool
) -> SplitData | None:
    from datapipe.sources.photos.selection import select_encoded_files

    return select_encoded_files(paths, options, has_size_mismatch)
