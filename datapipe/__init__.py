"""Image data sets from disk to shuffled, augmented batches, by fused CPU and CUDA kernels."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from datapipe.arrays.fuse import fuse as fuse
    from datapipe.arrays.indexing import one_hot as one_hot
    from datapipe.arrays.indexing import take as take
    from datapipe.concatenation import concat as concat
    from datapipe.core.errors import DataError as DataError
    from datapipe.core.fields import Array as Array
    from datapipe.core.fields import ClassLabel as ClassLabel
    from datapipe.core.fields import Image as Image
    from datapipe.dataset import DataSet as DataSet
    from datapipe.dataset import Splits as Splits
    from datapipe.loading import load as load
    from datapipe.loading import load_splits as load_splits
    from datapipe.mnist import MnistDataSet as MnistDataSet
    from datapipe.mnist import read_data_sets as read_data_sets
    from datapipe.profiling.stopwatch import Stopwatch as Stopwatch
    from datapipe.sources.downloads import download as download
    from datapipe.transforms.adjustments import Grayscale as Grayscale
    from datapipe.transforms.adjustments import RandomAdjustSharpness as RandomAdjustSharpness
    from datapipe.transforms.adjustments import RandomAutocontrast as RandomAutocontrast
    from datapipe.transforms.adjustments import RandomChannelPermutation as RandomChannelPermutation
    from datapipe.transforms.adjustments import RandomEqualize as RandomEqualize
    from datapipe.transforms.adjustments import RandomGrayscale as RandomGrayscale
    from datapipe.transforms.adjustments import RandomInvert as RandomInvert
    from datapipe.transforms.adjustments import RandomPosterize as RandomPosterize
    from datapipe.transforms.adjustments import RandomSolarize as RandomSolarize
    from datapipe.transforms.blur import GaussianBlur as GaussianBlur
    from datapipe.transforms.color import ColorJitter as ColorJitter
    from datapipe.transforms.color import Cutout as Cutout
    from datapipe.transforms.color import Normalize as Normalize
    from datapipe.transforms.combinators import RandomApply as RandomApply
    from datapipe.transforms.combinators import RandomChoice as RandomChoice
    from datapipe.transforms.combinators import RandomOrder as RandomOrder
    from datapipe.transforms.geometry import CenterCrop as CenterCrop
    from datapipe.transforms.geometry import Pad as Pad
    from datapipe.transforms.geometry import RandomCrop as RandomCrop
    from datapipe.transforms.geometry import RandomFlip as RandomFlip
    from datapipe.transforms.geometry import RandomRotate90 as RandomRotate90
    from datapipe.transforms.mixing import CutMix as CutMix
    from datapipe.transforms.mixing import LabelSmoothing as LabelSmoothing
    from datapipe.transforms.mixing import MixUp as MixUp
    from datapipe.transforms.noise import GaussianNoise as GaussianNoise
    from datapipe.transforms.noise import RandomErasing as RandomErasing
    from datapipe.transforms.policies import AutoAugment as AutoAugment
    from datapipe.transforms.policies import RandAugment as RandAugment
    from datapipe.transforms.policies import TrivialAugmentWide as TrivialAugmentWide
    from datapipe.transforms.resampling import RandomResizedCrop as RandomResizedCrop
    from datapipe.transforms.resampling import Resize as Resize
    from datapipe.transforms.user_functions import Apply as Apply
    from datapipe.transforms.user_functions import Map as Map
    from datapipe.transforms.views import MultiView as MultiView
    from datapipe.transforms.warps import ElasticTransform as ElasticTransform
    from datapipe.transforms.warps import RandomAffine as RandomAffine
    from datapipe.transforms.warps import RandomPerspective as RandomPerspective
    from datapipe.transforms.warps import RandomRotation as RandomRotation

# Names are imported on first use, so that a program, or `datapipe --help`, loads only what it uses.
_MODULES = {
    "arrays.fuse": "fuse",
    "arrays.indexing": "one_hot take",
    "concatenation": "concat",
    "core.errors": "DataError",
    "core.fields": "Array ClassLabel Image",
    "dataset": "DataSet Splits",
    "loading": "load load_splits",
    "mnist": "MnistDataSet read_data_sets",
    "profiling.stopwatch": "Stopwatch",
    "sources.downloads": "download",
    "transforms.adjustments": (
        "Grayscale RandomAdjustSharpness RandomAutocontrast RandomChannelPermutation "
        "RandomEqualize RandomGrayscale RandomInvert RandomPosterize RandomSolarize"
    ),
    "transforms.blur": "GaussianBlur",
    "transforms.color": "ColorJitter Cutout Normalize",
    "transforms.combinators": "RandomApply RandomChoice RandomOrder",
    "transforms.geometry": "CenterCrop Pad RandomCrop RandomFlip RandomRotate90",
    "transforms.mixing": "CutMix LabelSmoothing MixUp",
    "transforms.noise": "GaussianNoise RandomErasing",
    "transforms.policies": "AutoAugment RandAugment TrivialAugmentWide",
    "transforms.resampling": "RandomResizedCrop Resize",
    "transforms.user_functions": "Apply Map",
    "transforms.warps": "ElasticTransform RandomAffine RandomPerspective RandomRotation",
    "transforms.views": "MultiView",
}

if not TYPE_CHECKING:
    __all__ = sorted(" ".join(_MODULES.values()).split())

    def __getattr__(name):
        if name in ("mnist", "transforms"):
            return importlib.import_module(f"datapipe.{name}")
        for module_name, names in _MODULES.items():
            if name in names.split():
                module = importlib.import_module(f"datapipe.{module_name}")
                return globals().setdefault(name, getattr(module, name))
        raise AttributeError(f"module 'datapipe' has no attribute {name!r}")

    def __dir__():
        return __all__
