"""Faulty images, and the life cycle of the decoding threads."""

import io
import os
import struct
import sys
import threading
import time

import numpy as np
import pytest
from PIL import Image, ImageFile

from datapipe.core.errors import DataError
from datapipe.sources.photos import buffers, threads
from tests.helpers import run_python
from tests.sources.photos.helpers import (
    create_file_column,
    create_photo,
    create_range_column,
    decode_batch,
    decode_with_pillow,
    encode,
)

PHOTO = create_photo(120, 90)
JPEG = encode(PHOTO)
SIZE_OFFSET = JPEG.index(b"\xff\xc0") + 5
Image.fromarray(np.full((4, 4), 999, np.uint16)).save(WIDE_PNG := io.BytesIO(), "PNG")
FAULTS = {
    "truncated: it has no end": JPEG[:-40],
    "is truncated": encode(PHOTO, "PNG")[:-400],
    "file is truncated": encode(PHOTO, "BMP")[:-400],
    "it is empty": b"",
    "no format": b"text",
    "exceed the limit": JPEG[:SIZE_OFFSET]
    + struct.pack(">HH", 60000, 60000)
    + JPEG[SIZE_OFFSET + 4 :],
    "lose precision": WIDE_PNG.getvalue(),
    "broken data stream": JPEG.replace(b"\xff\xc4\x00\x1f\x00\x00", b"\xff\xc4\x00\x1f\x00\xff"),
}


def select_first_pixel(sizes):
    return np.tile([0, 0, 1, 1], (len(sizes), 1))


@pytest.mark.parametrize("pads_truncated_files", [False, True])
@pytest.mark.parametrize("cause", FAULTS)
def test_fault_raises_with_path(tmp_path, monkeypatch, cause, pads_truncated_files):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", pads_truncated_files)
    column = create_file_column(tmp_path, [JPEG, FAULTS[cause]])
    with pytest.raises(DataError, match=rf"1\.jpg cannot be used: .*{cause}"):
        decode_batch(column, [0, 1], None, select_first_pixel, None, lambda row, attempt: 0)


def test_modified_or_removed_file_raises(tmp_path):
    column = create_file_column(tmp_path, [JPEG, JPEG])
    decode_batch(column, [0, 1])
    os.utime(tmp_path / "0.jpg", (1, 1))
    (tmp_path / "1.jpg").unlink()
    for row, cause in enumerate(["it was modified", "No such file"]):
        with pytest.raises(DataError, match=rf"{row}\.jpg cannot be used: {cause}"):
            decode_batch(column, [row])


def test_skip_substitutes_and_lists_faulty_files(tmp_path):
    contents = [*FAULTS.values(), JPEG]
    column = create_file_column(tmp_path, contents, on_error="skip")
    decoded = decode_batch(column, [0, 8, 7], substitute=lambda row, attempt: row + attempt + 1)
    assert decoded.row_indices.tolist() == [8, 8, 8]
    for index in range(3):
        np.testing.assert_array_equal(decoded.get_region(index, 3), decode_with_pillow(JPEG))
    assert sorted(column.skipped) == [str(tmp_path / f"{index}.jpg") for index in range(8)]
    for substitute in None, lambda row, attempt: row:
        with pytest.raises(DataError, match=r"0\.jpg cannot be used"):
            decode_batch(column, [0], substitute=substitute)
    assert column.decode_all(None) is None


def test_find_unreadable_rows_returns_faulty_rows_also_from_cache(tmp_path):
    for _ in range(2):
        column = create_file_column(tmp_path, [JPEG, *FAULTS.values(), JPEG])
        for _ in range(2):
            assert column.find_unreadable_rows(np.arange(2, 10)).tolist() == list(range(2, 9))
            assert len(column.skipped) == 7
            column.skipped.clear()


def test_mutated_jpeg_decodes_as_pillow_or_raises():
    rng = np.random.default_rng(0)
    for _ in range(150):
        content = bytearray(JPEG)
        content[rng.integers(2, 900)] = rng.integers(256)
        try:
            [pixels] = create_range_column([content]).read_rows()
        except DataError:
            continue
        np.testing.assert_array_equal(pixels, decode_with_pillow(content))


def test_exception_of_callback_reaches_caller():
    with pytest.raises(ZeroDivisionError):
        decode_batch(create_range_column([JPEG]), [0], None, lambda sizes: 1 / 0)


def test_cancelled_future_does_not_finish():
    column, finished, is_cancelled = create_range_column([JPEG]), [], threading.Event()

    def find_regions(sizes):
        is_cancelled.wait(10)
        return select_first_pixel(sizes)

    future = column.submit_rows([0], None, find_regions, None, finished.append)
    future.cancel()
    is_cancelled.set()
    with pytest.raises(RuntimeError, match="cancelled"):
        future.wait()
    decode_batch(column, [0] * 20)
    assert not finished


def test_buffer_is_reused_only_after_its_last_view():
    buffers.release_free_blocks()
    view = buffers.allocate_pooled(1000)[10:]
    address = view.ctypes.data - 10
    assert (other := buffers.allocate_pooled(1000)).ctypes.data != address
    del view
    assert buffers.allocate_pooled(900).ctypes.data == address != other.ctypes.data


def test_idle_threads_exit(monkeypatch):
    monkeypatch.setattr(threads, "_IDLE_TIMEOUT_SECONDS", 0.01)
    monkeypatch.setattr(threads, "_pool", threads._ThreadPool())
    earlier_threads = set(threading.enumerate())
    for _ in range(2):
        assert decode_batch(create_range_column([JPEG]), [0]).row_indices == [0]
        deadline = time.monotonic() + 10
        while set(threading.enumerate()) - earlier_threads:
            assert time.monotonic() < deadline
            time.sleep(0.01)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_pending_future_survives_fork_and_interpreter_exits():
    script = """
import os, warnings
from tests.sources.photos.helpers import *
warnings.simplefilter("ignore", DeprecationWarning)
column = create_range_column([encode(create_photo(300, 300))])
submit = lambda: column.submit_rows([0] * 200, None, None, None, lambda d: len(d.row_indices))
future = submit()
if not (child := os.fork()):
    os._exit(future.wait())
print(future.wait(), os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
pending = [submit() for _ in range(1000)]
"""
    assert run_python(script) == "200 200"


def test_switch_interval_is_lowered_only_while_decoding(monkeypatch):
    monkeypatch.setattr(threads, "_pool", threads._ThreadPool())
    column, original = create_range_column([JPEG]), sys.getswitchinterval()
    future = column.submit_rows([0], None, None, None, lambda _: sys.getswitchinterval())
    assert future.wait() < 0.0002
    assert sys.getswitchinterval() == original
