"""The map-reduce kernel, which maps, combines and finalizes in one pass, and its reducers.

Its expressions have these leaves. `strides` has one entry for each axis of the iteration space.

    load, store   (parameter index, strides in bytes)
    index         strides; the value is their dot product with the element's indices
    argument      parameter index
    state         an index into the concatenated states of the reducers
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from datapipe.core.schema import BOOL, I64, DType
from datapipe.kernels.kernel import IterationSpace, Schedule, State, TileIndex
from datapipe.kernels.language.control import Parameters, PointerTo
from datapipe.kernels.language.values import Value, constant, create_constant_vector, maximum, where
from datapipe.kernels.operations import (
    Expression,
    Instruction,
    compute_maximum,
    compute_minimum,
    emit_expression,
)


@dataclass(frozen=True)
class MapReduceKernel:
    """One pass over an iteration space. Without reducers, it is elementwise."""

    space: IterationSpace
    parameter_types: "tuple[DType | PointerTo, ...]"
    map_expression: Expression
    reducers: tuple[tuple[str, tuple[int, ...]], ...]  # (name, instructions of its input state)
    final_expression: Expression

    @property
    def parameters(self) -> Parameters:
        return {f"p{index}": t for index, t in enumerate(self.parameter_types)}

    @property
    def task_cost(self) -> int:
        weights = {"load": 1, "store": 2}  # A streaming load costs half of a store.
        traffic = sum(i.dtype.itemsize * weights.get(i.name, 0) for i in self.map_expression)
        doubled_cost = max(traffic, len(self.map_expression) + len(self.reducers))
        return doubled_cost * math.prod(self.space.sizes) // (2 * self.space.task_count) or 1

    def emit(self, schedule: Schedule, arguments: Sequence[Any]) -> None:
        schedule.map_reduce(self.space, _ExpressionOperation(self, arguments))


class _ExpressionOperation:
    """The MapReduceOperation that evaluates a kernel's expressions."""

    def __init__(self, kernel: MapReduceKernel, arguments: Sequence[Any]) -> None:
        self._kernel, self._arguments = kernel, arguments
        self._state_instructions: list[int] = []
        self._reducers: list[tuple[Reducer, slice]] = []  # Each with its slice of the state.
        for name, instructions in kernel.reducers:
            start = len(self._state_instructions)
            self._reducers.append((REDUCERS[name], slice(start, start + len(instructions))))
            self._state_instructions += instructions

    def get_identity(self) -> State:
        dtypes = [self._kernel.map_expression[i].dtype for i in self._state_instructions]
        values = [v for r, span in self._reducers for v in r.get_identity(dtypes[span.start])]
        return list(map(constant, values, dtypes))

    def map_elements(self, tile: TileIndex) -> State:
        values = self._emit_tile(self._kernel.map_expression, tile, ())
        return [values[index] for index in self._state_instructions]

    def combine_states(self, left: State, right: State, in_order: bool) -> State:
        return [v for r, s in self._reducers for v in r.combine(left[s], right[s], in_order)]

    def finalize_state(self, tile: TileIndex, state: State) -> None:
        self._emit_tile(self._kernel.final_expression, tile, state)

    def _emit_tile(self, expression: Expression, tile: TileIndex, state: State) -> list[Value]:
        def emit_leaf(leaf: Instruction, operands: Sequence[Value]) -> Any:
            if leaf.name in ("state", "argument"):
                return (state if leaf.name == "state" else self._arguments)[leaf.detail]
            if leaf.name == "index":
                base, offsets = _compute_offsets(tile, leaf.detail)
                return create_constant_vector(offsets, leaf.dtype) + base.cast(leaf.dtype)
            parameter_index, strides = leaf.detail
            base, offsets = _compute_offsets(tile, strides)
            pointer = self._arguments[parameter_index].add_bytes(base).view(leaf.dtype)
            return pointer.store_at(offsets, *operands) if operands else pointer.load_at(offsets)

        return emit_expression(expression, emit_leaf)


def _compute_offsets(tile: TileIndex, strides: Sequence[int]) -> tuple[Value, list[int]]:
    """Return the offset of the first lane, and each lane's offset relative to it."""
    base = constant(0, I64)
    for axis, stride in enumerate(strides):
        if stride and axis in tile.indices:
            base += tile.indices[axis] * stride
    return base, [sum(strides[axis] * n for axis, n in lane.items()) for lane in tile.lane_offsets]


class Reducer(NamedTuple):
    """The identity state of a reduction, and the function that combines two states."""

    get_identity: Callable[[DType], Sequence[float]]  # Of the first state value's dtype.
    combine: Callable[[State, State, bool], State]
    is_order_dependent: bool = False


def _get_limits(dtype: DType) -> tuple[float, float]:
    if dtype.kind == "f":
        return -np.inf, np.inf
    return (0, 1) if dtype == BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def _create_arg_reducer(compare: Callable[[Value, Value], Value], limit_index: int) -> Reducer:
    """Return a reducer of (value, index) states. NaN takes precedence, then the lowest index."""

    def is_preferred(candidate: Value, current: Value) -> Value:
        return ~compare(current, candidate) & (current == current)

    def combine(left: State, right: State, in_order: bool) -> State:
        use_right = is_preferred(right[0], left[0])
        if not in_order:
            use_right |= ~is_preferred(left[0], right[0]) & (right[1] < left[1])
        return [where(use_right, new, old) for old, new in zip(left, right, strict=True)]

    # The identity ties only if every value equals it, and then index 0 is correct.
    return Reducer(lambda d: (_get_limits(d)[limit_index], 0), combine, is_order_dependent=True)


def _combine_deviations(left: State, right: State, in_order: bool) -> State:
    """Combine (count, mean, sum of squared deviations) states without cancellation."""
    count, delta = left[0] + right[0], right[1] - left[1]
    shift = delta * (right[0] / maximum(count, 1))
    return count, left[1] + shift, left[2] + right[2] + shift * left[0] * delta


REDUCERS = {
    "sum": Reducer(lambda _: [0], lambda a, b, _: [a[0] + b[0]]),
    "min": Reducer(lambda d: [_get_limits(d)[1]], lambda a, b, _: [compute_minimum(a[0], b[0])]),
    "max": Reducer(lambda d: [_get_limits(d)[0]], lambda a, b, _: [compute_maximum(a[0], b[0])]),
    "argmin": _create_arg_reducer(lambda a, b: a <= b, limit_index=1),
    "argmax": _create_arg_reducer(lambda a, b: a >= b, limit_index=0),
    "deviations": Reducer(lambda _: [0, 0, 0], _combine_deviations),
}
