"""Augmented epochs, against batched NumPy and torch code and against torchvision."""

import numpy as np
import torch
from torch.nn import functional

import datapipe as dp
from benchmarks import cifar
from benchmarks.baselines import (
    make_cifar_baselines,
    make_per_batch_baselines,
    make_per_sample_baselines,
)
from benchmarks.epoch import bind_epochs, compare_interfaces, compare_with_bandwidth_bound
from benchmarks.harness import ComparisonTable, measure_interleaved

RNG = np.random.default_rng(0)
MEAN, STD = cifar.MEAN.tolist(), cifar.STD.tolist()


def make_random_samples(sample_count, image_size, channel_count=3):
    shape = sample_count, image_size, image_size, channel_count
    return RNG.integers(0, 256, shape, np.uint8), RNG.integers(0, 10, sample_count)


def make_cifar_workload():
    """Return a data set with the CIFAR recipe, and its baselines."""
    samples = make_random_samples(cifar.SAMPLE_COUNT, cifar.IMAGE_SIZE)
    dataset = dp.DataSet(*samples, transforms=cifar.make_recipe(), layout="NCHW")
    return dataset, make_cifar_baselines(*samples)


def apply_to_images(transform):
    """Return a function of `(x, y)` that transforms `x` only."""
    return lambda x, y: (transform(x), y)


def apply_random_affine(x):
    """Rotate, translate and scale each sample with independent parameters."""
    angle, x_shift, y_shift, zoom = torch.rand(4, len(x)) * 2 - 1
    cos, sin = (function(angle * 0.26) / (1 + 0.1 * zoom) for function in (torch.cos, torch.sin))
    theta = torch.stack([cos, sin, 0.2 * x_shift, -sin, cos, 0.2 * y_shift], 1).view(-1, 2, 3)
    grid = functional.affine_grid(theta, x.shape, align_corners=False)
    return functional.grid_sample(x, grid, align_corners=False)


def compare_recipe(table, name, samples, transforms, baselines, batch_size, trial_count=5):
    dataset = dp.DataSet(*samples, transforms=transforms, layout="NCHW")
    implementations = bind_epochs({"datapipe": dataset.batches, **baselines}, batch_size)
    table.compare_timings(name, measure_interleaved(implementations, trial_count), target=2)


def compare_cifar_recipe() -> None:
    table = ComparisonTable("The CIFAR recipe", "CIFAR recipe, against hand-written code")
    dataset, baselines = make_cifar_workload()
    for batch_size in 128, 512:
        name = "50,000 x 32x32x3: crop, flip, normalize"
        compare_interfaces(table, name, dataset, baselines, batch_size, target=4)
    table.print_rows()
    compare_with_bandwidth_bound("CIFAR recipe", dataset)


def compare_resampling_recipes() -> None:
    from torchvision.transforms import v2

    table = ComparisonTable("Resampling recipes")
    samples = make_random_samples(1024, 256)
    transforms = [dp.RandomResizedCrop(224), dp.RandomFlip(), dp.Normalize(MEAN, STD)]
    baselines = make_per_sample_baselines(
        *samples,
        v2.Compose([v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()]),
        v2.Normalize(MEAN, STD, inplace=True),
    )
    name = "1,024 x 256x256x3: resized crop, flip, normalize"
    compare_recipe(table, name, samples, transforms, baselines, batch_size=32)

    samples = make_random_samples(60_000, 28, 1)
    transforms = [dp.RandomAffine(15, (0.1, 0.1), (0.9, 1.1))]
    baselines = make_per_batch_baselines(*samples, apply_to_images(apply_random_affine))
    compare_recipe(table, "60,000 x 28x28: affine", samples, transforms, baselines, batch_size=128)
    table.print_rows()


def generate_transform_cases(samples, size):
    """Yield each transform, its torchvision baselines and its trial count, for images of `size`."""
    from torchvision.transforms import v2

    for transform, baseline in [
        (dp.RandomCrop(size, 4), v2.RandomCrop(size, 4)),
        (
            dp.RandomCrop(size, 4, padding_mode="reflect"),
            v2.RandomCrop(size, 4, padding_mode="reflect"),
        ),
        (dp.RandomFlip(), v2.RandomHorizontalFlip()),
        (dp.RandomResizedCrop(size), v2.RandomResizedCrop(size)),
        (
            dp.RandomAffine(15, scale=(0.9, 1.1)),
            v2.RandomAffine(15, None, (0.9, 1.1), None, v2.InterpolationMode.BILINEAR),
        ),
        (dp.ColorJitter(0.4, 0.4, 0.4), v2.ColorJitter(0.4, 0.4, 0.4)),
        (dp.Cutout(size // 4), v2.RandomErasing(1, (1 / 16, 1 / 16), (1, 1))),
    ]:
        yield transform, make_per_sample_baselines(*samples, baseline), 2

    reduced_size, enlarged_size = size * 3 // 4, size * 5 // 4
    normalize = v2.Normalize([0.5], [0.25], inplace=True)
    for transform, baseline, accepts_uint8 in [
        (dp.CenterCrop(reduced_size), apply_to_images(v2.CenterCrop(reduced_size)), True),
        (dp.Pad(4), apply_to_images(v2.Pad(4)), True),
        (dp.Resize(reduced_size), apply_to_images(v2.Resize(reduced_size)), True),
        (dp.Resize(enlarged_size), apply_to_images(v2.Resize(enlarged_size)), True),
        (dp.Normalize(0.5, 0.25), apply_to_images(normalize), False),
        (dp.Map(lambda x: 1 - x), apply_to_images(v2.functional.invert), True),
        (dp.MixUp(), v2.MixUp(num_classes=10), False),
        (dp.CutMix(), v2.CutMix(num_classes=10), False),
        (dp.LabelSmoothing(), lambda x, y: (x, functional.one_hot(y, 10) * 0.9 + 0.01), False),
    ]:
        yield transform, make_per_batch_baselines(*samples, baseline, accepts_uint8), 9


def compare_single_transforms() -> None:
    table = ComparisonTable("Single transforms", "single transforms, against torchvision")
    for sample_count, size, channel_count, batch_size in (10_000, 28, 1, 128), (384, 224, 3, 32):
        samples = make_random_samples(sample_count, size, channel_count)
        for transform, baselines, trial_count in generate_transform_cases(samples, size):
            argument = getattr(transform, "padding_mode", getattr(transform, "size", ""))
            name = f"{size}x{size}x{channel_count}: {type(transform).__name__} {argument}"
            compare_recipe(table, name, samples, [transform], baselines, batch_size, trial_count)
    table.print_rows()


def run_suite() -> None:
    compare_cifar_recipe()
    compare_resampling_recipes()
    compare_single_transforms()
