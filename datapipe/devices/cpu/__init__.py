"""The CPU device, and its kernel launchers."""

import contextlib
import ctypes
import functools
import struct
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from datapipe.core.schema import F64, U64, DType
from datapipe.devices.compiler import LoweredKernel, compile_kernel
from datapipe.devices.cpu import jit, map_reduce, schedule, thread_pool
from datapipe.devices.cpu.buffers import BufferPool, get_array_address
from datapipe.devices.device import (
    Allocator,
    Array,
    CompiledKernel,
    DeviceBuffer,
    LaunchFuture,
    TakeFunction,
)
from datapipe.kernels.gather import TakeKernel
from datapipe.kernels.kernel import IterationSpace, Kernel
from datapipe.profiling.timer import Timer

_STRUCT_CODES: dict[object, str] = {U64: "Q", F64: "d"}


class CpuDevice:
    name = "cpu"
    is_host = has_workspace = True
    get_stream_id = None
    # Large enough to amortize a launch, and small enough to be in the cache when it is read.
    chunk_bytes = 1792 * 1024
    empty: Any = staticmethod(np.empty)
    select_device: Any = contextlib.nullcontext
    get_address: Any = staticmethod(get_array_address)

    def create_timer(self, use_stream: object) -> Timer:
        return Timer()

    def allocate_pinned(self, shape: tuple[int, int]) -> NDArray[np.uint8]:
        return np.empty(shape, np.uint8)

    def start_copy(self, pinned: NDArray[np.uint8]) -> Callable[[], Array]:
        return lambda: pinned

    def supports_prefetch(self) -> bool:
        return thread_pool.prepare_workers()

    def has_free_memory(self, byte_count: int) -> bool:
        return True

    def copy_to_device(self, array: NDArray[Any]) -> DeviceBuffer:
        return DeviceBuffer(array, get_array_address(array), array.strides[0])

    def create_allocator(self, row_shape: tuple[int, ...], dtype: DType) -> Allocator:
        return BufferPool(row_shape, dtype).allocate_rows

    def upload_array(self, array: NDArray[Any]) -> Array:
        return np.asarray(array, order="C")

    def partition_space(self, space: IterationSpace, single_partition: bool) -> IterationSpace:
        return map_reduce.Tiling(space).partition_space(single_partition)

    def compile(self, kernel: Kernel) -> CompiledKernel:
        return compile_kernel(kernel, _get_backend(jit.get_host_processor()))

    def compile_take(self, kernel: TakeKernel) -> TakeFunction:
        run = self.compile(kernel).run

        def take_rows(
            count: int, indices: tuple[int, ...], columns: tuple[int, ...], owner: object
        ) -> bool:
            status = ctypes.c_int64()
            run(count, *indices, 1, ctypes.addressof(status), *columns, keep_alive=(owner, status))
            return not status.value

        return take_rows


CPU = CpuDevice()


class _CpuBackend(jit.NativeCodeGenerator):
    def lower_kernel(self, kernel: Kernel) -> LoweredKernel:
        return schedule.lower_kernel(kernel, self.processor)

    def create_launcher(self, kernel: Kernel, code: Any, launch_size: int) -> CompiledKernel:
        launcher = _CpuLauncher(kernel, code, has_failure_flag=launch_size > 0)
        return _WorkspaceLauncher(launcher, launch_size) if launch_size else launcher


_get_backend = functools.cache(_CpuBackend)


class _CpuLauncher:
    def __init__(self, kernel: Kernel, code: jit.NativeCode, has_failure_flag: bool) -> None:
        argument_types = ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64
        self._call = code.get_function(schedule.ENTRY_NAME, *argument_types)
        address = code.get_address(schedule.ENTRY_NAME)
        self._function = thread_pool.NativeFunction(self._call, address, kernel.task_cost)
        self._min_parallel_tasks = max(2, thread_pool.MIN_PARALLEL_COST // kernel.task_cost)
        # One packed argument: ctypes takes longer to convert a dozen than a small batch takes.
        codes = "".join(_STRUCT_CODES.get(dtype, "q") for dtype in kernel.parameters.values())
        self._pack = struct.Struct(codes + "q" * has_failure_flag).pack

    def run(self, task_count: int, *arguments: float, keep_alive: object) -> None:
        if task_count < self._min_parallel_tasks:
            self._call(self._pack(*arguments), 0, task_count)
        else:
            thread_pool.Job(self._function, self._pack(*arguments), task_count, keep_alive).wait()

    def start(
        self, task_count: int, *arguments: float, keep_alive: object, is_caller_busy: bool = False
    ) -> LaunchFuture:
        packed = self._pack(*arguments)
        return thread_pool.Job(self._function, packed, task_count, keep_alive, is_caller_busy)


class _WorkspaceLauncher:
    """Launches a kernel that allocates a workspace, and raises MemoryError if that fails."""

    def __init__(self, launcher: CompiledKernel, workspace_bytes: int) -> None:
        self._launcher, self._workspace_bytes = launcher, workspace_bytes

    def run(self, task_count: int, *arguments: float, keep_alive: object) -> None:
        self.start(task_count, *arguments, keep_alive=keep_alive).wait()

    def start(
        self, task_count: int, *arguments: float, keep_alive: object, is_caller_busy: bool = False
    ) -> LaunchFuture:
        failure_flag, byte_count = ctypes.c_int64(), self._workspace_bytes
        job = self._launcher.start(
            task_count,
            *arguments,
            ctypes.addressof(failure_flag),
            keep_alive=(keep_alive, failure_flag),
            is_caller_busy=is_caller_busy,
        )

        def wait() -> None:
            job.wait()
            if failure_flag.value:
                raise MemoryError(
                    f"cannot allocate at least {byte_count:,} bytes to transform an image"
                )

        return SimpleNamespace(wait=wait)
