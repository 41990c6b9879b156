"""Hypothesis strategies that generate valid recipes."""

import numpy as np
from hypothesis import strategies as st

import datapipe as dp
from tests.transforms import reference

COMBINED_RECIPE = [
    dp.RandomResizedCrop((19, 22)),
    dp.RandomAffine(30, (0.1, 0.1), (0.7, 1.3), 10),
    dp.RandomCrop(20, 3, padding_mode="reflect"),
    dp.RandomFlip(),
    dp.ColorJitter(0.4, 0.4, 0.4),
    dp.Normalize([0.4, 0.5, 0.6], 0.3),
    dp.Cutout(5),
    dp.MixUp(),
    dp.LabelSmoothing(),
]


@st.composite
def generate_recipes(draw, is_exact=False):
    """Return an image shape and a recipe for it. With `is_exact`, no pixel value is computed."""
    side_lengths = st.sampled_from([1, 2, 3, 5, 8, 16, 17, 21, 33])
    shape = draw(side_lengths), draw(side_lengths), draw(st.sampled_from([1, 2, 3, 3, 4, 6]))
    image, transforms = np.zeros((1, *shape)), []
    for _ in range(draw(st.integers(1, 3))):
        transforms.append(draw(_create_transform_strategy(*image.shape[1:], is_exact)))
        image, _ = reference.transform_batch(transforms[-1:], image, None, 0, 0, [0])
    if not is_exact:
        final_transforms = [
            dp.Normalize(np.arange(shape[2]) / 5, 0.5),
            dp.MixUp(0.4),
            dp.CutMix(),
            dp.LabelSmoothing(),
        ]
        transforms += draw(st.lists(st.sampled_from(final_transforms), max_size=2, unique=True))
    return shape, transforms


def _create_transform_strategy(height, width, channel_count, is_exact):
    crop_sizes = st.tuples(st.integers(1, height), st.integers(1, width))
    sizes = st.tuples(st.integers(1, 40), st.integers(1, 40))
    fill = st.sampled_from([0, 0.5, list(np.arange(channel_count) / 8)])
    paddings = st.tuples(*[st.integers(0, min(side - 1, 5)) for side in (width, height)] * 2)
    modes = st.sampled_from(["constant", "reflect", "edge"])
    strategies = [
        st.builds(dp.RandomCrop, crop_sizes, paddings, fill, modes),
        st.builds(dp.Pad, st.integers(0, 19), fill, st.sampled_from(["constant", "edge"])),
        st.builds(dp.CenterCrop, crop_sizes),
        st.builds(dp.RandomFlip, st.just(0.5), st.sampled_from(["horizontal", "vertical"])),
        st.builds(dp.Cutout, crop_sizes, fill, st.sampled_from([0.5, 1])),
    ]
    if not is_exact:
        amounts = st.sampled_from([0, 0.6])
        color_amounts = amounts if channel_count in (1, 3) else st.none()
        scales = st.sampled_from([None, (0.3, 2)])
        strategies += [
            st.builds(dp.Resize, sizes),
            st.builds(dp.RandomResizedCrop, sizes),
            st.builds(
                dp.RandomAffine,
                st.just(180),
                st.just((0.2, 0.3)),
                scales,
                st.just((-20, 10, -5, 30)),
                fill=fill,
            ),
            st.builds(dp.ColorJitter, amounts, color_amounts, color_amounts),
            st.just(dp.Map(lambda x: 1 - x * x * np.linspace(0.5, 1, channel_count))),
        ]
    return st.one_of(strategies)
