"""Opening one encoded image, and decoding a region of it."""

from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from datapipe.sources.images import pillow_decoder
from datapipe.sources.photos import jpeg
from datapipe.sources.photos.buffers import get_scratch_buffer
from datapipe.sources.photos.options import DecodeOptions, MinimumSize, Region, select_reduction
from datapipe.sources.photos.stores import RangeStore, Store
from datapipe.sources.photos.tiles import TiledImage, decode_tiles

_HEADER_BYTES = 1 << 16
# For each EXIF orientation: whether it reverses the stored rows, reverses the stored columns, and
# then swaps the axes.
_ORIENTATIONS = {
    1: (False, False, False),
    2: (False, True, False),
    3: (True, True, False),
    4: (True, False, False),
    5: (False, False, True),
    6: (True, False, True),
    7: (True, True, True),
    8: (False, True, True),
}


class ImageDescription(NamedTuple):
    height: int  # After orientation.
    width: int
    channels: int  # That decoding gives without the option.
    is_wide: bool  # It has more than 8 bits per channel.
    is_reducible: bool = False  # By DCT scaling.


class JpegImage:
    """A JPEG whose header has been read. Its sizes are those after orientation and reduction."""

    __slots__ = ("content", "header", "height", "options", "reduction", "width")

    def __init__(
        self,
        content: memoryview,
        header: jpeg.JpegHeader,
        options: DecodeOptions,
        minimum_size: MinimumSize | None,
    ) -> None:
        self.content, self.header, self.options = content, header, options
        height, width = _get_oriented_size(header)
        self.reduction = reduction = select_reduction(height, width, minimum_size)
        self.height, self.width = -(-height // reduction), -(-width // reduction)

    def align_region(self, region: Region) -> Region:
        """Return the region around `region` that `decode_aligned` writes without a copy."""
        if self.header.orientation != 1:
            return region
        row_count = jpeg.count_decoded_rows(self.header, self.reduction, region[0] + region[2])
        return 0, 0, row_count, self.width

    def decode_aligned(self, region: Region, output: NDArray[np.uint8]) -> None:
        if self.header.orientation != 1:
            self.decode_region(region, output)
        elif not self._decode_rows(output):
            output[:] = self._decode_with_pillow()[: len(output)]

    def decode_region(self, region: Region, output: NDArray[np.uint8]) -> None:
        top, left, height, width = region
        reverses_rows, reverses_columns, swaps_axes = _ORIENTATIONS[self.header.orientation]
        shape = (self.width, self.height) if swaps_axes else (self.height, self.width)
        first_row, row_count = (left, width) if swaps_axes else (top, height)
        stop_row = shape[0] - first_row if reverses_rows else first_row + row_count
        channels = self.options.channels
        pixels = get_scratch_buffer(shape[0] * shape[1] * channels).reshape(*shape, channels)
        row_count = jpeg.count_decoded_rows(self.header, self.reduction, stop_row)
        if self._decode_rows(pixels[:row_count]):
            pixels = pixels[:: -1 if reverses_rows else 1, :: -1 if reverses_columns else 1]
            pixels = pixels.swapaxes(0, 1) if swaps_axes else pixels
        else:
            pixels = self._decode_with_pillow()
        copy_region(pixels, region, output)

    def _decode_rows(self, output: NDArray[np.uint8]) -> bool:
        # Pillow's conversions of CMYK to RGB, and of RGB to gray, differ from simplejpeg's.
        is_supported = self.header.component_count in (1, self.options.channels)
        return is_supported and jpeg.decode_rows(self.content, self.header, self.reduction, output)

    def _decode_with_pillow(self) -> NDArray[np.uint8]:
        pixels = _decode_with_pillow(self.content, self.options, self.reduction)
        if pixels.shape[:2] != (self.height, self.width):
            raise ValueError("its header is corrupt: it gives two different sizes")
        return pixels


class DecodedImage:
    """An image that was decoded when it was opened, since its format has no faster way."""

    __slots__ = ("height", "pixels", "width")

    def __init__(self, pixels: NDArray[np.uint8]) -> None:
        self.pixels = pixels
        self.height, self.width = pixels.shape[:2]

    def align_region(self, region: Region) -> Region:
        return region

    def decode_region(self, region: Region, output: NDArray[np.uint8]) -> None:
        copy_region(self.pixels, region, output)

    decode_aligned = decode_region


OpenedImage: TypeAlias = JpegImage | TiledImage | DecodedImage


def read_content(store: Store, index: int) -> memoryview:
    """Return an image's bytes, or raise `OSError` or `ValueError` with the cause."""
    if isinstance(store, RangeStore) and store.is_tiled:
        return store.get_view(index).data
    return store.read_bytes(index)


def open_image(
    content: memoryview, is_tiled: bool, options: DecodeOptions, minimum_size: MinimumSize | None
) -> OpenedImage:
    """Read an image's header and check its size, or raise `ValueError` with the cause."""
    minimum_size = minimum_size if options.allows_reduction and not options.fixed_size else None
    image: OpenedImage
    if is_tiled:
        image = TiledImage(content, minimum_size)
        image = DecodedImage(_fit_tiled(image, options)) if options.size else image
    else:
        if header := jpeg.parse_header(content):
            pillow_decoder.check_pixel_count(header.height, header.width)
            jpeg.check_complete(content, header)
        if header and not options.size:
            image = JpegImage(content, header, options, minimum_size)
        else:
            image = DecodedImage(_decode_with_pillow(content, options))
    if (size := options.fixed_size) and size != (image.height, image.width):
        raise ValueError(
            f"its size is {image.height} x {image.width}, but other images' is {size[0]} x "
            f"{size[1]}: pass size=, or transforms that give one size, to load"
        )
    return image


def decode_image(
    store: Store, index: int, options: DecodeOptions, minimum_size: MinimumSize | None = None
) -> NDArray[np.uint8]:
    """Return the `(H, W, C)` pixels of a whole image."""
    image = open_image(read_content(store, index), store.is_tiled, options, minimum_size)
    return _decode_whole(image, options.channels)


def _decode_whole(image: OpenedImage, channels: int) -> NDArray[np.uint8]:
    region = image.align_region((0, 0, image.height, image.width))
    pixels = np.empty((*region[2:], channels), np.uint8)
    if isinstance(image, TiledImage):
        decode_tiles([image], [region], pixels)
    else:
        image.decode_aligned(region, pixels)
    return pixels[: image.height, : image.width]


def describe_image(store: Store, index: int, options: DecodeOptions) -> ImageDescription:
    """Describe an image from as little of its file as possible."""
    if store.is_tiled:
        image = TiledImage(read_content(store, index), None)
        return ImageDescription(image.height, image.width, options.channels, False, True)
    content = store.read_bytes(index, _HEADER_BYTES)
    if not (header := jpeg.parse_header(content)) and len(content) == _HEADER_BYTES:
        header = jpeg.parse_header(content := store.read_bytes(index))
    if not header:
        return ImageDescription(*pillow_decoder.describe_image(bytes(content), options.background))
    pillow_decoder.check_pixel_count(header.height, header.width)
    channels = 1 if header.component_count == 1 else 3
    return ImageDescription(*_get_oriented_size(header), channels, False, True)


def copy_region(pixels: NDArray[np.uint8], region: Region, output: NDArray[np.uint8]) -> None:
    top, left, height, width = region
    pixels = pixels[top : top + height, left : left + width]
    if pixels.strides[1] == pixels.shape[2]:
        output[:] = pixels
    else:  # NumPy's inner loop would otherwise cover only the channels of one pixel.
        for channel in range(output.shape[2]):
            output[..., channel] = pixels[..., channel]


def _get_oriented_size(header: jpeg.JpegHeader) -> tuple[int, int]:
    swaps_axes = _ORIENTATIONS[header.orientation][2]
    return (header.width, header.height) if swaps_axes else (header.height, header.width)


def _decode_with_pillow(
    content: memoryview, options: DecodeOptions, reduction: int = 1
) -> NDArray[np.uint8]:
    settings = {name: getattr(options, name) for name in pillow_decoder.SETTING_NAMES}
    [result] = pillow_decoder.decode_chunk([bytes(content)], {**settings, "reduction": reduction})
    if isinstance(result, str):
        raise ValueError(result)
    height, width, channels, pixels, dtype = result
    if dtype != "uint8":
        raise ValueError(
            f"its {dtype} pixels would lose precision among 8-bit images of different sizes: "
            "pass size= and decode='once'"
        )
    return np.ndarray((height, width, channels), np.uint8, pixels)


def _fit_tiled(image: TiledImage, options: DecodeOptions) -> NDArray[np.uint8]:
    assert options.size
    whole = create_pillow_image(_decode_whole(image, options.channels))
    return np.atleast_3d(
        np.asarray(pillow_decoder.fit_image(whole, options.size, options.resize_mode))
    )


def create_pillow_image(pixels: NDArray[np.uint8]) -> Image.Image:
    return Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[..., 0])
