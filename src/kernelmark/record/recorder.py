"""One recording through CUPTI, from start to a Trace."""

from __future__ import annotations

import os
import threading
import time

import numpy as np

from kernelmark.cuda import driver
from kernelmark.model.errors import KernelmarkError
from kernelmark.model.kinds import annotation_kind
from kernelmark.model.text import counted
from kernelmark.model.trace import Ranges, Trace
from kernelmark.record import buffers, cupti, other_profilers
from kernelmark.record.decode import Decoder

MOST_EVENTS = 20_000_000
"""About 0.8 GB of columns."""


class Recorder:
    """Starts on creation."""

    def __init__(self, most_events: int = MOST_EVENTS) -> None:
        self._driver = driver.load()
        self.cupti = cupti.load()
        self._origin_ns = time.time_ns()
        self._decoder = Decoder(self.cupti, self._origin_ns)
        other_profilers.refuse_if_busy()
        self._most_events = most_events
        self._over_limit = 0
        self._notes: list[str] = []
        self._failure: Exception | None = None
        self._pool = buffers.pool()
        self._ranges: list[tuple[int, int, str, threading.Thread]] = []
        self._process = os.getpid()
        self._worker = threading.Thread(target=self._decode_all, name="kernelmark-decoder", daemon=True)
        self._worker.start()
        try:
            self.cupti.use_wall_clock()
            self.cupti.call("cuptiActivityRegisterCallbacks", *self._pool.callbacks)
            self.cupti.take_dropped()
            self.cupti.set_recording(True)
        except BaseException:
            self._release()
            raise

    def add_range(self, name: str, start_ns: int, end_ns: int) -> None:
        """A range on the calling thread, timed with `time.time_ns`."""
        if len(self._ranges) < self._most_events:
            self._ranges.append((start_ns - self._origin_ns, end_ns - start_ns, name, threading.current_thread()))

    def _decode_all(self) -> None:
        for buffer in self._pool.filled():
            try:
                if self._decoder.kept >= self._most_events:
                    self._over_limit += len(self._decoder.offsets(buffer))
                elif self._failure is None:
                    self._decoder.add(buffer)
            except Exception as error:
                self._failure = error

    def _release(self) -> None:
        if os.getpid() != self._process:
            return
        try:
            self.cupti.set_recording(False)
            self.cupti.flush()
        except KernelmarkError as error:
            self._failure = self._failure or error
        finally:
            self._pool.end()
            self._worker.join()

    def stop(self, *, wait: bool = True) -> None:
        """`wait` lets queued work finish first. Waiting in the middle of a capture would break the capture."""
        try:
            if wait:
                self._driver.synchronize()
        except KernelmarkError as error:
            self._notes.append(f"The GPU's work did not finish ({error}), so the last events may be missing.")
        finally:
            self._release()

    def finish(self) -> Trace:
        """Decodes what was recorded. Call it after `stop`, on any thread."""
        notes = self._notes
        if self._failure is not None:
            raise self._failure
        trace = self._decoder.finish()
        trace.ranges = self._range_columns()
        trace.header = {
            "schemaVersion": 1,
            "displayTimeUnit": "ms",
            "baseTimeNanoseconds": self._origin_ns,
            "cuda_driver_version": self._driver.version,
            "cupti_version": self.cupti.version,
        }
        if dropped := self.cupti.take_dropped():
            notes.append(f"CUPTI dropped {counted(dropped, 'record')}. Record fewer replays.")
        if self._over_limit:
            notes.append(
                f"{counted(self._over_limit, 'record')} came after the limit of {self._most_events:,} events and "
                "were dropped. Record fewer replays, or raise max_events."
            )
        trace.warnings += notes
        trace.partial = bool(notes)
        return trace

    def _range_columns(self) -> Ranges:
        if not self._ranges:
            return Ranges()
        starts, durations, names, threads = zip(*self._ranges, strict=True)
        tracks = {thread: self._decoder.threads[self.cupti.thread_id(thread)] for thread in set(threads)}
        kinds = {name: annotation_kind(name) for name in set(names)}
        absent = np.full(len(starts), -1, np.int8)
        return Ranges(
            np.array(starts, np.int64),
            np.array(durations, np.int64),
            name=np.array([self._decoder.names[name] for name in names], np.int32),
            track=np.array([tracks[thread] for thread in threads], np.int32),
            kind=np.array([kinds[name] for name in names], np.int8),
            sequence=absent,
            fields=absent,
        )
