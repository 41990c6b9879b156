"""Decoding images with Pillow. Run as a script, it is a worker that reads from stdin.

It imports NumPy only for an image of more than 8 bits, so that a worker starts quickly.
"""

import contextlib
import functools
import io
import marshal
import re
import struct
import sys
import types
import warnings
import zlib
from collections.abc import Sequence
from typing import Any, TypeAlias

from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

MAX_PIXELS = 80_000_000
SETTING_NAMES = "size", "channels", "background", "resize_mode"
# Tried in this order. EPS is omitted, since Pillow would run it in Ghostscript.
_FORMATS = "PNG", "JPEG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "JPEG2000", "AVIF", "TGA"
_PNG_PREFIX = b"\x89PNG\r\n\x1a\n\0\0\0\x0dIHDR"
_EXIF_MARKER = b"Exif\0\0"
# Keys: (bit depth, color type, compression, filter, interlace)
_SIMPLE_PNG_MODES = {(8, 0, 0, 0, 0): "L", (8, 2, 0, 0, 0): "RGB"}
_IGNORED_CHUNKS = {b"pHYs", b"sRGB", b"gAMA", b"cHRM", b"bKGD", b"tIME"}  # No effect on pixels.
_MAX_SIMPLE_PNG_SIZE = 1 << 16  # In bytes, and in pixels.
_GRAY_MODES = {"1", "L", "LA", "La"}
_SUBFILE_TYPE, _BITS_PER_SAMPLE, _ORIENTATION, _SAMPLES_PER_PIXEL = 254, 258, 274, 277
_EXTRA_SAMPLES, _SAMPLE_FORMAT = 338, 339
_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# An error message, or (height, width, channels, pixels, NumPy's name of their dtype).
DecodeResult: TypeAlias = str | tuple[int, int, int, bytes, str]


def decode_chunk(images: Sequence[Any], settings: dict[str, Any]) -> list[DecodeResult]:
    """Decode images, each given as a path or as the bytes of a file."""
    results: list[DecodeResult] = []
    for image in images:
        try:
            results.append("it is missing" if image is None else _decode_image(image, **settings))
        except UnidentifiedImageError:
            results.append(_describe_undecodable_file(_read_content(image)))
        except Exception as error:  # Pillow's decoders raise errors of many kinds.
            results.append(getattr(error, "strerror", None) or str(error) or type(error).__name__)
    return results


def _read_content(image: str | bytes) -> bytes:
    if isinstance(image, bytes):
        return image
    with open(image, "rb", buffering=0) as file:
        return file.read()


def _describe_undecodable_file(content: bytes) -> str:
    if content.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer: fetch it with `git lfs pull`"
    if content.startswith((b"II*\0", b"MM\0*")):
        return "it is a corrupt TIFF file, or one whose bands or dtype need tifffile and DataSet"
    return "it is in no format that can be decoded" if content else "it is empty"


def _open_image(content: bytes) -> Image.Image:
    try:
        return Image.open(io.BytesIO(content), formats=_FORMATS[:5])
    except UnidentifiedImageError:
        if content.startswith(b"\xff\xd8") and (start := content.find(_EXIF_MARKER)) > 0:
            # Pillow reads the resolution from EXIF as it opens a JPEG, and may fail there.
            image = Image.open(
                io.BytesIO(content.replace(_EXIF_MARKER, bytes(6), 1)), formats=["JPEG"]
            )
            image.info["exif"] = content[start : start + 65536]
            return image
        Image.init()  # Importing every plugin is slow, so it is deferred to rare formats.
        return Image.open(io.BytesIO(content), formats=[f for f in _FORMATS if f in Image.OPEN])


def _decode_simple_png(content: bytes) -> Image.Image | None:
    """Decode a small 8-bit gray or RGB PNG without metadata. Return None for any other file.

    This bypasses Pillow's parser, which takes several times as long as decoding such a file.
    """
    if not content.startswith(_PNG_PREFIX) or not 33 < len(content) < _MAX_SIMPLE_PNG_SIZE:
        return None
    width, height, *encoding, checksum = struct.unpack_from(">II5BI", content, len(_PNG_PREFIX))
    mode, offset, data_chunks = _SIMPLE_PNG_MODES.get(tuple(encoding)), 33, []
    if (
        not mode
        or not 0 < width * height < _MAX_SIMPLE_PNG_SIZE
        or checksum != zlib.crc32(content[12:29])
    ):
        return None
    while (chunk_type := content[offset + 4 : offset + 8]) != b"IEND":
        length = int.from_bytes(content[offset : offset + 4])
        if chunk_type == b"IDAT":
            data_chunks.append(content[offset + 8 : offset + 8 + length])
        elif chunk_type not in _IGNORED_CHUNKS:
            return None
        offset += length + 12
    return Image.frombytes(mode, (width, height), b"".join(data_chunks), "zip", mode)


def _decode_image(
    source: str | bytes,
    size: tuple[int, int] | None,
    channels: int | None,
    background: tuple[int, int, int],
    resize_mode: str = "crop",
    expected_size: tuple[int, int] | None = None,
    reduction: int = 1,
) -> DecodeResult:
    content = _read_content(source)
    image = _decode_simple_png(content) or _open_image(content)
    check_pixel_count(image.height, image.width)
    if image.format:
        _check_single_image(image, channels)
        if _has_wide_pixels(image, content):
            from datapipe.sources.images.wide_pixels import decode_wide_pixels, resize_wide_pixels

            pixels = decode_wide_pixels(
                image, content, _load_oriented, lambda: _open_image(content), background
            )
            fit = size and functools.partial(fit_image, size=size, resize_mode=resize_mode)
            pixels = resize_wide_pixels(pixels, fit, channels)
            height, width, channel_count = pixels.shape
            return height, width, channel_count, pixels.tobytes(), pixels.dtype.name
        if size:  # The JPEG decoder downscales, to twice the target size.
            image.draft(None, (2 * max(size),) * 2)
        elif reduction > 1:
            image.draft(None, (image.width // reduction, image.height // reduction))
        has_non_alpha_band = _count_extra_bands(image) > 0 and image.mode == "RGBA"
        image = _load_oriented(image)
        image = image.convert("RGB") if has_non_alpha_band else image
    if expected_size and expected_size != image.size[::-1]:
        return image.height, image.width, 0, b"", "uint8"
    if image.mode not in ("L", "RGB") or "transparency" in image.info:
        image = _convert_to_gray_or_rgb(image, background)
    if size:
        image = fit_image(image, size, resize_mode)
    if channels and channels != len(image.mode):
        image = image.convert("L" if channels == 1 else "RGB")
    return image.height, image.width, len(image.mode), image.tobytes(), "uint8"


def fit_image(image: Image.Image, size: tuple[int, int], resize_mode: str) -> Image.Image:
    """Resize to `(height, width)`, and crop the center, pad with zeros, or stretch."""
    height, width = size
    if resize_mode == "crop":
        return ImageOps.fit(image, (width, height), Image.Resampling.BILINEAR)
    if resize_mode == "stretch":
        return image.resize((width, height), Image.Resampling.BILINEAR)
    # Not `ImageOps.pad`, which fails if a side rounds to zero.
    scale = min(height / image.height, width / image.width)
    scaled_size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    padded = Image.new(image.mode, (width, height))
    corner = (width - scaled_size[0]) // 2, (height - scaled_size[1]) // 2
    padded.paste(image.resize(scaled_size, Image.Resampling.BILINEAR), corner)
    return padded


def check_pixel_count(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise ValueError(f"its {height:,} x {width:,} pixels exceed the limit of {MAX_PIXELS:,}")


def read_orientation(content: bytes) -> int:
    """Return the EXIF orientation, from 1 to 8, in the header of a JPEG."""
    with contextlib.suppress(Exception):  # Decoding reports a corrupt header.
        return _get_orientation(_open_image(content))
    return 1


def describe_image(content: bytes, background: tuple[int, int, int]) -> tuple[int, int, int, bool]:
    """Return the oriented height and width, the channel count, and whether pixels exceed 8 bits.

    Raises:
        ValueError: The header is invalid.
    """
    try:
        image = _open_image(content)
        check_pixel_count(image.height, image.width)
        is_wide = _has_wide_pixels(image, content)
        # PNG may store its orientation after the pixels, and Pillow rotates a TIFF as it loads.
        if image.format == "PNG":
            is_upright = not re.search(rb"eXIf|type exif|adobe.xmp", content)
        else:
            is_upright = _get_orientation(image) == 1
        image = image if is_upright else _load_oriented(image)
        return image.height, image.width, 1 if _is_gray(image, background) else 3, is_wide
    except UnidentifiedImageError:
        raise ValueError(_describe_undecodable_file(content)) from None
    except Exception as error:
        raise ValueError(str(error) or type(error).__name__) from None


def _get_orientation(image: Image.Image) -> int:
    if image.format != "PNG" or any("exif" in key or "xmp" in key for key in map(str, image.info)):
        # Not `exif_transpose`: it rewrites the EXIF block, which fails for a malformed one.
        with contextlib.suppress(Exception):
            if (orientation := image.getexif().get(_ORIENTATION, 1)) in _TRANSPOSITIONS:
                return int(orientation)
    return 1


def _load_oriented(image: Image.Image) -> Image.Image:
    if ImageFile.LOAD_TRUNCATED_IMAGES:
        _load_strictly(image)
    image.load()
    transposition = _TRANSPOSITIONS.get(_get_orientation(image))
    return image if transposition is None else image.transpose(transposition)


def _load_strictly(image: Any) -> None:
    """Load as if LOAD_TRUNCATED_IMAGES were unset, without changing it for other threads."""
    if image.format in ("JPEG", "MPO"):
        image.load_read = image.fp.read  # Its own would append an end-of-image marker.
    # WebP, AVIF and libtiff have loaders of their own, which ignore the setting.
    if image.tile and not getattr(image, "use_load_libtiff", False):
        namespace = {**vars(ImageFile), "LOAD_TRUNCATED_IMAGES": False}
        types.FunctionType(ImageFile.ImageFile.load.__code__, namespace)(image)


def _count_extra_bands(image: Any) -> int:
    """Return how many of a TIFF file's bands are neither color nor declared as alpha."""
    if image.format != "TIFF":
        return 0
    has_alpha = bool({1, 2, 999} & set(image.tag_v2.get(_EXTRA_SAMPLES, ())))
    color_count = len([band for band in image.getbands() if band not in "AX"])
    band_count: int = image.tag_v2.get(_SAMPLES_PER_PIXEL, 1)
    return band_count - has_alpha - (3 if image.mode == "LAB" else color_count)


def _check_single_image(image: Any, channels: int | None) -> None:
    if (band_count := _count_extra_bands(image)) > 0 and not channels:
        raise ValueError(
            f"it has {band_count} band(s) beyond its color channels, which would be lost: pass "
            "channels= to drop them, or read it with tifffile and use DataSet"
        )
    # The later frames of a camera's MPO file are previews.
    if image.format != "MPO" and getattr(image, "is_animated", False):
        frame_count = image.n_frames
        for frame in range(1, frame_count) if image.format == "TIFF" else ():
            image.seek(frame)
            frame_count -= image.tag_v2.get(_SUBFILE_TYPE, 0) & 1  # A thumbnail page.
        image.seek(0)
        if frame_count > 1:
            raise ValueError(f"it has {frame_count} pages or frames: save each as its own file")


def _has_wide_pixels(image: Any, content: bytes) -> bool:
    """Return whether the file has more than 8 bits per channel, or signed values."""
    if image.mode.startswith(("I", "F")):
        return True
    match image.format:
        case "PNG":
            return content[24] == 16
        case "TIFF":
            is_signed = image.tag_v2.get(_SAMPLE_FORMAT, (1,))[0] == 2
            return bool(is_signed or max(image.tag_v2.get(_BITS_PER_SAMPLE, (1,))) > 8)
        case "PPM":
            decoder_name, _, _, arguments = image.tile[0]
            return bool(decoder_name != "raw" and image.mode == "RGB" and arguments[-1] > 255)
        case "JPEG2000":  # The SIZ segment holds the bit depth, minus one.
            return content[content.index(b"\xff\x4f\xff\x51") + 42] & 0x7F > 7
        case "AVIF":  # The av1C box flags 12 bits. 10 bits is a common encoding of 8-bit photos.
            return bool(content[content.index(b"av1C") + 6] & 0x20)
    return False


def _is_gray(image: Image.Image, background: tuple[int, int, int]) -> bool:
    palette = image.getpalette() if image.mode in ("P", "PA") else None
    is_gray = (
        palette[::3] == palette[1::3] == palette[2::3] if palette else image.mode in _GRAY_MODES
    )
    return is_gray and not (image.has_transparency_data and len(set(background)) > 1)


def _convert_to_gray_or_rgb(image: Image.Image, background: tuple[int, int, int]) -> Image.Image:
    is_gray = _is_gray(image, background)
    if image.has_transparency_data:
        image = Image.alpha_composite(
            Image.new("RGBA", image.size, background), image.convert("RGBA")
        )
    return image.convert("L" if is_gray else "RGB")


def _run_worker() -> None:
    warnings.simplefilter("ignore")
    with contextlib.suppress(EOFError):  # The parent process has exited.
        while True:
            write_message(sys.stdout.buffer, decode_chunk(*read_message(sys.stdin.buffer)))


def write_message(pipe: Any, message: Any) -> None:
    content = marshal.dumps(message)
    pipe.write(len(content).to_bytes(8) + content)
    pipe.flush()


def read_message(pipe: Any) -> Any:
    return marshal.loads(pipe.read(int.from_bytes(pipe.read(8))))


if __name__ == "__main__":
    _run_worker()
