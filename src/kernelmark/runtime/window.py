"""Starts and stops a recording at the right replay or step, and finishes it off the program's threads."""

from __future__ import annotations

import abc
import contextlib
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from kernelmark.adapters.imports import when_imported
from kernelmark.capture.registry import Captured
from kernelmark.model.collector import collector_paused
from kernelmark.model.errors import KernelmarkError, warn_of_failure, warn_once, without_frames
from kernelmark.model.labelled import Labelled
from kernelmark.model.labels import Graph
from kernelmark.record.recorder import MOST_EVENTS
from kernelmark.runtime import recordings
from kernelmark.runtime.gil import resting
from kernelmark.runtime.recordings import Recording
from kernelmark.runtime.session import Session

_RECORDED_WARM_UP_REPLAYS = 100


@dataclass(frozen=True)
class WindowPlan:
    recorder: str = "cupti"
    skip: int = 0
    count: int | None = None
    by_steps: bool = False
    """Whether `skip` and `count` are in steps, not replays."""
    max_events: int = MOST_EVENTS
    from_first_replay: bool = False
    """With nothing to skip, wait for a replay all the same."""
    keep_skipped: bool = False
    """Record the first skipped replays too, as the result for a program that ends before the window."""
    counters: float = 0
    """For how many seconds to sample them."""


class WindowListener(Protocol):
    """Hears what becomes of a window."""

    def on_start(self) -> None:
        """Recording has begun."""

    def on_result(self, labelled: Labelled) -> None:
        """Called on any thread."""

    def on_end(self) -> None:
        """The window has nothing more to do, whether or not there was a result."""


class Window(abc.ABC):
    """Open from creation until `close`. A failure warns, is kept in `failure`, and never reaches the job."""

    def __init__(
        self, session: Session, recorder: str, max_events: int, listener: WindowListener, counters: float
    ) -> None:
        self._session = session
        self._counters = counters
        self._recorder = recorder
        self._max_events = max_events
        self._listener = listener
        self._process = os.getpid()
        self._lock = threading.RLock()
        self._recording: Recording | None = None
        self._finisher: threading.Thread | None = None
        self._awaited = threading.Event()
        self.closed = False
        self.failure: Exception | None = None
        self._held = contextlib.ExitStack()
        self._held.callback(when_imported("torch", self._hook_replays))
        session.profilers.observers.append(self)
        self._held.callback(session.profilers.observers.remove, self)

    def _hook_replays(self) -> None:
        self._held.callback(self._session.torch.graphs.replay_hooks.hold())

    @abc.abstractmethod
    def before_replay(self, captured: Captured | None) -> None: ...

    @abc.abstractmethod
    def after_replay(self) -> None: ...

    @abc.abstractmethod
    def _result(self, recording: Recording | None) -> Labelled:
        """Of the recording that has stopped, if one began."""

    @property
    def is_recording(self) -> bool:
        return self._recording is not None

    @property
    def why_nothing(self) -> str:
        """Empty unless it closed after the program's first step and before it began to record."""
        return str(self.failure) if isinstance(self.failure, NothingRecordedError) else ""

    def adopt_in_child(self) -> None:
        """After a fork, for a window that has seen nothing yet."""
        self._process, self._lock = os.getpid(), threading.RLock()

    def _start(self) -> None:
        self._recording = recordings.start(
            self._session, self._recorder, self._max_events, self._on_torch_profiler, self._counters
        )
        self._listener.on_start()

    def _on_torch_profiler(self) -> None:
        if not self.closed:
            warn_once("torch.profiler is starting, and only one profiler can run at a time, so this profile ends here.")
        self.close()

    def _guarded(self, action: Callable[[], None]) -> None:
        # A child of `os.fork` has a copy of this window, and neither its threads nor its recording.
        if os.getpid() != self._process:
            return
        with self._lock:
            if self.closed:
                return
            try:
                action()
            except Exception as error:
                self.failure, self.closed = error, True
                self._held.close()
                self._listener.on_end()
                warn_of_failure("Profiling", error)

    def close(self) -> None:
        """Returns once the listener has the result."""
        self._guarded(lambda: self._finish(self._stop()))
        self.wait()

    def close_in_background(self) -> None:
        def stop_and_hand_over() -> None:
            recording = self._stop()
            finisher = threading.Thread(target=finish, args=[recording], name="kernelmark-finisher", daemon=True)
            finisher.start()
            self._finisher = finisher

        def finish(recording: Recording | None) -> None:
            # A full collection would hold the GIL for tens of milliseconds.
            with contextlib.ExitStack() as held, collector_paused(), resting(until=self._awaited):
                held.callback(self._session.quick_thread_switches.hold())
                self._finish(recording)

        self._guarded(stop_and_hand_over)

    def wait(self, seconds: float | None = None) -> None:
        if os.getpid() == self._process:
            with self._lock:
                finisher = self._finisher
            if finisher is not None:
                self._awaited.set()
                finisher.join(seconds)

    def _stop(self) -> Recording | None:
        self.closed = True
        self._held.close()
        recording, self._recording = self._recording, None
        if recording is not None:
            recording.stop()
        return recording

    def _finish(self, recording: Recording | None) -> None:
        try:
            self._listener.on_result(self._result(recording))
        except NothingRecordedError as error:
            self.failure = without_frames(error)
        except Exception as error:
            self.failure = error
            warn_of_failure("Profiling", error)
        finally:
            self._listener.on_end()


class NothingRecordedError(KernelmarkError):
    """The window closed before it began to record."""


class CountedWindow(Window):
    """Counts replays, or the program's calls of `step`."""

    def __init__(self, session: Session, plan: WindowPlan, listener: WindowListener) -> None:
        self._plan = plan
        self._seen = 0
        self._first_thread: threading.Thread | None = None
        self._stop_at: int | None = None
        self._warm_up: Recording | None = None
        self._warm_up_result: Labelled | None = None
        super().__init__(session, plan.recorder, plan.max_events, listener, plan.counters)
        if not plan.skip and not plan.from_first_replay:
            self._guarded(self._start)

    def before_replay(self, captured: Captured | None) -> None:
        if self._recording is None:
            self._guarded(self._before_replay)

    def after_replay(self) -> None:
        if not self._plan.by_steps:
            self._advance()
        if self._warm_up is not None and self._seen >= max(self._plan.count or 0, _RECORDED_WARM_UP_REPLAYS):
            self._guarded(self._end_warm_up)

    def step(self) -> None:
        if self._plan.by_steps:
            self._advance()
            if self._recording is None and self._seen >= self._plan.skip:
                self._guarded(self._start)

    def _advance(self) -> None:
        self._seen += 1
        recording = self._recording
        if recording and self._stop_at is not None and self._seen >= self._stop_at and recording.can_stop_here():
            self.close_in_background()

    def _before_replay(self) -> None:
        plan, first, here = self._plan, self._first_thread is None, threading.current_thread()
        self._first_thread = self._first_thread or here
        if self._seen < plan.skip:
            if first and (plan.keep_skipped or (plan.recorder == "torch" and _order_is_wanted(self._session))):
                # Seen once with ids, a graph's twin branches come out exact in torch.profiler's trace too.
                with contextlib.suppress(KernelmarkError):
                    self._warm_up = recordings.CuptiRecording(self._session, plan.max_events, self._end_warm_up)
        elif plan.recorder != "torch" or here is self._first_thread:
            self._start()

    def _start(self) -> None:
        if self._recording is None:
            self._end_warm_up()
            self._warm_up_result = None
            self._stop_at = None if self._plan.count is None else self._seen + self._plan.count
            super()._start()
            if self._recording is not None:
                self._recording.sample_counters()

    def _end_warm_up(self) -> None:
        warm_up, self._warm_up = self._warm_up, None
        if warm_up is not None:
            warm_up.stop()
            self._warm_up_result = warm_up.label(warm_up.finish())

    def _result(self, recording: Recording | None) -> Labelled:
        self._end_warm_up()
        if recording is not None:
            return recording.label(recording.finish())
        if self._warm_up_result is not None and self._plan.keep_skipped:
            self._warm_up_result.warnings.append(
                f"The program ended during the {self._plan.skip:,} warm-up replays, so these are its first replays."
            )
            return self._warm_up_result
        unit = "steps" if self._plan.by_steps else "replays"
        raise NothingRecordedError(
            f"Nothing was recorded: the profile ended after {self._seen:,} {unit}, and skips {self._plan.skip:,}. "
            "Skip fewer, or run more."
        )


def _order_is_wanted(session: Session) -> bool:
    """Whether some graph branches and has no record order yet. In a chain the order is known."""
    graphs = (entry.graph for entry in session.captures.registry.captured() if entry.graph.record_order is None)
    return not all(map(_is_chain, graphs))


def _is_chain(graph: Graph) -> bool:
    return sum(target == source + 1 for source, target in graph.edges) == len(graph.nodes) - 1
