"""Importing the frameworks, filtering their warnings and converting their arrays."""

import os
import sys

import numpy as np
import pytest

from tests import reference
from tests.helpers import import_optional_module

# Advice on workers and unused GPUs, and Lightning's use of deprecated torch functions.
LIGHTNING_WARNINGS = pytest.mark.filterwarnings(
    "ignore::UserWarning:lightning", "ignore:.*LeafSpec", "ignore::DeprecationWarning:lightning"
)


def to_numpy(array):
    if str(array.dtype) == "torch.bfloat16":
        return array.view(sys.modules["torch"].int16).numpy().view(reference.BFLOAT16)
    return np.asarray(array) if hasattr(array, "sharding") else array.numpy()


def import_keras():
    os.environ.setdefault("KERAS_BACKEND", "jax")
    import_optional_module(os.environ["KERAS_BACKEND"])
    return import_optional_module("keras")
