"""The CIFAR recipe (pad, crop, flip, normalize), and the arrays that baselines use to compute it.

External loaders import this module in environments where NumPy is the only shared dependency.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

SAMPLE_COUNT, CLASS_COUNT, IMAGE_SIZE, PADDING = 50_000, 10, 32, 4
OFFSET_COUNT = 2 * PADDING + 1  # The number of crop offsets along each axis.
MEAN, STD = np.array([0.49, 0.48, 0.45]), np.array([0.25, 0.24, 0.26])
# `pixels * SCALE - SHIFT` normalizes uint8 NCHW pixels.
SCALE, SHIFT = (values.astype(np.float32)[:, None, None] for values in (1 / 255 / STD, MEAN / STD))
_CROP_AXES = 0, 1, 3, 4, 2, 5, 6


def make_recipe() -> list:
    import datapipe as dp

    normalize = dp.Normalize(MEAN.tolist(), STD.tolist())
    return [dp.RandomCrop(IMAGE_SIZE, PADDING), dp.RandomFlip(), normalize]


def pad_images(images: np.ndarray) -> np.ndarray:
    """Pad the height and width of NHWC `images` with zeros."""
    return np.pad(images, [(0, 0), (PADDING, PADDING), (PADDING, PADDING), (0, 0)])


def to_planar(images: np.ndarray) -> np.ndarray:
    """Convert NHWC `images` to contiguous NCHW."""
    return np.ascontiguousarray(images.transpose(0, 3, 1, 2))


def stack_flips(planar_images: np.ndarray) -> np.ndarray:
    """Stack NCHW images and their horizontal flips along a new first axis."""
    return np.stack([planar_images, planar_images[..., ::-1]])


def view_array_crops(flip_stack: np.ndarray) -> np.ndarray:
    """Return a view of every crop of `flip_stack`, indexed by flip, sample, top and left."""
    windows = sliding_window_view(flip_stack, (IMAGE_SIZE, IMAGE_SIZE), axis=(3, 4))
    return windows.transpose(_CROP_AXES)


def view_tensor_crops(flip_stack):
    """Return the view of `view_array_crops` for a torch tensor."""
    return flip_stack.unfold(3, IMAGE_SIZE, 1).unfold(4, IMAGE_SIZE, 1).permute(_CROP_AXES)


def sample_crop_parameters(count: int, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    """Return the flips, top offsets and left offsets of `count` random crops."""
    return rng.integers(0, 2, count), *rng.integers(0, OFFSET_COUNT, (2, count))
