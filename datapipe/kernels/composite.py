"""Several kernels over the same tasks, in one launch."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from datapipe.core.schema import I64
from datapipe.kernels.kernel import Kernel, Schedule
from datapipe.kernels.language.control import Parameters, loop
from datapipe.kernels.language.memory import Pointer
from datapipe.kernels.language.values import Operand, Value, get_builder

MAX_PARAMETERS = 500  # CUDA allows 4,096 bytes.


@dataclass(frozen=True)
class CompositeKernel:
    """Takes the arguments of each kernel in turn. No kernel may read another's output."""

    kernels: tuple[Kernel, ...]
    # The indices of the sources that are tables of row addresses, instead of rows.
    indirect_parameters: tuple[int, ...] = ()

    @property
    def parameters(self) -> Parameters:
        return {
            f"{name}_{index}": parameter_type
            for index, kernel in enumerate(self.kernels)
            for name, parameter_type in kernel.parameters.items()
        }

    @property
    def task_cost(self) -> int:
        return sum(kernel.task_cost for kernel in self.kernels)

    def emit(self, schedule: Schedule, arguments: Sequence[Any]) -> None:
        remaining = [
            _AddressTable(argument.ir, argument.dtype)
            if index in self.indirect_parameters
            else argument
            for index, argument in enumerate(arguments)
        ]
        calls = []
        for kernel in self.kernels:
            count = len(kernel.parameters)
            calls.append((kernel, remaining[:count]))
            del remaining[:count]
        # Equal kernels, such as those of two views, are emitted once and run in a loop.
        groups = itertools.groupby(calls, lambda call: (call[0], list(map(type, call[1]))))
        for (kernel, _), group in groups:
            argument_lists = [call_arguments for _, call_arguments in group]
            with loop(len(argument_lists)) as index:
                options = zip(*argument_lists, strict=True)
                kernel.emit(schedule, [_select_argument(index, values) for values in options])
                if len(argument_lists) > 1:
                    schedule.synchronize_threads()


def _select_argument(index: Value, values: Sequence[Any]) -> Any:
    selected = values[0]
    for position, value in enumerate(values[1:], 1):
        ir_value = get_builder().select((index == position).ir, value.ir, selected.ir)
        selected = type(value)(ir_value, value.dtype)
    return selected


class _AddressTable(Pointer):
    """A source whose row at a byte offset is wherever the address at that offset points."""

    def add_bytes(self, byte_count: Operand) -> Pointer:
        return Pointer.from_integer(self.view(I64).add_bytes(byte_count).load(), self.dtype)
