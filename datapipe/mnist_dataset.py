"""`MnistDataSet`. It is apart from `mnist`, which can then read files before LLVM is imported."""

import os
from typing import Any

from datapipe.dataset import DataSet
from datapipe.loading import IdxLoader
from datapipe.sources.split_names import is_evaluation_split


class MnistDataSet(DataSet):
    """One split of a directory of IDX files. A validation or test split is an evaluation set.

    The arguments and errors are those of `load`.
    """

    def __init__(self, path: str | os.PathLike[str], split: str = "train", **options: Any) -> None:
        loader = IdxLoader(path, options)
        loaded = loader.load_split(str(split))
        vars(self).update(vars(loader.build_dataset(*loaded, not is_evaluation_split(split))))
