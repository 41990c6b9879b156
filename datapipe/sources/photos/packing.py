"""Storing images in a packed file: as their original bytes, or encoded anew on all cores."""

import functools
import io
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from datapipe.core.columns import BaseColumn, IndirectColumn, SampleTable
from datapipe.core.errors import DataError
from datapipe.core.images import check_layout, has_image_extent
from datapipe.core.schema import U8, FieldKind, format_field
from datapipe.core.validation import validate_boolean, validate_integer
from datapipe.sources.images.pillow_decoder import MAX_PIXELS
from datapipe.sources.photos.column import DecodeOptions, EncodedColumn
from datapipe.sources.photos.images import create_pillow_image, decode_image, open_image
from datapipe.sources.photos.selection import ImageSample
from datapipe.sources.photos.stores import ImageError, RangeStore, Store
from datapipe.sources.photos.threads import map_in_order
from datapipe.sources.photos.tiles import encode_tiled
from datapipe.sources.source import RESIZE_MODES
from datapipe.sources.store.column_codec import TILED_CODEC, EncodedValues
from datapipe.sources.store.spool import SpooledArrayWriter


def encode_image(pixels: NDArray[np.uint8], max_size: int | None, quality: int | None) -> bytes:
    """Return a tiled JPEG, or without `quality` a PNG, whose longer side is at most `max_size`."""
    height, width, _ = pixels.shape
    if max_size and (scale := max_size / max(height, width)) < 1:
        size = max(1, round(width * scale)), max(1, round(height * scale))
        resized = create_pillow_image(pixels).resize(size, Image.Resampling.BICUBIC, None, 3.0)
        pixels = np.atleast_3d(np.asarray(resized))
    if quality:
        return encode_tiled(pixels, quality)
    create_pillow_image(pixels).save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def encode_table(
    path: Path, table: SampleTable, max_size: int | None, quality: int | None
) -> SampleTable:
    """Return the samples with their images spooled beside `path`, ready for a packed file.

    With on_error="skip", a sample with a faulty image is omitted, and listed in `skipped`.
    """
    is_reencoded, table = bool(max_size or quality), table.apply_selection()
    columns, is_valid = dict(table.columns), np.ones(table.sample_count, np.bool_)
    names = [name for name, field in table.schema.items() if field.kind is FieldKind.IMAGE]
    if is_reencoded and not names:
        raise DataError("max_size and quality apply to images, and there is no image field")
    for name in names if is_reencoded else ():
        _check_encodable(table, name, max_size)
    for name in names:
        if is_reencoded or isinstance(columns[name], EncodedColumn):
            columns[name] = _encode_column(path, columns[name], max_size, quality, is_valid)
    table = table._replace(columns=columns)
    return table if is_valid.all() else table.select_samples(np.flatnonzero(is_valid))


def _check_encodable(table: SampleTable, name: str, max_size: int | None) -> None:
    field = table.schema[name]
    if field.dtype != U8 or len(field.shape) < 2 or field.shape[2:] not in ((), (1,), (3,)):
        raise DataError(
            "max_size and quality require uint8 images with 1 or 3 channels, "
            f"but {name!r} is {format_field(field)}"
        )
    check_layout(field, "save with max_size or quality")
    if not max_size or field.is_ragged or max(field.shape[:2]) <= max_size:
        return
    for other_name, other in table.schema.items():
        is_exempt = other.kind is FieldKind.IMAGE or other.ignores_geometry or other.is_ragged
        if not is_exempt and len(other.shape) > 1 and has_image_extent(other.shape, field.shape):
            raise DataError(
                f"max_size resizes images, but not {other_name!r} of shape {other.shape}"
            )


def _encode_column(
    path: Path,
    column: BaseColumn,
    max_size: int | None,
    quality: int | None,
    is_valid: NDArray[np.bool_],
) -> EncodedColumn:
    """Return the images in one store. Clear `is_valid` for those that are skipped."""
    encode = functools.partial(encode_image, max_size=max_size, quality=quality)
    options, is_tiled = DecodeOptions((*column.field.shape, 1)[2]), bool(quality)
    results: Iterable[Any]
    if not isinstance(column, EncodedColumn):
        results = map_in_order(
            lambda row: encode(np.atleast_3d(column.read_rows([row])[0])), len(is_valid), "packing"
        )
    elif max_size or quality:
        source_options = column.options._replace(requires_common_size=False)
        results = column.map_images(
            None, lambda store, i: encode(decode_image(store, i, source_options)), "packing"
        )
    else:
        options, is_tiled = column.options._replace(requires_common_size=False), column.is_tiled
        if any(store.is_tiled for store in column.stores) != is_tiled:
            raise DataError("tiled and original images cannot be saved as they are: pass quality=")
        results = column.map_images(None, functools.partial(_read_original, options), "packing")
    lengths = np.zeros(len(is_valid), np.int64)
    with SpooledArrayWriter(path, directory=path.parent) as writer:
        for row, result in enumerate(results):
            if not isinstance(result, ImageError):
                writer.append(np.frombuffer(result, np.uint8))
                lengths[row] = len(result)
            elif isinstance(column, EncodedColumn) and column.options.on_error == "skip":
                column.skipped[result.name], is_valid[row] = result.cause, False
            else:
                raise result
        stops = lengths.cumsum()
        store = RangeStore("", writer.finish(), stops - lengths, stops, is_tiled)
    encoded = EncodedColumn([store], options)
    if not (max_size or quality):
        return encoded
    sample = ImageSample.from_column(encoded)
    return encoded.replace_options(
        allows_reduction=sample.allows_reduction, common_size=sample.common_size
    )


def _read_original(options: DecodeOptions, store: Store, index: int) -> memoryview:
    content = store.read_bytes(index)
    open_image(content, store.is_tiled, options._replace(size=None), None)  # It may be truncated.
    return content


def open_packed_column(source_name: object, values: EncodedValues) -> EncodedColumn:
    """Return the column that a packed file stores, or raise `ValueError` if it is corrupt."""
    stored = values.options

    def parse_integers(name: str, count: int, minimum: int, maximum: int) -> Any:
        if stored[name] is None and name != "background":
            return None
        if len(stored[name]) != count:
            raise ValueError(f"{name} must have {count} integers, got {stored[name]!r}")
        return tuple(validate_integer(name, value, minimum, maximum) for value in stored[name])

    channels = validate_integer("channels", stored["channels"], 1, 3)
    if channels == 2 or stored["resize_mode"] not in RESIZE_MODES:
        raise ValueError(f"its decoding options are invalid: {dict(stored)}")
    options = DecodeOptions(
        channels,
        parse_integers("background", 3, 0, 255),
        parse_integers("size", 2, 1, 8192),
        stored["resize_mode"],
        allows_reduction=validate_boolean("allows_reduction", stored["allows_reduction"]),
        common_size=parse_integers("common_size", 2, 1, MAX_PIXELS),
    )
    content = IndirectColumn.from_column(values.content)
    starts, is_tiled = content.locations[:, 1], values.codec == TILED_CODEC
    ranges = content.segments[0].values, starts, starts + content.sizes[:, 0]
    name = str(stored["source"] or source_name)  # A cache entry names the file that it copies.
    return EncodedColumn([RangeStore(name, *ranges, is_tiled)], options)
