"""The steps of a plan, and where the planner materializes images."""

from dataclasses import replace

import numpy as np
import pytest

import datapipe as dp
from datapipe.pipeline.batch_plan import CopyStep, KernelStep, PythonStep, ReadStep
from tests.helpers import assert_arrays_equal, make_random_array, to_numpy

IMAGES = make_random_array((12, 14, 17, 3))
RESIZE, AFFINE, CONTRAST = dp.Resize((9, 10)), dp.RandomAffine(20), dp.ColorJitter(contrast=0.5)


def create_dataset(transforms, **options):
    return dp.DataSet(IMAGES, np.arange(12) % 5, transforms=transforms, seed=3, **options)


@pytest.mark.parametrize(
    ("transforms", "temporary_shapes"),
    [
        ([dp.RandomCrop(9), dp.RandomFlip(), CONTRAST], []),
        ([CONTRAST, AFFINE, dp.MixUp()], [(14, 17, 3), (14, 17, 3)]),
        ([RESIZE, dp.ColorJitter(brightness=0.5), dp.CenterCrop(5)], []),
        ([RESIZE, dp.CenterCrop(5), CONTRAST, AFFINE], [(5, 5, 3), (5, 5, 3)]),
        ([RESIZE, AFFINE, CONTRAST, dp.CutMix()], [(9, 10, 3), (9, 10, 3)]),
        ([dp.MixUp(), AFFINE, dp.MixUp(), dp.LabelSmoothing(), RESIZE], [(14, 17, 3)] * 3),
    ],
)
@pytest.mark.parametrize("dtype", ["uint8", "float16", "float64"])
def test_interpolated_image_is_materialized_before_it_is_reread(
    transforms, temporary_shapes, dtype, cupy
):
    options = {"dtype": dtype, "layout": "NCHW", "weights": "balanced"}
    on_cpu, on_cuda = (create_dataset(transforms, device=d, **options) for d in ("cpu", "cuda"))
    # The CPU has a workspace for all but the images that are mixed.
    assert len(on_cpu._plan.temporaries[::2]) == any(t.mixes_samples for t in transforms)
    compute_dtype = np.dtype("f8" if dtype == "float64" else "f4")
    assert [(t.row_shape, t.dtype) for t in on_cuda._plan.temporaries[::2]] == [
        (s, compute_dtype) for s in temporary_shapes
    ]
    for batch_size in 5, 5, 5:  # The third batch spans two epochs.
        for actual, expected in zip(
            on_cuda.next_batch(batch_size), on_cpu.next_batch(batch_size), strict=True
        ):
            assert_arrays_equal(to_numpy(actual), expected)


def test_staged_plan_reads_gathers_copies_computes_and_applies(tmp_path, cupy):
    np.save(tmp_path / "images.npy", IMAGES)
    images = np.load(tmp_path / "images.npy", mmap_mode="r")
    plan = dp.DataSet(images, transforms=[RESIZE, AFFINE, dp.Apply(abs)], device="cuda")._plan
    assert list(map(type, plan.steps)) == [KernelStep, KernelStep, PythonStep]
    staged_types = [ReadStep, KernelStep, CopyStep, KernelStep, KernelStep, PythonStep]
    assert list(map(type, replace(plan, is_staged=True).steps)) == staged_types


def test_plan_does_not_depend_on_the_seed():
    data = create_dataset([RESIZE, AFFINE])
    assert data._plan.steps == data.with_options(seed=4)._plan.steps
