"""A function traced for one signature: its kernels and their execution."""

import operator
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from datapipe.arrays.graph import Buffer, Graph, create_trace_error
from datapipe.arrays.planner import LoweredKernel, PartialBuffer, lower_pass, plan_passes
from datapipe.arrays.tracer import SCALAR_TYPES, TracedArray, TracedScalar
from datapipe.core.schema import U8, DType
from datapipe.devices import find_array_device
from datapipe.devices.cpu import CPU
from datapipe.devices.device import ArrayFactory, CompiledKernel
from datapipe.kernels.operations import OPERATIONS

_TEMPORARY_ALIGNMENT = 256
_Launch = tuple[CompiledKernel, int, list[int]]  # (kernel, task count, argument indices)


class Program:
    """Traces `function` with `arguments`, and runs it for any arguments of that signature."""

    def __init__(
        self, function: Callable[..., Any], names: Sequence[str], arguments: Sequence[Any]
    ) -> None:
        devices = {index: d for index, a in enumerate(arguments) if (d := find_array_device(a))}
        if len(set(devices.values())) > 1:
            locations = ", ".join(f"{names[index]} on {d.name}" for index, d in devices.items())
            raise TypeError(f"arrays must be on the same device, got {locations}")
        self._device = next(iter(devices.values()), CPU)
        self._input_indices = {Buffer(names[index]): index for index in devices}

        graph, tracers = Graph(), list(arguments)
        for index, argument in enumerate(arguments):
            if isinstance(argument, SCALAR_TYPES) and type(argument) is not bool:
                tracers[index] = TracedScalar(graph, operator.itemgetter(index), argument)
        for buffer, index in self._input_indices.items():
            tracers[index] = TracedArray.from_buffer(graph, buffer, arguments[index])
        returned = function(*tracers)

        self._is_tuple = isinstance(returned, tuple | list)
        self._allocations: dict[Any, tuple[tuple[int, ...], DType]] = {}
        results = returned if self._is_tuple else [returned]
        self._results = [self._register_result(graph, result) for result in results]
        passes = plan_passes(graph, [r for r in self._results if isinstance(r, Buffer) and r.size])
        self._kernels = [lowered for pass_ in passes for lowered in lower_pass(pass_, self._device)]
        self._constants = graph.constants
        self._temporary_offsets: dict[Any, int] = {}  # In one allocation, which costs microseconds.
        self._temporary_bytes = 0
        for operand in dict.fromkeys(o for lowered in self._kernels for o in lowered.operands):
            if isinstance(operand, PartialBuffer):
                self._add_temporary(operand, operand.size * operand.dtype.itemsize)
            elif isinstance(operand, Buffer) and operand.node and operand not in self._allocations:
                self._add_temporary(operand, operand.size * operand.node.dtype.itemsize)

    def _add_temporary(self, buffer: Buffer | PartialBuffer, byte_count: int) -> None:
        self._temporary_offsets[buffer] = self._temporary_bytes
        self._temporary_bytes += -(-byte_count // _TEMPORARY_ALIGNMENT) * _TEMPORARY_ALIGNMENT

    def _register_result(self, graph: Graph, value: Any) -> Buffer | Callable[[Sequence[Any]], Any]:
        if isinstance(value, TracedScalar):
            return value.compute
        if value is None or isinstance(value, SCALAR_TYPES):
            return lambda _: value
        if not (isinstance(value, TracedArray) and value.graph is graph):
            raise create_trace_error(f"the result {value!r}", "derive it from the arguments")
        buffer = graph.buffers.get((value.node, value.size))
        if buffer is None or buffer in self._allocations:  # Results must not share memory.
            buffer = Buffer("result", value.node, value.size)
        self._allocations[buffer] = value.shape, value.dtype
        return buffer

    @cached_property
    def _launch_plan(self) -> tuple[list[Any], list[_Launch], list[Any]]:
        """Return the scalar functions, the launches, and each result's array index or function."""
        arrays = [
            *self._input_indices,
            *self._constants,
            *self._allocations,
            *self._temporary_offsets,
        ]
        scalars = [*dict.fromkeys(o for k in self._kernels for o in k.operands if callable(o))]
        indices = {operand: index for index, operand in enumerate([*arrays, *scalars])}
        launches = [
            (self._device.compile(kernel), kernel.space.task_count, [indices[o] for o in operands])
            for kernel, operands in self._kernels
        ]
        sources = [indices.get(r, r) if isinstance(r, Buffer) else r for r in self._results]
        return scalars, launches, sources

    def run(self, arguments: Sequence[Any], allocate_output: ArrayFactory | None = None) -> Any:
        scalars, launches, sources = self._launch_plan
        device = self._device
        arrays = [arguments[index] for index in self._input_indices.values()]
        arrays += map(device.upload_array, self._constants.values())
        for shape, dtype in self._allocations.values():
            arrays.append((allocate_output or device.empty)(shape, dtype))
        values: list[float] = [*map(device.get_address, arrays)]
        if self._temporary_offsets:
            arrays.append((allocate_output or device.empty)((self._temporary_bytes,), U8))
            values += map(device.get_address(arrays[-1]).__add__, self._temporary_offsets.values())
        for compute in scalars:
            values.append(compute(arguments))
        for launch, task_count, indices in launches:
            launch.run(task_count, *map(values.__getitem__, indices), keep_alive=arrays)
        results = []
        for source in sources:
            result = arrays[source] if type(source) is int else source(arguments)
            results.append(result[()] if type(result) is np.ndarray and not result.ndim else result)
        return tuple(results) if self._is_tuple else results[0]

    def describe_kernels(self) -> str:
        descriptions = enumerate(map(_describe_kernel, self._kernels), 1)
        return "\n".join(f"kernel {index}: {description}" for index, description in descriptions)


def _describe_kernel(lowered: LoweredKernel) -> str:
    kernel, operands = lowered
    instructions = [*kernel.map_expression, *kernel.final_expression]

    def format_buffers(access: str) -> str:
        buffers = dict.fromkeys(operands[i.detail[0]] for i in instructions if i.name == access)
        return ", ".join(getattr(b, "name", "partial results") for b in buffers) or "nothing"

    fused = [i.name for i in kernel.map_expression if i.name in OPERATIONS]
    fused += [
        f"[{name} of {kernel.space.count_elements(reduced=True):,}]" for name, _ in kernel.reducers
    ]
    fused += [i.name for i in kernel.final_expression if i.name in OPERATIONS]
    reads, writes = format_buffers("load"), format_buffers("store")
    shape = " x ".join(f"{length:,}" for length in kernel.space.sizes)
    return f"{shape} elements; reads {reads}; {', '.join(fused) or 'copy'}; writes {writes}"
