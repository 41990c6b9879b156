"""A CPU kernel that asks the operating system to read ahead rows of a memory-mapped file."""

import mmap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from datapipe.core.schema import I32, I64, U8
from datapipe.kernels.kernel import RowOperation, Schedule
from datapipe.kernels.language.control import Parameters, PointerTo, loop
from datapipe.kernels.language.memory import Pointer
from datapipe.kernels.language.values import Value, call, constant, minimum
from datapipe.kernels.order import ORDER_PARAMETERS, IndexSampler

_MAX_REQUEST_BYTES = 128 << 10  # Linux reads at most the disk's read-ahead size for each call.


@dataclass(frozen=True)
class MadviseKernel:
    is_weighted: bool
    task_cost = 128 << 10

    @property
    def parameters(self) -> Parameters:
        return {**ORDER_PARAMETERS, "source": PointerTo(U8), "stride": I64, "row_bytes": I64}

    def emit(self, schedule: Schedule, arguments: Sequence[Any]) -> None:
        source, stride, row_bytes = arguments[-3:]

        def get_source_row(row_index: Value) -> Pointer:
            row: Pointer = source.add_bytes(row_index * stride)
            return row

        def emit_madvise(row: Pointer, *_: Any) -> None:
            end = row.to_integer() + row_bytes
            first_page = row.to_integer() & -mmap.PAGESIZE
            with loop(end, start=first_page, step=_MAX_REQUEST_BYTES) as start:
                byte_count = minimum(end - start, _MAX_REQUEST_BYTES)
                call("madvise", I32, start, byte_count, constant(mmap.MADV_WILLNEED, I32))

        operation = RowOperation(1, 1, 1, get_source_row, emit_madvise)
        sampler = IndexSampler(arguments, self.is_weighted)
        schedule.for_each_row(sampler.compute_row_indices, [operation])
