"""The two recorders, behind one interface. Each starts when it is created."""

from __future__ import annotations

import abc
import contextlib
import importlib.util
import sys
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from kernelmark.adapters import host
from kernelmark.adapters.imports import when_imported
from kernelmark.adapters.profilers import SeenLaunch
from kernelmark.model.errors import KernelmarkError, warn_on_failure, warn_once
from kernelmark.model.fields import STEP_KIND
from kernelmark.model.kinds import STEP_PREFIX, RangeKind, annotation_kind, step_kind
from kernelmark.model.labelled import Labelled
from kernelmark.model.labels import CONDITIONAL, Fields
from kernelmark.model.trace import CallKind, HostRange, Trace
from kernelmark.record.counters import SAMPLING, CounterRecorder
from kernelmark.record.host_ranges import add_ranges
from kernelmark.record.other_profilers import BusyError, refuse_if_busy
from kernelmark.record.recorder import Recorder
from kernelmark.runtime import torch_traces
from kernelmark.runtime.activity import HostActivity
from kernelmark.runtime.joining import join
from kernelmark.runtime.sampler import host_thread
from kernelmark.runtime.session import Session

if TYPE_CHECKING:
    from kernelmark.adapters.torch.eager import EagerLabels

RECORDERS = ("cupti", "torch")
_WAITS = RangeKind.PYTHON, RangeKind.DATA_LOADER


class Recording(abc.ABC):
    def __init__(self, session: Session, on_torch_profiler: Callable[[], None]) -> None:
        """`on_torch_profiler` must stop and finish this recording. It is called if torch.profiler is about to start."""
        self._session = session
        self._on_torch_profiler = on_torch_profiler
        self._until_stopped = contextlib.ExitStack()
        self._until_finished = contextlib.ExitStack()

    @contextlib.contextmanager
    def _starting(self) -> Iterator[None]:
        session = self._session
        profilers = session.torch.profilers if "torch" in sys.modules else None
        with session.lock, contextlib.ExitStack() as undo:
            undo.push(self._until_finished)
            undo.push(self._until_stopped)
            if session.recording is not None:
                raise BusyError("Another km.profile() is recording. End that one first.")
            if profilers is not None:
                self._until_finished.callback(profilers.hooks.hold())
                if profilers.holds_cupti():
                    raise BusyError(
                        "torch.profiler is active. Stop it first, or label its trace with km.export_chrome_trace."
                    )
            refuse_if_busy()
            yield
            session.recording, session.has_recorded = self, True
            self._until_finished.callback(setattr, session, "recording", None)
            undo.pop_all()
        self._until_finished.callback(when_imported("torch", self._hook_torch_profiler))

    def _hook_torch_profiler(self) -> None:
        profilers = self._session.torch.profilers
        self._until_finished.callback(profilers.hooks.hold())
        profilers.before_start.append(self._on_torch_profiler)
        self._until_finished.callback(profilers.before_start.remove, self._on_torch_profiler)

    def sample_counters(self) -> None:  # noqa: B027
        """Begin to, if they were asked for."""

    def can_stop_here(self) -> bool:
        return True

    def end_costly_labels(self, seconds: float) -> bool:
        """Stops labelling eager modules and ops if that has taken more than this, and says whether it did."""
        return False

    def stop(self) -> None:
        """This is quick, and later work is not recorded."""
        self._until_stopped.close()

    def unhook_in_child(self) -> None:
        """After a fork. A DataLoader's worker would otherwise log its ops for as long as it lives."""
        self.stop()

    def finish(self) -> Trace:
        """After `stop`, on any thread. Another profiler may start once this has returned."""
        with self._until_finished:
            return self._collect()

    @abc.abstractmethod
    def _collect(self) -> Trace: ...

    @abc.abstractmethod
    def label(self, trace: Trace) -> Labelled: ...


class CuptiRecording(Recording):
    def __init__(
        self, session: Session, max_events: int, on_torch_profiler: Callable[[], None], counters: float = 0
    ) -> None:
        super().__init__(session, on_torch_profiler)
        self._counters: CounterRecorder | None = None
        self._launches: list[SeenLaunch] = []
        self._max_events = max_events
        self._distributed = host.distributed_info()
        self._eager: EagerLabels | None = None
        profilers, held = session.profilers, self._until_stopped
        with self._starting():
            if counters:
                with warn_on_failure(SAMPLING):
                    self._counters = self._until_finished.enter_context(contextlib.closing(CounterRecorder(counters)))
            self._recorder = Recorder(max_events)
            held.callback(self._recorder.stop)
            self._until_finished.callback(self._recorder.close)
            self._activity = HostActivity(session, max_events)
            held.callback(self._activity.stop)
            profilers.range_recorders.append(self._add_range)
            held.callback(profilers.range_recorders.remove, self._add_range)
            profilers.launch_recorders.append(self._note)
            held.callback(profilers.launch_recorders.remove, self._note)
        held.callback(when_imported("torch", self._label_eager))

    def sample_counters(self) -> None:
        if self._counters is not None:
            with warn_on_failure(SAMPLING):
                self._counters.start()

    def _label_eager(self) -> None:
        if (options := self._session.options()) and (options.modules or options.ops):
            self._eager = self._until_stopped.enter_context(self._session.torch.label_eager(options))

    def end_costly_labels(self, seconds: float) -> bool:
        if self._eager is None or self._eager.cost_seconds <= seconds:
            return False
        self._eager.keep_only_ranges()
        return True

    def _add_range(self, name: str, fields: Fields, start_ns: int, end_ns: int) -> None:
        # Eager labels have the marks already.
        if self._eager is None or name.startswith(STEP_PREFIX):
            self._activity.add(start_ns, end_ns, annotation_kind(name), name, fields)

    def _note(self, launch: SeenLaunch) -> None:
        if len(self._launches) < self._max_events:
            self._launches.append(launch)

    def _collect(self) -> Trace:
        trace = self._recorder.finish()
        if self._counters is not None:
            with warn_on_failure(SAMPLING):
                trace.warnings += self._counters.add_to(trace)
        rows = self._host_ranges(trace)
        if self._eager is not None:
            with warn_on_failure("Labelling eager work"):
                rows += self._eager.ranges(trace)
                trace.warnings += self._eager.warnings
        trace.warnings += _unawaited_bodies(trace, self._launches)
        add_ranges(trace, list(map(_with_step_kind, rows)), self._recorder.cupti.thread_id)
        if distributed := host.distributed_info() or self._distributed:
            trace.header["distributedInfo"] = distributed
        return trace

    def _host_ranges(self, trace: Trace) -> list[HostRange]:
        launching = {trace.tracks[track].tid for track in np.unique(trace.calls.track).tolist()}
        rows = list(self._activity.ranges())
        # A server has many threads that only wait. The main one stays, since autograd's threads launch for it.
        threads = {row.thread for row in rows}
        kept = {each for each in threads if self._recorder.cupti.thread_id(each) in launching}
        kept.add(host_thread(threading.main_thread()))
        return [row for row in rows if row.thread in kept or row.kind not in _WAITS]

    def label(self, trace: Trace) -> Labelled:
        return join(self._session.captures.registry, trace, self._launches, same_clock=True)


def _unawaited_bodies(trace: Trace, launches: list[SeenLaunch]) -> list[str]:
    """CUPTI holds its buffers for a graph's own nodes, but not for a conditional body that is still running."""
    calls = trace.calls
    waits = calls.start[calls.kind == CallKind.SYNCHRONIZE]
    awaited = trace.header["baseTimeNanoseconds"] + int(waits.max(initial=0))
    for captured in {launch.captured for launch in launches if launch.start_ns > awaited and launch.captured}:
        graph = captured.graph
        conditionals = {at for at, node in enumerate(graph.nodes) if node.type == CONDITIONAL}
        if conditionals and conditionals - {source for source, _ in graph.edges}:
            return [
                f"Graph {graph.name!r} ends in a conditional node, so the last kernels of its body may be missing. "
                "Synchronize before the profile ends."
            ]
    return []


def _with_step_kind(row: HostRange) -> HostRange:
    kind = row.kind == RangeKind.STEP and step_kind(row.name)
    return row._replace(fields=row.fields | {STEP_KIND: kind}) if kind else row


class TorchRecording(Recording):
    def __init__(self, session: Session, on_torch_profiler: Callable[[], None]) -> None:
        if "torch" not in sys.modules and importlib.util.find_spec("torch") is None:
            raise KernelmarkError("Recording with torch.profiler needs PyTorch. Install it, or use the CUPTI recorder.")
        from kernelmark.adapters.torch import profiler as torch_profiler

        super().__init__(session, on_torch_profiler)
        self._thread = threading.current_thread()
        with self._starting():
            self._profiler = torch_profiler.start()
            self._until_stopped.callback(self._profiler.stop)

    def can_stop_here(self) -> bool:
        """torch.profiler belongs to its thread, and backward graphs are replayed on another."""
        return threading.current_thread() is self._thread

    def unhook_in_child(self) -> None:
        """Stopping torch.profiler would wait for the parent's GPU."""

    def _collect(self) -> Trace:
        return torch_traces.read_profiler(self._profiler)

    def label(self, trace: Trace) -> Labelled:
        return torch_traces.join_torch_trace(trace)


def start(
    session: Session, recorder: str, max_events: int, on_torch_profiler: Callable[[], None], counters: float
) -> Recording:
    if recorder == "torch":
        return TorchRecording(session, on_torch_profiler)
    try:
        return CuptiRecording(session, max_events, on_torch_profiler, counters)
    except BusyError:
        raise
    except KernelmarkError as error:
        if "torch" not in sys.modules:
            raise
        warn_once(f"{error} Recording with torch.profiler instead.")
        return TorchRecording(session, on_torch_profiler)
