"""An emulator of the CuPy functions that datapipe uses. It tests neither concurrency nor speed."""

import functools
import re
import sys
import types
import zlib
from pathlib import Path

import numpy as np

from datapipe.devices.cuda import CudaBackend
from tests.cuda_emulator import memory
from tests.cuda_emulator.host_kernel import HostKernel
from tests.cuda_emulator.memory import (
    Memory,
    MemoryPointer,
    asarray,
    empty,
    from_dlpack,
    ndarray,
    state,
)

__all__ = ["RawModule", "asarray", "cuda", "empty", "from_dlpack", "ndarray"]

_IR_COMMENT = b"\n// emulator IR: "
_compile_ir, _describe_target = CudaBackend.compile_ir, CudaBackend.describe_target

events = []
launches = []  # (block count, stream, device) of each launch


def install_emulator(monkeypatch):
    """Replace CuPy, and reset the emulator's state.

    The emulator executes IR, so its PTX carries the IR in a comment. It has a separate target, so
    that no real GPU is given that PTX by the kernel cache.
    """

    def compile_ir(backend, ir):
        return _compile_ir(backend, ir) + _IR_COMMENT + zlib.compress(ir.encode()).hex().encode()

    monkeypatch.setitem(sys.modules, "cupy", sys.modules[__name__])
    monkeypatch.setattr(CudaBackend, "compile_ir", compile_ir)
    monkeypatch.setattr(CudaBackend, "describe_target", lambda b: f"{_describe_target(b)} emulator")
    launches.clear()
    state.pool, state.stream_operations = None, []
    state.operation_counts = None  # If it is a list, it receives the counts of each launch.
    state.device, state.stream, state.capacity = 0, 0, float("inf")
    state.free, state.clock, state.waits = 2**40, 0.0, 0


class RawModule:
    def __init__(self, *, path):
        self._ptx, encoded_ir = (b.decode() for b in Path(path).read_bytes().split(_IR_COMMENT))
        self._ir = zlib.decompress(bytes.fromhex(encoded_ir)).decode()

    def get_function(self, name):
        signature = re.search(rf"\.entry {name}\((.*?)\)", self._ptx, re.S)[1]
        parameter_bits = [int(size) for size in re.findall(r"\.param \.[bsuf](\d+)", signature)]
        module_device = state.device
        get_kernel = functools.cache(functools.partial(HostKernel, self._ir, name))

        def launch(grid, block, arguments):
            [block_count], [block_size] = grid, block
            assert 0 < block_count < 2**31
            assert 0 < block_size <= 1024
            assert state.device == module_device
            arguments = [np.int64(a) if type(a) is int else a for a in arguments]
            assert all(isinstance(argument, np.generic) for argument in arguments)
            assert [8 * argument.itemsize for argument in arguments] == parameter_bits
            launches.append((block_count, state.stream, state.device))
            state.clock += 1  # On the GPU's clock, each launch takes one second.
            allocations = memory.find_allocations(
                [int(a) for a in arguments if a.dtype == np.int64]
            )
            if "inttoptr" in self._ir:  # The kernel loads the addresses of rows.
                allocations += memory.find_referenced_allocations(allocations)
            assert all(allocation.device == state.device for allocation in allocations)
            kernel = get_kernel(state.operation_counts is not None)
            kernel.run(block_count, block_size, arguments, allocations)
            if state.operation_counts is not None:
                state.operation_counts.append(kernel.pop_operation_counts())

        return launch


class _StateContext:
    def __init__(self, field, value):
        self._field, self._value, self._saved_values = field, value, []

    def __enter__(self):
        self._saved_values.append(getattr(state, self._field))
        setattr(state, self._field, self._value)
        return self

    def __exit__(self, *exception):
        setattr(state, self._field, self._saved_values.pop())


class Stream(_StateContext):
    def __init__(self, ptr=None, non_blocking=False):
        self.ptr = id(self) if ptr is None else ptr
        super().__init__("stream", self.ptr)

    def synchronize(self):
        pass

    def record(self):
        event = Event()
        event.record()
        event.stream = self.ptr
        return event

    def wait_event(self, event):
        state.stream_operations.append(("wait", self.ptr, event.stream))

    @classmethod
    def from_external(cls, external_stream):
        return cls(external_stream.__cuda_stream__()[1])


Stream.null = Stream(0)


class Event:
    """The GPU lags as much as possible: an event completes only when the host waits for it."""

    def __init__(self, disable_timing=False):
        pass

    def record(self):
        self.time, self._index = state.clock, len(events)
        events.append(self.time)

    @property
    def done(self):
        return self._index < state.completed_event_count

    def synchronize(self):
        state.waits += not self.done
        state.completed_event_count = max(state.completed_event_count, self._index + 1)


def _get_elapsed_milliseconds(start, end):
    assert start.done
    assert end.done
    return 1000 * (end.time - start.time)


cuda = types.SimpleNamespace(
    Device=lambda index: _StateContext("device", index),
    Event=Event,
    alloc_pinned_memory=memory.allocate_pinned,
    get_elapsed_time=_get_elapsed_milliseconds,
    Memory=Memory,
    MemoryPointer=MemoryPointer,
    Stream=Stream,
    get_current_stream=lambda device=-1: Stream(state.stream),
    runtime=types.SimpleNamespace(
        getDeviceCount=lambda: 2,
        getDevice=lambda: state.device,
        memGetInfo=lambda: (state.free, state.free),
        CUDARuntimeError=memory.CUDARuntimeError,
    ),
)
