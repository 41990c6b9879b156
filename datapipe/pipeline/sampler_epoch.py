"""One pass over a user's `batch_sampler`."""

import itertools
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from datapipe.core.errors import DataError
from datapipe.core.validation import to_host_array
from datapipe.pipeline.compiled_plan import CompiledPlan
from datapipe.pipeline.epoch import Shard
from datapipe.pipeline.runs import EpochSlice, Rows


class SamplerPosition(NamedTuple):
    """A pass's progress, counted over all ranks. The names are keys of the saved state."""

    epoch: int
    shuffled: bool  # Whether it is a training pass.
    batches: int = 0
    checksum: int = 0  # Of the indices so far, to detect a sampler that does not repeat them.


def iterate_sampler_rows(
    batch_sampler: Iterable[Any], compiled: CompiledPlan, shard: Shard, start: SamplerPosition
) -> Iterator[tuple[Rows, SamplerPosition]]:
    """Yield each batch of this rank, and the position after it.

    Rank `r` gets batch `r` of every `world_size`. A training pass drops an incomplete last group.
    """
    count, table = compiled.sample_count, compiled.plan.table
    batches = (_validate_batch(batch, n, count) for n, batch in enumerate(batch_sampler))
    position, sample_count = start._replace(batches=0, checksum=0), 0
    for indices in itertools.islice(batches, start.batches):
        position, sample_count = _advance_position(position, indices), sample_count + len(indices)
    if position != start:
        raise DataError(
            f"the state was saved after {start.batches:,} batches of a batch_sampler, and this one "
            "starts with other indices: seed the sampler by the epoch, or call "
            f"set_epoch({start.epoch + 1}) on the batches to skip the rest of that epoch"
        )
    while group := list(itertools.islice(batches, shard.world_size)):
        if len(group) < shard.world_size and start.shuffled:
            break
        rows = None
        for rank, indices in enumerate(group):
            if rank == shard.rank:
                size, row_indices = len(indices), table.get_row_indices(indices)
                rows = Rows(EpochSlice(start.epoch), sample_count, size, size, row_indices)
            position = _advance_position(position, indices)
            sample_count += len(indices)
        if rows:
            yield rows, position
    if not position.batches:
        raise ValueError(
            f"batch_sampler yielded no batch for each of {shard.world_size} rank(s). "
            "A generator is exhausted after one pass: use an object with an __iter__ method"
        )


def _advance_position(position: SamplerPosition, indices: NDArray[np.int64]) -> SamplerPosition:
    epoch, is_training, batch_count, checksum = position
    return SamplerPosition(epoch, is_training, batch_count + 1, zlib.crc32(indices.data, checksum))


def _validate_batch(batch: Any, batch_index: int, sample_count: int) -> NDArray[np.int64]:
    indices = to_host_array("a batch_sampler's indices", batch)
    if indices.ndim != 1 or not indices.size or indices.dtype.kind not in "iu":
        raise TypeError(
            f"batch_sampler must yield nonempty lists of integers, got {batch!r:.200} "
            f"as batch {batch_index}"
        )
    copied = indices.astype("<i8")  # A sampler may reuse its array.
    if (is_invalid := copied.view(np.uint64) >= sample_count).any():
        raise IndexError(
            f"batch_sampler index {indices[is_invalid.argmax()]} in batch {batch_index} "
            f"is out of range for {sample_count:,} samples"
        )
    return copied
