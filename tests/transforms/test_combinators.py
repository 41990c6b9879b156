"""`RandomApply`, `RandomChoice` and `RandomOrder`. Each sample must equal one possible outcome."""

import itertools

import numpy as np
import pytest

import datapipe as dp
from tests.helpers import assert_arrays_equal, assert_uniform, make_random_array, to_numpy

IMAGE = make_random_array((9, 12, 3))
BLUR, FLIP, INVERT = dp.GaussianBlur(5, 1.5), dp.RandomFlip(1), dp.RandomInvert(1)
CONTRAST = dp.ColorJitter(contrast=(0.5, 0.5))


def compute_samples(transforms, count=1, images=None, **options):
    images = np.stack([IMAGE] * count) if images is None else images
    data = dp.DataSet(images, transforms=transforms, seed=0, **options)
    return to_numpy(data.next_batch(len(images), shuffle=False))


def count_outcomes(transforms, recipes, count, **options):
    samples = compute_samples(transforms, count, **options)
    is_equal = np.array([(samples == compute_samples(r)).all(axis=(1, 2, 3)) for r in recipes])
    assert (is_equal.sum(axis=0) == 1).all()
    return is_equal.sum(axis=1)


def assert_frequencies(counts, probabilities):
    expected = counts.sum() * np.array(probabilities)
    assert (abs(counts - expected) <= 4.5 * np.sqrt(expected)).all()


@pytest.mark.parametrize(
    "children",
    [[INVERT], [FLIP, CONTRAST], [BLUR, CONTRAST, BLUR], [dp.Pad(2, 0.5), dp.Resize((9, 12))]],
)
def test_random_apply_runs_all_of_its_transforms_or_none(children, device):
    before, after = [dp.Resize((9, 12)), dp.RandomEqualize(1)], [dp.Resize(7)]
    recipes = [[*before, *children, *after], before + after]
    transforms = [*before, dp.RandomApply(children, 0.7), *after]
    counts = count_outcomes(transforms, recipes, 1000 if device == "cpu" else 16, device=device)
    assert counts.all()
    assert_frequencies(counts, [0.7, 0.3])


def test_random_choice_follows_its_weights_and_may_change_the_shape(device):
    recipes = [[dp.CenterCrop(4), dp.Grayscale()], [dp.Grayscale(), BLUR, dp.Resize((4, 4))]]
    recipes += [[FLIP, *recipes[0]], [INVERT, *recipes[0]]]
    choice = dp.RandomChoice(recipes, [1, 5, 0, 2])
    counts = count_outcomes([choice], recipes, 2000 if device == "cpu" else 16, device=device)
    assert_frequencies(counts, [1 / 8, 5 / 8, 0, 2 / 8])


def test_random_order_draws_every_permutation_equally():
    steps = [dp.Map(lambda x: x * x), dp.Map(lambda x: x / 3), INVERT]
    recipes = list(itertools.permutations(steps))
    assert_uniform(count_outcomes([dp.RandomOrder(steps)], recipes, 3000))


def test_nested_combinators_draw_independently(device):
    transforms = [dp.RandomApply([dp.RandomApply([INVERT]), dp.RandomChoice([[], FLIP])], 0.8)]
    recipes = [[], [INVERT], [FLIP], [INVERT, FLIP]]
    counts = count_outcomes(transforms, recipes, 2000 if device == "cpu" else 16, device=device)
    assert_frequencies(counts, [0.4, 0.2, 0.2, 0.2])


def test_later_transforms_keep_their_parameters():
    expected = compute_samples([dp.Pad(0), dp.RandomCrop(5)], 8)
    assert_arrays_equal(
        compute_samples([dp.RandomApply([FLIP, FLIP]), dp.RandomCrop(5)], 8), expected
    )


def test_choice_of_mixing_gives_labels_that_match_the_pixels(device):
    images = np.broadcast_to(np.arange(12, dtype=np.float32)[:, None, None], (12, 16, 16))
    values = {"image": images, "label": np.arange(12), "target": np.arange(12.0)}
    transforms = [dp.RandomChoice([dp.MixUp(), dp.CutMix()])]
    batch = dp.DataSet(values, transforms=transforms, seed=1, device=device).next_batch(12)
    x, y, target = map(to_numpy, batch.values())
    np.testing.assert_allclose(x.mean(axis=(1, 2)), y @ np.arange(12), atol=1e-5)
    np.testing.assert_allclose(target, y @ np.arange(12), atol=1e-5)
    assert set((x % 1 == 0).all(axis=(1, 2))) == {False, True}


def test_branches_take_images_of_different_sizes(device):
    images = [make_random_array((5 + n, 20 - n, 3), seed=n) for n in range(8)]
    transforms = [
        dp.RandomApply([CONTRAST, BLUR]),
        dp.RandomChoice([dp.RandomResizedCrop(6), [dp.Resize(7), dp.RandomCrop(6)]]),
    ]
    actual = compute_samples(transforms, images=images, device=device)
    for index in 0, 3, 7:
        expected = compute_samples(transforms, images=np.stack([images[index]] * 8))
        assert_arrays_equal(actual[index], expected[index])
    with pytest.raises(dp.DataError, match=r"RandomCrop gets size \(5, 20\)"):
        dp.DataSet(images, transforms=[dp.RandomChoice([dp.RandomCrop(6), dp.CenterCrop(6)])])


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        (dp.RandomApply([dp.Grayscale(3)]), []),
        (dp.RandomApply([dp.RandomCrop(4), FLIP], 1), [dp.CenterCrop(4)]),
        (dp.RandomChoice([BLUR, INVERT]), []),
        (dp.RandomChoice([dp.Resize((4, 4)), dp.RandomCrop(4)], [1, 2]), [dp.CenterCrop(4)]),
        (dp.RandomChoice([[t, dp.Normalize(1, 2)] for t in (FLIP, INVERT)]), [dp.Normalize(1, 2)]),
        (dp.RandomOrder([FLIP, dp.Normalize(1, 2)]), [dp.Normalize(1, 2)]),
    ],
)
def test_evaluation_keeps_the_shape_and_the_scale(transform, expected):
    options = dp.DataSet(IMAGE[None], transforms=[transform]).for_evaluation()._options
    assert repr(list(options.transforms)) == repr(expected)


@pytest.mark.parametrize(
    ("create_transforms", "message"),
    [
        (lambda: [dp.RandomApply(FLIP)], "must be a list"),
        (lambda: [dp.RandomApply([dp.Apply(abs)])], "other than Apply"),
        (lambda: [dp.RandomApply([FLIP], 2)], "p must be finite and from 0 to 1"),
        (
            lambda: [dp.RandomApply([dp.CenterCrop(4)])],
            r"one shape, got \(4, 4, 3\) and \(9, 12, 3\)",
        ),
        (lambda: [dp.RandomApply([dp.MultiView([[]])])], "in the recipe itself"),
        (lambda: [dp.RandomChoice([])], "positive weight"),
        (lambda: [dp.RandomChoice([FLIP, BLUR], [1])], "p takes 2 values"),
        (lambda: [dp.RandomChoice([dp.MixUp(), dp.CutMix()]), dp.Cutout(2)], "would occlude"),
        (lambda: [dp.RandomOrder([dp.Normalize(0, 1), INVERT])], "requires pixels from 0 to 1"),
        (lambda: [dp.RandomOrder([dp.Pad(1), dp.Pad(1, 1)])], "keep the shape"),
        (lambda: [dp.RandomOrder([dp.MixUp(), FLIP])], "must not mix"),
        (lambda: [dp.RandomOrder([FLIP] * 7)], "may have 6 elements, got 7"),
    ],
)
def test_invalid_combinator_raises(create_transforms, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dp.DataSet(IMAGE[None], [0], transforms=create_transforms())
