"""Whole epochs in torch, on device-resident data. Each function returns all images and labels.

Computing an epoch at once and splitting it is torch's fastest form. The resampling baselines do
less work than datapipe: they do not antialias, and they adjust colors in one fixed order.
"""

import math

import torch
from torch.nn import functional

from benchmarks import cifar


def sample_uniform(low, high, images):
    """Return a value for each image, which broadcasts against NCHW images."""
    return low + (high - low) * torch.rand(len(images), 1, 1, 1, device=images.device)


def normalize(images):
    channels = [(images[:, c] - float(cifar.MEAN[c])) / float(cifar.STD[c]) for c in range(3)]
    return torch.stack(channels, 1)


def shuffle_samples(images, labels, order):
    return images.index_select(0, order), labels.index_select(0, order)


def augment_cifar(padded_images, labels, order, scale, shift):
    """Crop, flip and normalize uint8 NCHW images, which are padded in advance."""
    count, size, device = len(order), cifar.IMAGE_SIZE, order.device
    top, left = torch.randint(cifar.OFFSET_COUNT, (2, count, 1, 1, 1), device=device)
    steps, channels = torch.arange(size, device=device), torch.arange(3, device=device)
    columns = torch.where(sample_uniform(0, 1, order) < 0.5, size - 1 - steps, steps) + left
    rows = steps.view(-1, 1) + top
    pixels = padded_images[order.view(-1, 1, 1, 1), channels.view(-1, 1, 1), rows, columns]
    return (pixels * scale - shift).half(), labels[order]


def warp_images(images, x_row, y_row, size):
    """Sample bilinearly at an affine map of the output's coordinates, which run from -1 to 1."""
    x = (torch.arange(size, device=images.device) * 2 + 1) / size - 1
    y = x.view(-1, 1)
    grid = torch.stack([(a * x + b * y + c)[:, 0] for a, b, c in (x_row, y_row)], -1)
    return functional.grid_sample(images, grid, align_corners=False)


def crop_and_resize(images, order, size, flip_probability):
    area = sample_uniform(0.08, 1, order)
    ratio = sample_uniform(math.log(3 / 4), math.log(4 / 3), order).exp()
    width, height = ((area * r).sqrt().clamp(max=1) for r in (ratio, 1 / ratio))
    x_center, y_center = (sample_uniform(-1, 1, order) * (1 - side) for side in (width, height))
    width = torch.where(sample_uniform(0, 1, order) < flip_probability, -width, width)
    return warp_images(images[order] / 255, (width, 0, x_center), (0, height, y_center), size)


def augment_resized_crop(images, labels, order, size):
    return normalize(crop_and_resize(images, order, size, 0.5)), labels[order]


def convert_to_gray(images):
    return images[:, :1] * 0.2989 + images[:, 1:2] * 0.587 + images[:, 2:] * 0.114


def blend_images(images, other):
    factor = sample_uniform(0.6, 1.4, images)
    return (images * factor + other * (1 - factor)).clamp(0, 1)


def augment_heavily(images, labels, order, size):
    """Apply a resized crop, an affine map, color jitter and CutMix. `labels` are one-hot."""
    x = crop_and_resize(images, order, size, 0)
    angle, scale = sample_uniform(-0.26, 0.26, x), sample_uniform(0.9, 1.1, x)
    cos, sin = angle.cos() / scale, angle.sin() / scale
    x_shift, y_shift = sample_uniform(-0.2, 0.2, x), sample_uniform(-0.2, 0.2, x)
    x = blend_images(warp_images(x, (cos, sin, x_shift), (-sin, cos, y_shift), size), 0)
    x = blend_images(x, convert_to_gray(x).mean((2, 3), keepdim=True))
    x = blend_images(x, convert_to_gray(x))
    radius, steps = sample_uniform(0, 1, x).sqrt() * (size / 2), torch.arange(size, device=x.device)
    in_columns = (steps - sample_uniform(0, size, x)).abs() < radius
    in_rows = (steps.view(-1, 1) - sample_uniform(0, size, x)).abs() < radius
    weight, y = in_columns.float().mean(3)[:, 0] * in_rows.float().mean(2)[:, 0], labels[order]
    return torch.where(in_rows & in_columns, x.roll(1, 0), x), y.lerp(y.roll(1, 0), weight)
