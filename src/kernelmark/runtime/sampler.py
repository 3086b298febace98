"""Samples the Python stacks of the program's threads, to say what the host was doing while the GPU waited.

py-spy and Austin need permission to trace another process, and pyinstrument slows every call of one thread.
"""

from __future__ import annotations

import functools
import itertools
import os
import re
import sys
import sysconfig
import threading
import time
from collections.abc import Iterator
from types import CodeType, FrameType

from kernelmark.capture.values import plain_text
from kernelmark.model import fields
from kernelmark.model.kinds import RangeKind
from kernelmark.model.trace import HostRange, HostThread

PERIOD_SECONDS = 0.0005
_MOST_CHANGES = 1_000_000

_NOT_THE_PROGRAM = frozenset({"kernelmark", "numpy", "torch", "triton"})
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_GENERATED = re.compile(r"^<(frozen |eval_with_key)|/\w\w/\w{52}\.py$")
"""The files of importlib, FX and Inductor."""

_Line = tuple[CodeType, int]


class StackSampler:
    """Starts on creation. It needs the GIL, so it is only as punctual as the interpreter's switch interval."""

    def __init__(self) -> None:
        self._changes: dict[int, list[tuple[int, _Line | None]]] = {}
        """By thread, when it came to each line."""
        self._threads: dict[int, HostThread] = {}
        self._end_ns: int | None = None
        self._thread = threading.Thread(target=self._sample, name="kernelmark-sampler", daemon=True)
        self._thread.start()

    def _sample(self) -> None:
        before_ns, room = time.time_ns(), _MOST_CHANGES
        while room > 0:
            lines = {ident: _program_line(frame) for ident, frame in sys._current_frames().items()}
            now_ns = time.time_ns()
            if self._end_ns is not None:
                return
            for ident, line in lines.items():
                changes = self._changes.get(ident)
                if changes is None:
                    changes = self._changes[ident] = [(before_ns, None)]
                    self._threads |= {each.ident or 0: host_thread(each) for each in threading.enumerate()}
                if line != changes[-1][1]:
                    changes.append(((before_ns + now_ns) // 2, line))
                    room -= 1
            for ident in self._changes.keys() - lines.keys():
                if self._changes[ident][-1][1] is not None:
                    self._changes[ident].append((now_ns, None))
            before_ns = now_ns
            time.sleep(PERIOD_SECONDS)
        self._end_ns = before_ns

    def stop(self) -> None:
        self._end_ns = self._end_ns or time.time_ns()

    def ranges(self) -> Iterator[HostRange]:
        """After `stop`. Each edge lies midway between two samples."""
        self._thread.join()
        for ident in self._threads.keys() & self._changes.keys():
            for (start_ns, line), (end_ns, _) in itertools.pairwise([*self._changes[ident], (self._end_ns or 0, None)]):
                if line is not None and end_ns > start_ns:
                    code, number = line
                    source = {fields.SOURCE: plain_text(f"{code.co_filename}:{number}")}
                    name = getattr(code, "co_qualname", code.co_name).replace(".<locals>", "")
                    yield HostRange(start_ns, end_ns, self._threads[ident], RangeKind.PYTHON, name, source)


def host_thread(thread: threading.Thread) -> HostThread:
    return HostThread(thread.ident or 0, thread.native_id or 0)


def _program_line(frame: FrameType | None) -> _Line | None:
    """The frame itself is not kept, since that would keep its tensors alive."""
    while frame is not None:
        code = frame.f_code
        if is_program(code.co_filename, frame.f_globals.get("__name__")):
            return code, frame.f_lineno or code.co_firstlineno
        frame = frame.f_back
    return None


@functools.lru_cache(maxsize=1 << 14)
def is_program(file: str, module: str | None) -> bool:
    is_standard = file.startswith(_STANDARD_LIBRARY) and f"-packages{os.sep}" not in file
    return not (is_standard or str(module).partition(".")[0] in _NOT_THE_PROGRAM or _GENERATED.search(file))
