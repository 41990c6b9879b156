"""The CUDA device, through CuPy. Every launch is queued on the caller's current stream."""

import atexit
import collections
import functools
import hashlib
import importlib
import operator
import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
import numpy as np
from numpy.typing import NDArray

from datapipe.core.schema import I64, DType
from datapipe.devices.compiler import LoweredKernel, compile_kernel, parse_module
from datapipe.devices.cuda import schedule
from datapipe.devices.cuda.map_reduce import Tiling
from datapipe.devices.cuda.take import PrecheckedTake
from datapipe.devices.cuda.threads import BLOCK_SIZE
from datapipe.devices.cuda.timer import CudaTimer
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
from datapipe.kernels.language.control import PointerTo
from datapipe.profiling.timer import Timer

# The driver compiles this PTX for Turing and every later GPU.
_TRIPLE, _ARCHITECTURE, _FEATURES = "nvptx64-nvidia-cuda", "sm_75", "+ptx70"
_MIN_CHUNK_BYTES, _MAX_CHUNK_BYTES = 8 << 20, 512 << 20
_FREE_MEMORY_CHUNKS = 128  # A retained batch holds its chunk, so a chunk is under 1% of memory.
_UPLOAD_BYTES = 64 << 20
_MAX_GRID_BLOCKS = 2**31 - 1
_MAX_PENDING_COPIES = 8
# Left to itself, the driver unrolls rarely taken loops and uses so many registers that a
# multiprocessor holds only one block.
_ENTRY_DIRECTIVES = '.maxnreg 64\n.pragma "nounroll";\n'

# (completion event, the memory to retain) for each copy that the GPU may still be executing.
_pending_copies: "collections.deque[tuple[Any, object]]" = collections.deque()
_pending_copies_lock = threading.Lock()


@dataclass(frozen=True, eq=False)
class CudaDevice:
    """There is one instance for each GPU, which `get_cuda_device` returns."""

    cupy: Any
    index: int
    is_host = has_workspace = False

    @staticmethod
    def open(index: int | None) -> "CudaDevice":
        """Return the GPU with this index, or the current one if `index` is None."""
        try:
            cupy = importlib.import_module("cupy")
        except ImportError as error:
            raise RuntimeError(
                f"device='cuda' needs CuPy, which cannot be imported ({error}). In a datapipe "
                "checkout, run `pip install '.[cuda13]'`, or '.[cuda12]' for a CUDA 12 driver"
            ) from error
        try:
            device_count = cupy.cuda.runtime.getDeviceCount()
        except RuntimeError as error:
            raise RuntimeError(
                f"device='cuda' needs an NVIDIA GPU and its driver, but CuPy reports: {error}"
            ) from error
        if index is not None and index >= device_count:
            raise ValueError(
                f"device 'cuda:{index}' does not exist: CuPy finds {device_count} GPU(s)"
            )
        return get_cuda_device(cupy, cupy.cuda.runtime.getDevice() if index is None else index)

    @property
    def name(self) -> str:
        return f"cuda:{self.index}"

    @property
    def chunk_bytes(self) -> int:
        """A launch costs more time in Python than on the GPU, so each one computes many batches."""
        return min(
            max(self._get_free_bytes() // _FREE_MEMORY_CHUNKS, _MIN_CHUNK_BYTES), _MAX_CHUNK_BYTES
        )

    def _get_free_bytes(self) -> int:
        with self.select_device():
            return int(self.cupy.cuda.runtime.memGetInfo()[0])

    def get_stream_id(self) -> Hashable:
        return int(self.cupy.cuda.get_current_stream(self.index).ptr)

    def select_device(self) -> Any:
        return self.cupy.cuda.Device(self.index)

    def create_timer(self, use_stream: Callable[[], Any]) -> Timer:
        return CudaTimer(self, use_stream)

    def supports_prefetch(self) -> bool:
        return False  # A stream executes in order, so an early launch would delay the step.

    def has_free_memory(self, byte_count: int) -> bool:
        return byte_count <= self._get_free_bytes() // 2  # The other half is for the model.

    def allocate_pinned(self, shape: tuple[int, int]) -> NDArray[np.uint8]:
        with self.select_device():
            memory = self.cupy.cuda.alloc_pinned_memory(shape[0] * shape[1])
        return np.frombuffer(memory, np.uint8, shape[0] * shape[1]).reshape(shape)

    def start_copy(self, pinned: NDArray[np.uint8]) -> Callable[[], Array]:
        """Queue a copy on the copy stream, and retain its memory until the GPU has used it."""
        cuda = self.cupy.cuda
        with self.select_device(), _pending_copies_lock:
            while _pending_copies and (
                len(_pending_copies) >= _MAX_PENDING_COPIES or _pending_copies[0][0].done
            ):
                _pending_copies[0][0].synchronize()
                _pending_copies.popleft()
            array, stream = self.cupy.empty(pinned.shape, np.uint8), cuda.get_current_stream()
            # Queued work may still use the memory that the current stream's pool has returned.
            self._copy_stream.wait_event(stream.record())
            array.set(pinned, self._copy_stream)
            event, retained = self._copy_stream.record(), [pinned, array]
            _pending_copies.append((event, retained))

        def finish_copy() -> Array:
            with self.select_device():
                stream.wait_event(event)
            del retained[1:]  # The stream now orders any reuse of the array after the copy.
            return array

        return finish_copy

    @functools.cached_property
    def _copy_stream(self) -> Any:
        return self.cupy.cuda.Stream(non_blocking=True)

    def copy_to_device(self, array: NDArray[Any]) -> DeviceBuffer:
        stride = array[:1].nbytes
        with self.select_device():
            memory = self._allocate_unpooled(array.nbytes)
            step = max(1, _UPLOAD_BYTES // stride)
            for start in range(0, len(array), step):
                block = np.ascontiguousarray(array[start : start + step]).reshape(-1).view(np.uint8)
                memory[start * stride : start * stride + block.size].set(block)
                # `set` does not keep its source alive, and any stream may read the result.
                self.cupy.cuda.get_current_stream().synchronize()
        return DeviceBuffer(memory, memory.data.ptr, stride)

    def _allocate_unpooled(self, byte_count: int) -> Array:
        """Allocate outside CuPy's pool, which reuses memory that another stream still reads."""
        cuda = self.cupy.cuda
        try:
            pointer = cuda.MemoryPointer(cuda.Memory(byte_count), 0)
        except cuda.runtime.CUDARuntimeError as error:
            raise MemoryError(
                f"cannot allocate {byte_count:,} bytes for samples on {self.name} ({error})"
            ) from error
        return self.cupy.ndarray((byte_count,), np.uint8, pointer)

    def create_allocator(self, row_shape: tuple[int, ...], dtype: DType) -> Allocator:
        def allocate_rows(row_count: int) -> tuple[Array, int]:
            array = self.empty((row_count, *row_shape), dtype)
            return array, array.data.ptr

        return allocate_rows

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        with self.select_device():
            return self.cupy.empty(shape, dtype)

    def get_address(self, array: Array) -> int:
        # Outputs for torch are tensors.
        return int(array.data.ptr if isinstance(array, self.cupy.ndarray) else array.data_ptr())

    def upload_array(self, array: NDArray[Any]) -> Array:
        with self.select_device():  # `asarray` stages the bytes, so it does not block.
            return self.cupy.asarray(np.asarray(array, order="C"))

    def partition_space(self, space: IterationSpace, single_partition: bool) -> IterationSpace:
        return Tiling(space).partition_space(single_partition)

    def compile(self, kernel: Kernel) -> CompiledKernel:
        return compile_kernel(kernel, _get_backend(self))

    def compile_take(self, kernel: TakeKernel) -> TakeFunction:
        return PrecheckedTake(self, kernel)


get_cuda_device = functools.cache(CudaDevice)


@dataclass(frozen=True, eq=False)
class CudaBackend:
    device: CudaDevice

    def describe_target(self) -> str:
        return f"{_TRIPLE} {_ARCHITECTURE} {_FEATURES}"

    def lower_kernel(self, kernel: Kernel) -> LoweredKernel:
        return schedule.lower_kernel(kernel)

    def compile_ir(self, ir: str) -> bytes:
        return compile_ptx(ir).encode()

    def load_code(self, code: bytes) -> Any:
        # CuPy loads PTX only from a file and memoizes it by path, so the content names the file.
        # It is not the cache entry, which another process may evict.
        path = _create_ptx_directory(os.getpid()) / f"{hashlib.sha256(code).hexdigest()}.ptx"
        path.write_bytes(code)
        with self.device.select_device():
            return self.device.cupy.RawModule(path=str(path)).get_function(schedule.ENTRY_NAME)

    def create_launcher(self, kernel: Kernel, code: Any, launch_size: int) -> CompiledKernel:
        return _CudaLauncher(kernel, self.device, code, launch_size)


_get_backend = functools.cache(CudaBackend)


def compile_ptx(ir: str) -> str:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(_TRIPLE).create_target_machine(_ARCHITECTURE, _FEATURES)
    module = parse_module(ir, machine, optimize=False)
    # The standard pipeline hoists what depends only on a pixel's column out of the loop over rows.
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = False
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
    ptx = str(machine.emit_assembly(module))
    body_start = ptx.index("{", ptx.index(f".entry {schedule.ENTRY_NAME}"))
    return ptx[:body_start] + _ENTRY_DIRECTIVES + ptx[body_start:]


@functools.cache
def _create_ptx_directory(process_id: int) -> Path:
    directory = tempfile.mkdtemp(prefix="datapipe-")

    @atexit.register
    def remove_directory() -> None:
        if os.getpid() == process_id:  # A forked child inherits this hook, but not the files.
            shutil.rmtree(directory, ignore_errors=True)

    return Path(directory)


class _CudaLauncher:
    def __init__(
        self, kernel: Kernel, device: CudaDevice, function: Any, threads_per_task: int
    ) -> None:
        self._device, self._function, self._threads_per_task = device, function, threads_per_task
        # CuPy checks neither the count nor the types of arguments. It passes an int as int64, which
        # is several times as fast as creating a NumPy scalar.
        self._scalar_types: list[Any] = [
            int if isinstance(t, PointerTo) or t == I64 else t.type
            for t in kernel.parameters.values()
        ]

    def run(self, task_count: int, *arguments: float, keep_alive: object) -> None:
        if len(arguments) != len(self._scalar_types):
            raise TypeError(f"expected {len(self._scalar_types)} arguments, got {len(arguments)}")
        block_count = -(-task_count * self._threads_per_task // BLOCK_SIZE)
        scalars = tuple(map(operator.call, self._scalar_types, arguments))
        with self._device.select_device():
            for first_block in range(0, block_count, _MAX_GRID_BLOCKS):
                grid = (min(block_count - first_block, _MAX_GRID_BLOCKS),)
                self._function(grid, (BLOCK_SIZE,), (int(task_count), first_block, *scalars))

    def start(
        self, task_count: int, *arguments: float, keep_alive: object, is_caller_busy: bool = False
    ) -> LaunchFuture:
        self.run(task_count, *arguments, keep_alive=keep_alive)
        return self

    def wait(self) -> None:
        """Do nothing: the stream orders every use of the outputs after the kernel."""
