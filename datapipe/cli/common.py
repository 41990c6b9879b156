"""Loading, path validation and formatting for the subcommands."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from datapipe.core.errors import DataError
from datapipe.core.schema import FieldKind
from datapipe.dataset import DataSet
from datapipe.loading import Loader, load
from datapipe.pipeline.batch_plan import is_encoded
from datapipe.sources.source import ReadOptions
from datapipe.transforms.base import Transform
from datapipe.transforms.color import Normalize
from datapipe.transforms.geometry import CenterCrop, RandomCrop, RandomFlip
from datapipe.transforms.resampling import RandomResizedCrop, Resize
from datapipe.transforms.warps import RandomAffine

_PHOTO_SIZE, _MAX_DECODED_SAMPLES = 224, 256


def _get_read_options(options: argparse.Namespace) -> dict[str, Any]:
    names = "name", "format", "fields", *ReadOptions._fields
    return {name: value for name, value in vars(options).items() if name in names}


def load_selected_splits(
    options: argparse.Namespace, omits_invalid: bool = False
) -> tuple[str, dict[str, DataSet]]:
    """Return the format name and every split, or only the split that `--split` selects."""
    loader = Loader(options.path, _get_read_options(options), options.split)
    reader = loader.reader
    requested = options.split or reader.source.default_split
    splits = [reader.find_split(requested) or requested] if requested else reader.split_names
    datasets = {s: loader.build_dataset(*reader.load_split(s, omits_invalid), True) for s in splits}
    return reader.source.format_name, datasets


def find_invalid_fields(data: DataSet) -> dict[str, str]:
    """Return the error that naming each unusable column in `fields=` would raise."""
    errors = {}
    for name, lazy in data._table.optional_columns.items():
        try:
            if not lazy.repeats_pixels:
                lazy.column  # noqa: B018 (It raises if the column cannot be converted.)
        except DataError as error:
            errors[name] = str(error)
    return errors


def load_augmented(options: argparse.Namespace, **load_options: Any) -> DataSet:
    data = load(
        options.path, options.split, seed=options.seed, **_get_read_options(options), **load_options
    )
    is_ragged = has_ragged_images(data)
    if options.augment == "none" and not is_ragged:
        return data
    fit: list[Transform] = [Resize(_PHOTO_SIZE), CenterCrop(_PHOTO_SIZE)] if is_ragged else []
    if options.augment == "none":
        return data.with_options(transforms=fit)
    size = (_PHOTO_SIZE,) * 2 if is_ragged else data.subset([0]).raw_images.shape[1:3]
    mean, std = data.subset(select_inspected_samples(data)).stats()
    recipes: dict[str, list[Transform]] = {
        "crop": [*fit[:1], RandomCrop(size, padding=4), RandomFlip()],
        "resized-crop": [RandomResizedCrop(size), RandomFlip()],
        "affine": [*fit, RandomAffine(15, (0.1, 0.1), (0.9, 1.1))],
    }
    transforms = [*recipes[options.augment], Normalize(mean, std + (std == 0))]
    return data.with_options(transforms=transforms, layout="NCHW")


def has_ragged_images(data: DataSet) -> bool:
    fields = data._plan.table.schema.values()
    return any(field.kind is FieldKind.IMAGE and field.is_ragged for field in fields)


def select_inspected_samples(data: DataSet) -> NDArray[np.int64]:
    """Return all indices, or for images that are still encoded, those of a readable sample."""
    table, indices = data._table, np.arange(len(data))
    for column in filter(is_encoded, table.columns.values()):
        indices = indices[:: -(-len(indices) // _MAX_DECODED_SAMPLES)]
        rows = table.get_row_indices(indices)
        indices = indices[~np.isin(rows, column.find_unreadable_rows(rows))]
    return indices


def validate_output_path(options: argparse.Namespace, path: str | Path) -> Path:
    """Raise unless `path` may be written. Call this first, so that no work is wasted."""
    path = Path(path)
    if path.is_dir():
        raise FileExistsError(f"{path} must be a file, but is a directory")
    if (path.exists() or path.is_symlink()) and not options.force:
        raise FileExistsError(f"{path} exists: pass --force to overwrite it")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: its directory does not exist")
    return path


def format_megabytes(byte_count: int) -> str:
    return f"{byte_count / 1e6:,.1f} MB"
