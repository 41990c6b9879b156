"""Functions, branches and loops."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

from llvmlite import ir

from datapipe.core.schema import I64, DType
from datapipe.kernels.language.memory import Pointer, Variable
from datapipe.kernels.language.values import (
    Operand,
    Target,
    Value,
    as_value,
    call,
    constant,
    emission_context,
    get_builder,
    get_ir_type,
)


@dataclass(frozen=True)
class PointerTo:
    """The type of a pointer parameter."""

    dtype: DType


Parameters: TypeAlias = "Mapping[str, DType | PointerTo]"


def outline_function(body: Callable[..., Value]) -> Callable[..., Value]:
    """Decorate a function so that a module emits it once per signature, to compile faster.

    The result has the dtype of the first argument.
    """

    def emit_call(*arguments: Value) -> Value:
        name = "_".join([body.__name__, *(f"{a.dtype}x{a.lanes}" for a in arguments)])
        module, (_, target) = get_builder().module, emission_context.get()
        if name not in module.globals:
            ir_types = [argument.ir.type for argument in arguments]
            function = ir.Function(module, ir.FunctionType(ir_types[0], ir_types), name)
            function.linkage = "internal"
            builder = ir.IRBuilder(function.append_basic_block("entry"))
            token = emission_context.set((builder, target))
            try:
                builder.ret(body(*map(Value, function.args, (a.dtype for a in arguments))).ir)
            finally:
                emission_context.reset(token)
        result: Value = call(name, arguments[0].dtype, *arguments)
        return result

    return emit_call


@contextmanager
def when(condition: Value) -> Iterator[None]:
    """Execute the block only if `condition` is true."""
    with get_builder().if_then(condition.ir):
        yield


class Repeat:
    """The handle of a `repeat` block."""

    def __init__(self, exit_block: Any) -> None:
        self._exit_block = exit_block

    def continue_while(self, condition: Value) -> None:
        """Exit the loop unless `condition` is true."""
        builder = get_builder()
        next_block = builder.append_basic_block("continue")
        builder.cbranch(condition.ir, next_block, self._exit_block)
        builder.position_at_end(next_block)


@contextmanager
def repeat() -> Iterator[Repeat]:
    """Repeat the block until one of its `continue_while` conditions is false."""
    builder = get_builder()
    header_block, exit_block = map(builder.append_basic_block, ("repeat", "after"))
    builder.branch(header_block)
    builder.position_at_end(header_block)
    yield Repeat(exit_block)
    builder.branch(header_block)
    builder.position_at_end(exit_block)


@contextmanager
def loop(
    stop: Operand, *, start: Operand = 0, step: Operand = 1, dtype: DType = I64
) -> Iterator[Value]:
    """Execute the block for each value in `range(start, stop, step)`. `step` must be positive."""
    static_bounds = [bound for bound in (start, stop, step) if isinstance(bound, int)]
    if len(static_bounds) == 3 and len(range(*static_bounds)) == 1:
        yield constant(static_bounds[0], dtype)  # A constant index keeps stack arrays in registers.
        return
    counter = Variable(as_value(start, dtype))
    with repeat() as iteration:
        index = counter.get()
        iteration.continue_while(index < stop)
        yield index
        counter.set(index + step)


class InsertionPoint:
    """The current position in a function, where code can be added until `close` is called."""

    def __init__(self) -> None:
        builder = get_builder()
        self._block, self._next_block = builder.block, builder.append_basic_block("resume")
        builder.position_at_end(self._next_block)

    @contextmanager
    def append_code(self) -> Iterator[None]:
        """Emit the block at this position. It may use only values that are defined before it."""
        builder = get_builder()
        current_block = builder.block
        builder.position_at_end(self._block)
        try:
            yield
        finally:
            self._block = builder.block
            builder.position_at_end(current_block)

    def close(self) -> None:
        with self.append_code():
            get_builder().branch(self._next_block)


class Module:
    """An LLVM module under construction. `str()` returns its IR."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._ir = ir.Module()

    def __str__(self) -> str:
        return str(self._ir)

    @contextmanager
    def function(self, name: str, parameters: Parameters) -> Iterator[Sequence[Any]]:
        """Emit a void function, and yield a Value or Pointer for each parameter."""
        pointer_type = ir.PointerType(addrspace=self._target.address_space)
        types = parameters.values()
        ir_types = [pointer_type if isinstance(t, PointerTo) else get_ir_type(t) for t in types]
        function = ir.Function(self._ir, ir.FunctionType(ir.VoidType(), ir_types), name)
        function.calling_convention = self._target.calling_convention
        function.attributes.add("nounwind")
        for argument, parameter_name in zip(function.args, parameters, strict=True):
            argument.name = parameter_name
        builder = ir.IRBuilder(function.append_basic_block("entry"))
        token = emission_context.set((builder, self._target))
        try:
            yield [
                Pointer(argument, t.dtype) if isinstance(t, PointerTo) else Value(argument, t)
                for argument, t in zip(function.args, types, strict=True)
            ]
            builder.ret_void()
        finally:
            emission_context.reset(token)
