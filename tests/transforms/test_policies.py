"""Each sample of a policy must be an outcome that torchvision has, at torchvision's frequency."""

import collections
import itertools

import numpy as np
import pytest

import datapipe as dp
from tests.helpers import assert_arrays_equal, import_optional_module, make_random_array

torch = import_optional_module("torch")
v2 = import_optional_module("torchvision.transforms.v2")

IMAGE = make_random_array((37, 46, 3)) // 2 + np.uint8([20, 60, 110])
FILL = 77


def apply_operation(policy, image, name, level, sign):
    """Return torchvision's result for a uint8 tensor."""
    compute_magnitudes, is_signed = policy._AUGMENTATION_SPACE[name]
    magnitudes = compute_magnitudes(getattr(policy, "num_magnitude_bins", 10), *image.shape[1:])
    magnitude = 0.0 if magnitudes is None else float(magnitudes[level]) * (sign if is_signed else 1)
    arguments = name, magnitude, policy.interpolation, policy._fill
    return policy._apply_image_or_video_transform(image, *arguments)


def assert_same_distribution(policy, sequences, count, tolerance=1.1):
    """`sequences` has the probability of each tuple of (name, level, sign)."""
    probabilities = collections.Counter()
    for sequence, probability in sequences.items():
        image = torch.from_numpy(IMAGE).permute(2, 0, 1)
        for step in sequence:
            image = apply_operation(policy, image, *step)
        probabilities[image.permute(1, 2, 0).numpy().tobytes()] += probability
    outcomes = torch.tensor(np.array([np.frombuffer(key, np.uint8) for key in probabilities]))
    data = dp.DataSet(np.broadcast_to(IMAGE, (count, *IMAGE.shape)), transforms=policy, seed=0)
    samples = torch.from_numpy(255 * data.next_batch(count).reshape(count, -1))
    unique_samples, counts = samples.unique(dim=0, return_counts=True)
    errors, indices = (torch.cdist(unique_samples, outcomes.float(), 1) / IMAGE.size).min(dim=1)
    assert errors.max() < tolerance  # A mean, in levels: torchvision truncates, and ties differ.
    actual = np.bincount(indices, counts, len(outcomes))
    expected = count * np.array(list(probabilities.values()))
    assert ((actual - expected) ** 2 / expected).sum() < len(outcomes) + 5 * (
        2 * len(outcomes)
    ) ** 0.5


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear"])
def test_trivial_augment_has_torchvisions_distribution(interpolation):
    policy = v2.TrivialAugmentWide(5, v2.InterpolationMode(interpolation), FILL)
    steps = list(itertools.product(policy._AUGMENTATION_SPACE, range(5), [1, -1]))
    assert_same_distribution(policy, {(step,): 1 / len(steps) for step in steps}, 2000)


def test_rand_augment_has_torchvisions_distribution():
    policy = v2.RandAugment(1, 22, fill=FILL)
    steps = list(itertools.product(policy._AUGMENTATION_SPACE, [22], [1, -1]))
    assert_same_distribution(policy, {(step,): 1 / len(steps) for step in steps}, 1000)


def test_rand_augment_draws_its_steps_independently():
    samples = dp.DataSet(
        np.broadcast_to(IMAGE, (600, *IMAGE.shape)), transforms=dp.RandAugment(), seed=0
    )
    assert len(np.unique(samples.next_batch(600), axis=0)) > 250  # One step has 23 outcomes.


@pytest.mark.parametrize("name", ["imagenet", "cifar10", "svhn"])
def test_auto_augment_has_torchvisions_distribution(name):
    policy, sequences = v2.AutoAugment(v2.AutoAugmentPolicy(name), fill=FILL), collections.Counter()
    for subpolicy in policy._policies:
        options = [
            [((), 1 - p), *((((operation, level, sign),), p / 2) for sign in (1, -1))]
            for operation, p, level in subpolicy
        ]
        for (first, p), (second, q) in itertools.product(*options):
            sequences[first + second] += p * q / len(policy._policies)
    # After a first step, a level's difference can cross the threshold of a second one.
    assert_same_distribution(policy, +sequences, 2000, tolerance=3)


def test_policy_gives_the_same_bits_for_any_size_and_device(device):
    images = [make_random_array((7 + n, 30 - n, 3), seed=n) for n in range(20)]
    options = {"transforms": [dp.TrivialAugmentWide(), dp.CenterCrop(8)], "seed": 3}
    actual = dp.DataSet(images, device=device, **options).next_batch(20, shuffle=False)
    assert_arrays_equal(actual, dp.DataSet(images, **options).next_batch(20, shuffle=False))
    expected = dp.DataSet(np.stack([images[5]] * 20), **options).next_batch(20, shuffle=False)
    assert_arrays_equal(actual[5], expected[5])


def test_two_steps_give_the_cpus_bits_on_cuda(cupy):
    options = {"transforms": [dp.RandomResizedCrop(12), dp.RandAugment(magnitude=20)], "seed": 3}
    data = dp.DataSet(make_random_array((40, 15, 14, 3)), **options)
    assert_arrays_equal(data.with_options(device="cuda").next_batch(40), data.next_batch(40))


def test_evaluation_omits_a_policy():
    assert_arrays_equal(
        dp.DataSet(IMAGE[None], transforms=dp.AutoAugment(), dtype="uint8")[0], IMAGE
    )


@pytest.mark.parametrize(
    ("create_transforms", "message"),
    [
        (lambda: [dp.RandAugment(magnitude=31)], "magnitude must be at most 30"),
        (lambda: [dp.TrivialAugmentWide(1)], "num_magnitude_bins must be at least 2"),
        (lambda: [dp.AutoAugment("mnist")], "policy must be one of imagenet"),
        (lambda: [dp.Normalize(0, 1), dp.AutoAugment()], "before Normalize"),
    ],
)
def test_invalid_policy_raises(create_transforms, message):
    with pytest.raises(ValueError, match=message):
        dp.DataSet(IMAGE[None], transforms=create_transforms())
