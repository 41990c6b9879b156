"""Choosing between one dense array of decoded images and a column that keeps them encoded.

The choice depends on the headers of a sample, so that a load does not open every file.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from datapipe.core.columns import Column, LazyColumn
from datapipe.core.errors import DataError
from datapipe.core.fields import create_text_column
from datapipe.sources.path_list import PathList
from datapipe.sources.photos import cached_passes
from datapipe.sources.photos.capacity import fits_cache, fits_memory
from datapipe.sources.photos.column import DecodeOptions, EncodedColumn
from datapipe.sources.photos.images import ImageDescription
from datapipe.sources.photos.stores import FileStore
from datapipe.sources.source import ReadOptions, SplitData, wrap_encoded

# Up to this, images of one size are never reduced, so every mode gives a dense array's bits.
_MAX_UNREDUCED_PIXELS = 1 << 20


class ImageSample(NamedTuple):
    """Some of a split's images. It is empty if none of them can be read."""

    images: Sequence[ImageDescription]

    @classmethod
    def from_column(cls, column: EncodedColumn) -> "ImageSample":
        return cls(cached_passes.sample_images(column))

    @property
    def common_size(self) -> tuple[int, int] | None:
        sizes = {(image.height, image.width) for image in self.images}
        return sizes.pop() if len(sizes) == 1 else None

    @property
    def channels(self) -> int:
        return max((image.channels for image in self.images), default=3)

    @property
    def is_wide(self) -> bool:
        return any(image.is_wide for image in self.images)

    @property
    def allows_reduction(self) -> bool:
        size, is_reducible = self.common_size, any(image.is_reducible for image in self.images)
        return not size or (is_reducible and size[0] * size[1] > _MAX_UNREDUCED_PIXELS)

    def prefers_dense(self, image_count: int, options: ReadOptions) -> bool:
        if self.is_wide and options.decode == "per_batch":
            raise DataError(
                "decode='per_batch' requires 8-bit images, got some with more bits per channel: "
                "pass decode='once'"
            )
        if self.is_wide or not self.images:  # Decoding them all reports every faulty file.
            return True
        if options.decode == "per_batch" or not (size := options.size or self.common_size):
            return False
        if options.decode == "once":
            return bool(options.size) or not self.allows_reduction
        byte_count = image_count * size[0] * size[1] * (options.channels or self.channels)
        return fits_memory(byte_count) and fits_cache(byte_count)

    def configure_column(
        self, column: EncodedColumn, options: ReadOptions, has_size_mismatch: bool
    ) -> EncodedColumn:
        """Return the column with the options that depend on its images."""
        column = column.replace_options(
            background=options.background,
            allows_reduction=self.allows_reduction,
            common_size=None if has_size_mismatch else self.common_size,
        )
        channels = options.channels or self.channels
        if channels == 1 and not options.channels:  # One color image makes the split RGB.
            channels = cached_passes.count_channels(column)
        return column.replace_options(channels=channels)


def select_encoded_files(
    paths: Sequence[str], options: ReadOptions, has_size_mismatch: bool
) -> SplitData | None:
    """Return a split of these files and their paths, or None if they should be one array."""
    path_list = PathList.from_paths(paths)
    column = EncodedColumn([FileStore(path_list)], DecodeOptions(background=options.background))
    sample = ImageSample.from_column(column)
    if sample.prefers_dense(len(paths), options) and (sample.is_wide or not has_size_mismatch):
        return None
    data = wrap_encoded(sample.configure_column(column, options, has_size_mismatch))
    return data._replace(
        optional_columns={"path": LazyColumn(functools.partial(_create_path_column, path_list))}
    )


def _create_path_column(paths: PathList) -> Column:
    return create_text_column(list(paths))


def apply_load_options(column: EncodedColumn, options: ReadOptions) -> EncodedColumn:
    if options.size:
        column = column.replace_options(size=options.size, resize_mode=options.resize_mode)
    return column.replace_options(
        channels=options.channels or column.options.channels,
        on_error=options.on_error,
        decode_mode="per_batch" if options.decode == "per_batch" else "once",
        is_mode_automatic=options.decode == "auto",
    )
