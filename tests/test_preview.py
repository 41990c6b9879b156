"""The pixels and captions of the contact sheets that `DataSet.preview` renders."""

import numpy as np
import pytest
from PIL import ImageDraw

import datapipe as dp
from datapipe import preview
from datapipe.preview import GAP
from tests.helpers import assert_arrays_equal, import_optional_module, make_random_array

IMAGES = make_random_array((6, 8, 12, 3))
CLASS_NAMES = ["ant", "bee", "cat", "dog", "eel", "fox"]
RANDOM_RECIPE = [dp.RandomCrop((8, 12), 2), dp.RandomFlip()]
NORMALIZE = dp.Normalize([0.2, 0.4, 0.6], [0.3, 0.2, 0.1])


def extract_tiles(data, height=8, width=12, scale_factor=8):
    """Render a sheet of one row, and return its tiles at the size of the images."""
    sheet, tile_stride = np.asarray(data.preview(columns=len(data))), width * scale_factor + GAP
    rows = sheet[GAP : GAP + height * scale_factor]
    scaled_tiles = np.stack(
        [rows[:, GAP + n * tile_stride :][:, : width * scale_factor] for n in range(len(data))]
    )
    tiles = scaled_tiles[:, ::scale_factor, ::scale_factor]
    assert_arrays_equal(scaled_tiles, tiles.repeat(scale_factor, 1).repeat(scale_factor, 2))
    return tiles


def compute_expected_tiles(images=IMAGES, transforms=()):
    return dp.DataSet(images, transforms=transforms, dtype="uint8", seed=3).next_batch(len(images))


@pytest.fixture
def drawn_texts(monkeypatch):
    """Return a list that records each text that Pillow draws."""
    texts, draw_text = [], ImageDraw.ImageDraw.text

    def record_text(self, position, text, *arguments, **options):
        texts.append(text)
        draw_text(self, position, text, *arguments, **options)

    monkeypatch.setattr(ImageDraw.ImageDraw, "text", record_text)
    return texts


@pytest.mark.parametrize("reshape", [False, True])
@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16", "uint8"])
def test_preview_shows_the_first_batch_without_normalization(dtype, layout, reshape):
    transforms = RANDOM_RECIPE + [NORMALIZE] * (dtype != "uint8")
    data = dp.DataSet(
        IMAGES, transforms=transforms, dtype=dtype, layout=layout, reshape=reshape, seed=3
    )
    error = abs(
        extract_tiles(data).astype(int) - compute_expected_tiles(transforms=RANDOM_RECIPE)
    ).max()
    assert error <= (dtype == "bfloat16")


@pytest.mark.parametrize("has_apply", [False, True])
@pytest.mark.parametrize("framework", [None, "torch", "jax"])
def test_preview_includes_apply_for_every_framework(framework, has_apply):
    framework and import_optional_module(framework)
    transforms = RANDOM_RECIPE + [dp.Apply(lambda x, y: (1 - x, y))] * has_apply
    data = dp.DataSet(
        IMAGES, CLASS_NAMES, transforms=transforms, layout="NCHW", framework=framework, seed=3
    )
    expected = compute_expected_tiles(transforms=RANDOM_RECIPE)
    assert_arrays_equal(extract_tiles(data), 255 - expected if has_apply else expected)


@pytest.mark.parametrize("has_apply", [False, True])
def test_cuda_preview_matches_cpu_batches(cupy, has_apply):
    def check_is_cupy_array(batch):
        assert isinstance(batch, cupy.ndarray)
        return batch

    data = dp.DataSet(
        IMAGES,
        transforms=RANDOM_RECIPE + [dp.Apply(check_is_cupy_array)] * has_apply,
        device="cuda",
        seed=3,
    )
    assert_arrays_equal(extract_tiles(data), compute_expected_tiles(transforms=RANDOM_RECIPE))


def test_apply_with_unsupported_result_is_omitted_with_a_note(drawn_texts):
    data = dp.DataSet(IMAGES, transforms=[dp.Apply(lambda x: {"x": x.fill(0)})], seed=3)
    assert_arrays_equal(extract_tiles(data), compute_expected_tiles())
    assert "before Apply" in drawn_texts[0]


@pytest.mark.parametrize("transform", [dp.Cutout(4), dp.RandomCrop((8, 12), 3)])
def test_fill_after_normalize_is_shown_as_the_mean_color(transform):
    white_images = np.full_like(IMAGES, 255)
    tiles = extract_tiles(dp.DataSet(white_images, transforms=[NORMALIZE, transform], seed=3))
    assert np.unique(tiles.reshape(-1, 3), axis=0).tolist() == [[51, 102, 153], [255, 255, 255]]


def test_two_normalizations_are_inverted_and_out_of_range_fill_is_clipped():
    transforms = [NORMALIZE, dp.Normalize(3, 2), dp.Pad((2, 0), fill=99)]
    tiles = extract_tiles(dp.DataSet(IMAGES, transforms=transforms, seed=3), 8, 16, 6)
    assert_arrays_equal(tiles[:, :, 2:-2], compute_expected_tiles())
    assert (tiles[:, :, :2] == 255).all()


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
@pytest.mark.parametrize("channel_shape", [(), (1,), (2,), (4,), (7,)])
def test_any_channel_count_is_shown_as_rgb(channel_shape, layout):
    images = make_random_array((6, 8, 12, *channel_shape))
    normalize = dp.Normalize(np.arange(*channel_shape or [1]) / 9, 0.5)
    expected = np.zeros_like(IMAGES)
    expected[..., : 2 if channel_shape == (2,) else 3] = compute_expected_tiles(images).reshape(
        6, 8, 12, -1
    )[..., :3]
    assert_arrays_equal(
        extract_tiles(dp.DataSet(images, layout=layout, transforms=[normalize], seed=3)), expected
    )


@pytest.mark.parametrize(
    "images", [IMAGES / 255, IMAGES * 1.0, IMAGES.astype("i2") * 4 - 500, IMAGES.astype("u2") * 257]
)
def test_stored_value_range_is_rescaled_to_uint8(images):
    assert_arrays_equal(extract_tiles(dp.DataSet(images, seed=3)), compute_expected_tiles())


def test_non_finite_values_are_magenta(drawn_texts):
    tiles = extract_tiles(dp.DataSet(np.array([[[np.nan, np.inf, 1, 0]]])), 1, 4, 24)
    assert tiles.tolist() == [[[[255, 0, 255], [255, 0, 255], [255, 255, 255], [0, 0, 0]]]]
    assert drawn_texts == ["magenta is NaN or infinite"]


@pytest.mark.parametrize("transforms", [[], [dp.Apply(lambda x: x)]])
def test_large_images_are_downscaled_without_aliasing(transforms):
    stripes = np.broadcast_to(np.uint8([0, 255] * 1024), (2, 512, 2048))
    sheet = dp.DataSet(stripes, transforms=transforms).preview()
    assert sheet.size == (2 * 256 + 3 * GAP, 64 + 2 * GAP)
    assert abs(np.asarray(sheet)[GAP:-GAP, GAP + 1 : GAP + 255] - 127.5).max() < 1


def test_sheet_size_follows_count_and_columns():
    assert dp.DataSet(IMAGES, CLASS_NAMES).preview(5, columns=2).size == (
        2 * (96 + GAP) + GAP,
        3 * (64 + preview.LINE_HEIGHT + GAP) + GAP,
    )


def test_preview_does_not_change_state_or_stopwatch():
    data, baseline = (
        dp.DataSet(IMAGES, CLASS_NAMES, transforms=RANDOM_RECIPE, seed=3) for _ in range(2)
    )
    data.next_batch(2), baseline.next_batch(2)
    assert data.preview() == data.preview()
    assert (data.state_dict(), data.stopwatch.laps) == (baseline.state_dict(), [])
    assert_arrays_equal(data.next_batch(4)[0], baseline.next_batch(4)[0])


@pytest.mark.parametrize("options", [{}, {"one_hot": True}, {"weights": [0, 1, 0, 1, 0, 1]}])
def test_captions_match_their_images(drawn_texts, options):
    data = dp.DataSet(IMAGES, CLASS_NAMES, seed=3, **options).subset([5, 1, 2, 3])
    tiles = extract_tiles(data)
    assert_arrays_equal(tiles, IMAGES[[CLASS_NAMES.index(name) for name in drawn_texts]])


@pytest.mark.parametrize("smoothing", [0, 0.3])
def test_captions_of_mixed_labels_show_their_weights(drawn_texts, smoothing):
    transforms = [dp.MixUp(50), dp.LabelSmoothing(smoothing)]
    data = dp.DataSet(IMAGES, CLASS_NAMES, transforms=transforms, seed=3)
    data.preview()
    soft_labels = data.next_batch(6)[1]
    assert drawn_texts == [
        f"{CLASS_NAMES[n]} {row[n]:.0%}" for row in soft_labels for n in np.argsort(-row)[:2]
    ]


@pytest.mark.parametrize(
    ("label", "options", "expected"),
    [
        (1234567, {}, ["1234567"]),
        (-1, {"class_names": ["a"]}, ["-1"]),
        (0, {"class_names": ["a"], "one_hot": True}, ["a"]),
        (0.25, {}, ["0.25"]),
        ([0.5, 2.0], {}, ["0.5 2"]),
        ([1, 0, 1], {"class_names": ["a", "b", "c"]}, ["a", "c"]),
        (np.ones((8, 12)), {}, []),
        ("a\nb\x1b", {}, ["a\\nb\\x1b"]),
        ("\U00020000", {}, ["\\U00020000"]),
    ],
)
def test_caption_formats_each_label_type(drawn_texts, label, options, expected):
    dp.DataSet(IMAGES[:1], [label], **options).preview()
    assert drawn_texts == expected


def test_long_class_name_is_truncated_to_the_tile_width(drawn_texts):
    sheet = np.asarray(dp.DataSet(IMAGES[:1], ["W" * 5000]).preview())
    assert drawn_texts[0].endswith("W...")
    assert (sheet[:, : GAP - 1] == sheet[0, 0]).all()
    assert (sheet[GAP + 64 :] != sheet[0, 0]).any()


def test_invalid_samples_and_arguments_raise():
    with pytest.raises(ValueError, match=r"images of shape.*\(784,\)"):
        dp.DataSet(make_random_array((2, 784))).preview()
    for arguments in {"count": 0}, {"count": 10**6}, {"columns": 0}, {"count": 2.5}:
        with pytest.raises((TypeError, ValueError), match=next(iter(arguments))):
            dp.DataSet(IMAGES).preview(**arguments)
