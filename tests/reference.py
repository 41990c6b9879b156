"""NumPy reference implementations of the kernels. This module must not import datapipe."""

import ml_dtypes
import numpy as np

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
GOLDEN_GAMMA = 0x9E3779B97F4A7C15
MASK_64, MASK_32 = 2**64 - 1, 2**32 - 1


def hash64(x):
    x &= MASK_64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & MASK_64
    x = (x ^ x >> 27) * 0x94D049BB133111EB & MASK_64
    return x ^ x >> 31


def hash32(x):
    x = x * 0x85EBCA6B & MASK_32
    return (x ^ x >> 15) * 0xC2B2AE35 & MASK_32


def derive_key(key, index):
    return hash64(hash64(key + GOLDEN_GAMMA) + index * GOLDEN_GAMMA)


def compute_order(size, seed, epoch):
    """Return the sample index at each position of a shuffled epoch."""
    key = derive_key(seed, epoch)
    bits = max(2, (size - 1).bit_length())
    low_bits = bits // 2
    high_count = ((size - 1) >> low_bits) + 1
    result, pending = np.arange(size, dtype=np.uint64), np.ones(size, bool)
    while pending.any():
        high, low = np.divmod(result[pending], 1 << low_bits)
        for pair in range(40 // bits + 2):
            second, first = divmod(hash64(key + pair * GOLDEN_GAMMA), 2**32)
            low = (low + (hash32(high ^ first) >> 32 - low_bits)) % (1 << low_bits)
            high = (high + (hash32(low ^ second) * high_count >> 32)) % high_count
        result[pending] = high << low_bits | low
        pending = result >= size
    return result.astype(np.int64)


def round_to_dtype(values, dtype):
    """Round once to `dtype`. ml_dtypes would round float64 to bfloat16 twice."""
    with np.errstate(all="ignore"):
        if np.dtype(dtype) == BFLOAT16:
            wide = values.astype(np.float64)
            step = np.ldexp(1.0, np.maximum(np.frexp(wide)[1] - 8, -133))
            values = np.where(np.isfinite(wide), np.rint(wide / step) * step, wide)
        return values.astype(dtype)


def convert_pixels(images, dtype="float32"):
    dtype = BFLOAT16 if dtype == "bfloat16" else np.dtype(dtype)
    if dtype != np.uint8 and images.dtype.kind == "u" and images.itemsize <= 2:
        compute_dtype = np.float64 if dtype == np.float64 else np.float32
        images = images.astype(compute_dtype) * compute_dtype(1 / np.iinfo(images.dtype).max)
    return round_to_dtype(images, dtype)


def encode_one_hot(labels, class_count):
    return (np.reshape(labels, (-1, 1)) == np.arange(class_count)).astype(np.float32)
