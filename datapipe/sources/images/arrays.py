"""Converting and resizing one image in memory, by the rules that apply to image files."""

import functools
import io
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from datapipe.core.errors import DataError
from datapipe.sources.images.pillow_decoder import SETTING_NAMES, decode_chunk, fit_image
from datapipe.sources.images.wide_pixels import resize_wide_pixels
from datapipe.sources.source import ReadOptions


def convert_pillow_image(image: Image.Image, options: ReadOptions) -> NDArray[Any]:
    """Return `(H, W, C)` pixels, with `size`, `channels` and `background` applied."""
    is_plain = image.mode in ("L", "RGB") and not image.has_transparency_data
    if is_plain and options.size in (None, image.size[::-1]) and not options.channels:
        return np.atleast_3d(np.asarray(image))
    # The decoder has the rules for every mode. The file has no EXIF block, so nothing is rotated.
    is_png = image.mode in ("1", "L", "LA", "P", "RGB", "RGBA")
    if is_png:
        image.save(file := io.BytesIO(), "PNG", compress_level=0)
    else:
        Image.frombytes(image.mode, image.size, image.tobytes()).save(file := io.BytesIO(), "TIFF")
    settings = {name: getattr(options, name) for name in SETTING_NAMES}
    [result] = decode_chunk([file.getvalue()], settings)
    if isinstance(result, str):
        raise DataError(f"the image of mode {image.mode} cannot be used: {result}")
    return np.ndarray(result[:3], result[4], result[3])


def resize_pixels(pixels: NDArray[Any], options: ReadOptions) -> NDArray[Any]:
    """Fit `(H, W, C)` pixels to `options.size`, keeping their dtype and scale."""
    size, resize_mode = options.size, options.resize_mode
    if size is None or pixels.shape[:2] == size:
        return pixels
    if pixels.dtype == np.uint8 and pixels.shape[2] in (1, 3):
        image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
        return convert_pillow_image(image, ReadOptions(size, resize_mode=resize_mode))
    is_supported = pixels.dtype.kind in "iu" or pixels.dtype == np.float32
    fit = functools.partial(fit_image, size=size, resize_mode=resize_mode)
    return resize_wide_pixels(pixels if is_supported else pixels.astype(np.float32), fit, None)
