"""Compares a fused function with the same function evaluated by NumPy."""

import warnings

import numpy as np

import datapipe as dp
from tests.helpers import assert_arrays_equal, to_device, to_numpy


def assert_matches_numpy(function, *arguments, device="cpu", tolerance=0):
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        expected = function(*arguments)
    actual = dp.fuse(function)(*(to_device(device, argument) for argument in arguments))
    if not isinstance(expected, tuple):
        actual, expected = (actual,), (expected,)
    for actual_array, expected_array in zip(actual, expected, strict=True):
        assert hasattr(actual_array, "get") == (device == "cuda")
        if tolerance and expected_array.dtype.kind == "f":
            assert (actual_array.shape, actual_array.dtype) == (
                expected_array.shape,
                expected_array.dtype,
            )
            bound = tolerance * np.finfo(expected_array.dtype).eps
            np.testing.assert_allclose(
                to_numpy(actual_array), expected_array, rtol=bound, atol=bound
            )
        else:
            assert_arrays_equal(actual_array, expected_array)


def describe_kernels(function, *arguments):
    return dp.fuse(function).explain(*arguments).splitlines()
