"""The queue that distributes jobs among threads, and the native code that operates it.

A job is one launch, divided into blocks that any thread may claim. The submitter claims blocks too,
so it never waits for a worker thread to wake. Workers stay in native code, where they need no GIL,
and block on CPython's portable locks.
"""

import ctypes
import functools

import llvmlite.binding as llvm

from datapipe.core.schema import I32, I64
from datapipe.devices.compiler import LoweredKernel, get_code
from datapipe.devices.cpu import jit
from datapipe.kernels.language.control import Module, Parameters, PointerTo, loop, repeat, when
from datapipe.kernels.language.memory import Pointer, Variable
from datapipe.kernels.language.values import Value, call, constant, minimum

MAX_JOBS = 16
MAX_WORKERS = 63
_MAX_SPIN_COUNT = 50_000  # Polls, the duration of a few blocks, before the submitter sleeps.

# The queue is an array of records, each on its own cache lines: the jobs, then the workers.
_RECORD_WORDS = 16
_LOCK = 0  # Normally held. Releasing it signals that a job is finished, or wakes a worker.
_JOB_FIELDS = range(1, 6)  # Function, arguments, task count, block size and block count.
_IS_OPEN, _UNCLAIMED_COUNT, _UNFINISHED_COUNT = range(6, 9)
_IS_SIGNALED, _SHOULD_STOP = 1, 2  # In a worker's record.

_ACQUIRE_SYMBOL, _RELEASE_SYMBOL = "PyThread_acquire_lock_timed", "PyThread_release_lock"
_allocate_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire_lock = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(
    ("PyThread_acquire_lock", ctypes.pythonapi)
)
for _symbol in _ACQUIRE_SYMBOL, _RELEASE_SYMBOL:  # Cached code must contain no address.
    llvm.add_symbol(_symbol, ctypes.cast(ctypes.pythonapi[_symbol], ctypes.c_void_p).value)
_get_generator = functools.cache(jit.NativeCodeGenerator)


class JobQueue:
    """`jobs` and `workers` are the addresses of records, which the native functions take."""

    def __init__(self) -> None:
        self._words = (ctypes.c_int64 * (_RECORD_WORDS * (MAX_JOBS + MAX_WORKERS)))()
        for offset in range(0, len(self._words), _RECORD_WORDS):
            self._words[offset + _LOCK] = lock = _allocate_lock()
            _acquire_lock(lock, 0)
        start = ctypes.addressof(self._words)
        records = range(start, start + ctypes.sizeof(self._words), 8 * _RECORD_WORDS)
        self.jobs, self.workers = records[:MAX_JOBS], records[MAX_JOBS:]
        processor, word = jit.get_host_processor(), ctypes.c_int64
        generator = _get_generator(processor, optimize=False)
        code, _ = get_code("job queue", lambda: _lower_job_queue(processor), generator)
        submit_types = word, word, ctypes.c_char_p, word, word, word, word
        self.submit_job = code.get_function("submit_job", *submit_types, hold_gil=True)
        self.join_job = code.get_function("join_job", word, word)
        self.run_worker = code.get_function("run_worker", word, word, word)
        self.stop_worker = code.get_function("stop_worker", word)


def _lower_job_queue(processor: jit.Processor) -> LoweredKernel:
    module, record = Module(processor.target), PointerTo(I64)
    fields = dict.fromkeys(["function", "arguments", "task_count", "block_size"], I64)
    parameters: Parameters = {"job": record, **fields, "workers": record, "worker_count": I64}
    with module.function("submit_job", parameters) as arguments:
        _emit_submit_job(*arguments)
    with module.function("join_job", {"job": record, "should_execute": I64}) as (job, flag):
        _emit_join_job(job, flag != 0)
    parameters = {"worker": record, "jobs": record, "timeout_microseconds": I64}
    with module.function("run_worker", parameters) as arguments:
        _emit_run_worker(*arguments)
    with module.function("stop_worker", {"worker": record}) as (worker,):
        (worker + _SHOULD_STOP).atomic_swap(1)
        _emit_wake_worker(worker)
    return LoweredKernel(str(module))


def _emit_submit_job(
    job: Pointer,
    function: Value,
    arguments: Value,
    task_count: Value,
    block_size: Value,
    workers: Pointer,
    worker_count: Value,
) -> None:
    block_count = (task_count + block_size - 1) // block_size
    values = function, arguments, task_count, block_size, block_count
    for offset, value in zip(_JOB_FIELDS, values, strict=True):
        (job + offset).store(value)
    (job + _IS_OPEN).store(1)
    (job + _UNFINISHED_COUNT).store(block_count)
    (job + _UNCLAIMED_COUNT).atomic_swap(block_count)  # Last, because it publishes the fields.
    with loop(worker_count) as index:
        _emit_wake_worker(workers + index * _RECORD_WORDS)


def _emit_join_job(job: Pointer, should_execute: Value) -> None:
    """Execute or discard the unclaimed blocks, and wait for the others. It is idempotent."""
    with when((job + _IS_OPEN).atomic_swap(0) != 0):
        _emit_claim_blocks(job, should_execute)
        spin_count = Variable(constant(_MAX_SPIN_COUNT, I64))
        with repeat() as spin:
            spin_count.set(spin_count.get() - 1)
            spin.continue_while(
                ((job + _UNFINISHED_COUNT).atomic_load() > 0) & (spin_count.get() > 0)
            )
        _emit_acquire(job, constant(-1, I64))


def _emit_run_worker(worker: Pointer, jobs: Pointer, timeout_microseconds: Value) -> None:
    with repeat() as worker_loop:
        worker_loop.continue_while(_emit_acquire(worker, timeout_microseconds))
        (worker + _IS_SIGNALED).atomic_swap(0)  # Before the scan, so that no later job is missed.
        worker_loop.continue_while((worker + _SHOULD_STOP).atomic_swap(0) == 0)
        with loop(MAX_JOBS * _RECORD_WORDS, step=_RECORD_WORDS) as offset:
            job = jobs + offset
            with when((job + _UNCLAIMED_COUNT).atomic_load() > 0):
                _emit_claim_blocks(job, constant(1, I64) != 0)


def _emit_claim_blocks(job: Pointer, should_execute: Value) -> None:
    with repeat() as claim_loop:
        # A claim keeps the job open, so its fields may be read only after one.
        unclaimed_count = (job + _UNCLAIMED_COUNT).atomic_add(-1)
        claim_loop.continue_while(unclaimed_count > 0)
        with when(should_execute):
            function, arguments, task_count, block_size, block_count = (
                (job + offset).load() for offset in _JOB_FIELDS
            )
            begin = (block_count - unclaimed_count) * block_size
            call(function, None, arguments, begin, minimum(begin + block_size, task_count))
        with when((job + _UNFINISHED_COUNT).atomic_add(-1) == 1):
            _emit_release(job)


def _emit_wake_worker(worker: Pointer) -> None:
    with when((worker + _IS_SIGNALED).atomic_swap(1) == 0):
        _emit_release(worker)


def _emit_acquire(record: Pointer, timeout_microseconds: Value) -> Value:
    lock, is_interruptible = (record + _LOCK).load(), constant(0, I32)
    status: Value = call(_ACQUIRE_SYMBOL, I32, lock, timeout_microseconds, is_interruptible)
    return status == 1


def _emit_release(record: Pointer) -> None:
    call(_RELEASE_SYMBOL, None, (record + _LOCK).load())
