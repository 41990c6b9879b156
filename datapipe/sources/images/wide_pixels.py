"""Decoding images of more than 8 bits per channel, so that they keep their values."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

_BITS_PER_SAMPLE, _PHOTOMETRIC, _PLANAR_CONFIGURATION, _SAMPLE_FORMAT = 258, 262, 284, 339
_EXTRA_SAMPLES = 338
_MAX_UINT16 = 65535
_LUMA_WEIGHTS = 0.299, 0.587, 0.114  # Those of Pillow's conversion to gray.


def decode_wide_pixels(
    image: Any,
    content: bytes,
    load_image: Callable[[Any], Any],
    reopen_image: Callable[[], Any],
    background: tuple[int, int, int],
) -> NDArray[Any]:
    """Return the `(H, W, C)` pixels of an image that has not been loaded, with 1 or 3 channels.

    Args:
        image: The opened Pillow image.
        content: Its file's bytes.
        load_image: Loads an image, and applies its EXIF orientation.
        reopen_image: Opens the file again.
        background: The 8-bit color behind transparent pixels.
    """
    if image.mode.startswith(("I", "F")) or (image.mode, image.format) == ("L", "TIFF"):
        pixels = _decode_gray(image, load_image)
    elif image.format == "PPM":
        pixels = _decode_ppm(image, content)
    else:
        pixels = _decode_color(image, load_image, reopen_image)
    if (transparent_value := image.info.get("transparency")) is not None:
        alpha = (pixels != transparent_value).any(axis=2, keepdims=True).astype(np.float64)
    elif pixels.shape[2] == 4 and image.format == "TIFF" and _EXTRA_SAMPLES not in image.tag_v2:
        return pixels[..., :3]  # The fourth band is not alpha, and the user has passed `channels`.
    elif pixels.shape[2] in (2, 4):
        pixels, alpha = pixels[..., :-1], pixels[..., -1:] / _MAX_UINT16
    else:
        return pixels
    color = 257.0 * np.array(background[:1] if len(set(background)) == 1 else background)
    composite: NDArray[Any] = np.rint(pixels * alpha + color * (1 - alpha)).astype(np.uint16)
    return composite


def _decode_gray(image: Any, load_image: Callable[[Any], Any]) -> NDArray[Any]:
    tags = dict(getattr(image, "tag_v2", {}))
    pixels = np.asarray(load_image(image))[..., np.newaxis]
    if image.mode == "F":
        return pixels
    bit_count = tags.get(_BITS_PER_SAMPLE, (16,))[0]
    if tags.get(_SAMPLE_FORMAT, (1,))[0] == 2:
        return pixels.astype(f"i{bit_count // 8}")
    pixels = pixels.astype(np.uint32 if bit_count == 32 else np.uint16)
    return ~pixels if tags.get(_PHOTOMETRIC) == 0 else pixels  # Pillow inverts only 8 bits.


def _decode_ppm(image: Any, content: bytes) -> NDArray[Any]:
    decoder_name, _, offset, arguments = image.tile[0]
    shape, max_value = (image.height, image.width, 3), arguments[-1]
    if decoder_name == "ppm_plain":
        values = np.array(content[offset:].split(), np.int64).reshape(shape)
    else:
        values = np.ndarray(shape, ">u2", content, offset)
    return np.asarray(np.rint(values.clip(0, max_value) * (_MAX_UINT16 / max_value)), np.uint16)


def _decode_color(
    image: Any, load_image: Callable[[Any], Any], reopen_image: Callable[[], Any]
) -> NDArray[Any]:
    """Decode 16-bit color. Pillow keeps the high byte, so swap the byte order for the low one."""
    arguments = image.tile[0][3] if image.format in ("PNG", "TIFF") else ""
    raw_mode = arguments if isinstance(arguments, str) else arguments[0]
    bands, _, byte_order = str(raw_mode).partition(";16")
    is_planar = getattr(image, "tag_v2", {}).get(_PLANAR_CONFIGURATION) == 2
    if bands not in ("RGB", "RGBA", "RGBX", "LA") or not byte_order or is_planar:
        raise ValueError(
            f"this variant of {image.format} with more than 8 bits per channel cannot be decoded "
            "without loss: save it as 16-bit PNG"
        )

    def decode_as(mode: str) -> NDArray[Any]:
        reopened = reopen_image()
        reopened.tile = [
            _replace_arguments(tile, mode if isinstance(tile[3], str) else (mode, *tile[3][1:]))
            for tile in reopened.tile
        ]
        return np.ascontiguousarray(load_image(reopened))

    if bands == "LA":  # Its four bytes are those of an RGBA pixel.
        return decode_as("RGBA").view(">u2").astype(np.uint16)
    is_big_endian = byte_order == "B" or (byte_order == "N" and sys.byteorder == "big")
    low_bytes = decode_as(f"{bands};16{'L' if is_big_endian else 'B'}")
    pixels: NDArray[Any] = np.asarray(load_image(image)).astype(np.uint16) << 8 | low_bytes
    return pixels


def _replace_arguments(tile: Any, arguments: Any) -> Any:
    return tile._replace(args=arguments) if hasattr(tile, "_replace") else (*tile[:3], arguments)


def resize_wide_pixels(
    pixels: NDArray[Any],
    fit_image: Callable[[Image.Image], Image.Image] | None,
    channels: int | None,
) -> NDArray[Any]:
    """Resize, crop and convert the channels as for 8 bits, keeping the dtype."""
    if fit_image:
        planes = [_resize_plane(pixels[..., c], fit_image) for c in range(pixels.shape[2])]
        pixels = np.stack(planes, axis=2)
    if channels == 1 and pixels.shape[2] == 3:
        return np.asarray(np.rint(pixels @ _LUMA_WEIGHTS)[..., np.newaxis], pixels.dtype)
    return pixels.repeat(3, axis=2) if channels == 3 and pixels.shape[2] == 1 else pixels


def _resize_plane(
    plane: NDArray[Any], fit_image: Callable[[Image.Image], Image.Image]
) -> NDArray[Any]:
    # Pillow resamples int32 and float32, so uint32 is shifted into the range of int32.
    offset = np.int64(2**31 if plane.dtype == np.uint32 else 0)
    values = plane if plane.dtype.kind == "f" else (plane - offset).astype(np.int32)
    resized: NDArray[Any] = np.asarray(fit_image(Image.fromarray(values))) + offset
    if offset:  # Padding must be zero, not the offset.
        resized *= np.asarray(fit_image(Image.new("L", plane.shape[::-1], 1)))
    return resized.astype(plane.dtype)
