"""Tiled JPEG: a standard JPEG whose restart intervals are tiles that decode on their own.

The width is padded to whole tiles of 16 x 32 pixels, at 4:2:0. Two parts follow the end-of-image
marker, in little-endian uint32. The index has the offset of each tile, in row-major order, and
then its own. A tile ends with its restart marker, and the last with the end-of-image marker. The
footer has the true height and width, the offset of the size in the frame header, a CRC-32 of the
JPEG header, the index and those three values, and a signature.
"""

import io
import struct
import zlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from datapipe.sources.images.pillow_decoder import check_pixel_count
from datapipe.sources.photos import jpeg
from datapipe.sources.photos.options import MinimumSize, Region, select_reduction

TILE_HEIGHT, TILE_WIDTH = 16, 32
MAX_SIDE = 65472  # The whole tiles within libjpeg's limit of 65,500 pixels.
_FOOTER, _SIGNATURE = struct.Struct("<4I4s"), b"dpt1"
_UNCHECKED_BYTES = 8  # The checksum and the signature.
_RESTART_MARKERS, _END_OF_IMAGE = bytes(range(0xD0, 0xD8)), 0xD9
_OFFSET = np.dtype("<u4")


def encode_tiled(pixels: NDArray[np.uint8], quality: int) -> bytes:
    """Return the tiled JPEG of `(H, W, C)` pixels, with 1 or 3 channels."""
    height, width, _ = pixels.shape
    if max(height, width) > MAX_SIDE:
        raise ValueError(f"its size {height} x {width} exceeds {MAX_SIDE:,}: pass max_size=")
    padded = np.pad(pixels, ((0, 0), (0, -width % TILE_WIDTH), (0, 0)), "edge")
    # A gray JPEG has smaller blocks, so gray is stored as color, whose chroma costs a few bits.
    image = Image.fromarray(padded if padded.shape[2] == 3 else padded[..., 0]).convert("RGB")
    file = io.BytesIO()
    image.save(file, "JPEG", quality=quality, subsampling="4:2:0", restart_marker_blocks=2)
    content = file.getvalue()
    header = jpeg.parse_header(memoryview(content))
    assert header
    scan = np.frombuffer(content, np.uint8, offset=header.scan_offset)
    prefixes = np.flatnonzero(scan[:-1] == 0xFF)
    tile_ends = prefixes[scan[prefixes + 1] != 0] + 2  # Before a zero, 0xFF is data.
    if len(tile_ends) != -(-height // TILE_HEIGHT) * -(-width // TILE_WIDTH):
        raise RuntimeError("Pillow ignored restart_marker_blocks: upgrade it")
    index: bytes = (np.concatenate([[0], tile_ends]) + header.scan_offset).astype(_OFFSET).tobytes()
    trailer = index + struct.pack("<3I", height, width, header.size_offset)
    checksum = zlib.crc32(trailer, zlib.crc32(content[: header.scan_offset]))
    return content + trailer + struct.pack("<I4s", checksum, _SIGNATURE)


class TiledImage:
    """A tiled JPEG whose index has been validated. Its sizes are those after the reduction."""

    __slots__ = (
        "column_count",
        "content",
        "header_parts",
        "height",
        "index_offset",
        "reduction",
        "width",
    )

    def __init__(self, content: memoryview, minimum_size: MinimumSize | None) -> None:
        if len(content) < _FOOTER.size:
            raise ValueError("it is too short for a tiled JPEG")
        height, width, size_offset, checksum, signature = _FOOTER.unpack(content[-_FOOTER.size :])
        self.content, self.column_count = content, -(-width // TILE_WIDTH)
        index_bytes = _OFFSET.itemsize * (-(-height // TILE_HEIGHT) * self.column_count + 1)
        self.index_offset = offset = len(content) - _FOOTER.size - index_bytes
        if (
            signature != _SIGNATURE
            or offset < 0
            or not 0 < min(height, width) <= max(height, width) <= MAX_SIDE
        ):
            raise ValueError("its tile index is missing or corrupt")
        check_pixel_count(height, width)
        header = content[: int.from_bytes(content[offset : offset + 4], "little")]
        if checksum != zlib.crc32(content[offset:-_UNCHECKED_BYTES], zlib.crc32(header)):
            raise ValueError("its tile index is corrupt: the checksum differs")
        self.header_parts = bytes(header[:size_offset]), bytes(header[size_offset + 4 :])
        self.reduction = reduction = select_reduction(height, width, minimum_size)
        self.height, self.width = -(-height // reduction), -(-width // reduction)

    def align_region(self, region: Region) -> Region:
        """Return the whole tiles under `region`, which may extend beyond the image."""
        top, left, height, width = region
        tile_height, tile_width = TILE_HEIGHT // self.reduction, TILE_WIDTH // self.reduction
        bottom, right = top + height, left + width
        top, left = top - top % tile_height, left - left % tile_width
        return top, left, bottom + -bottom % tile_height - top, right + -right % tile_width - left


def decode_tiles(
    images: Sequence[TiledImage], regions: Sequence[Region], output: NDArray[np.uint8]
) -> None:
    """Decode aligned regions as one JPEG, in which each lies below the previous one.

    One call for several images saves GIL acquisitions, and the decoder's setup.

    Args:
        images: They have the same `header_parts` and `reduction`.
        regions: They have the same width.
        output: `(total height, width, channels)`.
    """
    reduction, (height, width, _) = images[0].reduction, output.shape
    tile_height, tile_width = TILE_HEIGHT // reduction, TILE_WIDTH // reduction
    size = struct.pack(">HH", height * reduction, width * reduction)
    parts: list[bytes | memoryview] = [header := size.join(images[0].header_parts)]
    grids = []  # For each row of tiles, the offset of each tile and of the next one.
    for image, (top, left, region_height, _) in zip(images, regions, strict=True):
        content, row_stride = image.content, _OFFSET.itemsize * image.column_count
        offset = image.index_offset + top // tile_height * row_stride + left // tile_width * 4
        shape = region_height // tile_height, width // tile_width + 1
        grids.append(grid := np.ndarray(shape, _OFFSET, content, offset, (row_stride, 4)))
        previous_stop = 0
        for start, stop in grid[:, :: shape[1] - 1].tolist():
            if not previous_stop <= start < stop <= image.index_offset:
                raise ValueError("its tile index is corrupt: the offsets do not increase")
            parts.append(content[start:stop])
            previous_stop = stop
    spliced = np.frombuffer(bytearray().join(parts), np.uint8)
    offsets = np.concatenate(grids)
    tile_ends = np.cumsum(offsets[:, 1:] - offsets[:, :-1], dtype=np.int64)
    if tile_ends[-1] != len(spliced) - len(header):  # A negative length has wrapped around.
        raise ValueError("its tile index is corrupt: the offsets do not increase")
    markers = _RESTART_MARKERS * (len(tile_ends) // len(_RESTART_MARKERS) + 1)
    spliced[len(header) - 1 :][tile_ends] = np.frombuffer(markers, np.uint8, len(tile_ends))
    spliced[-1] = _END_OF_IMAGE
    # Interpolated chroma would depend on the neighboring tiles.
    if not jpeg.decode_into(spliced, output, width if reduction > 1 else 0, True):
        raise ValueError("its frame header is corrupt")
