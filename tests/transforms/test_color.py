"""The color, blur, noise and erasing transforms."""

import numpy as np
import pytest

import datapipe as dp
from datapipe.devices import cuda
from datapipe.devices.cuda import schedule
from tests.devices.test_cuda_schedule import assert_devices_agree, count_pixel_operations
from tests.helpers import assert_arrays_equal, make_random_array
from tests.test_bounds import copy_with_guard_pages  # noqa: F401 (It is a fixture.)
from tests.transforms.color_reference import transform_images

JITTER = dp.ColorJitter(0.4, 0.4, 0.4, 0.5)
LEVEL_RECIPE = [dp.RandomSolarize(0.7), dp.RandomPosterize(5), dp.RandomEqualize(0.7)]
FILTER_RECIPE = [dp.RandomAdjustSharpness(2), dp.RandomAutocontrast(), dp.GaussianBlur((5, 9))]
NOISE_RECIPE = [dp.RandomInvert(), dp.GaussianNoise(0.1), dp.RandomErasing(value="random")]
SIMCLR_RECIPE = [
    dp.RandomResizedCrop(24),
    dp.RandomFlip(),
    JITTER,
    dp.RandomGrayscale(0.4),
    dp.GaussianBlur(23),
    dp.Normalize(0.5, 0.5),
]
CASES = {
    "levels": (LEVEL_RECIPE, (29, 37, 3)),
    "levels of six channels": (LEVEL_RECIPE, (25, 26, 6)),
    "filters": (FILTER_RECIPE, (9, 37, 3)),
    "filters of a narrow image": (FILTER_RECIPE, (5, 3, 1)),
    "noise": (NOISE_RECIPE, (9, 37, 3)),
    "noise of five channels": (NOISE_RECIPE, (9, 8, 5)),
    "permutation": (
        [dp.RandomChannelPermutation(), dp.RandomErasing(value=[0, 1, 0.5, 0])],
        (7, 18, 4),
    ),
    "hue": ([dp.ColorJitter(hue=(-0.2, 0.4))], (4, 19, 3)),
    "one channel": (
        [dp.Grayscale(), dp.GaussianBlur(3), JITTER, dp.Normalize([0.2], 2)],
        (6, 20, 3),
    ),
    "three channels": ([dp.Grayscale(3), dp.Normalize([0.1, 0.2, 0.3], 1)], (6, 20, 1)),
    "simclr": (SIMCLR_RECIPE, (30, 33, 3)),
}


def create_images(shape):
    """Return images whose histograms are neither flat nor of the whole range."""
    return (make_random_array(shape).astype(int) ** 2 // 300 + 20).astype(np.uint8)


def compute_batch(images, transforms, **options):
    data = dp.DataSet(images, np.zeros(len(images), int), transforms=transforms, seed=3, **options)
    return data.next_batch(len(images), shuffle=False)[0]


@pytest.mark.parametrize("name", CASES)
def test_recipe_matches_reference(name):
    transforms, shape = CASES[name]
    images = create_images((16, *shape))
    expected = transform_images(transforms, images / 255, 3)
    np.testing.assert_allclose(compute_batch(images, transforms), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", CASES)
def test_cuda_gives_the_bits_of_the_cpu(cupy, name):
    assert_devices_agree(CASES[name][0], (9, *CASES[name][1]))


@pytest.mark.parametrize("shape", [(5, 44, 50, 3), (2, 100, 92, 4)])
def test_histograms_and_extrema_of_large_groups_match_the_cpu(cupy, shape):
    assert_devices_agree([dp.RandomAutocontrast(0.7), dp.RandomEqualize(0.7)], shape)


def test_histogram_kernel_compiles_to_shared_atomics(emulator):
    data = dp.DataSet(create_images((2, 8, 8, 3)), transforms=[dp.RandomEqualize()], device="cuda")
    ptx = cuda.compile_ptx(schedule.lower_kernel(data._plan.steps[-1].kernel).ir)
    assert any("atom." in line and "shared" in line for line in ptx.splitlines())


def test_tables_that_exceed_shared_memory_are_rejected(emulator):
    images = np.zeros((2, 8, 8, 3), np.uint8)
    data = dp.DataSet(
        images, transforms=[dp.RandomChoice([dp.RandomEqualize()] * 6)], device="cuda"
    )
    with pytest.raises(ValueError, match="equalize fewer times"):
        data.next_batch(2)


def test_baseline_processor_matches_reference(baseline_processor):
    images, transforms = create_images((8, 29, 19, 3)), LEVEL_RECIPE + FILTER_RECIPE
    expected = transform_images(transforms, images / 255, 3)
    np.testing.assert_allclose(compute_batch(images, transforms), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize(("dtype", "tolerance"), [("uint8", 0.51), ("float64", 0.003)])
def test_other_dtypes_match_reference(dtype, tolerance):
    images, unit = create_images((8, 29, 19, 3)), 255 if dtype == "uint8" else 1
    rest = [*LEVEL_RECIPE[1:], *FILTER_RECIPE, JITTER, dp.GaussianNoise()]
    expected = transform_images([dp.RandomSolarize(0.5), *rest], images / 255, 3)
    actual = compute_batch(images, [dp.RandomSolarize(unit / 2), *rest], dtype=dtype, layout="NCHW")
    assert abs(actual.transpose(0, 2, 3, 1) / unit - expected).max() * 255 <= tolerance


def test_images_of_different_sizes_match_reference(device):
    images = [create_images((*size, 3)) for size in [(40, 21), (5, 4), (17, 50), (33, 32)] * 2]
    transforms = [
        *LEVEL_RECIPE,
        *FILTER_RECIPE[1:],
        *NOISE_RECIPE,
        dp.Grayscale(),
        dp.CenterCrop(4),
    ]
    expected = transform_images(transforms, [image / 255 for image in images], 3)
    actual = compute_batch(images, transforms, device=device)
    np.testing.assert_allclose(actual.get() if device == "cuda" else actual, expected, atol=1e-4)


@pytest.mark.parametrize("shape", [(5, 3, 3), (23, 17, 1)])
def test_filters_and_tables_stay_within_their_buffers(copy_with_guard_pages, shape):  # noqa: F811
    images, transforms = create_images((4, *shape)), [*FILTER_RECIPE[::-1], dp.RandomEqualize()]
    actual = compute_batch(copy_with_guard_pages(images), transforms)
    assert_arrays_equal(actual, compute_batch(images, transforms))


@pytest.mark.parametrize(
    ("name", "arguments", "input_dtype", "tolerance"),
    [
        ("ColorJitter", {"hue": (0.3, 0.3)}, "float32", 1e-5),
        ("ColorJitter", {"hue": (-0.5, -0.5)}, "float32", 1e-5),
        ("Grayscale", {}, "float32", 1e-6),
        ("RandomGrayscale", {"p": 1}, "float32", 1e-6),
        ("RandomInvert", {"p": 1}, "uint8", 1e-6),
        ("RandomPosterize", {"bits": 3, "p": 1}, "uint8", 1e-6),
        ("RandomPosterize", {"bits": 0, "p": 1}, "uint8", 0),
        ("RandomSolarize", {"threshold": 77 / 255, "p": 1}, "float32", 1e-6),
        ("RandomEqualize", {"p": 1}, "uint8", 1e-6),
        ("RandomAutocontrast", {"p": 1}, "float32", 1e-6),
        ("RandomAutocontrast", {"p": 1}, "uint8", 1.001 / 255),
        ("RandomAdjustSharpness", {"sharpness_factor": 1.9, "p": 1}, "float32", 1e-5),
        ("RandomAdjustSharpness", {"sharpness_factor": 1.9, "p": 1}, "uint8", 1.5 / 255),
        ("GaussianBlur", {"kernel_size": (7, 3), "sigma": 1.5}, "float32", 1e-5),
        *[
            ("GaussianBlur", {"kernel_size": 23, "sigma": s}, "float32", 1.5e-3)
            for s in (0.249, 0.499, 2)
        ],
    ],
)
def test_transform_matches_torchvision(name, arguments, input_dtype, tolerance):
    torch, v2 = pytest.importorskip("torch"), pytest.importorskip("torchvision.transforms.v2")
    images = create_images((4, 40, 37, 3))
    images[0], images[1, ..., 1] = images[0] // 128 * 255, 9
    tensors = torch.from_numpy(images).permute(0, 3, 1, 2)
    expected = getattr(v2, name)(**arguments)(tensors if input_dtype == "uint8" else tensors / 255)
    actual = compute_batch(images, [getattr(dp, name)(**arguments)], layout="NCHW")
    assert actual.shape == expected.shape
    assert (
        abs(actual - expected.numpy() / (255 if input_dtype == "uint8" else 1)).max() <= tolerance
    )


def test_autocontrast_keeps_an_interpolated_constant_image():
    images = np.full((2, 23, 31, 3), 77, np.uint8)
    actual = compute_batch(images, [dp.Resize((10, 9)), dp.RandomAutocontrast(1)])
    np.testing.assert_allclose(actual, 77 / 255, atol=1e-6)


def test_noise_is_normal_and_uncorrelated():
    noise = compute_batch(np.zeros((64, 64, 64, 3), np.uint8), [dp.GaussianNoise(0, 1, clip=False)])
    noise = noise.astype(np.float64)
    for limit, expected in [(-3, 0.00135), (-1, 0.158655), (0, 0.5), (2, 0.97725)]:
        error = 4.5 * np.sqrt(expected * (1 - expected) / noise[..., 0].size)
        np.testing.assert_allclose((noise < limit).mean((0, 1, 2)), expected, atol=error)
    for values in noise, noise**2:
        for axis in range(4):
            assert abs(np.corrcoef(values.ravel(), np.roll(values, 1, axis).ravel())[0, 1]) < 0.005


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_translated_noise_is_a_fraction_of_white(dtype):
    v2, images = pytest.importorskip("torchvision.transforms.v2"), create_images((2, 5, 6, 3))
    actual = compute_batch(images, [v2.GaussianNoise(0.1, 0.2)], dtype=dtype)
    expected = compute_batch(images, [dp.GaussianNoise(0.1, 0.2)], dtype=dtype)
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_channel_orders_are_equally_likely():
    images = np.broadcast_to(np.arange(3, dtype=np.uint8), (6000, 1, 1, 3)).copy()
    batch = compute_batch(images, [dp.RandomChannelPermutation()], dtype="uint8")
    orders, counts = np.unique(batch.reshape(-1, 3), axis=0, return_counts=True)
    assert len(orders) == 6
    assert abs(counts - 1000).max() < 120


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("RandomErasing", {"p": 0.7, "scale": (0.1, 0.9), "ratio": (0.2, 2)}),
        ("ColorJitter", {"brightness": 0.8, "contrast": 0.8, "saturation": 0.8, "hue": 0.3}),
        ("GaussianBlur", {"kernel_size": 5}),
        ("RandomGrayscale", {}),
    ],
)
def test_pixels_have_the_distribution_of_torchvision(name, arguments):
    torch, v2 = pytest.importorskip("torch"), pytest.importorskip("torchvision.transforms.v2")
    torch.manual_seed(0)
    image, transform = create_images((6, 9, 3)), getattr(v2, name)(**arguments)
    tensor = torch.from_numpy(image).permute(2, 0, 1) / 255
    expected = torch.stack([transform(tensor) for _ in range(600)]).double().numpy()
    images = np.tile(image, (15000, 1, 1, 1))
    actual = compute_batch(images, [getattr(dp, name)(**arguments)], layout="NCHW").astype(float)
    for power in 1, 2:
        error = 4.5 * (actual**power).std(0) / np.sqrt(len(expected)) + 1e-3
        assert (abs((actual**power).mean(0) - (expected**power).mean(0)) <= error).all()


def test_evaluation_keeps_only_deterministic_transforms():
    images, kept = create_images((4, 12, 12, 3)), [dp.GaussianBlur(3, 1), dp.Grayscale()]
    omitted = [*LEVEL_RECIPE, *FILTER_RECIPE, dp.RandomChannelPermutation(), *NOISE_RECIPE]
    data = dp.DataSet(images, transforms=omitted + kept)
    assert_arrays_equal(data.images, compute_batch(images, kept))


def test_grayscale_gives_images_without_a_channel_axis_one():
    images = create_images((2, 4, 5))
    assert compute_batch(images, [dp.Grayscale(3)]).shape == (2, 4, 5, 3)
    assert compute_batch(images, [dp.Grayscale(1)]).shape == (2, 4, 5)


@pytest.mark.parametrize("name", ["RandomEqualize", "RandomAutocontrast", "RandomAdjustSharpness"])
def test_samples_do_not_pay_for_an_operation_that_they_skip(emulator, name):
    arguments = [2] * (name == "RandomAdjustSharpness")
    skipped, applied = (
        count_pixel_operations(emulator, [getattr(dp, name)(*arguments, p=p)]) for p in (0, 1)
    )
    assert skipped.loads < 0.6 * applied.loads


def test_simclr_takes_about_the_operations_of_its_stages(emulator):
    *stage_counts, total = (
        count_pixel_operations(emulator, recipe, (8, 24, 24, 3))
        for recipe in [*([transform] for transform in SIMCLR_RECIPE), SIMCLR_RECIPE]
    )
    assert (total / np.sum(stage_counts, 0)).max() <= 1.5


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda: dp.ColorJitter(hue=0.6), "hue must be finite and from 0 to 0.5"),
        (lambda: dp.ColorJitter(hue=(0.2, 0.1)), r"hue must be \(min, max\)"),
        (lambda: dp.Grayscale(2), "must be 1 or 3, got 2"),
        (lambda: dp.RandomInvert(2), "RandomInvert's p"),
        (lambda: dp.RandomPosterize(9), "bits must be finite and from 0 to 8"),
        (lambda: dp.RandomPosterize(2.5), "RandomPosterize's bits"),
        (lambda: dp.RandomAdjustSharpness(-1), "sharpness_factor"),
        (lambda: dp.GaussianBlur((3, 4)), "kernel_size must be odd"),
        (lambda: dp.GaussianBlur(3, 0), "GaussianBlur's sigma"),
        (lambda: dp.GaussianBlur(3, (2, 1)), r"sigma must be \(min, max\)"),
        (lambda: dp.GaussianNoise(sigma=-1), "GaussianNoise's sigma"),
        (lambda: dp.GaussianNoise(clip="no"), "clip must be True or False"),
        (lambda: dp.RandomErasing(value="noise"), "value must be one of random"),
        (lambda: dp.RandomErasing(scale=(0.5, 2)), "RandomErasing's scale"),
    ],
)
def test_invalid_argument_is_rejected(create, message):
    with pytest.raises((ValueError, TypeError), match=message):
        create()


@pytest.mark.parametrize(
    ("transforms", "channel_count", "dtype", "message"),
    [
        ([dp.RandomSolarize(128)], 3, "float32", "threshold must be from 0 to 1, got 128"),
        ([dp.GaussianBlur(17)], 3, "float32", r"at least \(9, 9\)"),
        ([dp.Grayscale()], 4, "float32", "1 or 3 channels, got 4"),
        ([dp.ColorJitter(hue=0.1)], 2, "float32", "1 or 3 channels, got 2"),
        ([dp.RandomChannelPermutation()], 5, "float32", "at most 4 channels, got 5"),
        ([dp.Grayscale(), dp.Normalize([0, 0, 0], 1)], 3, "float32", "3 values, for 1 channel"),
        ([dp.Normalize(0, 1), dp.RandomEqualize()], 3, "float32", "requires pixels from 0 to 1"),
        ([dp.GaussianNoise(clip=False), JITTER], 3, "float32", "requires pixels from 0 to 1"),
        ([dp.RandomErasing(value="random")], 3, "uint8", "does not fit dtype='uint8'"),
        ([dp.RandomErasing(value=[0, 1])], 3, "float32", "value has 2 values"),
    ],
)
def test_invalid_recipe_is_rejected(transforms, channel_count, dtype, message):
    with pytest.raises(ValueError, match=message):
        dp.DataSet(create_images((2, 8, 8, channel_count)), transforms=transforms, dtype=dtype)
