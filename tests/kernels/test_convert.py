import numpy as np
import pytest

import datapipe as dp
from tests import reference
from tests.helpers import assert_arrays_equal, to_numpy

ALL_16_BIT_PATTERNS = np.arange(65_536, dtype=np.uint16).reshape(-1, 64)
HALF_DTYPES = {"float16": np.dtype("f2"), "bfloat16": reference.BFLOAT16}


@pytest.fixture(params=["cpu", "cuda", "cpu without AVX"])
def device(request):
    if request.param != "cpu":
        request.getfixturevalue("cupy" if request.param == "cuda" else "baseline_processor")
    return request.param.split()[0]


def assert_conversion_matches_reference(images, output_dtype, device):
    expected = reference.convert_pixels(images, output_dtype)
    actual = dp.DataSet(images, dtype=output_dtype, device=device).images
    assert_arrays_equal(actual, expected)
    zeros = expected.astype(np.float32) == 0
    assert_arrays_equal(np.signbit(to_numpy(actual)[zeros]), np.signbit(expected[zeros]))


@pytest.mark.parametrize("half_dtype", HALF_DTYPES)
@pytest.mark.parametrize("output_dtype", ["float32", "float64", *HALF_DTYPES])
def test_every_16_bit_float_converts_correctly(half_dtype, output_dtype, device):
    with np.errstate(all="ignore"):
        assert_conversion_matches_reference(
            ALL_16_BIT_PATTERNS.view(HALF_DTYPES[half_dtype]), output_dtype, device
        )


@pytest.mark.parametrize("half_dtype", HALF_DTYPES)
@pytest.mark.parametrize("input_dtype", [np.float32, np.float64])
def test_ties_and_adjacent_values_round_correctly(half_dtype, input_dtype, device):
    with np.errstate(all="ignore"):
        values = ALL_16_BIT_PATTERNS.ravel().view(HALF_DTYPES[half_dtype]).astype(np.float64)
        max_finite = values[np.isfinite(values)].max()
        ties = np.append((values[1:] + values[:-1]) / 2, max_finite * (1 + 2.0**-11)).astype(
            input_dtype
        )
        neighbors = [np.nextafter(ties, input_dtype(side)) for side in (-np.inf, np.inf)]
        assert_conversion_matches_reference(
            np.stack([ties, *neighbors, values.astype(input_dtype)]).reshape(-1, 64),
            half_dtype,
            device,
        )


@pytest.mark.parametrize("output_dtype", ["float32", "float64", *HALF_DTYPES])
def test_every_uint16_is_scaled_correctly(output_dtype, device):
    assert_conversion_matches_reference(ALL_16_BIT_PATTERNS, output_dtype, device)
