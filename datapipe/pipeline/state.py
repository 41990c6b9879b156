"""The saved state: plain JSON values that identify a data set and a position in its epochs.

Version 1 fixes these keys, the fingerprint, and the order that `kernels.order` computes.
Version 2 adds "batch_sampler", and is written only while a pass over a sampler is unfinished.
"""

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from datapipe.core.columns import Column, SampleTable
from datapipe.core.errors import DataError
from datapipe.core.schema import FieldKind
from datapipe.pipeline.batch_plan import is_encoded
from datapipe.pipeline.epoch import EpochPosition
from datapipe.pipeline.epoch_tracker import IterationState
from datapipe.pipeline.sampler_epoch import SamplerPosition

VERSION = 2
_MAX_LABEL_VALUES, _MAX_IMAGES, _MAX_IMAGE_VALUES = 1 << 16, 1024, 4 << 20
_MAX_RAGGED_VALUES = 1024  # Of each row.


def compute_fingerprint(table: SampleTable, cumulative_weights: Column | None) -> dict[str, Any]:
    """Return checksums of evenly spaced samples, in the same time for a set of any size."""
    has_image, schema = "image" in table.columns, table.schema
    names, checksum = ["image"] if has_image else sorted(schema), 0
    sizes = [1 if schema[name].is_ragged else schema[name].element_count for name in names]
    for name in names:
        max_count = min(_MAX_IMAGES, _MAX_IMAGE_VALUES // sum(sizes))
        checksum = _compute_checksum(table, name, max_count, "<f4", checksum)
    label = schema.get("label")
    label_size = label and (_MAX_RAGGED_VALUES if label.is_ragged else label.element_count)
    weights = cumulative_weights and SampleTable({"weight": cumulative_weights})
    return {
        "samples": table.sample_count,
        "sample_size": sum(sizes),
        "images": checksum,
        "labels": label_size
        and _compute_checksum(table, "label", _MAX_LABEL_VALUES // label_size, "<f8"),
        "weights": weights and _compute_checksum(weights, "weight", _MAX_LABEL_VALUES, "<f8"),
    }


def _compute_checksum(
    table: SampleTable, name: str, max_count: int, dtype: str, checksum: int = 0
) -> int:
    count, field = min(table.sample_count, max(2, max_count)), table.columns[name].field
    sample_indices = np.arange(count) * (table.sample_count - 1) // max(1, count - 1)
    if is_encoded(column := table.columns[name]):
        return checksum ^ column.compute_checksum(table.get_row_indices(sample_indices))
    values = table.read_samples(name, sample_indices)
    if field.kind is FieldKind.TEXT:
        return zlib.crc32(ascii(values.tolist()).encode(), checksum)
    if field.is_ragged:
        values = np.concatenate([row.reshape(-1)[:_MAX_RAGGED_VALUES] for row in values])
    with np.errstate(all="ignore"):
        real_values = values.real if values.dtype.kind == "c" else values
        return zlib.crc32(real_values.astype(dtype).tobytes(), checksum)


def encode_state(
    fingerprint: Mapping[str, Any], seed: int, state: IterationState
) -> dict[str, Any]:
    sampler = state.sampler_position
    return {
        "version": VERSION if sampler else 1,
        "data": dict(fingerprint),
        "seed": str(seed),  # Many JSON readers round large integers.
        "epochs_completed": state.completed_count,
        "epochs_begun": dict(zip(("unshuffled", "shuffled"), state.started_counts, strict=True)),
        "next_batch": state.stream_position and state.stream_position._asdict(),
        "batches": [position._asdict() for position in state.loop_positions],
        **({"batch_sampler": sampler._asdict()} if sampler else {}),
    }


def decode_state(fingerprint: Mapping[str, Any], encoded: Any) -> tuple[int, IterationState]:
    """Return the seed and the state, which must come from the data with this fingerprint."""
    if (version := _get_value(encoded, "version", int)) not in (1, VERSION):
        raise DataError(
            f"the state has version {version}, but this datapipe reads versions 1 and {VERSION}"
        )
    saved_fingerprint = _get_value(encoded, "data", Mapping)
    for key, expected in fingerprint.items():
        if (actual := _get_value(saved_fingerprint, key, int | None)) != expected:
            detail = (
                f"{actual}, expected {expected}"
                if key.startswith("sample")
                else "the checksum differs"
            )
            raise DataError(f"the state is from a different data set ({key}: {detail})")
    seed, counts = _get_value(encoded, "seed", str), _get_value(encoded, "epochs_begun", Mapping)
    if not (seed.isascii() and seed.isdecimal() and len(seed) <= 20 and int(seed) < 2**64):
        raise DataError(f"the state is corrupt: its seed is {seed!r}")
    started_counts = _get_value(counts, "unshuffled", int), _get_value(counts, "shuffled", int)

    def decode_position(saved: Any, position_type: Any = EpochPosition) -> Any:
        result = position_type(
            *(_get_value(saved, *f) for f in position_type.__annotations__.items())
        )
        if (
            result.epoch >= started_counts[result.shuffled]
            or getattr(result, "position", 0) > fingerprint["samples"]
        ):
            raise DataError(f"the state is corrupt: the position {dict(saved)} is out of range")
        return result

    stream = _get_value(encoded, "next_batch", Mapping | None)
    loop_positions = tuple(map(decode_position, _get_value(encoded, "batches", list | tuple)))
    if len({position.shuffled for position in loop_positions}) < len(loop_positions):
        raise DataError("the state is corrupt: it has two loops with the same value of shuffled")
    completed_count = _get_value(encoded, "epochs_completed", int)
    stream_position = None if stream is None else decode_position(stream)
    sampler_position = None
    if version > 1:
        saved_position = _get_value(encoded, "batch_sampler", Mapping)
        sampler_position = decode_position(saved_position, SamplerPosition)
    return int(seed), IterationState(
        completed_count, started_counts, stream_position, loop_positions, sampler_position
    )


def _get_value(mapping: Any, key: str, expected_type: Any) -> Any:
    if not isinstance(mapping, Mapping) or key not in mapping:
        raise DataError(f"the state must come from state_dict(), but it lacks {key!r}")
    value = mapping[key]
    has_type = isinstance(value, expected_type) and isinstance(value, bool) == (
        expected_type is bool
    )
    if not has_type or (isinstance(value, int) and not 0 <= value < 2**62):
        raise DataError(f"the state is corrupt: its {key} is {value!r}")
    return value
