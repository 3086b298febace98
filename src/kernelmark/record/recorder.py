"""One recording through CUPTI, from start to a Trace."""

from __future__ import annotations

import ctypes
import os
import threading
import time

from kernelmark.cuda import driver
from kernelmark.model.errors import KernelmarkError
from kernelmark.model.text import counted
from kernelmark.model.trace import Trace
from kernelmark.record import cupti
from kernelmark.record.buffers import BufferQueue
from kernelmark.record.decode import Decoder, drop_later_work, trace_header

MOST_EVENTS = 20_000_000
"""About 0.8 GB of columns."""

PATIENCE_SECONDS = 10.0
"""How long `finish` waits for work that is still on the GPU. It may be a collective that waits for this very thread."""
_OVERRUN_SECONDS = 0.25
"""How long recording may go on after `stop`. A replay that is not recorded overwrites the end stamps of the replay
before it, if CUPTI has yet to read them. So the last one to be recorded must be one that we leave out."""
_POLL_SECONDS = 0.001


class Recorder:
    """Starts on creation. No other profiler may be active."""

    def __init__(self, most_events: int = MOST_EVENTS) -> None:
        self._driver = driver.load()
        self.cupti = cupti.load()
        self.cupti.check_version()
        self._origin_ns = time.time_ns()
        self._process = os.getpid()
        self._most_events = most_events
        self._decoder = Decoder(self._process, self._origin_ns, self.cupti.call_names, ctypes.string_at, most_events)
        self._failure: Exception | None = None
        self._stopped_ns: int | None = None
        self._buffers = BufferQueue(self.cupti)
        self._worker = threading.Thread(target=self._decode_all, name="kernelmark-decoder", daemon=True)
        self._worker.start()
        try:
            self.cupti.take_dropped()
            self.cupti.set_recording(True)
        except BaseException:
            self.close()
            raise

    def _decode_all(self) -> None:
        for buffer, offsets in self._buffers.filled():
            try:
                if self._failure is None:
                    self.cupti.check_record_sizes(buffer, offsets)
                    self._decoder.add(buffer, offsets)
            except Exception as error:
                self._failure = error

    def stop(self) -> None:
        """Later work is left out. Call `finish` soon, since CUPTI records until then."""
        self._stopped_ns = self._stopped_ns or time.time_ns()

    def close(self) -> None:
        """Gives CUPTI up without a result. It does nothing after `finish`."""
        if self._worker.is_alive():
            self._collect(0)

    def _wait_for_buffers(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        self.cupti.flush(forced=False)
        while self._buffers.any_lent and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            self.cupti.flush(forced=False)

    def _collect(self, patience: float) -> list[str]:
        """Takes back every buffer, and returns what was lost.

        It asks CUPTI and not the GPU: to synchronise would break another thread's capture, and could wait for ever."""
        notes = []
        try:
            try:
                self._wait_for_buffers(min(patience, _OVERRUN_SECONDS))
            finally:
                self.cupti.set_recording(False)
            self._wait_for_buffers(patience)
            if self._buffers.any_lent:
                notes.append(
                    f"Work was still on the GPU {patience:g} seconds after the profile ended, so its events have no "
                    "times. Wait for that work before the end of the profile."
                )
        finally:
            try:
                self.cupti.flush(forced=True)
            finally:
                dropped = self._buffers.close()
                self._worker.join()
        if dropped := dropped + self.cupti.take_dropped():
            notes.append(f"CUPTI dropped {counted(dropped, 'record')}. Record fewer replays.")
        return notes

    def finish(self) -> Trace:
        """Waits for the records of what was launched before `stop`, and decodes them. Any thread may call it."""
        if os.getpid() != self._process:
            raise KernelmarkError("This profile belongs to the process that forked this one. Read its result there.")
        notes = self._collect(PATIENCE_SECONDS)
        if self._failure is not None:
            raise self._failure
        trace = self._decoder.finish()
        if self._stopped_ns is not None:
            has_all_calls = not notes and not self._decoder.over_limit
            drop_later_work(trace, self._stopped_ns - self._origin_ns, has_all_calls=has_all_calls)
        devices = self._driver.device_names()
        trace.header = trace_header(self._origin_ns, self._driver.version, self.cupti.version, devices)
        if self._decoder.over_limit:
            notes.append(
                f"{counted(self._decoder.over_limit, 'record')} came after the limit of {self._most_events:,} events "
                "and were dropped. Record fewer replays, or raise max_events."
            )
        trace.warnings += notes
        trace.partial = bool(notes)
        return trace
