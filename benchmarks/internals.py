"""Every use of datapipe's internals by the benchmarks. Other modules use the public API only."""

from unittest import mock

from datapipe.devices.cpu import CPU
from datapipe.devices.cpu.thread_pool import get_thread_limit
from datapipe.pipeline.epoch import Epoch
from datapipe.pipeline.executor import BatchExecutor
from datapipe.profiling.timer import Timer

__all__ = [
    "CHUNK_BYTES",
    "disable_read_ahead",
    "get_thread_limit",
    "keep_samples_on_host",
    "run_stub_epoch",
]

CHUNK_BYTES = CPU.chunk_bytes


def disable_read_ahead():
    """Return a context manager in which rows of mapped files are not prefetched."""
    return mock.patch.object(BatchExecutor, "_request_rows")


def keep_samples_on_host():
    """Return a context manager in which a data set's first batch finds no free GPU memory."""
    return mock.patch("datapipe.devices.cuda.CudaDevice.has_free_memory", return_value=False)


def run_stub_epoch(batch: object, batch_count: int) -> None:
    """Run a data set's timing code, which cannot be disabled, on a stub that returns `batch`."""
    epoch = object.__new__(Epoch)
    epoch.timer, epoch.length, epoch.remaining_count = Timer(), batch_count, batch_count
    epoch._waits, epoch._get_batch = epoch.timer.waits, lambda start, batch_size: batch
    for _ in range(batch_count):
        epoch.get_next_batch(1)
    epoch.timer.stop()
