"""Worker processes for parsing and for many ranks, where threads would only pass the GIL around; and one thread."""

from __future__ import annotations

import collections
import contextlib
import functools
import importlib
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Generator, Iterable
from concurrent import futures
from importlib.machinery import ModuleSpec
from multiprocessing.context import SpawnContext, SpawnProcess
from typing import Any, TypeVar

LARGE_BYTES = 48 << 20
"""Below this, the work is done before a worker is ready."""
_MAX_WORKERS = 3
"""More would wait for this process, which also unpacks the file and takes their results."""
_JOBS_PER_WORKER = 4
_MAX_WAITING = 16
_SLOT_BYTES = 2 << 20

_Tag = TypeVar("_Tag")
_Result = TypeVar("_Result")


class _Process(SpawnProcess):
    """A fresh interpreter, since a fork would copy the program's threads and CUDA state."""

    def start(self) -> None:
        # Spawning runs the user's script again, unless that passes for a package's `__main__`. It also fixes the
        # default start method, which the program may yet want to set.
        main, method = sys.modules["__main__"], multiprocessing.get_start_method(allow_none=True)
        spec, main.__spec__ = getattr(main, "__spec__", None), ModuleSpec("__main__", None)
        try:
            super().start()
        finally:
            main.__spec__ = spec
            multiprocessing.set_start_method(method, force=True)

    def run(self) -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        threading.Thread(target=_exit_with_parent, daemon=True).start()
        _keep_buffers_mapped()
        super().run()


class _Context(SpawnContext):
    Process = _Process


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def process_pool(workers: int) -> futures.Executor:
    return futures.ProcessPoolExecutor(workers, _Context())


def work_ahead(
    work: Callable[[bytes], _Result], jobs: Iterable[tuple[bytes, _Tag]], total_bytes: Callable[[], float]
) -> Generator[tuple[bytes, _Tag, _Result | None], None, None]:
    """Each job in order, with the result of `work`, or with None if that failed or is left to the caller.

    `work` is pickled with each job. Workers start once `total_bytes`, which may be an estimate, shows that they pay."""
    _keep_buffers_mapped()
    remaining, workers = iter(jobs), _worker_count()
    for data, tag in remaining:
        yield data, tag, None
        if workers and total_bytes() > LARGE_BYTES:
            break
    else:
        return
    waiting: collections.deque[tuple[bytes, _Tag, futures.Future[_Result | None]]] = collections.deque()
    with contextlib.ExitStack() as stack:
        # Pieces go through slots in a file, which costs a fifth of what the pool's pipe does.
        slots: list[futures.Future[Any]] = []
        # No pool can start where there are no semaphores, or while the interpreter shuts down.
        with contextlib.suppress(OSError, RuntimeError):
            file = stack.enter_context(tempfile.NamedTemporaryFile(prefix="kernelmark-", buffering=0))
            pool = process_pool(workers)
            stack.callback(pool.shutdown, cancel_futures=True)
            module = getattr(work, "func", work).__module__
            slots = [pool.submit(_import, module) for _ in range(workers)] * _JOBS_PER_WORKER
        for data, tag in remaining:
            future: futures.Future[_Result | None] = futures.Future()
            free = next((at for at, last in enumerate(slots) if last.done() and len(data) <= _SLOT_BYTES), None)
            with contextlib.suppress(OSError, futures.BrokenExecutor):
                if free is not None and file.seek(free * _SLOT_BYTES) >= 0 and file.write(data) == len(data):
                    future = slots[free] = pool.submit(_work_on_slot, work, file.name, free, len(data))
            if future not in slots:
                future.set_result(_attempt(work, data))
            waiting.append((data, tag, future))
            while waiting and (waiting[0][2].done() or len(waiting) > _MAX_WAITING):
                data, tag, future = waiting.popleft()
                yield data, tag, None if future.exception() else future.result()
        for data, tag, future in waiting:
            yield data, tag, None if future.exception() else future.result()


def _attempt(work: Callable[[bytes], _Result], data: bytes) -> _Result | None:
    """A failure may mean nothing, as when a piece starts inside a string. Only the caller can know."""
    try:
        return work(data)
    except Exception:
        return None


def _work_on_slot(work: Callable[[bytes], _Result], path: str, slot: int, size: int) -> _Result | None:
    with open(path, "rb") as file:
        file.seek(slot * _SLOT_BYTES)
        return _attempt(work, file.read(size))


def overlapped(work: Callable[[_Tag], _Result], jobs: Iterable[_Tag]) -> Generator[tuple[_Tag, _Result], None, None]:
    """Each job in order with its result, from a thread. For work that mostly lets go of the GIL, as numpy does."""
    waiting: collections.deque[tuple[_Tag, Callable[[], _Result]]] = collections.deque()
    with contextlib.ExitStack() as stack:
        thread = None
        for job in jobs:
            try:
                thread = thread or stack.enter_context(futures.ThreadPoolExecutor(1))
                waiting.append((job, thread.submit(work, job).result))
            except RuntimeError:  # No thread starts while the interpreter shuts down.
                waiting.append((job, functools.partial(work, job)))
            if len(waiting) > _JOBS_PER_WORKER:
                oldest, result = waiting.popleft()
                yield oldest, result()
        yield from ((job, result()) for job, result in waiting)


def _import(module: str) -> None:
    importlib.import_module(module)


def _worker_count() -> int:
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
