"""A kernel of every type, for tests of the generated code."""

import numpy as np

import datapipe as dp
from datapipe.arrays.program import Program
from datapipe.kernels.gather import Convert, GatherKernel, OneHot, StridedRow, TakeKernel
from tests.reference import BFLOAT16
from tests.transforms.recipes import COMBINED_RECIPE

U1, F4, I8 = np.dtype("u1"), np.dtype("f4"), np.dtype("i8")
INPUT_DTYPES = [
    *map(np.dtype, ["?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8"]),
    BFLOAT16,
]
OUTPUT_DTYPES = [*map(np.dtype, ["u1", "f2", "f4", "f8"]), BFLOAT16]


def _apply_every_operation(a, b, scale):
    integers = a.astype(np.int32)
    quotients = integers // (integers % 7)
    mapped = np.sqrt(abs(a)) / b * scale + a // b + a % b + quotients + a.astype("u8")
    return mapped, a.max(0), a.argmin(0), b.var(0), (a > b).sum(0), (a > b).min(0)


def create_map_reduce_kernels(create_array):
    """Return kernels that use every operation and reducer, for the device of `create_array`."""
    programs = [
        Program(function, "abs", [*(create_array(shape, dtype) for _ in "ab"), 2.0])
        for function, shape, dtype in [
            (_apply_every_operation, (100_000, 3), "f4"),
            (_apply_every_operation, (5, 40), "f2"),
            (lambda a, b, s: (a.argmax(1), b.std(1), a.sum()), (3, 100_000), "u1"),
        ]
    ]
    return [lowered.kernel for program in programs for lowered in program._kernels]


def _create_image_kernel(channel_count, **options):
    images = np.zeros((2, 30, 27, channel_count), np.uint8)
    return dp.DataSet(images, [0, 1], **options)._plan.steps[-1].kernel


KERNELS = {
    "every transform": _create_image_kernel(
        3, transforms=COMBINED_RECIPE, dtype="float16", weights="balanced"
    ),
    "many channels": _create_image_kernel(7, transforms=[dp.Resize(9), dp.CutMix()], dtype="uint8"),
    "take": TakeKernel(Convert(U1, U1, 48), I8, 16),
    "strided take": TakeKernel(StridedRow(np.dtype("u4"), 6, ((2, 4), (3, 80))), U1, 4),
    "mnist": GatherKernel((Convert(U1, F4, 784, 1 / 255), OneHot(U1, 10))),
    "odd": GatherKernel((Convert(U1, F4, 37 * 41, 1 / 255), Convert(U1, I8, 1))),
    **{
        f"from {input_dtype}": GatherKernel(
            (
                *(Convert(input_dtype, output_dtype, 12) for output_dtype in OUTPUT_DTYPES),
                OneHot(input_dtype, 7),
            )
        )
        for input_dtype in INPUT_DTYPES
    },
}
