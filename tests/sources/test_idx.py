import gzip
import struct
import tracemalloc

import numpy as np
import pytest

import datapipe as dp
from datapipe.sources.formats.idx import read_idx
from tests.helpers import IDX_CODES, assert_arrays_equal, encode_idx, make_random_array

ARRAY = make_random_array((30, 7, 5))
VALID = encode_idx(ARRAY)
COMPRESSED = gzip.compress(VALID)
OVERSIZED_HEADER = struct.pack(">HBB3I", 0, 8, 3, 2**31, 2**10, 2**10) + bytes(100)


@pytest.mark.parametrize("dtype", IDX_CODES)
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize("name", ["plain", "named.gz"])
def test_every_dtype_loads_regardless_of_suffix(dtype, compress, name, tmp_path):
    array = make_random_array((3, 4, 5), dtype)
    (tmp_path / name).write_bytes(compress(encode_idx(array)))
    assert_arrays_equal(read_idx(tmp_path / name), array)


@pytest.mark.parametrize(
    "content", [gzip.compress(VALID[:9]) + gzip.compress(VALID[9:]), COMPRESSED + bytes(512)]
)
def test_gzip_with_several_members_or_padding_loads(content, tmp_path):
    (tmp_path / "file").write_bytes(content)
    assert_arrays_equal(read_idx(tmp_path / "file"), ARRAY)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (VALID[:3], "truncated"),
        (VALID[:10], "truncated"),
        (VALID[:-1], "truncated"),
        (VALID + b"x", "longer than its header"),
        (gzip.compress(VALID[:-1]), "truncated"),
        (gzip.compress(VALID + b"x"), "longer than its header"),
        (COMPRESSED[:-20], "truncated"),
        (COMPRESSED[:-8] + b"oops" + COMPRESSED[-4:], "corrupt"),
        (gzip.compress(COMPRESSED), "gzipped twice"),
        (OVERSIZED_HEADER, "header is wrong"),
        (gzip.compress(OVERSIZED_HEADER), "header is wrong"),
        (encode_idx(np.zeros((0, 3), np.uint8)), "empty"),
        (b"\n<!DOCTYPE html><title>404</title>", "HTML"),
        (b"version https://git-lfs.example/spec/v1\n", "Git LFS"),
        (b"\0\0\x07\x01\0\0\0\0", "00 00 07 01"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_file_is_rejected_without_large_allocation(content, cause, tmp_path):
    (tmp_path / "bad.gz").write_bytes(content)
    tracemalloc.start()
    try:
        with pytest.raises(dp.DataError, match=rf"bad\.gz .*{cause}"):
            read_idx(tmp_path / "bad.gz")
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()
