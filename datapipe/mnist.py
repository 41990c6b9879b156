"""MNIST and its variants, with the interface of TensorFlow 1's `input_data` module."""

from __future__ import annotations

import importlib
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from datapipe.core.columns import Column, SampleTable
from datapipe.core.schema import FieldKind
from datapipe.core.validation import validate_boolean, validate_integer
from datapipe.loading import IdxLoader, create_splits
from datapipe.sources.formats.idx import IDX_NAME

if TYPE_CHECKING:
    from datapipe.dataset import DataSet as DataSet
    from datapipe.dataset import Splits
    from datapipe.mnist_dataset import MnistDataSet

__all__ = ["DataSet", "MnistDataSet", "dense_to_one_hot", "read_data_sets"]


def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(importlib.import_module("datapipe.mnist_dataset"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def read_data_sets(
    train_dir: str | os.PathLike[str],
    fake_data: bool = False,
    one_hot: bool = False,
    dtype: Any = "float32",
    reshape: bool = True,
    validation_size: int = 5000,
    seed: int | None = None,
    source_url: str | None = None,
    *,
    train_size: int | None = None,
    test_size: int | None = None,
    **options: Any,
) -> Splits:
    """Load the train, validation and test sets of a directory of IDX files.

    Args:
        train_dir: If it holds no IDX file, MNIST is downloaded into it.
        fake_data: Whether to return white images of class 0, without reading a file.
        one_hot, dtype, reshape, seed, **options: As for `DataSet`.
        validation_size: The number of leading training rows for validation. 0 gives None.
        source_url: Where to download the files from, instead of MNIST's mirrors.
        train_size, test_size: The number of leading rows of each file to use.

    Raises:
        DataError: A file is missing or corrupt.
        ValueError: A size exceeds the number of rows.
    """
    options.update(one_hot=one_hot, dtype=dtype, reshape=reshape, seed=seed)
    if validate_boolean("fake_data", fake_data):
        from datapipe.dataset import DataSet
        from datapipe.pipeline.options import resolve_options

        pixels = np.broadcast_to(np.ones((28, 28, 1), np.bool_), (10_000, 28, 28, 1))
        labels = Column(np.zeros(len(pixels), np.uint8), FieldKind.CLASS_LABEL, class_count=10)
        table = SampleTable({"image": Column(pixels, FieldKind.IMAGE), "label": labels})
        fake = DataSet._from_table(table, resolve_options(options))
        return create_splits(fake, fake.for_evaluation(), fake.for_evaluation())

    validation_count = validate_integer("validation_size", validation_size, 0)
    _download_if_absent(Path(train_dir).expanduser(), source_url)
    loader = IdxLoader(train_dir, options)
    train, test = loader.load_split("train"), loader.load_split("test")
    train_end = _validate_row_count("train_size", train_size, train[0].sample_count)
    test_end = _validate_row_count("test_size", test_size, test[0].sample_count)
    if validation_count >= train_end:
        raise ValueError(
            f"validation_size={validation_count:,} leaves none of {train_end:,} training images"
        )
    return create_splits(
        loader.build_dataset(*train, True, slice(validation_count, train_end)),
        loader.build_dataset(*train, False, slice(validation_count)) if validation_count else None,
        loader.build_dataset(*test, False, slice(test_end)),
    )


def _download_if_absent(directory: Path, source_url: str | None) -> None:
    nearby_paths = (path for pattern in ("*", "*/*", "*/*/*") for path in directory.glob(pattern))
    complete_paths = (
        path for path in nearby_paths if not path.parent.name.startswith(".download-")
    )
    if directory.is_file() or any(IDX_NAME.fullmatch(path.name) for path in complete_paths):
        return
    from datapipe.sources import downloads

    if source_url is None:
        downloads.download("mnist", directory)
    else:  # It may host any variant of MNIST, so its files have no known checksum.
        downloads.fetch_files(
            "IDX files",
            downloads.DownloadSpec([source_url], dict.fromkeys(downloads.IDX_FILES)),
            directory,
        )


def _validate_row_count(name: str, size: int | None, row_count: int) -> int:
    return row_count if size is None else validate_integer(name, size, 1, row_count)


def dense_to_one_hot(labels_dense: Any, num_classes: int) -> Any:
    """Return class indices as float32 one-hot rows, as `one_hot` does.

    >>> dense_to_one_hot([2, 0], 3).tolist()
    [[0.0, 0.0, 1.0], [1.0, 0.0, 0.0]]
    """
    from datapipe.arrays.indexing import one_hot

    return one_hot(labels_dense, num_classes)
