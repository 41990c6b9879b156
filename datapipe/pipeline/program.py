"""Compiling the steps of a `BatchPlan` into launches, and assigning their arguments."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from datapipe.core.columns import Column
from datapipe.core.schema import F64
from datapipe.devices.cpu import CPU
from datapipe.devices.device import Allocator, Array, CompiledKernel, Device
from datapipe.devices.frameworks.framework import Framework
from datapipe.kernels.order import OrderArguments
from datapipe.pipeline.batch_plan import BatchPlan, BufferSpec, CopyStep, DecodeStep, KernelStep
from datapipe.pipeline.device_columns import get_address, get_device_buffer

if TYPE_CHECKING:  # Only photos require the decoders.
    from datapipe.pipeline.decoding import RegionDecoder

# Every launch selects its arguments from one list. It starts with the order of the columns' rows,
# the order of the buffers' rows and the batch size. Constants and buffer addresses follow.
_ORDER_COUNT = len(OrderArguments._fields)
_BATCH_SIZE_INDEX = 2 * _ORDER_COUNT


class _Buffer(NamedTuple):
    argument_index: int
    output_index: int | None
    row_bytes: int
    allocate: Allocator


class CompiledStep(NamedTuple):
    kernel: CompiledKernel
    select_arguments: Callable[[Sequence[int]], Sequence[int]]
    outputs: Sequence[_Buffer]
    copied_indices: Sequence[int]  # The arguments of the `CopyStep` before this step.


class Program(NamedTuple):
    plan: BatchPlan  # Staged, if the columns do not fit the device.
    steps: list[CompiledStep]
    input_device: Device  # Where kernels read the columns.
    constants: list[int]  # The arguments after the batch size, with 0 for each buffer's address.
    output_indices: list[int]  # Among the arguments.
    order_addresses: list[int]  # Of the selected row indices and the cumulative weights, or 0.
    parameter_columns: list[Column]  # They own memory that the constants refer to.
    decoders: list[tuple["RegionDecoder", int]]  # With the argument index of their descriptors.


def compile_program(
    plan: BatchPlan, framework: Framework, allocators: Sequence[Allocator]
) -> Program:
    """Upload the columns and compile the kernels. `allocators` are those of the outputs."""
    input_device = CPU if plan.is_staged else plan.device
    order_columns = plan.table.selection, plan.cumulative_weights
    order_addresses = [get_address(column, input_device) for column in order_columns]
    program = Program(plan, [], input_device, [], [], order_addresses, [], [])
    indices = {output: _add_argument(program, 0) for output in plan.outputs}
    program.output_indices.extend(indices.values())
    copied_indices = list[int]()
    for step in plan.steps:
        if isinstance(step, DecodeStep):
            from datapipe.pipeline.decoding import RegionDecoder

            indices[step.descriptors] = index = _add_argument(program, 0)
            program.decoders.append((RegionDecoder(step, plan.device), index))
        elif isinstance(step, KernelStep):
            program.steps.append(
                _compile_step(program, step, indices, copied_indices, framework, allocators)
            )
        copied_indices = [indices[b] for b in step.buffers] if isinstance(step, CopyStep) else []
    return program


def _compile_step(
    program: Program,
    step: KernelStep,
    buffer_indices: dict[BufferSpec, int],
    copied_indices: Sequence[int],
    framework: Framework,
    allocators: Sequence[Allocator],
) -> CompiledStep:
    """Compile a step, and add its constants to `program` and its buffers to the indices."""
    add_argument, indices, outputs = functools.partial(_add_argument, program), list[int](), []
    for call in step.calls:
        first = _ORDER_COUNT * all(isinstance(source, BufferSpec) for source in call.inputs)
        indices += range(first, first + _ORDER_COUNT)
        if call.runtime_parameters is not None:
            program.parameter_columns.append(Column(np.array(call.runtime_parameters, F64)))
            address = get_address(program.parameter_columns[-1], step.device)
            indices += _BATCH_SIZE_INDEX, add_argument(address + F64.itemsize)
        for source, output in zip(call.inputs, call.outputs, strict=True):
            if isinstance(source, BufferSpec):
                indices += buffer_indices[source], add_argument(source.row_bytes)
            else:
                indices += map(add_argument, get_device_buffer(source, step.device)[1:])
            if (index := buffer_indices.get(output)) is None:
                index = buffer_indices[output] = add_argument(0)
                output_index, allocate = None, _create_allocator(output, step.device, framework)
            else:
                output_index = program.output_indices.index(index)
                allocate = allocators[output_index]
            indices.append(index)
            outputs.append(_Buffer(index, output_index, output.row_bytes, allocate))
    kernel = step.device.compile(step.kernel)
    return CompiledStep(kernel, operator.itemgetter(*indices), outputs, copied_indices)


def _create_allocator(temporary: BufferSpec, device: Device, framework: Framework) -> Allocator:
    target_device = framework.device

    def allocate_pinned(row_count: int) -> tuple[Array, int]:
        array = target_device.allocate_pinned((row_count, temporary.row_bytes))
        return array, CPU.get_address(array)

    if device != target_device:
        return allocate_pinned
    return framework.create_allocator(temporary.row_shape, temporary.dtype)


def _add_argument(program: Program, value: int) -> int:
    program.constants.append(value)
    return _BATCH_SIZE_INDEX + len(program.constants)
