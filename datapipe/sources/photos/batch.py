"""The job that reads and decodes a batch of images into one buffer."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from datapipe.sources.photos.buffers import allocate_pooled, get_scratch_buffer
from datapipe.sources.photos.images import (
    DecodedImage,
    JpegImage,
    OpenedImage,
    copy_region,
    open_image,
    read_content,
)
from datapipe.sources.photos.options import DecodeOptions, MinimumSize, Region
from datapipe.sources.photos.stores import Store, describe_error
from datapipe.sources.photos.threads import Job
from datapipe.sources.photos.tiles import MAX_SIDE, TiledImage, decode_tiles

FindRegions = Callable[[NDArray[np.int64]], NDArray[np.int64]]
Allocate = Callable[[int], NDArray[np.uint8]]

_MAX_TASK_IMAGES = 32
_MAX_TASK_PIXELS = 2 << 20  # About 10 ms, so that a cancelled job ends soon.
_TASKS_PER_THREAD = 2


class DecodedBatch(NamedTuple):
    buffer: NDArray[np.uint8]
    # For each image: the offset in `buffer`, its height and width, and the top, left, height and
    # width of the stored region. That width may include padding beyond the image's right edge.
    descriptors: NDArray[np.int64]
    row_indices: NDArray[np.int64]
    read_seconds: float  # Summed over the threads.
    decode_seconds: float

    def get_region(self, index: int, channels: int) -> NDArray[np.uint8]:
        """Return a view of an image's stored region, without padding."""
        offset, _, image_width, _, left, height, width = self.descriptors[index].tolist()
        pixels = self.buffer[offset : offset + height * width * channels]
        return pixels.reshape(height, width, channels)[:, : image_width - left]


def _select_task_size(image_count: int, thread_count: int) -> int:
    return max(1, min(_MAX_TASK_IMAGES, image_count // (_TASKS_PER_THREAD * thread_count)))


class BatchDecoder:
    """The state of one batch. Its tasks record faults in `faults`, and do not raise for them.

    Args:
        stores: The column's stores.
        locations: The store's index, and the index in that store, of each image of the batch.
            The caller may replace an image and open it again.
    """

    def __init__(
        self,
        stores: Sequence[Store],
        locations: NDArray[np.int32],
        options: DecodeOptions,
        minimum_size: MinimumSize | None,
        thread_count: int,
    ) -> None:
        self._stores, self.locations, self._options = stores, locations, options
        self._minimum_size, self._thread_count = minimum_size, thread_count
        self.images: list[Any] = [None] * len(locations)
        self.faults: dict[int, str] = {}  # The cause, by index in the batch.
        self._read_times, self._decode_times = list[float](), list[float]()

    def open_images(self, indices: Sequence[int]) -> Job[None]:
        step = _select_task_size(len(indices), self._thread_count)
        starts = range(0, len(indices), step)
        yield [functools.partial(self._open_images, indices[i : i + step]) for i in starts]
        self._check_stores()

    def _open_images(self, indices: Sequence[int]) -> None:
        start_time, decode_seconds = time.perf_counter(), 0.0
        locations = self.locations[list(indices)]
        for store_index in set(locations[:, 0].tolist()):
            self._stores[store_index].prefetch(locations[locations[:, 0] == store_index, 1])
        for index, (store_index, index_in_store) in zip(indices, locations.tolist(), strict=True):
            store = self._stores[store_index]
            try:
                content, open_time = read_content(store, index_in_store), time.perf_counter()
                image = open_image(content, store.is_tiled, self._options, self._minimum_size)
            except (OSError, ValueError) as error:
                self.faults[index] = describe_error(error)
                continue
            self.images[index] = image
            if type(image) is DecodedImage:
                decode_seconds += time.perf_counter() - open_time
        self._decode_times.append(decode_seconds)
        self._read_times.append(time.perf_counter() - start_time - decode_seconds)

    def _check_stores(self) -> None:
        for store_index in set(self.locations[:, 0].tolist()):
            self._stores[store_index].check_unchanged()

    def decode_images(
        self,
        row_indices: NDArray[np.int64],
        find_regions: FindRegions | None,
        allocate: Allocate | None,
    ) -> Job[DecodedBatch]:
        """Decode the opened images. With `allocate`, store exactly the regions."""
        images: list[OpenedImage] = self.images
        descriptors = np.zeros((len(images), 7), np.int64)
        sizes = np.array([(image.height, image.width) for image in images], np.int64).reshape(-1, 2)
        descriptors[:, 1:3] = descriptors[:, 5:] = sizes
        if find_regions:
            descriptors[:, 3:] = _clip_regions(find_regions(sizes.copy()), sizes)
        self._regions = cast(list[Region], descriptors[:, 3:].tolist())
        self._aligned = [i.align_region(r) for i, r in zip(images, self._regions, strict=True)]
        self._is_compact = allocate is not None
        if images and not self._is_compact:
            descriptors[:, 3:] = self._aligned
        groups = self._group_images()
        # The images of a group are consecutive in the buffer, for `decode_tiles`.
        order = [index for group in groups for index in group]
        byte_counts = (descriptors[:, 5] * descriptors[:, 6] * self._options.channels)[order]
        descriptors[order, 0] = np.cumsum(byte_counts) - byte_counts
        self._offsets: list[int] = descriptors[:, 0].tolist()
        self._buffer = (allocate or allocate_pooled)(int(byte_counts.sum()))
        yield [functools.partial(self._decode_group, group) for group in groups]
        self._check_stores()
        # The last rows of an aligned region are padding, or lack the context of the next row.
        stop_rows = np.array([top + height for top, _, height, _ in self._regions], np.int64)
        descriptors[:, 5] = stop_rows - descriptors[:, 3]
        times = sum(self._read_times), sum(self._decode_times)
        return DecodedBatch(self._buffer, descriptors, row_indices, *times)

    def _group_images(self) -> list[list[int]]:
        """Return the images of each task. Tiled images share one if one JPEG can hold them."""
        max_count = _select_task_size(len(self.images), self._thread_count)
        groups: list[list[int]] = []
        open_groups: dict[object, tuple[list[int], int, int]] = {}
        for index, (image, region) in enumerate(zip(self.images, self._aligned, strict=True)):
            is_tiled, reduction = type(image) is TiledImage, getattr(image, "reduction", 1)
            key = (region[3], reduction, image.header_parts) if is_tiled else None
            height, width = region[2] * reduction, region[3] * reduction
            group, total_height, pixel_count = open_groups.get(key) or ([], 0, 0)
            if (
                len(group) in (0, max_count)
                or pixel_count + height * width > _MAX_TASK_PIXELS
                or total_height + height > MAX_SIDE
            ):
                group, total_height, pixel_count = [], 0, 0
                groups.append(group)
            group.append(index)
            open_groups[key] = group, total_height + height, pixel_count + height * width
        return groups

    def _get_output(self, index: int, height: int, width: int) -> NDArray[np.uint8]:
        shape = height, width, self._options.channels
        return np.ndarray(shape, np.uint8, self._buffer, self._offsets[index])

    def _decode_group(self, indices: Sequence[int]) -> None:
        start_time = time.perf_counter()
        if type(self.images[indices[0]]) is TiledImage:
            self._decode_tiled(indices)
        else:
            for index in indices:
                self._decode_plain(index)
        self._decode_times.append(time.perf_counter() - start_time)

    def _decode_plain(self, index: int) -> None:
        image: JpegImage | DecodedImage = self.images[index]
        region = (self._regions if self._is_compact else self._aligned)[index]
        decode = image.decode_region if self._is_compact else image.decode_aligned
        try:
            decode(region, self._get_output(index, region[2], region[3]))
        except ValueError as error:
            self.faults[index] = str(error)

    def _decode_tiled(self, indices: Sequence[int]) -> None:
        aligned = [self._aligned[index] for index in indices]
        shape = sum(region[2] for region in aligned), aligned[0][3], self._options.channels
        if self._is_compact:
            pixels = get_scratch_buffer(shape[0] * shape[1] * shape[2]).reshape(shape)
        else:
            pixels = self._get_output(indices[0], *shape[:2])
        try:
            decode_tiles([self.images[index] for index in indices], aligned, pixels)
        except ValueError as error:
            if len(indices) == 1:
                self.faults[indices[0]] = str(error)
            else:  # Find the faulty ones.
                for index in indices:
                    self._decode_tiled([index])
            return
        for index, tiles in zip(indices, aligned, strict=True) if self._is_compact else ():
            top, left, height, width = self._regions[index]
            region = top - tiles[0], left - tiles[1], height, width
            copy_region(pixels, region, self._get_output(index, height, width))
            pixels = pixels[tiles[2] :]

    def get_name(self, index: int) -> str:
        store_index, index_in_store = self.locations[index].tolist()
        return self._stores[int(store_index)].get_name(index_in_store)


def _clip_regions(regions: NDArray[np.int64], sizes: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return the part of each region that lies in its image, or else the nearest pixel."""
    if regions.shape != (len(sizes), 4):
        raise ValueError(f"regions must have shape {(len(sizes), 4)}, got {regions.shape}")
    starts = np.clip(regions[:, :2], 0, sizes - 1)
    stops = np.clip(regions[:, :2] + regions[:, 2:], starts + 1, sizes)
    return np.concatenate([starts, stops - starts], axis=1)
