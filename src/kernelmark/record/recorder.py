"""Starts and stops the native recorder, which copies CUPTI's records into a journal on a thread of its own."""

from __future__ import annotations

import ctypes
import os
import time
from pathlib import Path

from kernelmark.model.errors import KernelmarkError, warn_once
from kernelmark.record import cupti
from kernelmark.record.native_calls import FindFunction, call

MOST_EVENTS = 20_000_000
"""Kernels, copies and calls. A kernel takes 160 bytes in the journal, and a call 40."""

PATIENCE_SECONDS = 10.0
"""How long the end of a recording waits for work on the GPU. It may be a collective that waits for this very thread."""
_TIME_TO_FINISH_SECONDS = 5.0
"""Beyond that, for CUPTI to hand back its buffers."""


class Recorder:
    """The recording that is under way in this process, or was the last. `start` begins one."""

    def __init__(self, *, traces_every_call: bool = False, has_system_thread_ids: bool = True) -> None:
        self._process = os.getpid()
        self.traces_every_call = traces_every_call
        """Another tool holds CUPTI's subscription, so all CUDA calls are traced. They stay slower afterwards."""
        self.has_system_thread_ids = has_system_thread_ids

    @classmethod
    def start(cls, folder: Path | None, most_events: int) -> Recorder:
        """Record into `folder`, or else into memory until `release`. No other profiler may be active."""
        library = cupti.load()
        library.check_version()
        is_subscribed = ctypes.c_bool()
        find = FindFunction(lambda name: library.address_of(name.decode()))
        where, patience_ns = b"" if folder is None else os.fsencode(folder), round(PATIENCE_SECONDS * 1e9)
        if cause := call("km_start_recording")(find, where, most_events, patience_ns, ctypes.byref(is_subscribed)):
            raise KernelmarkError(f"{cause.decode(errors='replace')} Run `kernelmark doctor` to see why.")
        has_system_ids = is_subscribed.value or library.has_system_thread_ids()
        return cls(traces_every_call=not is_subscribed.value, has_system_thread_ids=has_system_ids)

    def sample_stacks(self) -> None:
        """Add stack samples to the journal, until the recording ends."""
        if cause := call("km_sample_recording")():
            warn_once(f"stacks cannot be sampled. {cause.decode(errors='replace')}")

    def stop(self, at_ns: int | None = None) -> None:
        """Leave out the work that is launched from now on, or from `at_ns`. The earliest stop holds, and none waits."""
        call("km_stop_recording")(time.time_ns() if at_ns is None else at_ns)

    @property
    def has_finished(self) -> bool:
        """Whether the journal is complete, and another profiler may start."""
        return bool(call("km_wait_for_recording")(0))

    def wait(self) -> None:
        """Wait for the records of what was launched before `stop`."""
        deadline = time.monotonic() + PATIENCE_SECONDS + _TIME_TO_FINISH_SECONDS
        # In slices, so that Ctrl-C gets through.
        while not call("km_wait_for_recording")(50_000_000):
            if time.monotonic() > deadline:
                raise KernelmarkError("CUPTI did not hand back its records. Run `kernelmark doctor` to see why.")

    def log(self, name: str) -> memoryview:
        """Look at one of the journal's logs. The view is valid until `release`."""
        if os.getpid() != self._process:
            raise KernelmarkError("This profile belongs to the process that forked this one. Read its result there.")
        size = ctypes.c_size_t()
        address = call("km_read_log")(name.encode(), ctypes.byref(size))
        return memoryview((ctypes.c_char * size.value).from_address(address) if size.value else b"")

    def release(self) -> None:
        """Free the journal's memory. The recording must have finished."""
        if os.getpid() == self._process:
            call("km_release_recording")()
