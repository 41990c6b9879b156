"""The pixels of encoded columns, whole and by region."""

import io
import pickle

import numpy as np
import pytest
from PIL import Image

from datapipe.core.errors import DataError
from datapipe.sources.photos import capacity
from datapipe.sources.photos.column import MinimumSize
from datapipe.sources.photos.options import select_reduction
from tests.sources.photos.helpers import (
    allocate_exactly,
    check_random_regions,
    create_file_column,
    create_photo,
    create_range_column,
    decode_batch,
    decode_with_pillow,
    encode,
)

PHOTO = create_photo(203, 149)
XMP = b'<x:xmpmeta><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'
JPEGS = [
    *(encode(PHOTO, subsampling=subsampling) for subsampling in range(3)),
    *(encode(PHOTO, orientation=orientation) for orientation in range(1, 10)),
    encode(PHOTO, xmp=XMP),
    encode(PHOTO, progressive=True),
    encode(PHOTO, restart_marker_blocks=3),
    encode(PHOTO, keep_rgb=True),
    encode(PHOTO, mode="L"),
    encode(PHOTO, mode="CMYK", orientation=6),
    encode(PHOTO) + b"data that a camera appended",
    encode(PHOTO)[:-2] + bytes(9) + b"\xff\xd9",
    encode(PHOTO).replace(b"JFIF\0\1", b"JFIF\0\3"),  # A warning about the header.
]


@pytest.mark.parametrize("allocate", [None, allocate_exactly])
@pytest.mark.parametrize("reduction", [1, 2, 4, 8])
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_jpeg_regions_equal_pillow(tmp_path, mode, reduction, allocate):
    column = create_file_column(tmp_path, JPEGS, channels=len(mode))
    expected = [decode_with_pillow(content, reduction, mode) for content in JPEGS]
    side = 149 // reduction
    check_random_regions(column, expected, MinimumSize(side, side, 0), allocate)


@pytest.mark.parametrize("allocate", [None, allocate_exactly])
def test_other_formats_and_tiny_images_are_not_reduced(allocate):
    contents = [encode(PHOTO, name) for name in ("PNG", "BMP", "WEBP", "GIF", "TIFF")]
    contents += [encode(PHOTO, name, orientation=6) for name in ("PNG", "WEBP", "TIFF")]
    contents += [encode(create_photo(*size)) for size in [(1, 1), (7, 40), (40, 3)]]
    column, expected = create_range_column(contents), list(map(decode_with_pillow, contents))
    check_random_regions(column, expected, MinimumSize(1, 1, 1), allocate)
    assert column.read_sizes().tolist() == [list(image.shape[:2]) for image in expected]


def test_sizes_follow_orientation_and_long_headers(tmp_path):
    contents = [*JPEGS, encode(PHOTO, orientation=8, icc_profile=bytes(100_000))]
    expected = [decode_with_pillow(content).shape[:2] for content in contents]
    np.testing.assert_array_equal(create_file_column(tmp_path, contents).read_sizes(), expected)


def test_alpha_is_composited_on_background():
    Image.new("RGBA", (3, 2), (9, 9, 9, 0)).save(file := io.BytesIO(), "PNG")
    [pixels] = create_range_column([file.getvalue()], background=(1, 2, 3)).read_rows()
    assert pixels.tolist() == [[[1, 2, 3]] * 3] * 2


@pytest.mark.parametrize(
    ("minimum_size", "expected"),
    [
        (None, 1),
        ((1, 1, 1), 8),
        ((250, 1, 1), 4),
        ((251, 1, 1), 2),
        ((1, 401, 1), 1),
        ((1, 1, 50_000), 4),
        ((1, 1, 50_001), 2),
    ],
)
def test_reduction_keeps_minimum_size(minimum_size, expected):
    assert select_reduction(1000, 800, minimum_size and MinimumSize(*minimum_size)) == expected


def test_regions_are_clipped_to_images():
    regions = np.array([[-5, -5, 10, 999], [500, 500, 4, 4], [3, 3, 0, 0]])
    column = create_range_column(JPEGS[:3])
    decoded = decode_batch(column, [0, 1, 2], None, lambda _: regions, allocate_exactly)
    assert decoded.descriptors[:, 3:].tolist() == [[0, 0, 5, 149], [202, 148, 1, 1], [3, 3, 1, 1]]


def test_selected_concatenated_and_pickled_column_reads_same_rows(tmp_path):
    contents = [encode(create_photo(20 + index, 30, index)) for index in range(6)]
    files, ranges = create_file_column(tmp_path, contents[:3]), create_range_column(contents[3:])
    column = files.concatenate([ranges.select_rows(np.array([2, 0]))]).select_rows([4, 1, 3])
    assert column.skipped is files.skipped
    for pixels, row in zip(pickle.loads(pickle.dumps(column)).read_rows(), [3, 1, 5], strict=True):
        np.testing.assert_array_equal(pixels, decode_with_pillow(contents[row]))
    with pytest.raises(DataError, match="same channels=, got 3 and 1"):
        files.concatenate([ranges.replace_options(channels=1)])


def test_checksum_depends_on_rows_but_not_on_directory_or_mode(tmp_path):
    first = create_file_column(tmp_path / "first", JPEGS[:3])
    second = create_file_column(tmp_path / "second", JPEGS[:3], decode_mode="once")
    assert first.compute_checksum([0, 2]) == second.compute_checksum([0, 2])
    for column in first, create_range_column(JPEGS[:3]):
        assert column.compute_checksum([0, 2]) != column.compute_checksum([0, 1])


def test_decode_all_is_cached_until_file_changes(tmp_path, cache):
    def decode_all(contents):
        minimum_size = MinimumSize(60, 60, 0)
        decoded = column.from_paths(column.stores[0].paths).decode_all(minimum_size)
        for pixels, content in zip(decoded.read_rows(), contents, strict=True):
            np.testing.assert_array_equal(pixels, decode_with_pillow(content, 2))
        assert decoded.segments[0].map_reference
        [entry] = cache.glob("*.arrow")
        return entry.stat().st_mtime_ns

    column = create_file_column(tmp_path, JPEGS)
    assert decode_all(JPEGS) == decode_all(JPEGS)
    (tmp_path / "0.jpg").write_bytes(replacement := encode(create_photo(130, 140, 1)))
    decode_all([replacement, *JPEGS[1:]])


def test_automatic_mode_decodes_only_what_fits(tmp_path, monkeypatch):
    monkeypatch.setattr(capacity, "read_memory_limit", lambda: 2 * PHOTO.size)
    column = create_file_column(tmp_path, JPEGS[:3], is_mode_automatic=True)
    assert column.decode_all(None) is None
    assert column.decode_all(MinimumSize(60, 60, 0)).row_count == 3
    assert column.replace_options(is_mode_automatic=False).decode_all(None).row_count == 3
