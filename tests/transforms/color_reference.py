"""Reference implementations of the color, blur and noise transforms, in float64 NumPy."""

import colorsys
import itertools
import math

import numpy as np

from tests.reference import GOLDEN_GAMMA, derive_key, hash64
from tests.transforms import reference


def _convert_to_gray(image):
    return image @ [[0.2989], [0.587], [0.114]] if image.shape[2] == 3 else image


def _round_to_levels(image):
    return np.rint(image * 255).astype(int)


def _shift_hue(image, shift):
    def shift_pixel(pixel):
        hue, saturation, value = colorsys.rgb_to_hsv(*pixel)
        return colorsys.hsv_to_rgb((hue + shift) % 1, saturation, value)

    return np.apply_along_axis(shift_pixel, 2, image) if image.shape[2] == 3 else image


def _jitter_colors(transform, image, rng):
    order = list(np.argsort(list(itertools.permutations(range(3)))[rng.sample_integer(6)]))
    ranges = transform.brightness, transform.contrast, transform.saturation
    factors = [rng.sample_uniform(*bounds or (1, 1)) for bounds in ranges]
    order.insert(rng.sample_integer(4), "hue")
    for step in order:
        if step == "hue":
            image = _shift_hue(image, rng.sample_uniform(*transform.hue or (0, 0)))
        else:
            target = [0, _convert_to_gray(image).mean(), _convert_to_gray(image)][step]
            image = np.clip(factors[step] * image + (1 - factors[step]) * target, 0, 1)
    return image


def _posterize_image(transform, image):
    step = 2 ** (8 - transform.bits)
    return _round_to_levels(image) // step * step / 255


def _solarize_image(transform, image):
    return np.where(_round_to_levels(image) / 255 >= transform.threshold, 1 - image, image)


def _stretch_channels(transform, image):
    low, extent = image.min((0, 1)), np.ptp(image, (0, 1))
    return np.where(extent > 1e-9, (image - low) / np.maximum(extent, 1e-9), image)


def _equalize_channels(transform, image):
    channels = []
    for levels in np.moveaxis(_round_to_levels(image), 2, 0):
        step = np.count_nonzero(levels < levels.max()) // 255
        lower_counts = np.searchsorted(np.sort(levels, None), levels)
        channels.append(np.minimum((lower_counts + step // 2) // step, 255) if step else levels)
    return np.stack(channels, 2) / 255


def _correlate(image, kernel):
    windows = np.lib.stride_tricks.sliding_window_view(image, kernel.shape, (0, 1))
    return np.einsum("yxcij,ij->yxc", windows, kernel)


def _sharpen_image(transform, image):
    smooth = image.copy()
    if min(image.shape[:2]) > 2:
        smooth[1:-1, 1:-1] = _correlate(image, np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]]) / 13)
    return np.clip(smooth + (image - smooth) * transform.sharpness_factor, 0, 1)


def _blur_image(transform, image, rng):
    sigma = rng.sample_uniform(*transform.sigma)
    radii = [min(size // 2, int(4 * sigma)) for size in reversed(transform.kernel_size)]
    kernel = np.outer(*(np.exp(-0.5 * (np.arange(-r, r + 1) / sigma) ** 2) for r in radii))
    padded = np.pad(image, [(r, r) for r in (*radii, 0)], "reflect")
    return _correlate(padded, kernel / kernel.sum())


def _hash32(counters, key):
    x = counters + np.uint32(key % 2**32)
    x = ((x ^ (x >> 16)) * np.uint32(0x7FEB352D)) ^ np.uint32(key >> 32)
    x = (x ^ (x >> 15)) * np.uint32(0x846CA68B)
    return x ^ (x >> 16)


def _sample_noise(shape, rng):
    rng._key += GOLDEN_GAMMA
    key, channels = hash64(rng._key), []
    counters = np.arange(shape[0] * shape[1], dtype=np.uint32).reshape(shape[:2])
    for first in range(0, shape[2], 2 if shape[2] <= 4 else 1):
        radius_bits, angle_bits = (
            _hash32(counters, derive_key(key, 2 * first + n)) for n in (0, 1)
        )
        radius = np.sqrt(-2 * np.log((radius_bits >> 1 | 1) / 2**31))
        angle = angle_bits.view(np.int32) / 2**32 * math.pi
        channels.append(radius * np.sin(angle))
        if shape[2] <= 4:
            channels.append(radius * np.cos(angle) * np.where(angle_bits & 1, -1, 1))
    return np.stack(channels[: shape[2]], 2)


def _add_noise(transform, image, rng):
    image = image + transform.mean + transform.sigma * _sample_noise(image.shape, rng)
    return image.clip(0, 1) if transform.clip else image


def _erase_box(transform, image, rng):
    fill = _sample_noise(image.shape, rng) if transform.value == "random" else transform.value
    image, (height, width) = image.copy(), image.shape[:2]
    for _ in range(10 if rng.sample_uniform() < transform.p else 0):
        area = height * width * rng.sample_uniform(*transform.scale)
        ratio = math.exp(rng.sample_uniform(*np.log(transform.ratio)))
        size = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if size[0] < height and size[1] < width:
            top, left = (rng.sample_integer(image.shape[i] - size[i] + 1) for i in (0, 1))
            box = np.s_[top : top + size[0], left : left + size[1]]
            image[box] = np.broadcast_to(fill, image.shape)[box]
            break
    return image


def _permute_channels(transform, image, rng):
    return image[..., np.argsort(np.argsort([rng.sample_uniform() for _ in image[0, 0]]))]


def _apply_randomly(function):
    return lambda t, image, rng: function(t, image) if rng.sample_uniform() < t.p else image


IMAGE_FUNCTIONS = {
    "ColorJitter": _jitter_colors,
    "Grayscale": lambda t, image, rng: _convert_to_gray(image).repeat(t.num_output_channels, 2),
    "RandomGrayscale": _apply_randomly(lambda t, x: _convert_to_gray(x).repeat(x.shape[2], 2)),
    "RandomInvert": _apply_randomly(lambda t, image: 1 - image),
    "RandomPosterize": _apply_randomly(_posterize_image),
    "RandomSolarize": _apply_randomly(_solarize_image),
    "RandomAutocontrast": _apply_randomly(_stretch_channels),
    "RandomEqualize": _apply_randomly(_equalize_channels),
    "RandomAdjustSharpness": _apply_randomly(_sharpen_image),
    "RandomChannelPermutation": _permute_channels,
    "GaussianBlur": _blur_image,
    "GaussianNoise": _add_noise,
    "RandomErasing": _erase_box,
}


def transform_images(transforms, images, seed):
    """Return the scaled (H, W, C) `images` of the first epoch after `transforms`."""
    functions, results = reference._IMAGE_FUNCTIONS | IMAGE_FUNCTIONS, []
    for position, image in enumerate(images):
        for index, transform in enumerate(transforms):
            rng = reference.RandomGenerator(seed, 0, position, index)
            image = functions[type(transform).__name__](transform, image, rng)
        results.append(image)
    return np.array(results)
