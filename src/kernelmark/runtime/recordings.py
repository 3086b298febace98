"""The two recorders, behind one interface. Each starts when it is created."""

from __future__ import annotations

import contextlib
import importlib.util
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from kernelmark.adapters import host
from kernelmark.adapters.imports import when_imported
from kernelmark.adapters.profilers import SeenLaunch
from kernelmark.model.errors import KernelmarkError, warn_on_failure, warn_once
from kernelmark.model.kinds import STEP_PREFIX
from kernelmark.model.labelled import Labelled
from kernelmark.record.host_ranges import add_ranges
from kernelmark.record.other_profilers import BusyError, refuse_if_busy
from kernelmark.record.recorder import Recorder
from kernelmark.runtime import torch_traces
from kernelmark.runtime.joining import join
from kernelmark.runtime.session import Session

if TYPE_CHECKING:
    from kernelmark.adapters.torch.eager import EagerLabels

RECORDERS = ("cupti", "torch")


class Recording(Protocol):
    def can_stop_here(self) -> bool: ...

    def note(self, launch: SeenLaunch) -> None: ...

    def stop(self) -> Labelled: ...


class CuptiRecording:
    def __init__(self, session: Session, max_events: int, on_torch_profiler: Callable[[], None]) -> None:
        """`on_torch_profiler` must stop this recording. It is called if torch.profiler is about to start."""
        self._session = session
        with session.lock:
            _refuse_if_busy(session)
            self._recorder = Recorder(max_events)
            session.recording = self
        self._launches: list[SeenLaunch] = []
        self._max_events = max_events
        self._distributed = host.distributed_info()
        self._held = contextlib.ExitStack()
        self._eager: EagerLabels | None = None
        session.profilers.range_recorders.append(self._add_range)
        self._held.callback(session.profilers.range_recorders.remove, self._add_range)
        self._held.callback(when_imported("torch", self._label_eager))
        if "torch" in sys.modules:
            from kernelmark.adapters.torch import profiler as torch_profiler

            self._held.enter_context(torch_profiler.before_any_start(on_torch_profiler))

    def _label_eager(self) -> None:
        if (options := self._session.options()) and (options.modules or options.ops):
            self._eager = self._held.enter_context(self._session.torch.label_eager(options))

    def _add_range(self, name: str, start_ns: int, end_ns: int) -> None:
        # Eager labels have the marks already.
        if self._eager is None or name.startswith(STEP_PREFIX):
            self._recorder.add_range(name, start_ns, end_ns)

    def can_stop_here(self) -> bool:
        return True

    def note(self, launch: SeenLaunch) -> None:
        if len(self._launches) < self._max_events:
            self._launches.append(launch)

    def stop(self) -> Labelled:
        self._held.close()
        captures = self._session.captures
        try:
            self._recorder.stop()
            trace = self._recorder.finish()
        finally:
            self._session.recording = None
        if self._eager is not None:
            with warn_on_failure("Labelling eager work"):
                add_ranges(trace, self._eager.ranges(trace), self._recorder.cupti.thread_id)
                trace.warnings += self._eager.warnings
        if distributed := host.distributed_info() or self._distributed:
            trace.header["distributedInfo"] = distributed
        return join(captures.registry, trace, self._launches, same_clock=True)


class TorchRecording:
    def __init__(self, session: Session) -> None:
        if "torch" not in sys.modules and importlib.util.find_spec("torch") is None:
            raise KernelmarkError("Recording with torch.profiler needs PyTorch. Install it, or use the CUPTI recorder.")
        from kernelmark.adapters.torch import profiler as torch_profiler

        self._session = session
        with session.lock:
            _refuse_if_busy(session)
            self._profiler = torch_profiler.start()
            session.recording = self
        self._thread = threading.current_thread()

    def can_stop_here(self) -> bool:
        """torch.profiler belongs to its thread, and backward graphs are replayed on another."""
        return threading.current_thread() is self._thread

    def note(self, launch: SeenLaunch) -> None:
        """Launches under torch.profiler are logged whoever started it."""

    def stop(self) -> Labelled:
        try:
            self._profiler.stop()
        finally:
            self._session.recording = None
        return torch_traces.label_profiler(self._profiler)


def _refuse_if_busy(session: Session) -> None:
    if session.recording is not None:
        raise BusyError("Another km.profile() is recording. End that one first.")
    if host.torch_holds_cupti():
        raise BusyError("torch.profiler is active. Stop it first, or label its trace with km.export_chrome_trace.")
    refuse_if_busy()


def start(session: Session, recorder: str, max_events: int, on_torch_profiler: Callable[[], None]) -> Recording:
    if recorder == "torch":
        return TorchRecording(session)
    try:
        return CuptiRecording(session, max_events, on_torch_profiler)
    except BusyError:
        raise
    except KernelmarkError as error:
        if "torch" not in sys.modules:
            raise
        warn_once(f"{error} Recording with torch.profiler instead.")
        return TorchRecording(session)
