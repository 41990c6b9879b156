"""Encoded images, and Pillow's decoding of them as the reference."""

import io

import numpy as np
from PIL import Image, ImageOps

from datapipe.sources.photos.column import DecodeOptions, EncodedColumn
from datapipe.sources.photos.stores import RangeStore


def create_photo(height, width, seed=0):
    """Return RGB pixels with both smooth areas and noise."""
    rng = np.random.default_rng(seed)
    coarse = Image.fromarray(rng.integers(0, 236, (5, 5, 3), np.uint8))
    noise = rng.integers(0, 20, (height, width, 3), np.uint8)
    return np.asarray(coarse.resize((width, height), Image.Resampling.BILINEAR)) + noise


def encode(pixels, image_format="JPEG", mode="RGB", orientation=None, **options):
    if orientation:
        options["exif"] = exif = Image.Exif()
        exif[274] = orientation
    file = io.BytesIO()
    Image.fromarray(pixels).convert(mode).save(file, image_format, **options)
    return file.getvalue()


def decode_with_pillow(content, reduction=1, mode="RGB"):
    image = Image.open(io.BytesIO(content))
    image.draft(None, (image.width // reduction, image.height // reduction))
    return np.atleast_3d(ImageOps.exif_transpose(image).convert(mode))


def create_file_column(directory, contents, **options):
    directory.mkdir(exist_ok=True)
    paths = [directory / f"{index}.jpg" for index in range(len(contents))]
    for path, content in zip(paths, contents, strict=True):
        path.write_bytes(content)
    return EncodedColumn.from_paths(paths, **options)


def create_range_column(contents, is_tiled=False, **options):
    offsets = np.cumsum([0, *map(len, contents)])
    content = np.frombuffer(b"".join(contents), np.uint8)
    store = RangeStore("table", content, offsets[:-1], offsets[1:], is_tiled)
    return EncodedColumn([store], DecodeOptions(**options))


def decode_batch(
    column, rows, minimum_size=None, find_regions=None, allocate=None, substitute=None
):
    arguments = minimum_size, find_regions, allocate, lambda decoded: decoded, substitute
    return column.submit_rows(rows, *arguments).wait()


def allocate_exactly(byte_count):
    return np.full(byte_count, 77, np.uint8)


def check_random_regions(column, expected, minimum_size, allocate, seed=0):
    """Check that random regions of each row equal those of the `expected` whole images."""
    rows, rng, regions = np.tile(np.arange(column.row_count), 12), np.random.default_rng(seed), []

    def find_regions(sizes):
        starts = rng.integers(0, sizes)
        regions.extend(np.hstack([starts, rng.integers(1, sizes - starts + 1)]))
        return np.array(regions)

    decoded = decode_batch(column, rows, minimum_size, find_regions, allocate)
    channels = column.field.shape[2]
    for index, (row, (top, left, height, width)) in enumerate(zip(rows, regions, strict=True)):
        _, *size, stored_top, stored_left, _, _ = decoded.descriptors[index]
        assert tuple(size) == expected[row].shape[:2]
        assert stored_top <= top
        assert stored_left <= left
        stored = decoded.get_region(index, channels)
        assert len(stored) >= top + height - stored_top
        assert stored.shape[1] >= left + width - stored_left
        reference = expected[row][stored_top:, stored_left:][: len(stored), : stored.shape[1]]
        np.testing.assert_array_equal(stored, reference)
    if allocate:
        np.testing.assert_array_equal(decoded.descriptors[:, 3:], regions)
        assert len(decoded.buffer) == np.prod(np.array(regions)[:, 2:], axis=1).sum() * channels
