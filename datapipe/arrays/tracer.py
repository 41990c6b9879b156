"""The tracers that a fused function receives in place of its arguments. They record NumPy calls."""

from __future__ import annotations

import builtins
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from datapipe.arrays import layout, reductions
from datapipe.arrays.graph import Buffer, Graph, Node, create_trace_error
from datapipe.core.schema import BOOL, F64, I64, U64, DType, is_float
from datapipe.core.validation import to_host_array
from datapipe.kernels.operations import COMPARISONS, OPERATIONS

SCALAR_TYPES = (int, float, np.bool_, np.integer, np.floating)


def _validate_dtype(name: str, dtype: DType) -> DType:
    if not (dtype.kind in "biu" or is_float(dtype)) or dtype.itemsize > 8 or not dtype.isnative:
        raise create_trace_error(f"{name} with dtype {dtype}", "use a real dtype up to 64 bits")
    return dtype


class Tracer:
    """A value that is unknown until run time. Converting it to a concrete value raises."""

    graph: Graph

    def __bool__(self) -> NoReturn:
        raise create_trace_error("branching on a value (`if`, `and`, `max`)", "use np.where")

    def __index__(self) -> NoReturn:
        raise create_trace_error("a run-time value used as a Python number, an axis or a shape")

    __int__ = __float__ = __index__

    def __array__(self, *arguments: Any, **options: Any) -> NoReturn:
        raise create_trace_error("conversion to a NumPy array (np.array, np.float32)")

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        return _trace_function(self.graph, function, arguments, options)


class TracedArray(Tracer, NDArrayOperatorsMixin):
    """A traced array: its shape and dtype are known, and its values are not."""

    def __init__(self, graph: Graph, node: Node, shape: tuple[int, ...]) -> None:
        self.graph, self.node, self.shape = graph, node, shape
        self.dtype, self.ndim, self.size = node.dtype, len(shape), math.prod(shape)

    @classmethod
    def from_buffer(cls, graph: Graph, buffer: Buffer, array: Any) -> TracedArray:
        array_layout = layout.merge_axes(zip(array.shape, array.strides, strict=True))
        dtype = _validate_dtype(buffer.name, array.dtype)
        node = graph.create_node("load", dtype, detail=(buffer, array_layout))
        return cls(graph, node, array.shape)

    def __repr__(self) -> str:
        return f"<traced {self.dtype} array of shape {self.shape}>"

    def __len__(self) -> int:
        return len(np.broadcast_to(0, self.shape))

    def __getattr__(self, name: str) -> Any:
        if name in reductions.REDUCTIONS:
            return functools.partial(reductions.trace_reduction, name, self)
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        raise create_trace_error(f"the array attribute `{name}`")

    def __getitem__(self, index: Any) -> TracedArray:
        entries = index if isinstance(index, tuple) else (index,)
        for entry in entries:
            is_full_slice = isinstance(entry, slice) and repr(entry) == repr(slice(None))
            if not (entry is None or entry is ... or is_full_slice):
                raise create_trace_error(f"indexing with {entry!r}", "index before the call")
        return self.reshape(np.broadcast_to(0, self.shape)[index].shape)

    def __iter__(self) -> NoReturn:
        raise create_trace_error("iterating over an array")

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise create_trace_error("assigning to elements", "use np.where")

    def reshape(self, *lengths: Any, shape: Any = None) -> TracedArray:
        new_shape = np.broadcast_to(0, self.shape).reshape(*lengths or [shape]).shape
        return TracedArray(self.graph, self.node, new_shape)

    def ravel(self) -> TracedArray:
        return self.reshape(-1)

    def astype(self, dtype: Any, copy: bool = True) -> TracedArray:
        node = self.graph.cast_node(self.node, _validate_dtype("astype", np.dtype(dtype)))
        return TracedArray(self.graph, node, self.shape)

    def clip(self, min: Any = None, max: Any = None) -> TracedArray:
        return _trace_clip(self.graph, self, min, max)

    def __pow__(self, exponent: Any) -> Any:
        if type(exponent) not in (int, float) or exponent != 2:
            raise create_trace_error(f"the power {exponent!r}", "use `** 2` or np.sqrt")
        base = self.astype((np.ones(1, self.dtype) ** exponent).dtype)
        return base * base

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        if "out" in options:
            raise create_trace_error("an in-place operation (`+=`, `out=`)", "write `a = a + b`")
        if ufunc is np.power and operands[0] is self:
            return self ** operands[1]
        return _trace_ufunc(self.graph, ufunc, method, operands, options)


class TracedScalar(Tracer):
    """A scalar that each call computes from its arguments on the host, with Python semantics."""

    def __init__(self, graph: Graph, compute: Callable[[Sequence[Any]], Any], example: Any) -> None:
        self.graph, self.compute, self.example = graph, compute, example
        self._nodes: dict[DType, Node] = {}

    def __repr__(self) -> str:
        return f"<run-time {type(self.example).__name__}>"

    def get_node(self, dtype: DType) -> Node:
        """Return the scalar as an operand of `dtype`."""
        if dtype not in self._nodes:
            compute = self.compute

            def compute_converted(arguments: Sequence[Any]) -> Any:
                return dtype.type(compute(arguments)).item()  # May raise OverflowError.

            parameter_dtype = F64 if is_float(dtype) else U64 if dtype == U64 else I64
            is_plain_float = is_float(dtype) and type(self.example) is float
            get_value = compute if is_plain_float else compute_converted
            argument = self.graph.create_node("argument", parameter_dtype, detail=get_value)
            self._nodes[dtype] = self.graph.cast_node(argument, dtype)
        return self._nodes[dtype]

    def derive_scalar(self, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
        """Return the traced `function(*operands)`, or NotImplemented unless all are scalars."""
        if not all(isinstance(operand, (TracedScalar, *SCALAR_TYPES)) for operand in operands):
            return NotImplemented
        example = function(*map(_get_promotion_operand, operands))

        def compute(arguments: Sequence[Any]) -> Any:
            values = (o.compute(arguments) if isinstance(o, TracedScalar) else o for o in operands)
            if type(result := function(*values)) is not type(example):
                raise create_trace_error(f"`{function.__name__}` with a value-dependent type")
            return result

        return TracedScalar(self.graph, compute, example)

    def astype(self, dtype: Any) -> Any:
        return self.derive_scalar(np.dtype(dtype).type, [self])

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        is_plain_call = method == "__call__" and not options
        if is_plain_call and (scalar := self.derive_scalar(ufunc, operands)) is not NotImplemented:
            return scalar
        return _trace_ufunc(self.graph, ufunc, method, operands, options)


def _define_scalar_operators() -> None:
    def create_method(function: Callable[..., Any], order: int) -> Callable[..., Any]:
        return lambda *operands: operands[0].derive_scalar(function, operands[::order])

    binary = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"]
    for name in [*binary, "neg", "pos", "abs", "lt", "le", "gt", "ge", "eq", "ne"]:
        function = getattr(operator, f"__{name}__")
        setattr(TracedScalar, f"__{name}__", create_method(function, 1))
        if name in binary:
            setattr(TracedScalar, f"__r{name}__", create_method(function, -1))


_define_scalar_operators()


def _trace_function(graph: Graph, function: Any, arguments: Any, options: Any) -> Any:
    name = {"amin": "min", "amax": "max"}.get(function.__name__, function.__name__)
    if function is np.where and len(arguments) == 3:
        condition, *choices = (_convert_operand(graph, argument) for argument in arguments)
        dtype = np.result_type(*map(_get_promotion_operand, choices))
        return _trace_elementwise(graph, "where", [condition, *choices], [BOOL, *[dtype] * 3])
    if function is np.clip:
        bounds = {key.removeprefix("a_"): value for key, value in options.items()}
        return _trace_clip(graph, *arguments, **bounds)
    is_method = name in reductions.REDUCTIONS or name in ("reshape", "ravel", "astype")
    if is_method and function.__module__ == "numpy" and isinstance(arguments[0], TracedArray):
        return getattr(arguments[0], name)(*arguments[1:], **options)
    raise create_trace_error(f"np.{name}")


def _trace_ufunc(graph: Graph, ufunc: Any, method: str, inputs: Any, options: Any) -> TracedArray:
    name = ufunc.__name__
    if name not in OPERATIONS or method != "__call__":
        raise create_trace_error(f"np.{name}" + ("" if method == "__call__" else f".{method}"))
    if options:
        raise create_trace_error(f"np.{name} with {', '.join(options)}=")
    operands = [_convert_operand(graph, operand) for operand in inputs]
    types = [_get_operand_type(operand) for operand in operands]
    if name in COMPARISONS and int in [type_ for type_ in types if isinstance(type_, type)]:
        types = [_get_comparison_type(o, t, types) for o, t in zip(operands, types, strict=True)]
    return _trace_elementwise(graph, name, operands, ufunc.resolve_dtypes((*types, None)))


def _get_comparison_type(operand: Any, type_: Any, types: Sequence[Any]) -> Any:
    """Widen a Python int that the other operand's dtype cannot hold, such as -1, as NumPy does."""
    integer_dtypes = [t for t in types if isinstance(t, np.dtype) and t.kind in "iu"]
    if not (isinstance(type_, type) and integer_dtypes):
        return type_
    if isinstance(operand, TracedScalar):
        return I64
    limits = np.iinfo(integer_dtypes[0])
    return type_ if limits.min <= operand <= limits.max else U64 if operand >= 2**63 else I64


def _trace_clip(graph: Graph, a: Any, min: Any = None, max: Any = None) -> TracedArray:
    a, *bounds = (None if x is None else _convert_operand(graph, x) for x in (a, min, max))
    dtype = np.result_type(*(_get_promotion_operand(x) for x in (a, *bounds) if x is not None))
    result = _trace_elementwise(graph, "astype", [a], [dtype, dtype])
    for name, bound in zip(("maximum", "minimum"), bounds, strict=True):
        if dtype.kind in "iu" and type(_get_promotion_operand(bound)) is int:
            # A bound outside the dtype's range has no effect, and must not overflow.
            limits = np.iinfo(dtype)
            clamp: Any = builtins.max if name == "maximum" else builtins.min
            limit = limits.min if name == "maximum" else limits.max
            if isinstance(bound, TracedScalar):
                bound = bound.derive_scalar(clamp, [bound, limit])
            else:
                bound = clamp(bound, limit)
        if bound is not None:
            result = _trace_elementwise(graph, name, [result, bound], [dtype] * 3)
    return result


def _convert_operand(graph: Graph, value: Any) -> Any:
    """Convert `value` to a traced array, a traced scalar or a number."""
    if isinstance(value, Tracer):
        if value.graph is not graph:
            raise create_trace_error("a value retained from another trace")
        return value
    if isinstance(value, int | float | np.generic):
        return value
    if isinstance(value, np.ndarray | list | tuple):
        buffer = Buffer("constant")
        graph.constants[buffer] = array = np.array(to_host_array("constants", value), order="C")
        return TracedArray.from_buffer(graph, buffer, array)
    raise create_trace_error(f"a {type(value).__name__} operand", "pass arrays as arguments")


def _get_operand_type(operand: Any) -> Any:
    """Return a dtype, or `int` or `float` for a weakly typed Python number."""
    example = _get_promotion_operand(operand)
    return type(example) if type(example) in (int, float) else np.result_type(example)


def _get_promotion_operand(operand: Any) -> Any:
    if isinstance(operand, TracedArray):
        return operand.dtype
    return operand.example if isinstance(operand, TracedScalar) else operand


def _trace_elementwise(
    graph: Graph, name: str, operands: Sequence[Any], dtypes: Sequence[DType]
) -> TracedArray:
    """Trace an elementwise operation. `dtypes` holds the operand dtypes, then the result dtype."""
    shapes = [operand.shape for operand in operands if isinstance(operand, TracedArray)]
    shape, result_dtype = np.broadcast_shapes(*shapes), _validate_dtype(f"np.{name}", dtypes[-1])
    if 0 in shape:
        return TracedArray(graph, graph.create_constant(0, result_dtype), shape)

    def create_input(operand: Any, dtype: DType, materialize: bool) -> Node:
        if isinstance(operand, TracedScalar):
            return operand.get_node(dtype)
        if not isinstance(operand, TracedArray):
            return graph.create_constant(operand, dtype)
        array = _materialize_array(operand) if materialize and operand.node.boundaries else operand
        return graph.cast_node(_broadcast_array(array, shape), dtype)

    for materialize in False, True:  # Inputs with incompatible layouts must be made contiguous.
        inputs = [create_input(o, d, materialize) for o, d in zip(operands, dtypes, strict=False)]
        if layout.are_nested(frozenset().union(*(node.boundaries for node in inputs))):
            break
    return TracedArray(graph, graph.create_node(name, result_dtype, *inputs), shape)


def _materialize_array(value: TracedArray) -> TracedArray:
    return TracedArray(
        value.graph, value.graph.materialize_node(value.node, value.size), value.shape
    )


def _broadcast_array(value: TracedArray, shape: tuple[int, ...]) -> Node:
    if value.size == math.prod(shape):
        return value.node
    padded_shape = (1,) * (len(shape) - value.ndim) + value.shape
    pattern = layout.create_pattern(shape, list(map(operator.ne, padded_shape, shape)))
    boundaries = value.node.boundaries | layout.get_broadcast_boundaries(pattern)
    if value.node.is_reduced or not layout.are_nested(boundaries):
        value = _materialize_array(value)
    return value.graph.broadcast_node(value.node, pattern)
