"""NumPy's reductions, each expressed as a map, a reducer and a finalization."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from datapipe.arrays import layout
from datapipe.arrays.graph import Node, Reduction, create_trace_error
from datapipe.core.schema import F64, I32, I64, is_float
from datapipe.kernels.operations import get_compute_dtype

if TYPE_CHECKING:
    from datapipe.arrays.tracer import TracedArray


class _ReducedAxes:
    """The reduced axes of one array."""

    def __init__(self, array: TracedArray, axis: Any, keepdims: bool) -> None:
        self._graph, self._array_type, self._shape = array.graph, type(array), array.shape
        reduced_axes = range(array.ndim) if axis is None else normalize_axis_tuple(axis, array.ndim)
        self._reduced = [axis in reduced_axes for axis in range(array.ndim)]
        self.length = math.prod(array.shape[axis] for axis in reduced_axes)
        self._result_shape = tuple(
            1 if axis in reduced_axes else length
            for axis, length in enumerate(array.shape)
            if keepdims or axis not in reduced_axes
        )
        self._pattern = layout.create_pattern(array.shape, self._reduced)

    def prepare_input(self, array: TracedArray) -> TracedArray:
        """Return `array`, materialized if one pass cannot both compute and reduce it."""
        node = array.node
        is_nested = layout.are_nested(node.boundaries | layout.get_boundaries(self._pattern))
        if self.length > 1 and (node.is_reduced or not is_nested):
            node = self._graph.materialize_node(node, array.size)
        return self._array_type(self._graph, node, array.shape)

    def create_index_node(self) -> Node:
        """Return each element's flat index along the reduced axes."""
        if self.length == 1:
            return self._graph.create_constant(0, I64)
        pattern = layout.create_pattern(self._shape, [not flag for flag in self._reduced])
        dtype = I32 if self.length < 2**31 else I64
        return self._graph.create_node("index", dtype, detail=pattern)

    def reduce_states(self, reducer: str, *inputs: Node) -> list[TracedArray]:
        """Reduce the per-element state `inputs`, and return the state of each output."""
        graph, reduction = self._graph, Reduction(reducer, inputs, self._pattern)
        if 0 in self._shape:
            nodes = [graph.create_constant(0, node.dtype) for node in inputs]
        elif self.length == 1:
            nodes = list(inputs)
        else:
            dtypes = enumerate(node.dtype for node in inputs)
            nodes = [graph.create_node("state", d, detail=(reduction, i)) for i, d in dtypes]
        return [self._array_type(graph, node, self._result_shape) for node in nodes]


def _trace_sum(a: TracedArray, axes: _ReducedAxes) -> Any:
    """Accumulate floats as float64, which bounds the rounding error of long sums."""
    return axes.reduce_states("sum", a.astype(F64 if is_float(a.dtype) else I64).node)[0]


def _trace_mean(a: TracedArray, axes: _ReducedAxes) -> Any:
    is_exact = axes.length * 256**a.dtype.itemsize < 2**63
    return _trace_sum(a if is_exact else a.astype(F64), axes) / axes.length


def _trace_variance(a: TracedArray, axes: _ReducedAxes, ddof: Any = 0) -> Any:
    count = axes.length
    if not is_float(a.dtype) and count * 256 ** (2 * a.dtype.itemsize) < 2**62:
        # Sums of small integers are exact, and stay exact when centered on the rounded mean.
        total, squares = _trace_sum(a, axes), _trace_sum(a.astype(I64) ** 2, axes)
        center = (total + count // 2) // count
        residual = (total - center * count).astype(F64)
        deviations = squares - center * (2 * total - center * count) - residual * residual / count
    else:
        value = a.astype(F64)
        one, zero = a.graph.create_constant(1, F64), a.graph.create_constant(0, F64)
        initial = (value - value).node if count == 1 else zero  # NaN if value is not finite.
        deviations = axes.reduce_states("deviations", one, value.node, initial)[2]
    return deviations / np.maximum(count - ddof, 0) if count else deviations * np.nan


def _trace_extremum(name: str, a: TracedArray, axes: _ReducedAxes) -> Any:
    if axes.length == 0:
        raise ValueError(f"{name} requires nonempty reduced axes, got shape {a.shape}")
    value = a.astype(get_compute_dtype(a.dtype)).node
    return axes.reduce_states(name, value, *[axes.create_index_node()] * name.startswith("arg"))[-1]


REDUCTIONS: dict[str, Callable[..., Any]] = {
    "sum": _trace_sum,
    "mean": _trace_mean,
    "var": _trace_variance,
    "std": lambda *arguments, **options: np.sqrt(_trace_variance(*arguments, **options)),
    **{name: partial(_trace_extremum, name) for name in ("min", "max", "argmin", "argmax")},
}


def trace_reduction(
    name: str,
    array: TracedArray,
    axis: Any = None,
    dtype: Any = None,
    *,
    keepdims: bool = False,
    **options: Any,
) -> Any:
    if dtype is not None:
        options["dtype"] = dtype
    for option in options.keys() - {"dtype", "ddof"}:
        raise create_trace_error(f"`{name}` with {option}=")
    # NumPy validates the arguments and determines the result dtype.
    probe_options = {key: 0 if key == "ddof" else value for key, value in options.items()}
    dtype = getattr(np.ones((1,) * array.ndim, array.dtype), name)(axis, **probe_options).dtype
    if options.pop("dtype", None) is not None:
        if name != "sum" and not is_float(dtype):
            raise create_trace_error(f"`{name}` with dtype={dtype}", "use a float dtype")
        array = array if is_float(dtype) and name != "sum" else array.astype(dtype)
    axes = _ReducedAxes(array, axis, keepdims)
    return REDUCTIONS[name](axes.prepare_input(array), axes, **options).astype(dtype)
