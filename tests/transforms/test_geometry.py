"""Interpolation modes, padding and warps, against torchvision, Pillow and NumPy."""

import numpy as np
import pytest

import datapipe as dp
from tests.helpers import assert_arrays_equal, import_optional_module, make_random_array
from tests.reference import hash64
from tests.test_bounds import copy_with_guard_pages  # noqa: F401
from tests.transforms.reference import RandomGenerator
from tests.transforms.test_varying_sizes import compute_one_by_one, make_images

IMAGES = make_random_array((4, 23, 38, 3))
SEED, FILL = 5, [0.2, 0.5, 1.0]
RECIPES = {
    "bicubic": [dp.Resize(20, "bicubic", 30), dp.CenterCrop(17)],
    "aliased": [dp.RandomResizedCrop((9, 20), interpolation="bicubic", antialias=False)],
    "nearest": [dp.Resize(None, "nearest-exact", 25), dp.RandomCrop(18, pad_if_needed=True)],
    "rotation": [dp.RandomRotation(180, center=(3, 9)), dp.CenterCrop(17), dp.RandomRotate90()],
    "perspective": [dp.RandomPerspective(1, 0.8, fill=0.5), dp.CenterCrop(17)],
    "elastic": [dp.Pad(3, padding_mode="edge"), dp.ElasticTransform(90, 0.6), dp.CenterCrop(17)],
    "affine": [dp.RandomAffine(30, shear=20, interpolation="bicubic"), dp.CenterCrop(17)],
}


@pytest.fixture
def functional():
    return import_optional_module("torchvision.transforms.v2.functional")


def transform_images(transform, images=IMAGES, **options):
    data = dp.DataSet(images, transforms=[transform], seed=SEED, **options)
    return data.next_batch(len(images), shuffle=False)


def apply_to_tensors(function, images=IMAGES):
    """Return `function(image, rng)` of each image, with the draws of a recipe's first transform."""
    tensors = import_optional_module("torch").tensor(images).permute(0, 3, 1, 2) / 255
    results = [function(x, RandomGenerator(SEED, 0, n, 0)) for n, x in enumerate(tensors)]
    return np.stack([result.permute(1, 2, 0).numpy() for result in results])


def assert_pixels_match(actual, expected, interpolation):
    """Allow a nearest warp to round a few coordinates that are almost ties the other way."""
    assert actual.shape == expected.shape
    assert (abs(actual - expected) > 5e-5).mean() <= (0.003 if interpolation == "nearest" else 0)


@pytest.mark.parametrize("size", [(9, 7), (40, 51)])
@pytest.mark.parametrize(
    ("interpolation", "antialias"),
    [
        ("nearest", True),
        ("nearest-exact", True),
        ("bilinear", False),
        ("bicubic", True),
        ("bicubic", None),
    ],
)
def test_resize_matches_torchvision(size, interpolation, antialias, functional):
    expected = apply_to_tensors(
        lambda x, _: functional.resize(x, size, interpolation, antialias=antialias).clamp(0, 1)
    )
    actual = transform_images(dp.Resize(size, interpolation, antialias=antialias))
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("width", [40, 75, 300, 1500])
def test_any_reduction_factor_matches_torchvision(width, functional):
    images = make_random_array((2, 5, width, 3))
    expected = apply_to_tensors(lambda x, _: functional.resize(x, (4, 35)), images)
    np.testing.assert_allclose(transform_images(dp.Resize((4, 35)), images), expected, atol=2e-5)


def test_bicubic_does_not_clip_values_of_unknown_range():
    resize = dp.Resize((40, 51), "bicubic")
    for data in (
        dp.DataSet(IMAGES.astype("f4"), transforms=[resize]),
        dp.DataSet(IMAGES, transforms=[dp.Map(lambda x: x * 255), resize]),
    ):
        assert data.images.min() < 0
        assert data.images.max() > 255


@pytest.mark.parametrize(
    ("size", "max_size"), [(10, 12), (10, 17), (30, 31), (None, 20), (None, 50)]
)
def test_max_size_gives_the_shape_of_torchvision(size, max_size, functional):
    expected = apply_to_tensors(lambda x, _: functional.resize(x, size, max_size=max_size))
    data = dp.DataSet(IMAGES, transforms=[dp.Resize(size, max_size=max_size)])
    np.testing.assert_allclose(data.images, expected, atol=1e-5)


def test_interpolation_accepts_the_constants_of_torchvision_and_pillow(functional):
    pillow = import_optional_module("PIL.Image")
    modes = import_optional_module("torchvision.transforms").InterpolationMode
    for mode in modes.BICUBIC, pillow.Resampling.BICUBIC, pillow.BICUBIC:
        assert dp.Resize(4, mode).interpolation == "bicubic"
    for mode in modes.LANCZOS, pillow.Resampling.LANCZOS, True:
        with pytest.raises(ValueError, match="Resize's interpolation must be one of"):
            dp.Resize(4, mode)


@pytest.mark.parametrize("images", [IMAGES, make_images()], ids=["dense", "varying"])
def test_evaluation_keeps_the_interpolation(images):
    crop = dp.RandomResizedCrop(8, interpolation="nearest")
    pixels = dp.DataSet(images, transforms=[crop])[:] * 255
    np.testing.assert_allclose(pixels, pixels.round(), atol=1e-4)


def test_only_antialiased_resizing_allows_reduced_decoding():
    assert dp.Resize(8, "bicubic").required_resolution == (8, 8, 0)
    assert dp.Resize(8, "nearest").required_resolution is None
    assert dp.RandomResizedCrop(8, antialias=False).required_resolution is None


def test_symmetric_padding_matches_numpy():
    actual = transform_images(dp.Pad((38, 2, 0, 23), padding_mode="symmetric"), dtype="uint8")
    assert_arrays_equal(actual, np.pad(IMAGES, [(0, 0), (2, 23), (38, 0), (0, 0)], "symmetric"))


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric"])
def test_pad_if_needed_pads_both_ends_by_the_shortfall(mode):
    crop = dp.RandomCrop((30, 20), (1, 2), padding_mode=mode, pad_if_needed=True)
    padded = np.pad(IMAGES, [(0, 0), (5, 5), (1, 1), (0, 0)], mode)
    for position, actual in enumerate(transform_images(crop, dtype="uint8")):
        rng = RandomGenerator(SEED, 0, position, 0)
        top, left = rng.sample_integer(4), rng.sample_integer(21)
        assert_arrays_equal(actual, padded[position, top : top + 30, left : left + 20])
    evaluated = dp.DataSet(IMAGES, transforms=[crop], dtype="uint8").images
    assert_arrays_equal(evaluated, padded[:, 2:32, 10:30])


@pytest.mark.parametrize("center", [None, (5, 8.5)])
@pytest.mark.parametrize("interpolation", ["nearest", "bilinear"])
def test_affine_without_antialiasing_matches_torchvision(interpolation, center, functional):
    options = {"interpolation": interpolation, "fill": FILL, "center": center}
    transform = dp.RandomAffine(
        (25, 25), None, (0.7, 0.7), (9, 9, -4, -4), antialias=False, **options
    )
    expected = apply_to_tensors(
        lambda x, _: functional.affine(x, 25, [0, 0], 0.7, [9, -4], **options)
    )
    assert_pixels_match(transform_images(transform), expected, interpolation)


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear"])
def test_rotation_matches_torchvision(interpolation, functional):
    expected = apply_to_tensors(
        lambda x, rng: functional.rotate(x, rng.sample_uniform(-20, 170), interpolation, fill=FILL)
    )
    actual = transform_images(dp.RandomRotation((-20, 170), interpolation, fill=FILL))
    assert_pixels_match(actual, expected, interpolation)


@pytest.mark.parametrize(("angle", "center"), [(90, None), (-33, None), (200, (4, 6))])
def test_expanded_rotation_matches_torchvision_in_evaluation_too(angle, center, functional):
    arguments = "bilinear", True, center, 0
    data = dp.DataSet(IMAGES, transforms=[dp.RandomRotation((angle, angle), *arguments)])
    expected = apply_to_tensors(lambda x, _: functional.rotate(x, angle, *arguments))
    assert_pixels_match(data.images, expected, "bilinear")


def test_bicubic_rotation_matches_pillow():
    pillow = import_optional_module("PIL.Image")
    expected = [pillow.fromarray(x).rotate(31, pillow.BICUBIC, fillcolor=(9, 9, 9)) for x in IMAGES]
    actual = transform_images(dp.RandomRotation((31, 31), "bicubic", fill=9), dtype="uint8")
    assert abs(actual.astype(int) - np.array(expected)).max() <= 1


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear"])
def test_perspective_matches_torchvision(interpolation, functional):
    def warp(image, rng):
        if rng.sample_uniform() >= 0.7:
            return image
        corners = [[0, 0], [37, 0], [37, 22], [0, 22]]
        moved = [
            [rng.sample_integer(12) + 26 * bool(x), rng.sample_integer(7) + 16 * bool(y)]
            for x, y in corners
        ]
        return functional.perspective(image, corners, moved, interpolation, FILL)

    images = make_random_array((12, 23, 38, 3))
    actual = transform_images(dp.RandomPerspective(0.6, 0.7, interpolation, FILL), images)
    assert_pixels_match(actual, apply_to_tensors(warp, images), interpolation)


def test_perspective_keeps_an_image_whose_corners_are_collinear():
    images = make_random_array((4, 1, 20, 3))
    assert_arrays_equal(transform_images(dp.RandomPerspective(p=1), images, dtype="uint8"), images)


def compute_elastic_noise(rng, height, width):
    """Return the noise of x and y, from the 32-bit hash of each pixel's index."""
    rng.sample_uniform()
    key = hash64(rng._key)
    x = np.arange(height * width, dtype="u4") + np.uint32(key % 2**32)
    x = ((x ^ (x >> 16)) * np.uint32(0x7FEB352D)) ^ np.uint32(key >> 32)
    x = (x ^ (x >> 15)) * np.uint32(0x846CA68B)
    halves = [((x ^ (x >> 16)) >> shift).astype("i2") for shift in (16, 0)]
    return (np.reshape(halves, (2, 1, height, width)) + 0.5) / 2**15


@pytest.mark.parametrize("sigma", [(3, 3), (1, 2.2), (0, 0)])
def test_elastic_matches_torchvision_with_the_same_noise(sigma, functional):
    torch, alpha = import_optional_module("torch"), (40, 15)

    def warp(image, rng):
        fields = list(torch.tensor(compute_elastic_noise(rng, 23, 38)))
        for axis, length in enumerate([38, 23]):
            if sigma[axis]:
                kernel_size = int(8 * sigma[axis] + 1) | 1
                fields[axis] = functional.gaussian_blur(fields[axis], kernel_size, list(sigma))
            fields[axis] = fields[axis] * alpha[axis] / length
        return functional.elastic(image, torch.stack(fields, -1), fill=FILL)

    actual = transform_images(dp.ElasticTransform(alpha, sigma, fill=FILL))
    assert_pixels_match(actual, apply_to_tensors(warp), "bilinear")


def test_elastic_displacements_have_the_distribution_of_torchvision():
    torch, v2 = map(import_optional_module, ["torch", "torchvision.transforms.v2"])
    torch.manual_seed(0)
    grid = np.stack(np.meshgrid(np.arange(64.0), np.arange(64.0)), -1).astype("f4")
    actual = transform_images(dp.ElasticTransform(sigma=2), np.stack([grid] * 60)) - grid
    transform = v2.ElasticTransform(sigma=2)
    draws = [transform.make_params([torch.zeros(1, 64, 64)])["displacement"] for _ in range(60)]
    actual, expected = (d[:, 12:-12, 12:-12] for d in (actual, torch.cat(draws).numpy() * 32))
    assert actual.std() == pytest.approx(expected.std(), rel=0.05)
    assert abs(actual.mean()) < 0.15
    assert abs(np.corrcoef(actual.reshape(-1, 2).T)[0, 1]) < 0.07


def test_rotate90_draws_each_turn_count_equally_often():
    image = make_random_array((19, 19, 3))
    batch = transform_images(dp.RandomRotate90(0.8), np.stack([image] * 2000), dtype="uint8")
    counts = [(batch == np.rot90(image, k)).all((1, 2, 3)).sum() for k in range(4)]
    assert sum(counts) == 2000
    np.testing.assert_allclose(counts, [800, 400, 400, 400], atol=70)


@pytest.mark.parametrize("transforms", RECIPES.values(), ids=RECIPES)
def test_images_of_different_sizes_equal_a_dense_set(transforms, device):
    images, options = (
        make_images([(1, 1), (45, 70), (70, 9)]),
        {"transforms": transforms, "seed": 4},
    )
    actual = dp.DataSet(images, device=device, **options).next_batch(3, shuffle=False)
    assert_arrays_equal(actual, compute_one_by_one(images, **options))


@pytest.mark.parametrize(("channel_count", "dtype"), [(1, "float64"), (5, "float16")])
def test_devices_agree_for_any_channels_and_dtype(channel_count, dtype, cupy):
    names = "bicubic", "rotation", "perspective", "elastic"
    transforms = [transform for name in names for transform in RECIPES[name]]
    images = make_random_array((3, 23, 38, channel_count), "u2")
    data = dp.DataSet(images, transforms=transforms, dtype=dtype, layout="NCHW", seed=1)
    assert_arrays_equal(data.with_options(device="cuda").next_batch(3), data.next_batch(3))


@pytest.mark.parametrize("shape", [(1, 1, 3), (18, 21, 2), (18, 21, 3)])
@pytest.mark.parametrize("name", ["bicubic", "nearest", "rotation", "perspective"])
def test_kernels_stay_within_bounds(name, shape, copy_with_guard_pages):  # noqa: F811
    images, options = make_random_array((6, *shape)), {"transforms": RECIPES[name], "seed": 2}
    actual = dp.DataSet(copy_with_guard_pages(images), **options).next_batch(6)
    assert_arrays_equal(actual, dp.DataSet(images, **options).next_batch(6))


@pytest.mark.parametrize("shape", [(1, 2, 2), (18, 21, 3), (5, 17, 4)])
def test_word_gathers_equal_gathers_of_floats(shape, copy_with_guard_pages):  # noqa: F811
    images, rotation = make_random_array((4, *shape)), dp.RandomRotation(180, "bilinear")
    actual = transform_images(rotation, copy_with_guard_pages(images))
    assert_arrays_equal(actual, transform_images(rotation, images * np.float32(1 / 255)))


@pytest.mark.parametrize("shape", [(3, 1, 3), (4, 9, 1), (18, 21, 3), (5, 17, 4)])
def test_paired_gathers_equal_float64_gathers(shape, copy_with_guard_pages):  # noqa: F811
    images, affine = make_random_array((8, *shape)), dp.RandomAffine(180, None, (0.3, 1.5), fill=1)
    actual, from_floats, expected = (
        transform_images(affine, source, input_layout="NHWC", dtype=dtype)
        for source, dtype in [
            (copy_with_guard_pages(images), "float32"),
            (images * np.float32(1 / 255), "float32"),
            (images, "float64"),
        ]
    )
    assert_arrays_equal(actual, from_floats)
    np.testing.assert_allclose(actual, expected, atol=2e-5)


@pytest.mark.parametrize(
    "transform",
    [dp.RandomRotate90(), dp.RandomCrop(130, 9), dp.Pad(3, padding_mode="reflect")],
    ids=lambda transform: type(transform).__name__,
)
def test_large_resize_gives_the_same_pixels_in_any_read_order(transform):
    images = make_random_array((8, 150, 170, 3))
    resized = dp.DataSet(images, transforms=[dp.Resize((140, 140))])[:]
    actual, expected = (
        dp.DataSet(source, transforms=[dp.Resize((140, 140)), transform], seed=SEED).next_batch(8)
        for source in (images, resized)
    )
    assert_arrays_equal(actual, expected)


def test_devices_agree_for_a_large_resize_and_a_warp(cupy):
    transforms = [dp.RandomResizedCrop(130), dp.RandomPerspective(p=1, fill=0.5)]
    data = dp.DataSet(make_random_array((2, 150, 170, 3)), transforms=transforms, seed=SEED)
    assert_arrays_equal(data.with_options(device="cuda").next_batch(2), data.next_batch(2))


@pytest.mark.parametrize(
    ("make_transform", "message"),
    [
        (lambda: dp.Resize(None), "both None"),
        (lambda: dp.Resize(8, max_size=8), "one smaller integer"),
        (lambda: dp.Resize((8, 8), max_size=20), "one smaller integer"),
        (lambda: dp.Resize(8, antialias="warn"), "antialias must be True or False"),
        (lambda: dp.RandomRotation(10, expand=True), r"requires degrees=\(d, d\)"),
        (lambda: dp.RandomRotation(10, center=3), "center takes 2 values"),
        (lambda: dp.RandomPerspective(1.5), "distortion_scale"),
        (lambda: dp.ElasticTransform(sigma=(0, 1)), "both positive or both 0"),
        (lambda: dp.ElasticTransform(sigma=6), "sides of at least 25"),
        (lambda: dp.RandomRotate90(), "square images"),
        (lambda: dp.Pad(24, padding_mode="symmetric"), r"at least \(24, 24\)"),
        (lambda: dp.RandomCrop(46, padding_mode="reflect", pad_if_needed=True), r"\(24, 24\)"),
    ],
)
def test_invalid_argument_raises_when_the_recipe_is_set(make_transform, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dp.DataSet(IMAGES, transforms=[make_transform()])
