"""The `fuse` decorator, which caches a traced program for each call signature."""

import functools
import sys
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from datapipe.arrays.program import Program
from datapipe.arrays.tracer import SCALAR_TYPES, Tracer
from datapipe.core.validation import to_host_array
from datapipe.devices import find_array_device
from datapipe.devices.device import ArrayFactory
from datapipe.devices.frameworks import call_array_function

_MAX_SIGNATURES = 128
_STATIC_TYPES = (type(None), bool, str, tuple, type, np.dtype)  # Constants of a trace.


class FusedFunction:
    """A function of arrays that runs as compiled kernels. See `fuse`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function)
        self._function = function
        self._programs: dict[Hashable, Program] = {}
        self._guards = TraceGuards(function)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        """Return a bound function. Each instance is traced separately and caches its programs."""
        if instance is None:
            return self
        bound = FusedFunction(self._function.__get__(instance))
        return vars(instance).setdefault(self._function.__name__, bound)

    def __reduce__(self) -> Any:
        function = self._function
        module = sys.modules.get(getattr(function, "__module__", ""))
        is_decorated = getattr(module, getattr(function, "__qualname__", ""), None) is self
        return function.__qualname__ if is_decorated else (FusedFunction, (function,))

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        values = (*arguments, *keywords.values()) if keywords else arguments
        key = *map(_get_signature, values), *keywords
        program = self._programs.get(key)
        if program and self._guards.are_valid():
            return program.run(values)
        if any(isinstance(value, Tracer) for value in values):
            return self._function(*arguments, **keywords)  # Inline into the enclosing trace.

        def run_program(allocate_output: ArrayFactory | None, *views: Any) -> Any:
            program = self._programs.get((*map(_get_signature, views), *keywords))
            if program and self._guards.are_valid():
                return program.run(views, allocate_output)
            program, validated = self._get_program(views, list(keywords))
            return program.run(validated, allocate_output)

        return call_array_function(run_program, values)

    def explain(self, *arguments: Any, **keywords: Any) -> str:
        """Describe the kernels that a call with these arguments launches, without running them.

        Args:
            *arguments: The positional arguments of the call.
            **keywords: The keyword arguments of the call.

        Returns:
            One line for each kernel: its size, the arrays that it reads, the operations that it
            fuses, and the arrays that it writes.

        Raises:
            TypeError: An argument has an unsupported type, the arrays are on different devices,
                or the function cannot be traced.
            ValueError: The shapes are invalid for an operation.
        """

        def describe_program(_: object, *views: Any) -> str:
            return self._get_program(views, list(keywords))[0].describe_kernels()

        return str(call_array_function(describe_program, (*arguments, *keywords.values())))

    def _get_program(
        self, arguments: Sequence[Any], keyword_names: Sequence[str]
    ) -> tuple[Program, list[Any]]:
        """Return the program and the validated `arguments`, which end with the keyword values."""
        positional_count = len(arguments) - len(keyword_names)
        names = [*_get_positional_names(self._function, positional_count), *keyword_names]
        values = list(map(_validate_argument, names, arguments))
        key = *map(_get_signature, values), *keyword_names
        if len(self._programs) >= _MAX_SIGNATURES or not self._guards.are_valid():
            self._programs = {}

        def call_function(*tracers: Any) -> Any:
            keywords = dict(zip(keyword_names, tracers[positional_count:], strict=True))
            return self._function(*tracers[:positional_count], **keywords)

        if (program := self._programs.get(key)) is None:
            program = self._programs[key] = Program(call_function, names, values)
            self._guards = TraceGuards(self._function)
        return program, values


def fuse(function: Callable[..., Any]) -> FusedFunction:
    """Compile a NumPy function of arrays into as few passes as its reductions allow.

    The function is traced once for each combination of shapes, strides and dtypes. Numbers are
    run-time values. Booleans, None, strings, dtypes and tuples are constants of the trace.

    Args:
        function: A function of NumPy, CuPy, torch or JAX arrays and numbers.

    Returns:
        A callable with the same parameters, whose results have the array type and device of its
        arguments. Its `explain` method describes the kernels of a call.

    Raises:
        TypeError: When the result is called, if an argument has an unsupported type, the arrays
            are on different devices, or `function` cannot be traced.
        ValueError: When the result is called, if the shapes are invalid for an operation.
        OverflowError: When the result is called, if a Python int does not fit the dtype of the
            other operand.

    Example:
        >>> @fuse
        ... def sum_with_offset(a, offset):
        ...     return (a + offset).sum()
        >>> float(sum_with_offset(np.zeros((5, 5)), 1))
        25.0
    """
    return FusedFunction(function)


def _get_signature(value: Any) -> object:
    value_type = type(value)
    if value_type is np.ndarray:
        return value.shape, value.strides, value.dtype
    if value_type is float or (value_type is not bool and isinstance(value, SCALAR_TYPES)):
        return value_type
    if isinstance(value, _STATIC_TYPES):
        return repr(value)  # The values (1,) and (1.0,) would compare equal.
    device = find_array_device(value)
    return (value_type, device, value.shape, value.strides, value.dtype) if device else value_type


def _validate_argument(name: str, value: Any) -> Any:
    if isinstance(value, np.ndarray):
        array = to_host_array(name, value)
        return array.astype(array.dtype.newbyteorder("="), copy=False)
    if isinstance(value, tuple) and not all(isinstance(v, (*SCALAR_TYPES, str)) for v in value):
        raise TypeError(f"{name} must hold only numbers and strings: pass arrays separately")
    if isinstance(value, (*SCALAR_TYPES, *_STATIC_TYPES)) or find_array_device(value):
        return value
    raise TypeError(
        f"{name} must be a NumPy, CuPy, torch or JAX array or a number, got {type(value).__name__}"
    )


def _get_positional_names(function: Callable[..., Any], count: int) -> list[str]:
    code = getattr(function, "__code__", None)
    declared = code.co_varnames[: code.co_argcount] if code else ()
    return [*declared, *(f"argument {index}" for index in range(len(declared), count))][:count]


class TraceGuards:
    """Detects changes to the values that a trace treated as constants.

    These are the globals, closure variables and defaults of a function and of the functions that
    it references.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._guards: list[tuple[Callable[[], Any], Any, Any]] = []
        self._visited: set[Any] = set()
        self._visit_function(function)

    def _visit_function(self, function: Any) -> None:
        if isinstance(function, functools.partial):
            self._add_guard(functools.partial(getattr, function, "args"))
            self._add_guard(functools.partial(getattr, function, "keywords"))
            self._visit_function(function.func)
        elif isinstance(function, types.MethodType):
            self._add_guard(functools.partial(getattr, function.__self__, "__dict__", None))
            self._visit_function(function.__func__)
        elif isinstance(function, types.FunctionType):
            if function not in self._visited:
                self._visited.add(function)
                self._guard_references(function)
        elif callable(function) and "__wrapped__" in getattr(function, "__dict__", ()):
            self._visit_function(function.__wrapped__)

    def _guard_references(self, function: types.FunctionType) -> None:
        code_objects = [function.__code__]
        for code in code_objects:
            code_objects += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
        names = {name for code in code_objects for name in code.co_names}
        for name in names & function.__globals__.keys():
            self._add_guard(functools.partial(function.__globals__.get, name))
        for cell in function.__closure__ or ():
            if cell != types.CellType():  # An empty cell cannot have been read.
                self._add_guard(functools.partial(getattr, cell, "cell_contents"))
        for defaults in "__defaults__", "__kwdefaults__":
            if getattr(function, defaults):
                self._add_guard(functools.partial(getattr, function, defaults))

    def _add_guard(self, get_value: Callable[[], Any]) -> None:
        value = get_value()
        if not isinstance(value, types.ModuleType):
            self._guards.append((get_value, value, _take_snapshot(value)))
            self._visit_function(value)

    def are_valid(self) -> bool:
        for getter, value, snapshot in self._guards:
            if getter() is not value or (
                snapshot is not None and _take_snapshot(value) != snapshot
            ):
                return False
        return True


def _take_snapshot(value: Any, depth: int = 4) -> Any:
    """Return a comparable snapshot of the mutable contents of `value`, or None if it has none."""
    if isinstance(value, np.ndarray):
        return value.shape, value.tobytes()
    if not depth or isinstance(value, (*SCALAR_TYPES, str, types.ModuleType)) or callable(value):
        return None
    fields = value if isinstance(value, dict | list | tuple) else getattr(value, "__dict__", {})
    items: Any = fields.items() if isinstance(fields, dict) else enumerate(fields)
    literals = (*SCALAR_TYPES, str)
    return [
        (k, repr(v) if isinstance(v, literals) else (id(v), _take_snapshot(v, depth - 1)))
        for k, v in items
    ]
