"""Image files keep their bit depth, and lose no page or band."""

import io
import struct
import warnings
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile

import datapipe as dp
from datapipe.sources.images.pillow_decoder import decode_chunk
from tests.helpers import assert_arrays_equal, make_random_array
from tests.sources.files import IMAGES, png, write, write_images


def encode_png_16(pixels):
    height, width, channels = pixels.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels))
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in (b"IHDR" + header, b"IDAT" + rows, b"IEND")
    )


def encode_tiff(pixels, order="<", is_compressed=False, extra_tags=()):
    height, width, channels = pixels.shape
    content = pixels.astype(pixels.dtype.newbyteorder(order)).tobytes()
    content = zlib.compress(content) if is_compressed else content
    tags = {256: width, 257: height, 258: 8 * pixels.itemsize, 259: 8 if is_compressed else 1}
    tags |= {262: 1 if channels == 1 else 2, 273: 8, 277: channels, 278: height, 279: len(content)}
    tags |= {339: "uif".index(pixels.dtype.kind) + 1, **dict(extra_tags)}
    entries = (struct.pack(f"{order}HHIH2x", tag, 3, 1, tags[tag]) for tag in sorted(tags))
    header = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(content))
    return header + content + struct.pack(f"{order}H", len(tags)) + b"".join(entries) + bytes(4)


def encode_pnm(pixels):
    height, width, channels = pixels.shape
    header = f"P{5 if channels == 1 else 6} {width} {height} 65535\n"
    return header.encode() + pixels.astype(">u2").tobytes()


def encode_with_pillow(image, format_name, **options):
    image.save(content := io.BytesIO(), format_name, **options)
    return content.getvalue()


def load_image(tmp_path, content, **options):
    return dp.load(write(tmp_path / "a.png", content).parent, **options).raw_images[0]


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    "encode",
    [
        encode_png_16,
        encode_pnm,
        encode_tiff,
        lambda pixels: encode_tiff(pixels, ">"),
        lambda pixels: encode_tiff(pixels, ">", is_compressed=True),
    ],
)
def test_16_bit_files_stay_uint16(encode, channels, tmp_path):
    pixels = make_random_array((4, 6, channels), "u2")
    assert_arrays_equal(load_image(tmp_path, encode(pixels)), pixels)


@pytest.mark.parametrize("dtype", ["u2", "i1", "i2", "i4", "u4", "f4"])
def test_decoding_and_resizing_preserve_values(dtype, tmp_path):
    pixels = make_random_array((4, 6, 1), dtype)
    assert_arrays_equal(load_image(tmp_path, encode_tiff(pixels)), pixels)
    assert_arrays_equal(load_image(tmp_path, encode_tiff(pixels), size=4), pixels[:, 1:5])
    constant = np.full_like(pixels, pixels.max())
    assert_arrays_equal(load_image(tmp_path, encode_tiff(constant), size=(2, 3)), constant[:2, :3])


@pytest.mark.parametrize("dtype", ["u2", "i4", "f8"])
def test_resized_arrays_keep_their_values(dtype, tmp_path):
    np.save(tmp_path / "x.npy", pixels := make_random_array((2, 4, 6, 1), dtype))
    expected = pixels if dtype == "u2" else pixels.astype("f8")
    assert_arrays_equal(dp.load(tmp_path, size=4).raw_images, expected[:, :, 1:5])


@pytest.mark.parametrize("channels", [2, 4])
def test_16_bit_alpha_is_composited(channels, tmp_path):
    pixels = np.full((1, 2, channels), 1001, "u2")
    pixels[0, :, -1] = 65535, 0
    decoded = load_image(tmp_path, encode_png_16(pixels), background=2)
    assert decoded.tolist() == [[[1001] * (channels - 1), [514] * (channels - 1)]]


def test_mixed_bit_depths_share_one_scale(tmp_path):
    pixels_16_bit = make_random_array((5, 5, 1), "u2")
    write_images(tmp_path, ["a.png", "c.png"])
    write(tmp_path / "b.png", encode_png_16(pixels_16_bit))
    widened = IMAGES[:2] * np.uint16(257)
    assert_arrays_equal(
        dp.load(tmp_path).raw_images, np.stack([widened[0], pixels_16_bit, widened[1]])
    )
    write(tmp_path / "d.tif", encode_tiff(pixels_16_bit.astype("f4")))
    with pytest.raises(dp.DataError, match=r"no common scale.*d\.tif"):
        dp.load(tmp_path)


@pytest.mark.parametrize("format_name", ["TIFF", "GIF", "PNG", "WEBP"])
def test_extra_frames_are_rejected(format_name, tmp_path):
    first, second = (Image.fromarray(image[..., 0]) for image in IMAGES[:2])
    content = encode_with_pillow(first, format_name, save_all=True, append_images=[second])
    with pytest.raises(dp.DataError, match="2 pages or frames"):
        load_image(tmp_path, content)


@pytest.mark.parametrize("dtype", ["u1", "u2"])
@pytest.mark.parametrize("extra_tags", [{}, {338: 0}])
def test_extra_band_is_dropped_only_on_request(dtype, extra_tags, tmp_path):
    content = encode_tiff(pixels := make_random_array((4, 6, 4), dtype), extra_tags=extra_tags)
    with pytest.raises(dp.DataError, match="1 band"):
        load_image(tmp_path, content)
    assert_arrays_equal(load_image(tmp_path, content, channels=3), pixels[..., :3])


@pytest.mark.parametrize("format_name", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(
    "exif",
    [
        b"not a TIFF header",
        b"II*\0\xff\xff\0\0",
        b"II*\0\x08\0\0\0\x09\0\x12\x01",
        b"II*\0\x08\0\0\0\x01\0\x12\x01\x02\0\x02\0\0\0x\0\0\0\0\0\0\0",
    ],
)
def test_malformed_exif_is_ignored(format_name, exif, tmp_path):
    image = Image.fromarray(make_random_array((4, 6, 3)))
    expected = load_image(tmp_path, encode_with_pillow(image, format_name))
    content = encode_with_pillow(image, format_name, exif=b"Exif\0\0" + exif)
    assert_arrays_equal(load_image(tmp_path, content), expected)


def test_truncated_image_is_rejected_despite_load_truncated_images(tmp_path, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    content = encode_with_pillow(Image.fromarray(make_random_array((64, 64))), "JPEG")
    write(tmp_path / "b.png", png(make_random_array((64, 64))))
    with pytest.raises(dp.DataError, match=r"a\.png: .*truncated"):
        load_image(tmp_path, content[:-500])
    assert ImageFile.LOAD_TRUNCATED_IMAGES


def test_corrupt_exif_resolution_does_not_reject_a_jpeg():
    exif, random = Image.Exif(), np.random.default_rng(0)
    exif.update({271: "maker", 282: 72.0, 283: 72.0, 296: 2})
    jfif = encode_with_pillow(Image.new("L", (4, 4), 100), "JPEG")
    settings = {"size": None, "channels": None, "background": (0, 0, 0), "expected_size": None}
    files = []
    for _ in range(200):
        block = bytearray(exif.tobytes())
        block[random.integers(6, len(block))] = random.choice([0, 1, 2, 5, 7, 255])
        # It replaces the JFIF segment, so that Pillow looks for the resolution in it.
        files.append(jfif[:2] + b"\xff\xe1" + (len(block) + 2).to_bytes(2) + block + jfif[20:])
    with warnings.catch_warnings(action="ignore"):
        assert set(decode_chunk(files, settings)) == {(4, 4, 1, bytes([100] * 16), "uint8")}
