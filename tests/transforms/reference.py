"""Reference implementations of the transforms, for one image at a time, in float64 NumPy."""

import itertools
import math

import numpy as np

from tests.reference import GOLDEN_GAMMA, derive_key, hash64


class RandomGenerator:
    def __init__(self, seed, epoch, position, transform_index):
        self._key = derive_key(derive_key(derive_key(seed, epoch), position), transform_index)

    def sample_uniform(self, low=0, high=1):
        self._key += GOLDEN_GAMMA
        return (hash64(self._key) >> 11) / 2**53 * (high - low) + low

    def sample_integer(self, count):
        return int(self.sample_uniform() * count)

    def sample_symmetric_beta(self, alpha):
        radius = math.sqrt((1 - self.sample_uniform()) ** (-1 / alpha) - 1)
        student_t = radius * math.cos(self.sample_uniform(0, math.tau))
        return (1 + student_t / math.hypot(1, student_t)) / 2


def _pad_image(transform, image, rng):
    left, top, right, bottom = transform.padding
    widths = (top, bottom), (left, right), (0, 0)
    if transform.padding_mode != "constant":
        return np.pad(image, widths, transform.padding_mode)
    is_inside = np.pad(np.ones(image.shape, bool), widths)
    return np.where(is_inside, np.pad(image, widths), transform.fill)


def _crop_box(image, top, left, size):
    return image[top : top + size[0], left : left + size[1]]


def _crop_center(transform, image, rng):
    top, left = (round((image.shape[i] - transform.size[i]) / 2) for i in (0, 1))
    return _crop_box(image, top, left, transform.size)


def _crop_randomly(transform, image, rng):
    image = _pad_image(transform, image, rng)
    top, left = (rng.sample_integer(image.shape[i] - transform.size[i] + 1) for i in (0, 1))
    return _crop_box(image, top, left, transform.size)


def _flip_randomly(transform, image, rng):
    axis = int(transform.direction == "horizontal")
    return np.flip(image, axis) if rng.sample_uniform() < transform.p else image


def _compute_triangle_weights(coordinates, pixel_indices, radius):
    weights = np.maximum(0, 1 - abs(coordinates[..., None] - pixel_indices) / max(radius, 1))
    return weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300)


def _resample_image(image, size):
    y_weights, x_weights = (
        _compute_triangle_weights(
            (np.arange(new) + 0.5) * old / new - 0.5, np.arange(old), old / new
        )
        for old, new in zip(image.shape, size, strict=False)
    )
    return np.einsum("yi,xj,ijc->yxc", y_weights, x_weights, image, optimize=True)


def _resize_image(transform, image, rng):
    sides, size = image.shape[:2], transform.size
    if len(size) == 1:
        size = [side * size[0] // min(sides) for side in sides]
    return _resample_image(image, size)


def _crop_and_resize(transform, image, rng):
    height, width = image.shape[:2]
    for _ in range(10):
        area = height * width * rng.sample_uniform(*transform.scale)
        ratio = math.exp(rng.sample_uniform(*np.log(transform.ratio)))
        size = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if 0 < size[0] <= height and 0 < size[1] <= width:
            top = rng.sample_integer(height - size[0] + 1)
            left = rng.sample_integer(width - size[1] + 1)
            break
    else:
        min_ratio, max_ratio = transform.ratio
        size = min(height, round(width / min_ratio)), min(width, round(height * max_ratio))
        size = np.maximum(size, 1)
        top, left = (height - size[0]) // 2, (width - size[1]) // 2
    return _resample_image(_crop_box(image, top, left, size), transform.size)


def _warp_affine(transform, image, rng):
    sides = np.array(image.shape[1::-1])
    angle = math.radians(rng.sample_uniform(*transform.degrees))
    max_shifts = sides * (transform.translate or 0)
    shift = [round(rng.sample_uniform(-limit, limit)) for limit in max_shifts]
    scale = rng.sample_uniform(*transform.scale or (1, 1))
    shear = [*(transform.shear or ()), 0, 0, 0, 0]
    tan_x, tan_y = (math.tan(math.radians(rng.sample_uniform(*shear[i : i + 2]))) for i in (0, 2))
    rotation = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
    forward = scale * rotation @ [[1, 0], [-tan_y, 1]] @ [[1, -tan_x], [0, 1]]
    grid = np.stack(np.meshgrid(*map(np.arange, sides)), axis=-1) - (sides - 1) / 2
    source = (grid - shift) @ np.linalg.inv(forward).T + (sides - 1) / 2
    margin = math.ceil(2 / min(scale, 1)) + 1
    x_weights, y_weights = (
        _compute_triangle_weights(source[..., i], np.arange(-margin, sides[i] + margin), 1 / scale)
        for i in (0, 1)
    )
    inside = np.s_[..., margin:-margin]
    operands = y_weights[inside], x_weights[inside], image - transform.fill
    return np.einsum("yxi,yxj,ijc->yxc", *operands, optimize=True) + transform.fill


def _normalize_image(transform, image, rng):
    return (image - transform.mean) / transform.std


def _map_pixels(transform, image, rng):
    return transform.fn(image)


def _fill_random_box(transform, image, rng):
    top, left = (rng.sample_integer(image.shape[i]) - transform.size[i] // 2 for i in (0, 1))
    image, (height, width) = image.copy(), transform.size
    if rng.sample_uniform() < transform.p:
        image[max(top, 0) : top + height, max(left, 0) : left + width] = transform.fill
    return image


def _jitter_colors(transform, image, rng):
    permutation = list(itertools.permutations(range(3)))[rng.sample_integer(6)]
    factors = [
        rng.sample_uniform(*bounds or (1, 1))
        for bounds in (transform.brightness, transform.contrast, transform.saturation)
    ]
    for adjustment in np.argsort(permutation):
        gray = image @ [[0.2989], [0.587], [0.114]] if image.shape[2] == 3 else image
        factor, blend_target = factors[adjustment], [0, gray.mean(), gray][adjustment]
        image = np.clip(factor * image + (1 - factor) * blend_target, 0, 1)
    return image


_IMAGE_FUNCTIONS = {
    "Pad": _pad_image,
    "CenterCrop": _crop_center,
    "RandomCrop": _crop_randomly,
    "RandomFlip": _flip_randomly,
    "Resize": _resize_image,
    "RandomResizedCrop": _crop_and_resize,
    "RandomAffine": _warp_affine,
    "Normalize": _normalize_image,
    "Map": _map_pixels,
    "Cutout": _fill_random_box,
    "ColorJitter": _jitter_colors,
}


def _mix_images(transform, image, paired_image, rng):
    weight = rng.sample_symmetric_beta(transform.alpha)
    if type(transform).__name__ == "MixUp":
        return weight * image + (1 - weight) * paired_image, weight
    is_pasted, box = np.zeros(image.shape, bool), []
    for side in image.shape[:2]:
        center, radius = rng.sample_integer(side), int(math.sqrt(1 - weight) * side / 2)
        box.append(slice(max(center - radius, 0), center + radius))
    is_pasted[*box] = True
    return np.where(is_pasted, paired_image, image), 1 - is_pasted.mean()


def transform_batch(transforms, images, labels, seed, epoch, positions):
    """Return the scaled (N, H, W, C) `images` and the one-hot `labels` after `transforms`."""
    images = images.astype(np.float64)
    for index, transform in enumerate(transforms):
        name = type(transform).__name__
        rngs = [RandomGenerator(seed, epoch, position, index) for position in positions]
        if name == "LabelSmoothing":
            labels = labels * (1 - transform.eps) + transform.eps / labels.shape[1]
        elif name in ("MixUp", "CutMix"):
            triples = zip(images, np.roll(images, 1, axis=0), rngs, strict=True)
            images, weights = zip(*(_mix_images(transform, *t) for t in triples), strict=True)
            images, weights = np.array(images), np.array(weights)[:, None]
            labels = weights * labels + (1 - weights) * np.roll(labels, 1, axis=0)
        else:
            pairs = zip(images, rngs, strict=True)
            images = np.array([_IMAGE_FUNCTIONS[name](transform, *pair) for pair in pairs])
    return images, labels
