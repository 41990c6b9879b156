"""Reading a map-style torch Dataset once, unless its samples are random."""

import contextlib
import functools
import hashlib
import os
import pickle
import random
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from datapipe.core.columns import BaseColumn, Column, IndirectColumn, SampleTable
from datapipe.core.errors import DataError
from datapipe.core.fields import create_text_column, restore_integers
from datapipe.core.images import may_be_channels_first
from datapipe.core.schema import FieldKind, is_float
from datapipe.core.validation import to_host_array
from datapipe.sources.images.arrays import convert_pillow_image, resize_pixels
from datapipe.sources.source import ReadOptions, SplitData, wrap_labels, wrap_paths, wrap_table
from datapipe.sources.store.spool import SpooledArrayWriter

_MIN_REPEATED_READS, _MAX_REPEATED_READS = 16, 256
_IMAGE_NAME = re.compile(r"(.*_)?(image|img|pixels|pixel_values)_?\d*", re.I)
_MASK_NAME = re.compile(r".*(mask|seg|label|target|annotation).*", re.I)


def read_dataset(source_name: str, dataset: Any, options: ReadOptions) -> SplitData:
    """Return the samples as columns. The global random generators keep their states."""
    from tqdm.auto import tqdm

    if not hasattr(dataset, "__len__"):
        raise TypeError(f"{source_name} has no __len__, so its samples cannot be read")
    if not (sample_count := len(dataset)):
        raise DataError(f"{source_name} has no samples")
    read = functools.partial(_read_sample, source_name, dataset)
    repeated = range(0, sample_count, -(-sample_count // _MAX_REPEATED_READS))
    with contextlib.ExitStack() as stack:
        generators = stack.enter_context(_GlobalGenerators(source_name))
        first, is_dict = generators.probe(lambda: read(0))
        writers = {
            name: stack.enter_context(_FieldWriter(source_name, name, value, options))
            for name, value in first.items()
        }
        if options.size:
            _check_no_masks(source_name, first, writers)
        digests = {}
        for index in tqdm(range(sample_count), "reading", leave=False, disable=None, unit="sample"):
            if (sample := read(index)[0]).keys() != writers.keys():
                raise DataError(
                    f"sample {index:,} of {source_name} has the fields {list(sample)}, "
                    f"expected {list(writers)}"
                )
            for name, value in sample.items():
                writers[name].append_value(index, value)
            if index in repeated:
                generators.check_unused()
                digests[index] = _compute_digest(sample)
        # A generator that the Dataset owns shows only in its samples.
        for index in [*repeated] * -(-_MIN_REPEATED_READS // len(repeated)):
            if _compute_digest(read(index)[0]) != digests[index]:
                raise _create_random_error(source_name, f"sample {index:,} differs between reads")
        generators.check_unused()
        columns = {name: writer.create_column() for name, writer in writers.items()}
    base, base_indices = _unwrap_subsets(dataset)
    if isinstance(labels := columns.get("label"), Column):
        columns["label"] = _name_classes(labels, base)
    paths = _find_paths(base, base_indices) if "path" not in columns else {}
    return wrap_table(SampleTable(columns, None, paths, is_dict))


def _check_no_masks(
    source_name: str, sample: Mapping[str, Any], writers: Mapping[str, "_FieldWriter"]
) -> None:
    """Raise `DataError` for an array that `size=` would leave misaligned with its image."""
    shapes = {name: to_host_array(name, value).shape for name, value in sample.items()}
    images = [shapes[name] for name in shapes if writers[name].kind is FieldKind.IMAGE]
    extents = {extent for shape in images for extent in (shape[:2], shape[-2:])}
    for name, shape in shapes.items():
        if writers[name].kind is FieldKind.ARRAY and extents & {shape[:2], shape[-2:]}:
            raise DataError(
                f"size= resizes the images of {source_name}, but not its field {name!r} "
                f"of shape {shape}"
            )


def _create_random_error(source_name: str, evidence: str) -> DataError:
    return DataError(
        f"the samples of {source_name} are random ({evidence}), and storing them would freeze "
        "their augmentation: remove its random transforms, and pass transforms= to load"
    )


class _GlobalGenerators:
    """Detects draws from the global random generators, and restores their states on exit."""

    def __init__(self, source_name: str) -> None:
        self._source_name, self._torch = source_name, sys.modules["torch"]
        self._reseeded: set[str] = set()  # A sample that seeds a generator is not random.
        self._states: dict[str, bytes] = {}

    def __enter__(self) -> "_GlobalGenerators":
        cuda = self._torch.cuda
        self._original = (
            random.getstate(),
            np.random.get_state(legacy=False),
            self._torch.get_rng_state(),
        )
        self._cuda_states = cuda.get_rng_state_all() if cuda.is_initialized() else []
        return self

    def __exit__(self, *exception: object) -> None:
        random.setstate(self._original[0])
        np.random.set_state(self._original[1])
        self._torch.set_rng_state(self._original[2])
        self._torch.cuda.set_rng_state_all(self._cuda_states)

    def _read_states(self) -> dict[str, bytes]:
        cuda_states = self._torch.cuda.get_rng_state_all() if self._cuda_states else []
        return {
            "random": pickle.dumps(random.getstate()),
            "numpy.random": pickle.dumps(np.random.get_state(legacy=False)),
            "torch": self._torch.get_rng_state().numpy().tobytes(),
            "torch.cuda": b"".join(state.numpy().tobytes() for state in cuda_states),
        }

    def probe(self, read: Callable[[], tuple[dict[str, Any], bool]]) -> tuple[dict[str, Any], bool]:
        """Read a sample from two seeds, to find the generators that it seeds itself."""
        states = []
        for seed in 1, 2:
            random.seed(seed)
            np.random.seed(seed)
            self._torch.default_generator.manual_seed(seed)
            if self._cuda_states:
                self._torch.cuda.manual_seed_all(seed)
            self._states, result = self._read_states(), read()
            states.append(self._read_states())
        self._reseeded = {name for name in self._states if states[0][name] == states[1][name]}
        self.check_unused()
        return result

    def check_unused(self) -> None:
        for name, state in self._read_states().items():
            if state != self._states[name] and name not in self._reseeded:
                raise _create_random_error(self._source_name, f"reading them draws from {name}")


def _read_sample(source_name: str, dataset: Any, index: int) -> tuple[dict[str, Any], bool]:
    """Return a sample's values by name, and whether it has a dict."""
    try:
        sample = dataset[index]
    except Exception as error:
        error.add_note(f"It was raised by sample {index:,} of {source_name}.")
        raise
    if hasattr(sample, "_asdict"):
        sample = sample._asdict()
    is_tuple = isinstance(sample, tuple) or (
        isinstance(sample, list) and not all(isinstance(item, int | float) for item in sample)
    )
    items, values = list(sample) if is_tuple else [sample], dict[str, Any]()
    for position, item in enumerate(items):
        name = "label" if position == 1 else f"field_{position}"
        if position == 0:
            name = "image" if _looks_like_image(item) else "input"
        for key, value in item.items() if isinstance(item, Mapping) else [(name, item)]:
            if str(key) in values:
                raise DataError(f"sample {index:,} of {source_name} has two fields called {key!r}")
            values[str(key)] = value
    if not values:
        raise DataError(f"sample {index:,} of {source_name} is empty")
    return values, any(isinstance(item, Mapping) for item in items)


def _looks_like_image(value: Any) -> bool:
    if isinstance(value, Image.Image):
        return True
    axis_count, dtype = getattr(value, "ndim", 0), str(getattr(value, "dtype", ""))
    is_pixel_dtype = dtype.endswith(("uint8", "uint16"))
    return (axis_count == 3 and (is_pixel_dtype or "float" in dtype)) or (
        axis_count == 2 and is_pixel_dtype
    )


def _compute_digest(sample: Mapping[str, Any]) -> bytes:
    digest = hashlib.sha256()
    for name, value in sample.items():
        array = to_host_array(name, value)
        content = ascii(value).encode() if array.dtype == object else array.tobytes()
        digest.update(ascii((name, array.shape)).encode() + content)
    return digest.digest()


class _FieldWriter(SpooledArrayWriter):
    """Collects one field. Images are spooled by pixel and arrays by their first axis."""

    def __init__(self, source_name: str, name: str, first: Any, options: ReadOptions) -> None:
        super().__init__(source_name, rescales_bytes=isinstance(first, Image.Image))
        self._name, self._options, self.kind = name, options, FieldKind.ARRAY
        if isinstance(first, str | os.PathLike):
            self.kind = FieldKind.TEXT
        elif isinstance(first, Image.Image):  # The pixels of a mask are class indices.
            is_mask = _MASK_NAME.fullmatch(name) and len(first.getbands()) == 1
            self.kind = FieldKind.ARRAY if is_mask else FieldKind.IMAGE
        elif _IMAGE_NAME.fullmatch(name) and getattr(first, "ndim", 0) in (2, 3):
            self.kind = FieldKind.IMAGE
        self._strings: list[str] = []
        self._sizes: list[tuple[int, ...]] = []
        self._first: NDArray[Any] | None = None  # The first value that is not empty.
        self._is_channels_first: bool | None = None
        self._has_known_layout = True
        self._integer_dtypes: set[np.dtype[Any]] = set()

    def append_value(self, index: int, value: Any) -> None:
        try:
            if self.kind is FieldKind.TEXT:
                if not isinstance(value, str | os.PathLike):
                    raise DataError(f"expected a string as in sample 0, got {value!r}")
                self._strings.append(os.fsdecode(value))
            elif self.kind is FieldKind.IMAGE:
                self._append_image(self._convert_image(value))
            else:
                self._append_array(_convert_numbers(value))
        except DataError as error:
            raise DataError(
                f"field {self._name!r} of sample {index:,} of {self._source_name}: {error}"
            ) from None

    def _convert_image(self, value: Any) -> NDArray[Any]:
        if isinstance(value, Image.Image):
            return convert_pillow_image(value, self._options)
        pixels = _convert_numbers(value)
        if pixels.ndim not in (2, 3) or not pixels.size or pixels.dtype.kind == "c":
            raise DataError(f"expected an image, got shape {pixels.shape} and dtype {pixels.dtype}")
        if pixels.ndim == 3 and self._is_channels_first is None:
            first, last = pixels.shape[0], pixels.shape[2]
            if self._options.input_layout:
                self._is_channels_first = self._options.input_layout == "NCHW"
            elif isinstance(value, np.ndarray):
                self._is_channels_first = first in (1, 3) and last > 4
                self._has_known_layout = self._is_channels_first or not may_be_channels_first(
                    pixels.shape
                )
            else:  # torch's convention, unless only the last axis could be the channels.
                self._is_channels_first = not (last in (1, 3) and first > 4)
        if self._options.size and not self._has_known_layout:
            raise DataError(f"size= requires input_layout= for images of shape {pixels.shape}")
        if pixels.ndim == 3 and self._is_channels_first:
            pixels = pixels.transpose(1, 2, 0)
        return resize_pixels(np.atleast_3d(pixels), self._options)

    def _append_image(self, pixels: NDArray[Any]) -> None:
        first = self._first = pixels if self._first is None else self._first
        dtypes, channel_counts = (
            {first.dtype.name, pixels.dtype.name},
            {first.shape[2], pixels.shape[2]},
        )
        is_widened = self._rescales_bytes and dtypes == {"uint8", "uint16"}
        if (len(dtypes) > 1 and not is_widened) or (
            len(channel_counts) > 1 and channel_counts != {1, 3}
        ):
            raise DataError(
                f"expected {first.shape[2]} channel(s) of {first.dtype} as in sample 0, "
                f"got {pixels.shape[2]} of {pixels.dtype}"
            )
        self._sizes.append(pixels.shape[:2])
        self.append(pixels.reshape(-1, pixels.shape[2]))

    def _append_array(self, array: NDArray[Any]) -> None:
        if self._sizes and len(self._sizes[0]) != min(array.ndim, 1):
            raise DataError(f"scalars and arrays cannot be mixed, got shape {array.shape}")
        self._sizes.append(array.shape[:1])
        if not array.size:  # An empty list has no dtype or further axes.
            self._sizes[-1] = (0,)
            return
        first = self._first = array if self._first is None else self._first
        if array.shape[1:] != first.shape[1:]:
            raise DataError(
                f"arrays may differ only in their first axis, got {first.shape} and {array.shape}"
            )
        if array.dtype.kind in "iu" and array.dtype not in self._integer_dtypes:
            self._integer_dtypes.add(array.dtype)
            if np.result_type(*self._integer_dtypes).kind == "f":
                raise DataError(
                    "no integer dtype holds both uint64 and signed values: "
                    "return one dtype in every sample, such as np.uint64"
                )
        self.append(np.atleast_1d(array))

    def create_column(self) -> BaseColumn:
        is_label = self._name == "label"
        if self.kind is FieldKind.TEXT:
            strings = create_text_column(self._strings)
            return wrap_labels(strings.values) if is_label else strings
        if self._first is None:
            raise DataError(f"field {self._name!r} of {self._source_name} is empty in every sample")
        values, sizes = self.finish(), self._sizes
        attributes = {"has_known_layout": self.kind is FieldKind.IMAGE and self._has_known_layout}
        if len(set(sizes)) > 1:
            return IndirectColumn.from_sizes(values, sizes, self.kind, **attributes)
        values = values.reshape(len(sizes), *sizes[0], *values.shape[1:])
        is_label &= self.kind is FieldKind.ARRAY and values.dtype.kind != "c"
        return wrap_labels(values) if is_label else Column(values, self.kind, False, **attributes)


def _convert_numbers(value: Any) -> NDArray[Any]:
    array = to_host_array("its values", value)
    if isinstance(value, list | tuple) and array.size:
        array = restore_integers(array, value)
    if not (array.dtype.kind in "biuc" or is_float(array.dtype)):
        raise DataError(f"expected numbers, a string or an image, got {value!r:.80}")
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _unwrap_subsets(dataset: Any) -> tuple[Any, Sequence[int]]:
    """Return the Dataset within any `Subset`s, and its index of each sample."""
    indices: Sequence[int] = range(len(dataset))
    while type(dataset) is sys.modules["torch.utils.data"].Subset:
        dataset, indices = dataset.dataset, [int(dataset.indices[index]) for index in indices]
    return dataset, indices


def _name_classes(labels: Column, dataset: Any) -> Column:
    """Add the Dataset's `classes`, unless its labels may index something else."""
    names, values = getattr(dataset, "classes", None), labels.values
    if not isinstance(names, list | tuple) or getattr(dataset, "target_transform", None):
        return labels
    if values.ndim != 1 or values.dtype.kind not in "iu" or values.max() >= len(names):
        return labels
    return labels.replace_field(class_names=tuple(map(str, names)), class_count=len(names))


def _find_paths(dataset: Any, indices: Sequence[int]) -> dict[str, Any]:
    """Return the column "path" of a Dataset that reads its files as `ImageFolder` does."""
    folder_type = getattr(sys.modules.get("torchvision.datasets"), "DatasetFolder", None)
    if folder_type is None or type(dataset).__getitem__ is not folder_type.__getitem__:
        return {}
    return wrap_paths([os.path.abspath(path) for path, _ in dataset.samples], indices)
