"""Working through the pieces of a large trace on the other cores.

The helpers are fresh interpreters that import this package alone. `multiprocessing` would either fork a process that
may hold a CUDA context, or run the user's `__main__` again. Threads spend their time passing the GIL.
"""

from __future__ import annotations

import collections
import contextlib
import os
import pickle
import queue
import subprocess
import sys
import tempfile
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import IO, TypeVar, cast

from kernelmark.read.limits import LimitError

LARGE_BYTES = 96 << 20
"""Below this, starting helpers takes longer than they save."""
MAX_HELPERS = 3
"""More would wait for the process that unpacks the file and takes their results."""
_START = "import sys; sys.path[:] = sys.argv[2:]; from kernelmark.read.helper import serve; serve(int(sys.argv[1]))"

_Tag = TypeVar("_Tag")
_Result = TypeVar("_Result")


def work_ahead(
    work: Callable[[bytes], _Result], jobs: Iterable[tuple[bytes, _Tag]], total_bytes: Callable[[], float]
) -> Generator[tuple[bytes, _Tag, _Result | None], None, None]:
    """Each job in order, with the result of `work` where a helper got one. Otherwise that is left to the caller.

    `work` must pickle. Helpers start once `total_bytes`, which may be an estimate, shows that they will pay."""
    keep_buffers_warm()
    jobs, count = iter(jobs), helper_count()
    for data, tag in jobs:
        yield data, tag, None
        if count and total_bytes() > LARGE_BYTES:
            break
    else:
        return
    idle: queue.SimpleQueue[_Helper] = queue.SimpleQueue()

    def ask(data: bytes, tag: _Tag) -> tuple[bytes, _Tag, _Result | None]:
        helper = idle.get()
        try:
            return data, tag, helper.run(work, data)
        finally:
            idle.put(helper)

    with contextlib.ExitStack() as stack:
        helpers = [stack.enter_context(contextlib.closing(_Helper())) for _ in range(count)]
        threads = stack.enter_context(ThreadPoolExecutor(count))
        for helper in helpers:
            # Runs before the threads are joined, and frees any that waits for an answer.
            stack.callback(helper.kill)
            idle.put(helper)
        waiting: collections.deque[Future[tuple[bytes, _Tag, _Result | None]]] = collections.deque()
        for job in jobs:
            waiting.append(threads.submit(ask, *job))
            if len(waiting) > 3 * count:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()


def helper_count() -> int:
    pool = sys.modules.get("multiprocessing")
    if pool is not None and pool.parent_process() is not None:
        return 0  # A pool's worker, whose siblings have the other cores.
    if os.name != "posix" or not os.path.basename(sys.executable or "").lower().startswith("python"):
        return 0  # Where Python is embedded or frozen, the executable is the application.
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, MAX_HELPERS) if cores > 1 else 0


def keep_buffers_warm() -> None:
    """Stop glibc from handing each piece's buffers back to the kernel, which costs a quarter of the time.

    Freeing one block that it had to map raises its thresholds to that size: see M_MMAP_THRESHOLD in mallopt(3).
    """
    bytes(8 << 20)


class _Helper:
    """Whatever goes wrong, it gives None."""

    def __init__(self) -> None:
        self._resources = contextlib.ExitStack()
        self._killed = False
        self.process: subprocess.Popen[bytes] | None = None
        with contextlib.suppress(OSError):
            # Rewriting the same pages of a file costs a fifth of what a pipe does.
            self._tray = self._resources.enter_context(tempfile.TemporaryFile()).fileno()  # noqa: SIM115
            paths = [*filter(None, sys.path), str(Path(__file__).parents[2])]
            self.process = self._resources.enter_context(
                subprocess.Popen(
                    [sys.executable, "-I", "-S", "-c", _START, str(self._tray), *paths],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    pass_fds=[self._tray],
                    env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
                )
            )

    def run(self, work: Callable[[bytes], _Result], data: bytes) -> _Result | None:
        # Writing to one that has ended would raise SIGPIPE, which some programs do not ignore.
        if self.process is None or self._killed or self.process.poll() is not None:
            return None
        requests, answers = cast("tuple[IO[bytes], IO[bytes]]", (self.process.stdin, self.process.stdout))
        try:
            if os.pwrite(self._tray, data, 0) < len(data):
                return None
            requests.write(pickle.dumps((work, len(data))))
            requests.flush()
            result: _Result | None = pickle.load(answers)
        except (OSError, EOFError, pickle.UnpicklingError):
            self.kill()
            return None
        return result

    def kill(self) -> None:
        self._killed = True
        if self.process is not None:
            self.process.kill()

    def close(self) -> None:
        self.kill()
        with contextlib.suppress(OSError):
            self._resources.close()


def serve(tray: int) -> None:
    """Ends with an EOFError, which nobody sees, if the parent dies."""
    keep_buffers_warm()
    while True:
        work, size = pickle.load(sys.stdin.buffer)
        try:
            result = work(os.pread(tray, size, 0))
        except LimitError:
            result = None
        sys.stdout.buffer.write(pickle.dumps(result, pickle.HIGHEST_PROTOCOL))
        sys.stdout.buffer.flush()
