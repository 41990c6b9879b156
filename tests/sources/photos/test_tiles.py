"""Tiled JPEG."""

import struct
import zlib

import numpy as np
import pytest
import simplejpeg

import datapipe as dp
from datapipe.core.errors import DataError
from datapipe.sources.photos.column import MinimumSize
from datapipe.sources.photos.packing import encode_image
from tests.helpers import ROOT
from tests.sources.photos.helpers import (
    allocate_exactly,
    check_random_regions,
    create_photo,
    create_range_column,
    decode_batch,
    decode_with_pillow,
)

SIZES = [(100, 130), (97, 64), (128, 161), (99, 129)]
TILED = [encode_image(create_photo(*size, i), None, 90 - i // 3) for i, size in enumerate(SIZES)]


@pytest.mark.parametrize("allocate", [None, allocate_exactly])
@pytest.mark.parametrize("reduction", [1, 2, 4, 8])
@pytest.mark.parametrize("channels", [1, 3])
def test_regions_equal_whole_standard_jpeg(channels, reduction, allocate):
    expected = []
    for content, (height, width) in zip(TILED, SIZES, strict=True):
        colorspace, min_height = "RGB" if channels == 3 else "GRAY", -(-height // reduction)
        whole = simplejpeg.decode_jpeg(content, colorspace, False, True, min_height)
        expected.append(whole[:, : -(-width // reduction)])
    column = create_range_column(TILED, is_tiled=True, channels=channels)
    check_random_regions(column, expected, MinimumSize(97 // reduction, 0, 0), allocate)


def test_encoding_is_close_to_original_and_respects_max_size():
    photo = create_photo(100, 130)
    assert abs(decode_with_pillow(TILED[0])[:, :130] - photo.astype(int)).mean() < 6
    contents = [encode_image(p, 65, 90) for p in (photo, photo[:1], photo[:9, :9, :1])]
    column = create_range_column(contents, is_tiled=True)
    assert column.read_sizes().tolist() == [[50, 65], [1, 65], [9, 9]]
    assert np.ptp(column.read_rows()[2], axis=2).max() == 0
    assert column.replace_options(size=(8, 6)).read_rows().shape == (3, 8, 6, 3)


def test_corrupt_trailer_raises():
    for offset in range(1, 20 + 4 * 36):
        content = bytearray(TILED[0])
        content[-offset] ^= 0x10
        with pytest.raises(DataError, match="row 2 of table cannot be used"):
            decode_batch(create_range_column([TILED[1], content], is_tiled=True), [0, 1])


@pytest.mark.parametrize("value", [0, 700, 2**31, 2**32 - 1])
@pytest.mark.parametrize("tile_index", [1, 5, 35])
def test_invalid_offset_with_valid_checksum_raises(tile_index, value):
    content, index_offset = bytearray(TILED[0]), len(TILED[0]) - 20 - 4 * 36
    struct.pack_into("<I", content, index_offset + 4 * tile_index, value)
    header = content[: struct.unpack_from("<I", content, index_offset)[0]]
    checksum = zlib.crc32(header + content[index_offset:-8])
    struct.pack_into("<I", content, len(content) - 8, checksum)
    with pytest.raises(DataError, match="row 1 of table cannot be used"):
        decode_batch(create_range_column([content], is_tiled=True), [0])


def test_corrupt_tile_is_attributed_to_its_image():
    corrupt = TILED[0][:2000] + b"\xff\xd9" + TILED[0][2002:]
    column = create_range_column([TILED[0], corrupt], is_tiled=True, on_error="skip")
    decoded = decode_batch(column, [0] * 30 + [1, 0], substitute=lambda row, attempt: 0)
    assert not decoded.row_indices.any()
    assert list(column.skipped) == ["row 2 of table"]
    np.testing.assert_array_equal(decoded.get_region(30, 3), column.read_rows(0))


def test_packed_file_of_earlier_release_opens():
    data = dp.load(ROOT / "tests/fixtures/packed-v2-tiled.arrow", decode="per_batch")
    assert data.image_sizes.tolist() == [[20, 40], [33, 10]]
    for pixels, color in zip(data.raw_images, [(200, 40, 40), (40, 40, 200)], strict=True):
        assert abs(pixels - np.array(color)).max() <= 2
