"""The interface between a device and the rest of the library."""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from datapipe.core.schema import DType
from datapipe.kernels.gather import TakeKernel
from datapipe.kernels.kernel import IterationSpace, Kernel
from datapipe.profiling.timer import Timer

Array: TypeAlias = Any  # A NumPy or CuPy array, or an output that torch allocated on CUDA.
ArrayFactory: TypeAlias = Callable[[tuple[int, ...], DType], Array]  # (shape, dtype) -> new array
Allocator: TypeAlias = Callable[[int], tuple[Array, int]]  # row count -> (new array, address)
# (task count, index arguments, column arguments, keep_alive) -> whether all indices are in range
TakeFunction: TypeAlias = Callable[[int, tuple[int, ...], tuple[int, ...], object], bool]


class LaunchFuture(Protocol):
    def wait(self) -> None:
        """Return when the outputs may be used. It is called at most once."""


class CompiledKernel(Protocol):
    """A launch takes a task count and the kernel's arguments, with addresses as integers.

    `keep_alive` owns the memory at those addresses, which threads may use after an interrupt.
    """

    def run(self, task_count: int, *arguments: float, keep_alive: object) -> None: ...

    def start(
        self, task_count: int, *arguments: float, keep_alive: object, is_caller_busy: bool = False
    ) -> LaunchFuture:
        """Launch asynchronously. With `is_caller_busy`, the caller is not counted as a worker."""


class DeviceBuffer(NamedTuple):
    """Rows that kernels may read during the lifetime of this object."""

    owner: object
    address: int
    stride: int


class Device(Hashable, Protocol):
    @property
    def name(self) -> str: ...

    @property
    def chunk_bytes(self) -> int:
        """The output size of one launch, if batches are smaller than that."""

    @property
    def get_stream_id(self) -> Callable[[], Hashable] | None:
        """A function that identifies the current stream, or None on a device without streams."""

    @property
    def is_host(self) -> bool:
        """Whether kernels read host memory, and this device's arrays are NumPy arrays."""

    @property
    def has_workspace(self) -> bool:
        """Whether a kernel can materialize an image. Otherwise that takes a separate launch."""

    def create_timer(self, use_stream: Callable[[], AbstractContextManager[Any]]) -> Timer:
        """Return a timer for one epoch, which runs on the stream that `use_stream` selects."""

    def allocate_pinned(self, shape: tuple[int, int]) -> NDArray[np.uint8]:
        """Return host memory for `start_copy`."""

    def start_copy(self, pinned: NDArray[np.uint8]) -> Callable[[], Array]:
        """Start a copy to this device, which overlaps the work that is queued after this call.

        The function returns the copy, for launches on the stream that is current now.
        """

    def supports_prefetch(self) -> bool:
        """Return whether a launch should start before its outputs are requested."""

    def has_free_memory(self, byte_count: int) -> bool:
        """Return whether `byte_count` bytes of samples should be resident on the device."""

    def select_device(self) -> AbstractContextManager[Any]:
        """Return a context in which array methods run on this device."""

    def copy_to_device(self, array: NDArray[Any]) -> DeviceBuffer:
        """Make an array with contiguous rows readable by kernels on any stream."""

    def create_allocator(self, row_shape: tuple[int, ...], dtype: DType) -> Allocator: ...

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array: ...

    def get_address(self, array: Array) -> int: ...

    def upload_array(self, array: NDArray[Any]) -> Array:
        """Return a contiguous array on this device, for launches on the current stream."""

    def partition_space(self, space: IterationSpace, single_partition: bool) -> IterationSpace:
        """Return `space` with the task and partition counts of this device."""

    def compile(self, kernel: Kernel) -> CompiledKernel: ...

    def compile_take(self, kernel: TakeKernel) -> TakeFunction:
        """Return a function that launches `kernel`, and waits until its indices are checked."""
