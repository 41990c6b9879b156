"""The decoding threads, which run the tasks of the oldest job first."""

import atexit
import collections
import functools
import os
import sys
import threading
from collections.abc import Callable, Generator, Sequence
from typing import Any, Generic, TypeAlias, TypeVar

from datapipe.core.cpu_count import count_usable_cores
from datapipe.sources.photos.buffers import release_free_blocks

Result = TypeVar("Result")
Task: TypeAlias = Callable[[], None]
# Yields lists of tasks that may run in parallel, and is resumed when all of them have returned.
Job: TypeAlias = Generator[Sequence[Task], None, Result]

_IDLE_TIMEOUT_SECONDS = 5.0
_JOBS_PER_THREAD = 3
# A thread waits this long for the GIL while the consumer runs Python code, several times for each
# image. The interpreter's default of 5 ms is the time to decode several images.
_SWITCH_INTERVAL_SECONDS = 1e-4
_WAIT_INTERVAL_SECONDS = 0.2  # On Windows, Ctrl-C does not interrupt a wait without a timeout.


def count_decoding_threads() -> int:
    """Return this process's share of the cores."""
    rank_count = os.environ.get("LOCAL_WORLD_SIZE", "")
    return count_usable_cores(max(1, int(rank_count)) if rank_count.isdecimal() else 1)


class DecodeFuture(Generic[Result]):
    """The result of a job, which starts at once.

    Args:
        create_job: Returns the job. A forked child calls it again if the job had not ended.
        thread_count: The largest number of threads that may run its tasks.
    """

    def __init__(self, create_job: Callable[[], Job[Result]], thread_count: int) -> None:
        self._create_job, self.thread_count = create_job, thread_count
        self._result: Any = None
        self._error: BaseException | None = None
        self.is_done = False
        self._start()

    def _start(self) -> None:
        self._pool, self._done_event = _pool, threading.Event()
        self._job: Job[Result] | None = self._create_job()
        self.tasks = collections.deque[Task]([lambda: None])  # Its end starts the job.
        self.unfinished_count = 1
        self._pool.add_future(self)

    def wait(self) -> Result:
        """Return the job's result, or raise its exception."""
        if self._pool is not _pool and not self.is_done:
            self._start()
        while not (self.is_done or self._done_event.wait(_WAIT_INTERVAL_SECONDS)):
            pass
        if self._error:
            raise self._error
        result: Result = self._result
        return result

    def cancel(self) -> None:
        """Drop the tasks that have not started. Those that are running end on their own."""
        self._complete(None, RuntimeError("decoding was cancelled"))

    def run_task(self, task: Task) -> None:
        try:
            task()
            with self._pool.condition:
                self.unfinished_count -= 1
                job = None if self.unfinished_count else self._job
            if job:
                self._pool.add_tasks(self, next(job) or [lambda: None])
        except StopIteration as stop:
            self._complete(stop.value, None)
        except BaseException as error:
            self._complete(None, error)

    def _complete(self, result: Any, error: BaseException | None) -> None:
        if self._pool is not _pool:  # The parent's threads may have held its locks at the fork.
            self._error, self.is_done = self._error if self.is_done else error, True
            return
        with self._pool.condition:
            if self.is_done:
                return
            self._result, self._error, self.is_done = result, error, True
            job, self._job, self.tasks = self._job, None, collections.deque()
            self._pool.remove_future(self)
        del job  # Its buffers return to their pool before the consumer submits another job.
        self._done_event.set()


def map_in_order(
    function: Callable[[int], Result],
    item_count: int,
    description: str | None = None,
    items_per_job: int = 4,
) -> Generator[Result, None, None]:
    """Yield `function(index)` for each index, computed on all cores with few results in memory.

    A `description` shows a progress bar.
    """
    from tqdm.auto import tqdm

    def run_job(start: int) -> Job[list[Result]]:
        yield from ()
        return list(map(function, range(start, min(start + items_per_job, item_count))))

    # All of the cores: other ranks wait for the same cache entry.
    futures, thread_count = collections.deque[DecodeFuture[list[Result]]](), count_usable_cores()
    is_hidden = None if description else True
    with tqdm(None, description, item_count, leave=False, disable=is_hidden, unit="image") as bar:
        try:
            for start in range(0, item_count, items_per_job):
                futures.append(DecodeFuture(functools.partial(run_job, start), thread_count))
                is_last = start + items_per_job >= item_count
                while len(futures) > (0 if is_last else _JOBS_PER_THREAD * thread_count):
                    results = futures[0].wait()
                    futures.popleft()
                    bar.update(len(results))
                    yield from results
        finally:
            for future in futures:
                future.cancel()


class _ThreadPool:
    def __init__(self) -> None:
        self.condition = threading.Condition()
        self._futures: list[DecodeFuture[Any]] = []  # Unfinished, the oldest first.
        self._threads: set[threading.Thread] = set()
        self._running_count, self._is_stopping = 0, False
        self._switch_intervals: tuple[float, float] | None = None  # The original, and the lowered.

    def add_future(self, future: DecodeFuture[Any]) -> None:
        with self.condition:
            while len(self._threads) < future.thread_count:
                thread = threading.Thread(target=self._run, name="datapipe-decode", daemon=True)
                thread.start()
                self._threads.add(thread)
            self._futures.append(future)
            if (interval := sys.getswitchinterval()) > 2 * _SWITCH_INTERVAL_SECONDS:
                sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
                self._switch_intervals = interval, sys.getswitchinterval()
            self.condition.notify()

    def remove_future(self, future: DecodeFuture[Any]) -> None:
        self._futures.remove(future)
        if not self._futures:
            self.restore_switch_interval()

    def restore_switch_interval(self) -> None:
        intervals, self._switch_intervals = self._switch_intervals, None
        if intervals and sys.getswitchinterval() == intervals[1]:  # Else the program has set it.
            # It is truncated to microseconds, so it would shrink with each round trip.
            sys.setswitchinterval(intervals[0] + 5e-7)

    def add_tasks(self, future: DecodeFuture[Any], tasks: Sequence[Task]) -> None:
        with self.condition:
            if not future.is_done:
                future.tasks.extend(tasks)
                future.unfinished_count = len(tasks)
                self.condition.notify(len(tasks))

    def _find_runnable_future(self) -> DecodeFuture[Any] | None:
        futures = (f for f in self._futures if f.tasks and self._running_count < f.thread_count)
        return next(futures, None)

    def _run(self) -> None:
        while self._run_next_task():
            pass

    def _run_next_task(self) -> bool:
        """Wait for a task and run it. Return False if the thread must exit."""
        with self.condition:
            self.condition.wait_for(
                lambda: self._is_stopping or self._find_runnable_future(), _IDLE_TIMEOUT_SECONDS
            )
            if not (future := self._find_runnable_future()):
                if self._futures and not self._is_stopping:  # A running task may add others.
                    return True
                self._threads.discard(threading.current_thread())
                if not self._threads:
                    release_free_blocks()
                return False
            task = future.tasks.popleft()
            self._running_count += 1
        future.run_task(task)
        with self.condition:
            self._running_count -= 1
        return True

    def stop(self) -> None:
        """End the threads, so that none writes to a buffer that the interpreter has freed."""
        for future in list(self._futures):
            future.cancel()
        self.stop_idle_threads()

    def stop_idle_threads(self) -> None:
        with self.condition:
            if self._futures:
                return
            threads, self._is_stopping = self._threads - {threading.current_thread()}, True
            self.condition.notify_all()
        for thread in threads:
            thread.join(_IDLE_TIMEOUT_SECONDS)
        self._is_stopping = False


def _replace_pool() -> None:
    global _pool
    _pool.restore_switch_interval()
    _pool = _ThreadPool()


_pool = _ThreadPool()
atexit.register(lambda: _pool.stop())
if hasattr(os, "register_at_fork"):
    # Python warns of a fork in a process that has threads.
    os.register_at_fork(before=lambda: _pool.stop_idle_threads(), after_in_child=_replace_pool)
