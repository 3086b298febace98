"""Working through the pieces of a large trace on the other cores.

The helpers are fresh interpreters that import this package alone. `multiprocessing` would either fork a process that
may hold a CUDA context, or run the user's `__main__` again. Threads spend their time passing the GIL.
"""

from __future__ import annotations

import collections
import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, TypeVar

from kernelmark.formats.chrome.limits import LimitError

LARGE_BYTES = 48 << 20
"""Below this, the work is done before a helper is ready."""
MAX_HELPERS = 3
"""More would wait for this process, which also unpacks the file and takes their results."""
_JOBS_PER_HELPER = 4
_MAX_WAITING = 16
_START = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(int(sys.argv[1]))"

_Tag = TypeVar("_Tag")
_Result = TypeVar("_Result")


@dataclass
class _Job:
    data: bytes
    tag: Any
    result: Any = None
    helper: _Helper | None = None
    """Who owes the result."""


def work_ahead(
    work: Callable[[bytes], _Result], jobs: Iterable[tuple[bytes, _Tag]], total_bytes: Callable[[], float]
) -> Generator[tuple[bytes, _Tag, _Result | None], None, None]:
    """Each job in order, with the result of `work`, or with None where that is left to the caller.

    `work` must pickle. Helpers start once `total_bytes`, which may be an estimate, shows that they will pay."""
    keep_buffers_warm()
    count = helper_count()
    helpers: list[_Helper] = []
    waiting: collections.deque[_Job] = collections.deque()

    def finished(keep: int) -> Generator[tuple[bytes, _Tag, _Result | None], None, None]:
        while waiting and (waiting[0].helper is None or len(waiting) > keep):
            job = waiting.popleft()
            while job.helper is not None:
                job.helper.collect(wait=True)
            yield job.data, job.tag, job.result

    with contextlib.ExitStack() as stack:
        for data, tag in jobs:
            if count and not helpers and total_bytes() > LARGE_BYTES:
                helpers = [stack.enter_context(contextlib.closing(_Helper(work))) for _ in range(count)]
            job = _Job(data, tag)
            if not any(helper.take(job) for helper in helpers) and waiting:
                job.result = _attempt(work, data)
            waiting.append(job)
            yield from finished(keep=_MAX_WAITING)
        yield from finished(keep=0)


def _attempt(work: Callable[[bytes], _Result], data: bytes) -> _Result | None:
    try:
        return work(data)
    except LimitError:
        return None  # The piece may start inside a string, which only the caller can know.


def helper_count() -> int:
    pool = sys.modules.get("multiprocessing")
    if pool is not None and pool.parent_process() is not None:
        return 0  # A pool's worker, whose siblings have the other cores.
    if os.name != "posix" or not os.path.basename(sys.executable or "").lower().startswith("python"):
        return 0  # Where Python is embedded or frozen, the executable is the application.
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores - 1, MAX_HELPERS)


def keep_buffers_warm() -> None:
    """Stop glibc from handing each piece's buffers back to the kernel, which costs a quarter of the time.

    Freeing one block that it had to map raises its thresholds to that size: see M_MMAP_THRESHOLD in mallopt(3).
    """
    bytes(8 << 20)


class _Helper:
    """Whatever goes wrong, it takes no more jobs, and those that it has are left without a result."""

    def __init__(self, work: Callable[[bytes], object]) -> None:
        from multiprocessing import connection

        self.process: subprocess.Popen[bytes] | None = None
        self._work = work
        self._resources = contextlib.ExitStack()
        self._jobs: collections.deque[_Job] = collections.deque()
        self._ready = False
        self._closed = False
        try:
            # A piece goes through a file that is used again and again, which costs a fifth of what a pipe does.
            self._trays = collections.deque(
                self._resources.enter_context(_tray()).fileno() for _ in range(_JOBS_PER_HELPER)
            )
            self._line, far_end = connection.Pipe()
            self._resources.enter_context(self._line)
            with far_end:
                paths = [*filter(None, sys.path), str(Path(__file__).parents[3])]
                self.process = subprocess.Popen(
                    [sys.executable, "-I", "-S", "-c", _START, str(far_end.fileno()), *paths],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    pass_fds=[far_end.fileno(), *self._trays],
                    env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
                )
        except (OSError, RuntimeError):  # The latter while the interpreter shuts down.
            self.close()

    def take(self, job: _Job) -> bool:
        self.collect(wait=False)
        if self._closed or not self._ready or len(self._jobs) == _JOBS_PER_HELPER:
            return False
        try:
            if os.pwrite(self._trays[0], job.data, 0) < len(job.data):
                return False
            self._line.send((self._trays[0], len(job.data)))
        except OSError:
            self.close()
            return False
        self._trays.rotate()
        self._jobs.append(job)
        job.helper = self
        return True

    def collect(self, *, wait: bool) -> None:
        """Take the answers that have come; with `wait`, at least one."""
        try:
            while not self._closed and (wait or self._line.poll()):
                answer, wait = self._line.recv(), False
                if self._ready:
                    job = self._jobs.popleft()
                    job.result, job.helper = answer, None
                else:
                    self._line.send(self._work)
                    self._ready = True
        except (OSError, EOFError):
            self.close()

    def close(self) -> None:
        self._closed = True
        while self._jobs:
            self._jobs.pop().helper = None
        if self.process is not None:
            self.process.kill()
            self.process.wait()
        self._resources.close()


def _tray() -> IO[bytes]:
    return open(os.memfd_create("kernelmark"), "rb") if hasattr(os, "memfd_create") else tempfile.TemporaryFile()


def serve(descriptor: int) -> None:
    """Ends with an EOFError, which nobody sees, if the parent dies."""
    from multiprocessing.connection import Connection

    import kernelmark.formats.chrome.batch  # noqa: F401  # Being ready means having the slow imports done.

    keep_buffers_warm()
    line: Connection[Any, Any] = Connection(descriptor)
    line.send(None)
    work = line.recv()
    while True:
        tray, size = line.recv()
        line.send(_attempt(work, os.pread(tray, size, 0)))
