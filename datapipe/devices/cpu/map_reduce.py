"""Map-reduce on the CPU: tiles of about 32 lanes, which LLVM splits into native registers.

A tile spans output axes, reduced axes or both, whichever are contiguous in memory. The tiling
depends only on the shape, so sums round identically for every thread count and processor.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from datapipe.core.schema import I64
from datapipe.kernels.kernel import (
    IterationSpace,
    MapReduceOperation,
    State,
    TileIndex,
    divide_unsigned,
)
from datapipe.kernels.language.control import loop, when
from datapipe.kernels.language.memory import Pointer, allocate_stack
from datapipe.kernels.language.values import Value, constant, minimum

_TILE_LANES = 32
_MIN_TILE_LANES = 16  # Axes with fewer elements cannot fill a tile.
_PANEL_TILES = 64  # The outputs of a task, whose states stay in the L1 cache.
_PANEL_ROWS = 4  # Rows that a panel reads together: as many streams as the prefetcher tracks.
_REDUCTION_BLOCK_TILES = 1024
_PARTITION_ELEMENTS = 1 << 17
_MIN_PARALLEL_ELEMENTS = 1 << 20  # With fewer, a launch uses one thread.
_MIN_PARTITION_LENGTH = 128  # With shorter partitions, merging them costs as much as a pass.
_TARGET_TASK_COUNT = 128


class _TiledAxes:
    """The output axes or the reduced axes, divided into blocks of tiles.

    A tile is a range of one axis, the split axis, times all of the short axes after it. A block is
    consecutive tiles along the split axis.
    """

    def __init__(self, space: IterationSpace, reduced: bool, lanes: int, block_tiles: int) -> None:
        self._space, axes = space, space.get_axes(reduced)
        self._inner_axes: list[int] = []
        inner_size = 1
        while len(axes) > 1 and 2 * inner_size * space.sizes[axes[-1]] <= lanes:
            inner_size *= space.sizes[axes[-1]]
            self._inner_axes.insert(0, axes.pop())
        self._outer_axes, self._split_axes = axes[:-1], axes[-1:]
        length = math.prod(space.sizes[axis] for axis in self._split_axes)
        self._tile_length = min(length, 1 << (-(-lanes // inner_size) - 1).bit_length())
        self.lanes = self._tile_length * inner_size
        self._full_tiles, self._tail_length = divmod(length, self._tile_length)
        self.block_tiles = min(block_tiles, self._full_tiles)
        self._axis_blocks = -(-self._full_tiles // self.block_tiles)
        self.block_count = self._axis_blocks * math.prod(space.sizes[a] for a in self._outer_axes)

    def for_each_tile(self, block_index: Value, body: Callable[[Value, TileIndex], None]) -> None:
        """Emit `body(index in block, tile)`. The axis's last block includes the partial tile."""
        outer_index, axis_block = divide_unsigned(block_index, self._axis_blocks)
        indices = self._space.unravel_index(outer_index, self._outer_axes)
        start = axis_block * self.block_tiles
        is_uneven = self._full_tiles % self.block_tiles != 0
        limit = self.block_tiles
        with loop(minimum(self._full_tiles - start, limit) if is_uneven else limit) as index:
            body(index, self._create_tile(indices, start + index, self._tile_length))
        if self._tail_length:
            with when(axis_block == self._axis_blocks - 1):
                tail_index = constant(self._full_tiles, I64)
                tail = self._create_tile(indices, tail_index, self._tail_length)
                body(constant(self.block_tiles, I64), tail)

    def _create_tile(self, indices: Mapping[int, Value], index: Value, length: int) -> TileIndex:
        axes, sizes = self._split_axes + self._inner_axes, self._space.sizes
        ranges = [range(length if axis in self._split_axes else sizes[axis]) for axis in axes]
        lanes = [dict(zip(axes, offsets, strict=True)) for offsets in itertools.product(*ranges)]
        start = dict.fromkeys(self._split_axes, index * self._tile_length)
        return TileIndex({**indices, **start}, lanes)


class Tiling:
    """A task reduces one partition for one panel, which is a block of outputs."""

    def __init__(self, space: IterationSpace) -> None:
        self._space = space
        axes = zip(reversed(space.sizes), reversed(space.reduced), strict=True)
        inner_axes = itertools.takewhile(lambda axis: axis[1] == space.reduced[-1], axes)
        inner_size = math.prod(size for size, _ in inner_axes)
        if any(space.reduced) and space.reduced[-1]:
            is_long = (
                inner_size >= _MIN_TILE_LANES
                or space.count_elements(reduced=False) < _MIN_TILE_LANES
            )
            output_lanes, reduction_lanes = (1, _TILE_LANES) if is_long else (_MIN_TILE_LANES, 1)
        elif any(space.reduced) and inner_size < _MIN_TILE_LANES:
            output_lanes, reduction_lanes = inner_size, -(-_TILE_LANES // inner_size)
        else:
            output_lanes, reduction_lanes = _TILE_LANES, 1
        is_panel = output_lanes > 1 and reduction_lanes == 1
        block_tiles = (_PANEL_TILES, _PANEL_ROWS) if is_panel else (1, _REDUCTION_BLOCK_TILES)
        self._output_axes = _TiledAxes(space, False, output_lanes, block_tiles[0])
        self._reduced_axes = _TiledAxes(space, True, reduction_lanes, block_tiles[1])

    def partition_space(self, single_partition: bool) -> IterationSpace:
        space, panel_count = self._space, self._output_axes.block_count
        element_count = math.prod(space.sizes)
        limit = min(
            element_count // (panel_count * _PARTITION_ELEMENTS),
            space.count_elements(reduced=True) // _MIN_PARTITION_LENGTH,
            _TARGET_TASK_COUNT // panel_count,
            self._reduced_axes.block_count,
        )
        partition_count = (
            1 if single_partition or element_count < _MIN_PARALLEL_ELEMENTS else max(1, limit)
        )
        return replace(
            space, partition_count=partition_count, task_count=partition_count * panel_count
        )

    def emit_task(self, task_index: Value, operation: MapReduceOperation) -> None:
        output_axes, reduced_axes, space = self._output_axes, self._reduced_axes, self._space
        partition, panel = divide_unsigned(task_index, output_axes.block_count)
        identity, tile_lanes = operation.get_identity(), output_axes.lanes * reduced_axes.lanes
        panel_lanes = (output_axes.block_tiles + 1) * tile_lanes
        panel_states = [allocate_stack(value.dtype, panel_lanes) for value in identity]

        def get_state_pointers(tile_index: Value) -> list[Pointer]:
            return [pointer + tile_index * tile_lanes for pointer in panel_states]

        def initialize_tile(tile_index: Value, outputs: TileIndex) -> None:
            lanes = len(outputs.lane_offsets) * reduced_axes.lanes
            _store_state(get_state_pointers(tile_index), _broadcast_state(identity, lanes))

        def accumulate_tile(tile_index: Value, outputs: TileIndex) -> None:
            lanes = len(outputs.lane_offsets) * reduced_axes.lanes
            # A copy at a fixed address, which LLVM keeps in registers.
            accumulators = [allocate_stack(value.dtype, lanes) for value in identity]

            def accumulate_rows(_: Value, rows: TileIndex) -> None:
                offsets = [
                    {**row, **output}
                    for row in rows.lane_offsets
                    for output in outputs.lane_offsets
                ]
                mapped = operation.map_elements(
                    TileIndex({**outputs.indices, **rows.indices}, offsets)
                )
                padded = _pad_state(_broadcast_state(mapped, len(offsets)), identity, lanes)
                state = operation.combine_states(
                    _load_state(accumulators, lanes), padded, in_order=True
                )
                _store_state(accumulators, state)

            _store_state(accumulators, _load_state(get_state_pointers(tile_index), lanes))
            reduced_axes.for_each_tile(block_index, accumulate_rows)
            _store_state(get_state_pointers(tile_index), _load_state(accumulators, lanes))

        def finish_tile(tile_index: Value, outputs: TileIndex) -> None:
            width, row_count = len(outputs.lane_offsets), reduced_axes.lanes
            state = _load_state(get_state_pointers(tile_index), row_count * width)
            while row_count > 1:
                row_count, end = -(-row_count // 2), row_count * width
                middle = row_count * width
                low = [value.shuffle_lanes(range(middle)) for value in state]
                high = [value.shuffle_lanes(range(middle, end)) for value in state]
                state = operation.combine_states(
                    low, _pad_state(high, identity, middle), in_order=False
                )
            indices = {**outputs.indices, len(space.sizes): partition}
            operation.finalize_state(TileIndex(indices, outputs.lane_offsets), state)

        output_axes.for_each_tile(panel, initialize_tile)
        count = reduced_axes.block_count
        start, stop = (
            divide_unsigned((partition + i) * count, space.partition_count)[0] for i in (0, 1)
        )
        with loop(stop, start=start) if space.partition_count > 1 else loop(count) as block_index:
            output_axes.for_each_tile(panel, accumulate_tile)
        output_axes.for_each_tile(panel, finish_tile)


def _load_state(pointers: Sequence[Pointer], lanes: int) -> State:
    return [pointer.load(lanes) for pointer in pointers]


def _store_state(pointers: Sequence[Pointer], state: State) -> None:
    for pointer, value in zip(pointers, state, strict=True):
        pointer.store(value)


def _broadcast_state(state: State, lanes: int) -> State:
    return [value.broadcast_lanes(lanes) for value in state]


def _pad_state(state: State, identity: State, lanes: int) -> State:
    """Return `state` extended to `lanes` lanes with the identity."""
    return [
        value.shuffle_lanes([min(lane, value.lanes) for lane in range(lanes)], second=padding)
        for value, padding in zip(state, identity, strict=True)
    ]
