"""Parsing a JPEG's header, and decoding its first rows with libjpeg-turbo."""

import re
import struct
from typing import Any, NamedTuple

import numpy as np
import simplejpeg
from numpy.typing import NDArray

from datapipe.sources.images.pillow_decoder import read_orientation

_BASELINE, _PROGRESSIVE, _START_OF_SCAN, _APP1, _MARKER_PREFIX = 0xC0, 0xC2, 0xDA, 0xE1, 0xFF
_STANDALONE_MARKERS = {*range(0xD0, 0xDA), 0xFF}  # They have no length.
START_OF_IMAGE, _END_OF_IMAGE = b"\xff\xd8", b"\xff\xd9"
_END_OF_IMAGE_PATTERN = re.compile(_END_OF_IMAGE)
_SEGMENT_START, _FRAME = struct.Struct(">BBH"), struct.Struct(">BHHB")
_SIZE_OFFSET = 5  # Of the height and the width, after a frame's marker.
# An EXIF entry that gives the orientation as 1, for each byte order.
_UPRIGHT_ENTRIES = {
    b"II": ("<", struct.pack("<HHIH", 274, 3, 1, 1)),
    b"MM": (">", struct.pack(">HHIH", 274, 3, 1, 1)),
}
_XMP_ROTATION = re.compile(rb'tiff:Orientation(?!(="|>)1)')
_EXIF_PREFIX, _EXIF_ENTRY_BYTES = b"Exif\0\0", 12
# Matches libjpeg's warnings about entropy-coded data, after which it still writes every row. In a
# header, extraneous bytes would stop simplejpeg, but `parse_header` rejects them.
_SCAN_WARNING = re.compile(
    r"Corrupt JPEG data: (\d+ extraneous|premature end|bad Huffman|found marker)"
)
_CONTEXT_ROWS = 2  # Chroma upsampling interpolates with the next row.
_SMOOTHING_ROWS = 96  # An incomplete progressive image is smoothed with two further rows of blocks.


class JpegHeader(NamedTuple):
    height: int  # As stored, before the orientation is applied.
    width: int
    component_count: int
    is_progressive: bool
    orientation: int  # The EXIF value, from 1 to 8.
    size_offset: int
    scan_offset: int


def parse_header(content: memoryview) -> JpegHeader | None:
    """Return None unless `content` starts with a well-formed header of an 8-bit Huffman JPEG."""
    if bytes(content[:2]) != START_OF_IMAGE:
        return None
    offset, frame_offset, metadata = 2, 0, []
    try:
        while True:
            prefix, marker, length = _SEGMENT_START.unpack_from(content, offset)
            if (
                prefix != _MARKER_PREFIX
                or marker < _BASELINE
                or marker in _STANDALONE_MARKERS
                or length < 2
            ):
                return None
            if marker <= _PROGRESSIVE:
                if frame_offset:
                    return None
                frame_offset = offset
            elif marker == _APP1:
                metadata.append(content[offset + 4 : offset + 2 + length])
            offset += 2 + length
            if marker == _START_OF_SCAN:
                break
        precision, height, width, component_count = _FRAME.unpack_from(content, frame_offset + 4)
    except struct.error:
        return None
    if not (frame_offset and height and width) or precision != 8 or offset > len(content):
        return None
    is_upright = all(map(_is_upright, metadata))
    orientation = 1 if is_upright else read_orientation(bytes(content[:offset]))
    is_progressive = content[frame_offset + 1] == _PROGRESSIVE
    size_offset = frame_offset + _SIZE_OFFSET
    return JpegHeader(
        height, width, component_count, is_progressive, orientation, size_offset, offset
    )


def _is_upright(segment: memoryview) -> bool:
    """Return whether an APP1 segment certainly rotates nothing. This saves calling Pillow."""
    if bytes(segment[: len(_EXIF_PREFIX)]) != _EXIF_PREFIX:
        return not _XMP_ROTATION.search(segment)
    tiff = segment[len(_EXIF_PREFIX) :]
    try:
        byte_order, upright_entry = _UPRIGHT_ENTRIES[bytes(tiff[:2])]
        [offset] = struct.unpack_from(f"{byte_order}I", tiff, 4)
        [entry_count] = struct.unpack_from(f"{byte_order}H", tiff, offset)
    except (KeyError, struct.error):
        return False
    entries = bytes(tiff[offset + 2 :][: entry_count * _EXIF_ENTRY_BYTES])
    is_complete = len(entries) == entry_count * _EXIF_ENTRY_BYTES
    return is_complete and entries.count(upright_entry[:2]) == entries.count(upright_entry)


def check_complete(content: memoryview, header: JpegHeader) -> None:
    """Raise `ValueError` for a truncated file, which decoding its first rows would not reveal."""
    # Entropy-coded data cannot contain the marker. Cameras append other data after it.
    if content[-2:] != _END_OF_IMAGE and not _END_OF_IMAGE_PATTERN.search(
        content, header.scan_offset
    ):
        raise ValueError("image file is truncated: it has no end-of-image marker")


def count_decoded_rows(header: JpegHeader, reduction: int, row_count: int) -> int:
    """Return how many reduced rows to decode, so that `row_count` equal the whole image's."""
    margin = _SMOOTHING_ROWS if header.is_progressive else _CONTEXT_ROWS
    return min(row_count + margin, -(-header.height // reduction))


def decode_rows(
    content: memoryview, header: JpegHeader, reduction: int, output: NDArray[np.uint8]
) -> bool:
    """Decode the first rows into `(rows, width, channels)`. Return False if Pillow must decode.

    The decoder stops early because the height in `content` is lowered during the call.
    """
    row_count, width, _ = output.shape
    lowered_height = min(row_count * reduction, header.height)
    struct.pack_into(">H", content, header.size_offset, lowered_height)
    try:
        return decode_into(content, output, width if reduction > 1 else 0, False)
    except ValueError as error:
        # The rows that are left over cause a warning, and Pillow ignores all of this kind.
        # `strict=False` would also hide an error that follows a warning.
        return bool(_SCAN_WARNING.match(str(error)))
    finally:
        struct.pack_into(">H", content, header.size_offset, header.height)


def decode_into(
    content: Any, output: NDArray[np.uint8], reduced_width: int, replicates_chroma: bool
) -> bool:
    """Decode into a contiguous array. Return whether the image has exactly its shape."""
    colorspace = "RGB" if output.shape[2] == 3 else "GRAY"
    pixels = simplejpeg.decode_jpeg(
        content, colorspace, False, replicates_chroma, 0, reduced_width, 1, output
    )
    return bool(pixels.shape == output.shape)
