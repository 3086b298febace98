"""Shares the work on a large file, or on many ranks, among the cores.

`multiprocessing` and `concurrent.futures` are imported only once a file has proved large, since a small one is read
in less time than they take to load.
"""

from __future__ import annotations

import collections
import contextlib
import importlib
import itertools
import os
import pickle
import sys
import tempfile
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import IO, TYPE_CHECKING, Any, NamedTuple, TypeVar

from kernelmark.model.errors import log_debug, log_failure

if TYPE_CHECKING:
    from concurrent import futures

LARGE_BYTES = 48 << 20
"""Below this, the work is done before a worker is ready."""
_MAX_WORKERS = 3
"""More would wait for this process, which also unpacks the file and takes their results."""
_GROUP_JOBS, _GROUPS_PER_WORKER = 3, 3
"""The pool's threads wait for the GIL at each step, so they get few messages, and short ones: the data goes by file."""

_JOBS_PER_THREAD = 2
"""One in hand and one waiting, so that a thread is never idle."""

_Job = TypeVar("_Job")
_Result = TypeVar("_Result")


class _Group(NamedTuple):
    """A few jobs that go to a worker together."""

    jobs: list[bytes]
    results: list[Any] | None = None
    """Set where this process has done the jobs itself."""
    pending: tuple[futures.Future[None], IO[bytes]] | None = None
    """Otherwise the worker's future, and the file that holds the jobs and then their results."""

    @property
    def is_done(self) -> bool:
        return self.pending is None or self.pending[0].done()


def cores() -> int:
    """Count the processor cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def process_pool(workers: int) -> futures.Executor:
    """Make a pool of fresh interpreters, for work that holds the GIL."""
    from concurrent.futures import ProcessPoolExecutor

    from kernelmark.formats.spawning import WorkerContext

    return ProcessPoolExecutor(workers, WorkerContext(), initializer=_keep_buffers_mapped)


def work_ahead(
    work: Callable[[bytes], _Result], jobs: Iterable[bytes], total_bytes: Callable[[], float]
) -> Generator[tuple[bytes, _Result | None], None, None]:
    """Yield each job in order, with the result of `work`, or with None if that failed or is left to the caller.

    `work` must pickle. Worker processes start once `total_bytes`, which may be an estimate, shows that they pay."""
    _keep_buffers_mapped()
    remaining = iter(jobs)
    for data in remaining:
        yield data, None
        if total_bytes() > LARGE_BYTES and (count := _worker_count()):
            break
    else:
        return
    waiting: collections.deque[_Group] = collections.deque()
    with contextlib.ExitStack() as stack:
        workers = _Workers(work, count, stack)
        while group := list(itertools.islice(remaining, _GROUP_JOBS)):
            waiting.append(workers.start(group))
            while waiting and (waiting[0].is_done or len(waiting) > (count + 1) * _GROUPS_PER_WORKER):
                yield from workers.finish(waiting.popleft())
        while waiting:
            yield from workers.finish(waiting.popleft())


class _Workers:
    """A pool of processes that lasts as long as `stack`. This process does the jobs that none of them can take."""

    def __init__(self, work: Callable[[bytes], object], count: int, stack: contextlib.ExitStack) -> None:
        self._work = work
        self._free_files: list[IO[bytes]] = []
        self._started: list[futures.Future[None]] = []
        try:
            self._free_files = [
                stack.enter_context(tempfile.NamedTemporaryFile(prefix="kernelmark-", buffering=0))  # noqa: SIM115
                for _ in range(count * _GROUPS_PER_WORKER)
            ]
            self._pool = process_pool(count)
            stack.callback(self._pool.shutdown, cancel_futures=True)
            module = getattr(work, "func", work).__module__
            self._started = [self._pool.submit(_import, module) for _ in range(count)]
        except (OSError, RuntimeError):
            # No pool can start where there are no semaphores, or while the interpreter shuts down.
            log_failure("Starting the workers")

    def start(self, jobs: list[bytes]) -> _Group:
        """Hand some jobs to the pool, or do them now if it is full, broken or still starting."""
        if self._free_files and self._started and self._started[0].done():
            from concurrent.futures import BrokenExecutor

            file = self._free_files.pop()
            with contextlib.suppress(OSError, BrokenExecutor):
                _overwrite(file.name, (self._work, jobs))
                return _Group(jobs, pending=(self._pool.submit(_work_on_file, file.name), file))
        return _Group(jobs, [_attempt(self._work, data) for data in jobs])

    def finish(self, group: _Group) -> Iterator[tuple[bytes, Any]]:
        """Wait for a group, and pair its jobs with their results. Those of a worker that failed are None."""
        results = group.results or [None] * len(group.jobs)
        if group.pending is not None:
            future, file = group.pending
            if failure := future.exception():
                log_debug("A worker failed, so this process does its work.", failure)
            else:
                file.seek(0)
                results = pickle.load(file)
            self._free_files.append(file)
        return zip(group.jobs, results, strict=True)


def threads_for(total_bytes: int) -> int:
    """Choose how many threads help this one with a file of some size."""
    return min(cores() - 1, _MAX_WORKERS) if total_bytes > LARGE_BYTES else 0


def map_on_threads(
    work: Callable[[_Job], _Result], jobs: Iterable[_Job], threads: int
) -> Generator[_Result, None, None]:
    """Yield the result of `work` for each job in order, with some threads working a few jobs ahead.

    This is for work that spends its time in numpy or SQLite, which release the GIL. `Executor.map` would not do, since
    it takes all the jobs into memory at once, and fails where no thread can start."""
    remaining: Iterator[_Job] = iter(jobs)
    waiting: collections.deque[futures.Future[_Result]] = collections.deque()
    if threads:
        with contextlib.ExitStack() as stack:
            pool = None
            for job in remaining:
                try:
                    pool = pool or stack.enter_context(_thread_pool(threads))
                    waiting.append(pool.submit(work, job))
                except RuntimeError:
                    # No thread can start while the interpreter shuts down, or beyond the system's limit.
                    log_failure("Starting a thread")
                    remaining = itertools.chain([job], remaining)
                    break
                if len(waiting) > threads * _JOBS_PER_THREAD:
                    yield waiting.popleft().result()
            while waiting:
                yield waiting.popleft().result()
    yield from map(work, remaining)


def _thread_pool(threads: int) -> futures.Executor:
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(threads)


def _attempt(work: Callable[[bytes], _Result], data: bytes) -> _Result | None:
    """Do one job, and return None if it fails.

    A failure may mean nothing, as when a piece starts inside a string. Only the caller can know."""
    try:
        return work(data)
    except Exception:
        log_failure("Working ahead on a piece of a file")
        return None


def _work_on_file(path: str) -> None:
    """In a worker, do the jobs that a file holds, and put their results in their place."""
    with open(path, "rb") as file:
        work, pieces = pickle.load(file)
    _overwrite(path, [_attempt(work, data) for data in pieces])


def _overwrite(path: str, value: object) -> None:
    """Pickle a value over a file's start. Truncating would make the file system give up its pages and find new ones."""
    with open(path, "r+b") as file:
        pickle.dump(value, file, pickle.HIGHEST_PROTOCOL)


def _import(module: str) -> None:
    importlib.import_module(module)


def _worker_count() -> int:
    """Choose how many worker processes to start, which is none where that is unsafe or would not pay."""
    import multiprocessing

    if multiprocessing.parent_process() is not None:
        return 0  # A pool's worker, whose siblings have the other cores.
    if not os.path.basename(sys.executable or "").lower().startswith("python"):
        return 0  # Where Python is embedded or frozen, the executable is the application.
    return min(cores() - 1, _MAX_WORKERS)


def _keep_buffers_mapped() -> None:
    """Stop glibc from handing each piece's buffers back to the kernel, which costs a quarter of the time.

    Freeing one block that it had to map raises its thresholds to that size: see M_MMAP_THRESHOLD in mallopt(3).
    """
    bytes(8 << 20)
