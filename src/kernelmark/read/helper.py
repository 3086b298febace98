"""Parsing pieces on the other cores.

The helpers are fresh interpreters that import this package alone. `multiprocessing` would either fork a process that
may hold a CUDA context, or run the user's `__main__` again.
"""

from __future__ import annotations

import collections
import contextlib
import os
import pickle
import queue
import subprocess
import sys
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import IO, cast

from kernelmark.read.batch import Batch, parse
from kernelmark.read.limits import LimitError

MAX_HELPERS = 4
"""More would wait for the process that unpacks the file and joins the columns."""
_PIPE_BYTES = 1 << 20
_START = "import sys; sys.path[:] = sys.argv[1:]; from kernelmark.read.helper import serve; serve()"


def parse_ahead(
    pieces: Iterable[bytes], inline_annotated: bool, worth_it: Callable[[], bool]
) -> Generator[tuple[bytes, Batch | None], None, None]:
    """Each piece in order, with its batch where a helper made one. Helpers start once `worth_it` says so."""
    pieces, count = iter(pieces), helper_count()
    for piece in pieces:
        yield piece, None
        if count and worth_it():
            break
    else:
        return
    idle: queue.SimpleQueue[_Helper] = queue.SimpleQueue()

    def ask(piece: bytes) -> tuple[bytes, Batch | None]:
        helper = idle.get()
        try:
            return piece, helper.parse(piece, inline_annotated)
        finally:
            idle.put(helper)

    # The helpers are stopped first, which frees any thread that waits for one.
    with ThreadPoolExecutor(count) as threads, contextlib.ExitStack() as helpers:
        for _ in range(count):
            idle.put(helpers.enter_context(contextlib.closing(_Helper())))
        waiting: collections.deque[Future[tuple[bytes, Batch | None]]] = collections.deque()
        for piece in pieces:
            waiting.append(threads.submit(ask, piece))
            if len(waiting) > 3 * count:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()


def helper_count() -> int:
    pool = sys.modules.get("multiprocessing")
    if pool is not None and pool.parent_process() is not None:
        return 0  # A pool's worker, whose siblings have the other cores.
    if not os.path.basename(sys.executable or "").lower().startswith("python"):
        return 0  # Embedded or frozen: the executable is the application.
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, MAX_HELPERS) if cores > 1 else 0


def keep_buffers_warm() -> None:
    """Stop glibc from handing each piece's buffers back to the kernel, which costs a quarter of the time.

    Freeing one block that it had to map raises its thresholds to that size: see M_MMAP_THRESHOLD in mallopt(3).
    """
    bytes(8 << 20)


class _Helper:
    """Whatever goes wrong, it gives None, and the caller parses that piece itself."""

    def __init__(self) -> None:
        home = str(Path(__file__).parents[2])
        try:
            self._process: subprocess.Popen[bytes] | None = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _START, *filter(None, sys.path), home],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
            )
        except OSError:
            self._process = None
        else:
            self._requests = cast("IO[bytes]", self._process.stdin)
            self._answers = cast("IO[bytes]", self._process.stdout)
            _widen(self._requests)
            _widen(self._answers)

    def parse(self, piece: bytes, inline_annotated: bool) -> Batch | None:
        if self._process is None:
            return None
        try:
            pickle.dump((piece, inline_annotated), self._requests, pickle.HIGHEST_PROTOCOL)
            self._requests.flush()
            batch: Batch | None = pickle.load(self._answers)
        except (OSError, EOFError, ValueError, pickle.UnpicklingError):
            self.close()
            return None
        return batch

    def close(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            process.kill()
            with contextlib.suppress(OSError), process:
                pass


def _widen(pipe: IO[bytes]) -> None:
    if sys.platform == "linux":
        import fcntl

        with contextlib.suppress(OSError):
            fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)


def serve() -> None:
    """Ends with an EOFError, which nobody sees, if the parent dies."""
    keep_buffers_warm()
    while True:
        piece, inline_annotated = pickle.load(sys.stdin.buffer)
        try:
            batch = parse(piece, inline_annotated=inline_annotated)
        except LimitError:
            batch = None
        pickle.dump(batch, sys.stdout.buffer, pickle.HIGHEST_PROTOCOL)
        sys.stdout.buffer.flush()
