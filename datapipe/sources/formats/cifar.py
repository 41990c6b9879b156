"""CIFAR-10 and CIFAR-100, in their binary and Python versions. No pickle can run code."""

import functools
import io
import pickle
import pickletools
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from datapipe.core.columns import Column
from datapipe.core.errors import DataError
from datapipe.core.sorting import get_natural_sort_key
from datapipe.sources.classes import read_class_names
from datapipe.sources.files import check_fits_memory, wrap_read_errors
from datapipe.sources.source import (
    Listing,
    PixelSample,
    ReadOptions,
    Source,
    SourceFormat,
    SplitData,
    SplitHandle,
    wrap_images,
    wrap_labels,
)
from datapipe.sources.split_names import parse_name

_FILENAME = re.compile(r"(data|train|test|val|valid|validation)(_batch(?:_(\d+))?)?(\.bin)?", re.I)
_METADATA_FILENAMES = {
    "cifar-10": ("batches.meta", "batches.meta.txt"),
    "cifar-100": ("meta", "fine_label_names.txt", "coarse_label_names.txt"),
}
_IMAGE_BYTES = 3 * 32 * 32
_MAX_TUPLE_COUNT = 50_000  # Hashing more deeply nested tuples would overflow the stack.
_NUMPY_CONSTRUCTORS = {
    "numpy:ndarray",
    "numpy:dtype",
    "numpy.core.multiarray:_reconstruct",
    "numpy.core.multiarray:scalar",
    "numpy.core.numeric:_frombuffer",
}
_PIXEL_SAMPLE = PixelSample((1, 32, 32, 3), np.array([0, 255], np.uint8))


def _find_sources(source_format: SourceFormat, listing: Listing) -> list[Source]:
    groups: dict[tuple[str, str, str], list[Path]] = defaultdict(list)
    for path in sorted(listing.paths, key=lambda path: get_natural_sort_key(path.name)):
        if (match := _FILENAME.fullmatch(path.name)) and path.is_file():
            dataset_name = "cifar-10" if match[2] else "cifar-100"  # Only CIFAR-10 has batches.
            version = "binary" if match[4] else "python"
            groups[dataset_name, version, parse_name(match[1]).split or "train"].append(path)
    dataset_names = {dataset_name for dataset_name, _, _ in groups}
    sources: dict[str, Source] = {}
    for (dataset_name, version, split), files in groups.items():
        name = f"{dataset_name}-{version}"
        source = sources.setdefault(name, Source(source_format, name, listing.directory))
        source.splits[split] = _create_handle(files, dataset_name, dataset_names)
    return list(sources.values())


def _open_file(source_format: SourceFormat, path: Path) -> Source:
    split = parse_name(path.name).split or "train"
    dataset_name = "cifar-10" if "batch" in path.name.lower() else "cifar-100"
    return Source(source_format, "", path, {split: _create_handle([path], dataset_name, ())})


_CIFAR = SourceFormat(
    "cifar", "CIFAR", _find_sources, _FILENAME, open_file=_open_file, is_self_contained=True
)
FORMATS = [_CIFAR]


def _create_handle(
    files: Sequence[Path], dataset_name: str, present_names: Collection[str]
) -> SplitHandle:
    """Return a split. It may use the other data set's metadata, unless that one is present."""
    owners = [dataset_name, *(name for name in _METADATA_FILENAMES if name not in present_names)]
    paths = (files[0].parent / name for owner in owners for name in _METADATA_FILENAMES[owner])
    metadata_files = [path for path in paths if path.is_file()]

    def read_classes(options: ReadOptions) -> Column | None:
        names = _read_class_names(metadata_files, _get_label_kind(options))
        return wrap_labels(np.empty(0, np.int64), class_names=names) if names else None

    return SplitHandle(
        functools.partial(_read, files, metadata_files),
        [*files, *metadata_files],
        read_classes=read_classes,
        sample_pixels=lambda _: _PIXEL_SAMPLE,
    )


def _get_label_kind(options: ReadOptions) -> str:
    label_kind = str(options.label_column or "fine").removesuffix("_labels")
    if label_kind not in ("fine", "coarse"):
        raise DataError(
            f"for CIFAR, label_column must be 'fine' or 'coarse', got {options.label_column!r}"
        )
    return label_kind


def _read(files: Sequence[Path], metadata_files: Sequence[Path], options: ReadOptions) -> SplitData:
    batch_numbers = [int(m[3]) for file in files if (m := _FILENAME.fullmatch(file.name)) and m[3]]
    if len(batch_numbers) > 1 and (
        missing := set(range(1, min(max(batch_numbers), 1000))) - set(batch_numbers)
    ):
        raise DataError(f"{files[0].parent} lacks batch {min(missing)} of {max(batch_numbers)}")
    label_kind = _get_label_kind(options)
    read = _read_binary if files[0].suffix else _read_python
    rows, labels = zip(*(read(file, label_kind) for file in files), strict=True)
    planes = np.concatenate(rows).reshape(-1, 3, 32, 32)
    images = wrap_images(np.stack([planes[:, channel] for channel in range(3)], axis=-1))
    if options.label_column is False:
        return SplitData({"image": images})
    names = _read_class_names(metadata_files, label_kind)
    return SplitData(
        {"image": images, "label": wrap_labels(np.concatenate(labels), class_names=names)}
    )


def _read_binary(path: Path, label_kind: str) -> tuple[NDArray[Any], NDArray[Any]]:
    """Read records of one label byte (CIFAR-10) or two (CIFAR-100), and then three planes."""
    with wrap_read_errors(path):
        check_fits_memory(path, path.stat().st_size)
        content = np.fromfile(path, np.uint8)
    candidates = (1, 2) if "batch" in path.name.lower() else (2, 1)
    label_size = next((n for n in candidates if content.size % (_IMAGE_BYTES + n) == 0), 0)
    if not (label_size and content.size):
        raise DataError(
            f"{path} is truncated or not CIFAR: its {content.size:,} bytes are not a multiple "
            f"of the record size, {_IMAGE_BYTES + 1:,} or {_IMAGE_BYTES + 2:,}"
        )
    if label_kind == "coarse" and label_size == 1:
        raise DataError(f"{path} has no coarse labels")
    records = content.reshape(-1, _IMAGE_BYTES + label_size)
    return records[:, label_size:], records[:, 0 if label_kind == "coarse" else label_size - 1]


def _read_python(path: Path, label_kind: str) -> tuple[NDArray[Any], NDArray[Any]]:
    batch = _read_pickled_dict(path)
    rows, default_labels = batch.get("data"), batch.get("labels") if label_kind == "fine" else None
    if not (
        isinstance(rows, np.ndarray)
        and rows.dtype == np.uint8
        and rows.shape[1:] == (_IMAGE_BYTES,)
    ):
        raise DataError(f"the 'data' of {path} must be uint8 rows of {_IMAGE_BYTES:,} values")
    with wrap_read_errors(path, ValueError):
        labels = np.asarray(batch.get(f"{label_kind}_labels", default_labels))
    if labels.dtype.kind not in "iu" or labels.shape != rows.shape[:1]:
        raise DataError(
            f"{path} must have {len(rows):,} integer {label_kind} labels, "
            f"got {labels.dtype} of shape {labels.shape}"
        )
    return rows, labels


def _read_class_names(metadata_files: Sequence[Path], label_kind: str) -> tuple[str, ...] | None:
    for path in metadata_files:
        if path.suffix != ".txt":
            metadata = _read_pickled_dict(path)
            names = metadata.get(f"{label_kind}_label_names", metadata.get("label_names"))
            return tuple(map(str, names)) if isinstance(names, list) and names else None
        if path.name.startswith(("batches", label_kind)):
            return read_class_names(path)
    return None


class _NumpyPlaceholder:
    """Replaces NumPy's constructors, which do not validate their arguments."""

    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        """Return a new function, since the file may alter what it gets."""
        if (module, name) == ("_codecs", "encode"):  # Bytes in protocol 2.
            return lambda text, encoding: text.encode("latin-1")
        if f"{module.replace('._core.', '.core.')}:{name}" not in _NUMPY_CONSTRUCTORS:
            raise pickle.UnpicklingError(f"it calls {module}.{name}, which is not allowed")
        return lambda *arguments: _NumpyPlaceholder(*arguments)


def _read_pickled_dict(path: Path) -> dict[str, Any]:
    """Return a pickled dict of plain values and integer arrays, with bytes decoded as text."""
    with wrap_read_errors(path, Exception):
        check_fits_memory(path, path.stat().st_size)
        content, tuple_count = path.read_bytes(), 0
        for operation, argument, _ in pickletools.genops(content):  # It checks every length.
            tuple_count += operation.name.startswith("TUPLE")
            if tuple_count > _MAX_TUPLE_COUNT or (
                "PUT" in operation.name and int(argument or 0) > len(content)
            ):
                raise DataError(f"{path} is not a CIFAR batch: its pickle is malformed")
        entries = _RestrictedUnpickler(io.BytesIO(content), encoding="bytes").load()
        return {_convert_value(key): _convert_value(value) for key, value in entries.items()}


def _convert_value(value: Any, is_item: bool = False) -> Any:
    if isinstance(value, list) and not is_item:
        return [_convert_value(item, is_item=True) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if not isinstance(value, _NumpyPlaceholder):
        return value
    if value.state:
        _, shape, dtype, is_fortran_order, content = value.state
    elif len(value.arguments) == 2:
        (dtype, content), shape, is_fortran_order = value.arguments, (), False
    else:
        content, dtype, shape, order = value.arguments[:4]
        is_fortran_order = order == "F"
    type_code = _convert_value(dtype.state[1]) + _convert_value(dtype.arguments[0])
    if type_code[1] not in "iu":
        raise ValueError(f"expected an array of integers, got {type_code!r}")
    return np.frombuffer(content, type_code).reshape(shape, order="F" if is_fortran_order else "C")
