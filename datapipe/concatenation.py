"""`concat`: several data sets as one."""

from collections.abc import Iterable, Sequence
from typing import Any, Unpack

import numpy as np

from datapipe.core.tables import concatenate_tables
from datapipe.dataset import DataSet
from datapipe.pipeline.options import Options, ResolvedOptions

_INDEPENDENT_OPTIONS = "seed", "class_names", "num_classes", "weights"
_RECIPE_OPTIONS = ("transforms",)


def concat(datasets: Iterable[DataSet], **options: Unpack[Options]) -> DataSet:
    """Return the samples of each data set in turn. Images and arrays are not copied.

    Classes are unified by name: those of the first data set keep their indices.

    Args:
        datasets: Data sets with the same fields, which are not shards.
        **options: Options of the result. The others must be equal in all data sets, except that
            the seed is the first one's, and evaluation sets adopt a training set's transforms.

    Raises:
        DataError: A field differs in its kind, dtype or shape, or is missing from a data set.
        ValueError: An option differs, or a data set is a shard.
    """
    parts = [datasets] if isinstance(datasets, DataSet) else list(datasets)
    for part in parts or [None]:
        if not isinstance(part, DataSet):
            raise TypeError(f"datasets must be a list of one or more data sets, got {part!r:.200}")
        part._check_not_shard("concat")
    table = concatenate_tables([part._get_labeled_table() for part in parts])
    all_options = [part._options for part in parts]
    base = next((o for o in all_options if not o.is_evaluation), all_options[0])
    for index, other in enumerate(all_options):
        _check_same_options(base, other, index, ignored_names=[*_INDEPENDENT_OPTIONS, *options])
    first, label_name = all_options[0], parts[0]._label_name
    # Multi-label rows and float labels take their class count from the options alone.
    has_same_classes = len({(part.num_classes, part.class_names) for part in parts}) == 1
    keeps_count = label_name and has_same_classes and "class_names" not in options
    resolved = base._replace(
        seed=first.seed,
        is_seed_generated=first.is_seed_generated,
        class_names=None,
        num_classes=first.num_classes if keeps_count else None,
        weights=None if "weights" in options else _concatenate_weights(all_options, base),
    )
    result = DataSet._from_table(table, resolved.replace_options(options))
    result.skipped = {path: cause for part in parts for path, cause in part.skipped.items()}
    return result


def _check_same_options(
    base: ResolvedOptions, other: ResolvedOptions, index: int, ignored_names: Sequence[str]
) -> None:
    expected_options = base.to_dict()
    for name, actual in other.to_dict().items():
        is_derived = name in _RECIPE_OPTIONS and other.is_evaluation != base.is_evaluation
        expected = expected_options[name]
        if name not in ignored_names and not is_derived and repr(actual) != repr(expected):
            raise ValueError(
                f"data set {index} has {name}={actual!r}, but another has {expected!r}: "
                f"pass {name}= to concat"
            )


def _concatenate_weights(all_options: Sequence[ResolvedOptions], base: ResolvedOptions) -> Any:
    weights = [options.weights for options in all_options]
    if all(isinstance(part, np.ndarray) for part in weights):
        return np.concatenate(weights)
    training_weights = [o.weights for o in all_options if not o.is_evaluation]
    if not isinstance(base.weights, np.ndarray) and all(
        type(part) is type(base.weights) for part in training_weights
    ):
        return base.weights
    raise ValueError("only some of the data sets have these weights: pass weights= to concat")
