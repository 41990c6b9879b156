"""Transforms that users write, with nothing but `datapipe.transforms`."""

import numpy as np
import pytest

import datapipe as dp
from datapipe.transforms import (
    F32,
    F64,
    I32,
    AccessPattern,
    FieldKind,
    LazyImage,
    Stage,
    Transform,
    exp,
    log,
    where,
)
from tests.helpers import assert_arrays_equal, make_random_array, run_python, to_numpy

IMAGES = make_random_array((6, 9, 20, 3))
PIXELS = IMAGES * np.float32(1 / 255)


class Custom(Transform):
    def __init__(self, access_pattern, emit_image, **attributes):
        self.stage = Stage(access_pattern, {FieldKind.IMAGE: emit_image}, **attributes)

    def build_stages(self, spec):
        return [self.stage]


def compute_images(transforms, **options):
    data = dp.DataSet(IMAGES, transforms=transforms, seed=0, **options)
    return to_numpy(data.next_batch(len(IMAGES), shuffle=False))


def transpose_image(context, image):
    return LazyImage(image.width, image.height, lambda y, x: image.read_pixel(x, y))


def add_right_neighbor(context, image):
    def read_pixel(y, x):
        return [
            a + b for a, b in zip(image.read_pixel(y, x), image.read_pixel(y, x + 1), strict=True)
        ]

    return LazyImage(image.height, image.width - 1, read_pixel)


def subtract_bright_fraction(context, image):
    count = context.sum_pixels(lambda y, x: (image.read_pixel(y, x)[0] > 0.5).cast(I32))
    fraction = (count.cast(F64) / (image.height * image.width)).cast(context.compute_dtype)
    return image.map_pixels(lambda pixel: [value - fraction for value in pixel])


def test_coordinate_stage_changes_the_size(device):
    transform = Custom(AccessPattern.COORDINATE, transpose_image, output_size=(20, 9))
    assert_arrays_equal(compute_images([transform], device=device), PIXELS.transpose(0, 2, 1, 3))


@pytest.mark.parametrize("access_pattern", list(AccessPattern)[1:])
def test_access_pattern_does_not_change_the_result(device, access_pattern):
    resized = compute_images([dp.Resize((7, 11))])
    transforms = [
        dp.Resize((7, 11)),
        Custom(access_pattern, add_right_neighbor, output_size=(7, 10)),
    ]
    assert_arrays_equal(
        compute_images(transforms, device=device), resized[:, :, :-1] + resized[:, :, 1:]
    )


def test_reduction_stage_sums_its_input(device):
    fractions = (PIXELS[..., :1] > 0.5).mean(axis=(1, 2), keepdims=True).astype(np.float32)
    transform = Custom(AccessPattern.REDUCTION, subtract_bright_fraction)
    assert_arrays_equal(compute_images([transform], device=device), PIXELS - fractions)


def test_image_and_label_receive_the_same_parameters(device):
    class RandomScale(Transform):
        is_random = produces_soft_labels = True

        def build_stages(self, spec):
            emitters = {
                FieldKind.IMAGE: lambda _, image, s: image.map_pixels(lambda p: [v * s for v in p]),
                FieldKind.CLASS_LABEL: lambda _, read, s: lambda *index: read(*index) * s,
            }
            return [Stage(AccessPattern.POINTWISE, emitters, sample_scale)]

    def sample_scale(rng, context):
        return [rng.sample_unit_interval().cast(F32)]

    data = dp.DataSet(IMAGES, np.arange(6), transforms=[RandomScale()], device=device, seed=0)
    images, labels = map(to_numpy, data.next_batch(6, shuffle=False))
    scales = labels.diagonal()
    assert len(set(scales)) == 6
    assert_arrays_equal(images, PIXELS * scales[:, None, None, None])


@pytest.mark.parametrize(
    ("emit_image", "message"),
    [
        (transpose_image, r"output_size=\(9, 20\), got \(20, 9\)"),
        (lambda _, image: image.map_pixels(lambda pixel: pixel * 2), "3 values, got 6"),
        (
            lambda context, image: context.load_parameters(2),
            "loads 2 runtime_parameters, but has 1",
        ),
        (lambda context, image: context.load_channel_parameters(), "loads 3 runtime_parameters"),
    ],
)
def test_emitter_that_would_overrun_a_buffer_raises(device, emit_image, message):
    transform = Custom(AccessPattern.COORDINATE, emit_image, runtime_parameters=[1])
    with pytest.raises(ValueError, match=message):
        compute_images([transform], device=device)


def move_pixels(map_x):
    return lambda _, image: LazyImage(9, 20, lambda y, x: image.read_pixel(y, map_x(x)))


@pytest.mark.parametrize(
    ("emit_image", "message"),
    [
        (lambda _, image: None, "expected a LazyImage"),
        (move_pixels(lambda x: x * 0.5), "expected int32, got 0.5"),
        (move_pixels(lambda x: x / 2), "/ is not defined for int32"),
        (move_pixels(lambda x: x.cast(F32)), "expected int32, got float32"),
        (move_pixels(lambda x: where(x < 2, 0, 1)), "kernel value in one branch"),
        (lambda _, image: image.map_pixels(lambda p: [log(v) for v in p]), "got float32"),
        (lambda _, image: image.map_pixels(lambda p: [v.cast(F64) for v in p]), "got float64"),
        (lambda c, image: c.sum_pixels(lambda y, x: image.read_pixel(y, x)[0]), "got float32"),
        (lambda c, image: image.map_pixels(lambda _: c.sum_pixels(max)), "not per pixel"),
        (lambda context, image: context.get_paired_input(), "requires mixes_samples"),
    ],
)
def test_mistake_in_an_emitter_raises_and_names_the_transform(emit_image, message):
    with pytest.raises((TypeError, ValueError), match=f"(?s){message}.*a stage of Custom"):
        compute_images([Custom(AccessPattern.COORDINATE, emit_image), dp.RandomFlip()])


@pytest.mark.parametrize(
    "map_x",
    [lambda x: (x - 3) % 20, lambda x: 7 + (x - 9) // 4, lambda x: x // (x - x), lambda x: 4],
)
def test_integer_coordinates_follow_numpy(device, map_x):
    with np.errstate(divide="ignore"):
        columns = np.broadcast_to(map_x(np.arange(20)), 20)
    transform = Custom(AccessPattern.COORDINATE, move_pixels(map_x))
    assert_arrays_equal(compute_images([transform], device=device), PIXELS[:, :, columns])


def test_math_functions_work_on_scalars_and_vectors_in_one_kernel(device):
    def square_pixels(context, image):
        return image.map_pixels(lambda p: [exp(2 * log(v.cast(F64))).cast(F32) for v in p])

    crop, square = dp.RandomResizedCrop(16), Custom(AccessPattern.POINTWISE, square_pixels)
    actual = compute_images([crop, square], device=device)
    np.testing.assert_allclose(actual, compute_images([crop]) ** 2, atol=1e-6)


def test_stages_of_one_transform_sample_independently(device):
    class AddTwice(Transform):
        def build_stages(self, spec):
            def sample_offset(rng, context, sign):
                return [rng.sample_unit_interval().cast(F32) * sign]

            emitters = {
                FieldKind.IMAGE: lambda _, image, offset: image.map_pixels(
                    lambda p: [offset + v for v in p]
                )
            }
            return [Stage(AccessPattern.POINTWISE, emitters, sample_offset, (s,)) for s in (1, -1)]

    offsets = (compute_images([AddTwice()], device=device) - PIXELS)[:, 0, 0, 0]
    assert abs(offsets).min() > 1e-3


def test_random_transform_that_changes_the_size_requires_a_replacement():
    transform = Custom(AccessPattern.COORDINATE, transpose_image, output_size=(20, 9))
    transform.is_random = True
    with pytest.raises(ValueError, match="must define get_evaluation_transforms"):
        dp.DataSet(IMAGES, transforms=[transform])


OFFSET = 0.0


def add_offset(context, image):
    return image.map_pixels(lambda pixel: [value + OFFSET for value in pixel])


def test_changed_global_of_an_emitter_compiles_a_new_kernel(device, monkeypatch):
    for offset in 1.0, 2.0:
        monkeypatch.setitem(globals(), "OFFSET", offset)
        actual = compute_images([Custom(AccessPattern.POINTWISE, add_offset)], device=device)
        assert_arrays_equal(actual, PIXELS + np.float32(offset))


def test_edited_emitter_is_not_loaded_from_the_disk_cache():
    script = """
        import numpy as np, datapipe as dp
        from datapipe.transforms import exp, log, where, AccessPattern, FieldKind, Stage, Transform

        def compute_offset():
            return {}

        def add_offset(context, image):
            return image.map_pixels(lambda pixel: [value + compute_offset() for value in pixel])

        class AddOffset(Transform):
            def build_stages(self, spec):
                return [Stage(AccessPattern.POINTWISE, {{FieldKind.IMAGE: add_offset}})]

        print(dp.DataSet(np.zeros((1, 1, 1)), transforms=[AddOffset()]).next_batch(1).item())
    """
    assert [run_python(script.format(offset)) for offset in (1, 2, 1)] == ["1.0", "2.0", "1.0"]
