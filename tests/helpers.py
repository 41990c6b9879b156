"""Helpers that many tests share."""

import gzip
import importlib
import math
import os
import struct
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

import datapipe as dp

ROOT = Path(__file__).resolve().parent.parent
MNIST = ROOT / "datasets" / "mnist"
IDX_CODES = {"u1": 0x08, "i1": 0x09, "i2": 0x0B, "i4": 0x0C, "f4": 0x0D, "f8": 0x0E}


def to_numpy(array):
    return array.get() if hasattr(array, "get") else np.asarray(array)


def to_device(device, array):
    """Copy `array` to `device`, preserving the strides of a view."""
    if device == "cpu" or not isinstance(array, np.ndarray):
        return array
    cupy = sys.modules["cupy"]
    if array.flags.c_contiguous or not array.size:
        return cupy.asarray(array)
    base = array.base
    memory = cupy.asarray(base.ravel("K")).data + (array.ctypes.data - base.ctypes.data)
    return cupy.ndarray(array.shape, array.dtype, memory, array.strides)


def assert_arrays_equal(actual, expected):
    """Assert equal shapes, dtypes and values. NaN equals NaN."""
    actual, expected = to_numpy(actual), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.name == "bfloat16":
        actual, expected = actual.astype(np.float32), expected.astype(np.float32)
    np.testing.assert_array_equal(actual, expected)


def assert_uniform(counts, degrees_of_freedom=None):
    """Assert that the chi-squared statistic is within five standard deviations of its mean."""
    counts = np.asarray(counts, float)
    degrees_of_freedom = degrees_of_freedom or counts.size - 1
    statistic = ((counts - counts.mean()) ** 2 / counts.mean()).sum()
    assert abs(statistic - degrees_of_freedom) < 5 * math.sqrt(2 * degrees_of_freedom) + 3


def import_optional_module(name):
    """Import a module, or skip the test if it is missing. In CI, a missing module is an error."""
    if os.environ.get("CI"):
        return importlib.import_module(name)
    module = pytest.importorskip(name)
    if not module.__file__:  # A namespace package, such as the repository's `datasets` directory.
        pytest.skip(f"{name} is not installed")
    return module


def make_random_array(shape, dtype=np.uint8, seed=0):
    """Return uniform integers over the dtype's full range, or normally distributed floats."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)
    values = rng.standard_normal(shape)
    return values > 0 if dtype.kind == "b" else values.astype(dtype)


def make_indexed_dataset(size, width=1, **options):
    """Return a data set whose labels are its sample indices."""
    return dp.DataSet(make_random_array((size, width)), np.arange(size), **options)


def collect_epoch_labels(data, batch_size=None, **options):
    return np.concatenate(
        [to_numpy(y) for _, y in data.batches(batch_size or len(data), **options)]
    )


def encode_idx(array):
    header = struct.pack(
        f">HBB{array.ndim}I", 0, IDX_CODES[array.dtype.str[1:]], array.ndim, *array.shape
    )
    return header + array.astype(array.dtype.newbyteorder(">")).tobytes()


def write_idx(path, array):
    path.parent.mkdir(parents=True, exist_ok=True)
    content = encode_idx(array)
    path.write_bytes(gzip.compress(content) if path.suffix.lower() == ".gz" else content)
    return path


def run_python(script, *arguments, **environment):
    """Run `script` in a new process, assert success with empty stderr, and return its stdout."""
    process = subprocess.run(
        [sys.executable, "-W", "error", "-c", textwrap.dedent(script), *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=120,
        cwd=ROOT,
        env={**os.environ, **environment},
    )
    assert (process.returncode, process.stderr) == (0, "")
    return process.stdout.strip()
