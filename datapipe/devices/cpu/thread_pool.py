"""The worker threads, and the jobs that they execute."""

import atexit
import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import NamedTuple

from datapipe.core.cpu_count import count_usable_cores
from datapipe.devices.cpu.jit import Function
from datapipe.devices.cpu.job_queue import MAX_WORKERS, JobQueue

# Costs are in bytes of memory traffic, or computation of the same duration.
MIN_PARALLEL_COST = 4_000_000  # Below this, a synchronous launch is as fast on one thread.
_MIN_THREAD_COST = 384 << 10
_BLOCK_COST = 384 << 10
_IDLE_TIMEOUT_MICROSECONDS = 50_000  # A worker exits after this long without a job.


def get_thread_limit() -> int:
    """Return how many of the host's cores this rank may use."""
    setting = os.environ.get("LOCAL_WORLD_SIZE", "")
    return count_usable_cores(max(_local_rank_count, int(setting) if setting.isdecimal() else 1))


def set_local_rank_count(rank_count: int) -> None:
    global _local_rank_count
    _local_rank_count = rank_count


def set_batch_scheduling() -> None:
    """Keep the calling thread from preempting the thread that wakes it."""
    if sys.platform == "linux":  # Elsewhere, the policy applies to the whole process.
        with contextlib.suppress(OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def prepare_workers() -> bool:
    """Return whether worker threads are permitted, and if so, load their code."""
    return get_thread_limit() > 1 and bool(_pool or _create_thread_pool())


class NativeFunction(NamedTuple):
    """A native `call(arguments, begin, end)` that executes a range of tasks."""

    call: Function
    address: int
    task_cost: int


class _JobGuard:
    """Joins a job before releasing the memory that its workers use.

    A signal handler can raise at the first instruction of `Job.__del__`. This finalizer is a
    native function, so it cannot be interrupted.
    """

    __slots__ = "__del__", "references"
    __del__: Callable[[], object]
    references: object
    # Native, so that no signal handler runs in it. Not a global, which is None at shutdown.
    do_nothing: Callable[[], object] = int


class Job:
    """A launch that workers execute until `wait`. Deleting it cancels the unclaimed blocks."""

    def __init__(
        self,
        function: NativeFunction,
        arguments: bytes,
        task_count: int,
        keep_alive: object,
        is_caller_busy: bool = False,
    ) -> None:
        self._record = 0
        self._function, self._arguments = function, arguments
        self._task_count, self._keep_alive = task_count, keep_alive
        thread_count = min(task_count * function.task_cost // _MIN_THREAD_COST, task_count + 1)
        if thread_count < 2 or (thread_limit := get_thread_limit()) < 2:
            return
        worker_count = min(thread_count - 1, thread_limit - (not is_caller_busy), MAX_WORKERS)
        self._pool = pool = _pool or _create_thread_pool()
        self._guard = guard = _JobGuard()
        guard.__del__, guard.references = guard.do_nothing, (function, arguments, keep_alive)
        try:
            self._record = record = pool.free_records.pop()
        except IndexError:  # Other threads have enough open jobs to occupy every worker.
            return
        guard.__del__ = functools.partial(pool.queue.join_job, record, False)
        block_size, workers = _BLOCK_COST // function.task_cost or 1, pool.worker_records_address
        pool.queue.submit_job(
            record, function.address, arguments, task_count, block_size, workers, worker_count
        )
        if not pool.active_workers.issuperset(range(worker_count)):
            pool.start_workers(worker_count)

    def wait(self) -> None:
        """Execute unclaimed blocks, and return when every task is finished."""
        if self._record and not self._pool.is_forked:
            self._join_job(should_execute=True)
        else:  # Never submitted, or submitted before a fork, which the workers did not survive.
            self._function.call(self._arguments, 0, self._task_count)

    def _join_job(self, should_execute: bool) -> None:
        if not self._pool.is_forked:
            self._pool.queue.join_job(self._record, should_execute)
        self._guard.__del__ = self._guard.do_nothing  # Another job may now get the record.
        record, self._record = self._record, 0
        self._pool.free_records.append(record)

    def __del__(self) -> None:
        if self._record:
            self._join_job(should_execute=False)


class _ThreadPool:
    """The job queue of this process, and its worker threads."""

    def __init__(self) -> None:
        self.queue = JobQueue()
        self.worker_records_address = self.queue.workers[0]
        self.free_records = list(self.queue.jobs)
        self.active_workers: set[int] = set()
        self.is_forked = self.is_shut_down = False
        self._threads: dict[int, threading.Thread] = {}

    def start_workers(self, worker_count: int) -> None:
        with _pool_lock:
            if self.is_shut_down:
                return
            for index in set(range(worker_count)) - self.active_workers:
                thread = threading.Thread(None, self._run_worker, "datapipe", (index,), daemon=True)
                self.active_workers.add(index)
                try:
                    thread.start()
                except RuntimeError:  # The submitter executes the blocks that no worker claims.
                    self.active_workers.discard(index)
                    return
                self._threads[index] = thread

    def _run_worker(self, index: int) -> None:
        set_batch_scheduling()
        queue = self.queue
        queue.run_worker(queue.workers[index], queue.jobs[0], _IDLE_TIMEOUT_MICROSECONDS)
        self.active_workers.discard(index)

    def stop_workers(self) -> None:
        with _pool_lock:
            for index in tuple(self.active_workers):
                self.queue.stop_worker(self.queue.workers[index])
            while self._threads:
                self._threads.popitem()[1].join()


_pool: _ThreadPool | None = None
_pool_lock = threading.RLock()
_local_rank_count = 1


def _create_thread_pool() -> _ThreadPool:
    global _pool
    pool = _ThreadPool()  # Outside the lock: a fork acquires both it and the compiler's lock.
    with _pool_lock:
        _pool = _pool or pool
        return _pool


@atexit.register
def _shut_down_pool() -> None:
    if _pool:
        _pool.is_shut_down = True
        _pool.stop_workers()


def _prepare_fork() -> None:
    """Stop the workers, because Python warns of a fork in a process that has threads."""
    _pool_lock.acquire()
    if _pool:
        _pool.stop_workers()


def _reset_pool_in_child() -> None:
    global _pool
    if _pool:
        _pool.is_forked, _pool = True, None
    _pool_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_prepare_fork,
        after_in_parent=_pool_lock.release,
        after_in_child=_reset_pool_in_child,
    )
