"""`take` on CUDA, which reports an invalid index without waiting for the rows."""

import collections
from dataclasses import replace
from typing import Any

import numpy as np

from datapipe.kernels.gather import IndexCheckKernel, TakeKernel


class PrecheckedTake:
    """A `TakeFunction` that launches a check and the gather, and waits only for the check."""

    def __init__(self, device: Any, kernel: TakeKernel) -> None:
        self._device = device
        self._check = device.compile(IndexCheckKernel(kernel.index_dtype))
        self._gather = device.compile(replace(kernel, is_prechecked=True))
        self._idle_statuses: collections.deque[_Status] = collections.deque()

    def __call__(
        self, task_count: int, indices: tuple[int, ...], columns: tuple[int, ...], owner: object
    ) -> bool:
        try:
            status = self._idle_statuses.pop()
        except IndexError:
            status = _Status(self._device)
        # A gather that is still queued on another stream must not mistake this check for its own.
        status.error_code += 1
        arguments = *indices, status.error_code, status.address
        self._check.run(task_count, *arguments, status.host_address, keep_alive=owner)
        with self._device.select_device():
            status.event.record()
        self._gather.run(task_count, *arguments, *columns, keep_alive=owner)
        status.event.synchronize()
        if status.host_word.item():
            with (
                self._device.select_device()
            ):  # The gather must read the status before it is freed.
                self._device.cupy.cuda.get_current_stream().synchronize()
            return False
        self._idle_statuses.append(status)
        return True


class _Status:
    """A word on the GPU, and a word of pinned memory that the GPU writes directly."""

    def __init__(self, device: Any) -> None:
        self.error_code = 0
        self._buffer = device.copy_to_device(np.zeros(1, np.int64))
        self.host_word = device.allocate_pinned((1, 8)).view(np.int64)
        self.host_word.fill(0)
        self.address, self.host_address = self._buffer.address, self.host_word.ctypes.data
        with device.select_device():
            self.event = device.cupy.cuda.Event(disable_timing=True)
