"""Running a `DecodeStep`: finding the region that each sample reads, and decoding it."""

import dataclasses
from collections.abc import Callable
from time import perf_counter
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from datapipe.core.columns import BaseColumn, IndirectColumn
from datapipe.core.errors import DataError
from datapipe.core.schema import F64, I64
from datapipe.devices.cpu import CPU
from datapipe.devices.cpu.thread_pool import get_thread_limit
from datapipe.devices.device import Device
from datapipe.kernels.order import OrderArguments
from datapipe.pipeline.batch_plan import BatchPlan, DecodeStep, is_encoded
from datapipe.sources.photos.batch import DecodedBatch
from datapipe.sources.photos.options import MinimumSize
from datapipe.transforms.planner import TransformPlan
from datapipe.transforms.sample_parameters import RegionKernel

Result = TypeVar("Result")


class RegionDecoder:
    """Delivers the pixels of one image field to a host buffer, which is pinned for a GPU."""

    def __init__(self, step: DecodeStep, device: Device) -> None:
        self._step, self._device = step, device
        self._kernels = [
            (CPU.compile(RegionKernel(view.image_spec)), np.array(view.runtime_parameters, F64))
            for view in step.views
            if view.image_spec
        ]

    def submit_rows(
        self,
        order: OrderArguments,
        row_indices: NDArray[np.int64],
        finish: Callable[[DecodedBatch], Result],
        find_substitute: Callable[[int, int], int] | None = None,
    ) -> Any:
        """Return a future of `finish`'s result. `order` keys the samples' random parameters."""
        column = self._step.column

        def find_regions(sizes: NDArray[np.int64]) -> NDArray[np.int64]:
            """Return the smallest box around the regions of all views."""
            sizes = np.ascontiguousarray(sizes, I64)
            bounds = np.empty((len(self._kernels), len(sizes), 4), I64)
            for (kernel, parameters), regions in zip(self._kernels, bounds, strict=True):
                addresses = (
                    CPU.get_address(parameters) + F64.itemsize,
                    *map(CPU.get_address, (sizes, regions)),
                )
                kernel.run(len(sizes), *order, *addresses, keep_alive=(parameters, sizes, regions))
            starts, stops = bounds[..., :2].min(axis=0), bounds[..., 2:].max(axis=0)
            return np.hstack([starts, stops - starts])

        def check_and_finish(decoded: DecodedBatch) -> Result:
            sizes = decoded.descriptors[:, 1:3]
            _check_sizes(self._step, sizes, decoded.row_indices)
            return finish(decoded)

        if not is_encoded(column):
            assert isinstance(column, IndirectColumn)
            decoded = self._copy_regions(
                column, row_indices, find_regions(column.sizes[row_indices])
            )
            return SimpleNamespace(wait=lambda: finish(decoded), cancel=lambda: None, is_done=True)
        return column.submit_rows(
            row_indices,
            _get_minimum_size(self._step),
            find_regions,
            None if self._device.is_host else self._allocate_pinned,
            check_and_finish,
            find_substitute,
            get_thread_limit(),
        )

    def _allocate_pinned(self, byte_count: int) -> NDArray[np.uint8]:
        return self._device.allocate_pinned((1, byte_count)).reshape(-1)

    def _copy_regions(
        self, column: IndirectColumn, row_indices: NDArray[np.int64], regions: NDArray[np.int64]
    ) -> DecodedBatch:
        start_time, (dtype, shape) = perf_counter(), column.field[1:3]
        byte_counts = regions[:, 2:].prod(axis=1) * (dtype.itemsize * int(np.prod(shape[2:])))
        offsets, buffer = (
            byte_counts.cumsum() - byte_counts,
            self._allocate_pinned(int(byte_counts.sum())),
        )
        for image, offset, (top, left, height, width) in zip(
            column.read_rows(row_indices), offsets.tolist(), regions.tolist(), strict=True
        ):
            region = image[top : top + height, left : left + width]
            np.ndarray(region.shape, dtype, buffer, offset)[...] = region
        descriptors = np.column_stack([offsets, column.sizes[row_indices], regions])
        return DecodedBatch(buffer, descriptors, row_indices, perf_counter() - start_time, 0.0)


def decode_once(plan: BatchPlan) -> BatchPlan:
    """Return the plan with the pixels of each column whose mode is "once", if they fit."""
    decoded_columns: dict[BaseColumn, BaseColumn] = {}
    for step in plan.decode_steps:
        if not (is_encoded(column := step.column) and column.decode_mode == "once"):
            continue
        if decoded := column.decode_all(_get_minimum_size(step)):
            rows = plan.table.get_row_indices(np.arange(plan.table.sample_count))
            _check_sizes(step, decoded.sizes[rows], rows)
            decoded_columns[column] = decoded
    fields = {
        name: field._replace(column=decoded_columns.get(field.column, field.column))
        for name, field in plan.fields.items()
    }
    return dataclasses.replace(plan, fields=fields)


def _list_transform_plans(step: DecodeStep) -> list[TransformPlan]:
    return [view.transform_plan for view in step.views if view.transform_plan]


def _get_minimum_size(step: DecodeStep) -> MinimumSize | None:
    resolutions = [plan.required_resolution for plan in _list_transform_plans(step)]
    return None if None in resolutions else MinimumSize(*map(max, zip(*resolutions, strict=True)))


def _check_sizes(step: DecodeStep, sizes: NDArray[np.int64], rows: NDArray[np.int64]) -> None:
    for plan in _list_transform_plans(step):
        if (invalid := plan.find_invalid_size(sizes)) and is_encoded(step.column):
            name = step.column.get_name(int(rows[invalid[0]]))
            raise DataError(f"{name} cannot be used: {invalid[1]}")
