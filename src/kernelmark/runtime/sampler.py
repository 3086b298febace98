"""Samples the Python stacks of the program's threads, to say what the host was doing while the GPU waited.

py-spy and Austin need permission to trace another process, and pyinstrument slows every call of one thread.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import os
import re
import sysconfig
import threading
import time
from collections.abc import Iterator
from types import CodeType, FrameType

from kernelmark.adapters import frames
from kernelmark.capture.values import plain_text
from kernelmark.cuda import native
from kernelmark.model import fields
from kernelmark.model.kinds import RangeKind
from kernelmark.model.trace import HostRange, HostThread

_PERIOD_NS = 500_000
_LATE_NS = 3 * _PERIOD_NS
_HANDOVER_NS = 300_000
"""The longest that it takes to get the GIL from a thread that runs Python code, with the short switch interval."""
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
        self._room = _MOST_CHANGES
        self._sleep = ctypes.CFUNCTYPE(ctypes.c_uint64, ctypes.c_int32)(("km_sleep", native.load()))
        self._thread = threading.Thread(target=self._sample, name="kernelmark-sampler", daemon=True)
        self._thread.start()

    def _sample(self) -> None:
        before_ns = woke_ns = time.time_ns()
        handover_ns = 0
        while self._room > 0:
            lines = {ident: _program_line(frame) for ident, frame in frames.current_frames().items()}
            now_ns = time.time_ns()
            if self._end_ns is not None:
                return
            # This sample would have found the last line again, had that lasted until the GIL was handed over. A longer
            # wait for the GIL was spent in one call, and the sample finds the thread just after that call.
            seen_ns, handover_ns = woke_ns + handover_ns, min(now_ns - woke_ns, _HANDOVER_NS)
            for ident in lines.keys() | self._changes.keys():
                self._note(ident, lines.get(ident), before_ns, seen_ns)
            before_ns, woke_ns = now_ns, self._sleep(_PERIOD_NS)
        self._end_ns = before_ns

    def _note(self, ident: int, line: _Line | None, before_ns: int, seen_ns: int) -> None:
        if (changes := self._changes.get(ident)) is None:
            changes = self._changes[ident] = [(before_ns, None)]
            self._threads |= {each.ident or 0: host_thread(each) for each in threading.enumerate()}
        if line == changes[-1][1]:
            return
        self._room -= 1
        if seen_ns - before_ns <= _LATE_NS:
            changes.append(((before_ns + seen_ns) // 2, line))
        else:
            # No core was free for the sampler, and whole functions may have run meanwhile.
            changes += (before_ns + _PERIOD_NS // 2, None), (seen_ns - _PERIOD_NS // 2, line)

    def stop(self) -> None:
        self._end_ns = self._end_ns or time.time_ns()

    def ranges(self) -> Iterator[HostRange]:
        """After `stop`. An edge lies midway between two samples."""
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


def _program_line(innermost: FrameType) -> _Line | None:
    """The frame itself is not kept, since that would keep its tensors alive."""
    for frame in frames.outward(innermost):
        code = frame.f_code
        if is_program(code.co_filename, frame.f_globals.get("__name__")):
            return code, frame.f_lineno or code.co_firstlineno
    return None


@functools.lru_cache(maxsize=1 << 14)
def is_program(file: str, module: str | None) -> bool:
    is_standard = file.startswith(_STANDARD_LIBRARY) and f"-packages{os.sep}" not in file
    return not (is_standard or str(module).partition(".")[0] in _NOT_THE_PROGRAM or _GENERATED.search(file))
