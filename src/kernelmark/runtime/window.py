"""Starts and stops a recording at the right replay or step."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from dataclasses import dataclass

from kernelmark.adapters.imports import when_imported
from kernelmark.adapters.profilers import SeenLaunch
from kernelmark.model.errors import KernelmarkError, warn_of_failure, warn_once
from kernelmark.model.labelled import Labelled
from kernelmark.model.labels import Graph
from kernelmark.record.recorder import MOST_EVENTS
from kernelmark.runtime import recordings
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


class Window:
    """Open from creation until `close`. A failure warns, is kept in `failure`, and never reaches the job."""

    def __init__(self, session: Session, plan: WindowPlan, on_result: Callable[[Labelled], None]) -> None:
        self._session = session
        self._plan = plan
        self._on_result = on_result
        self._lock = threading.RLock()
        self._seen = 0
        self._first_thread: threading.Thread | None = None
        self._recording: Recording | None = None
        self._stop_at: int | None = None
        self._warm_up: Recording | None = None
        self._warm_up_result: Labelled | None = None
        self._warm_up_replays = 0
        self.closed = False
        self.failure: Exception | None = None
        self._held = contextlib.ExitStack()
        self._held.callback(when_imported("torch", self._hook_torch))
        session.profilers.observers.append(self)
        self._held.callback(session.profilers.observers.remove, self)
        if not plan.skip and not plan.from_first_replay:
            self._guarded(self._start)

    def _hook_torch(self) -> None:
        self._held.callback(self._session.torch.graphs.replay_hooks.hold())

    def before_replay(self) -> None:
        if self._recording is None:
            self._guarded(self._before_replay)

    def after_replay(self, launch: SeenLaunch) -> None:
        if (recording := self._recording or self._warm_up) is not None:
            recording.note(launch)
        if self._warm_up is not None:
            self._warm_up_replays += 1
            if self._warm_up_replays >= max(self._plan.count or 0, _RECORDED_WARM_UP_REPLAYS):
                self._guarded(self._stop_warm_up)
        if not self._plan.by_steps:
            self._advance()

    def step(self) -> None:
        if self._plan.by_steps:
            self._advance()
            if self._recording is None and self._seen >= self._plan.skip:
                self._guarded(self._start)

    def _advance(self) -> None:
        self._seen += 1
        recording = self._recording
        if recording and self._stop_at is not None and self._seen >= self._stop_at and recording.can_stop_here():
            self.close()

    def _before_replay(self) -> None:
        first, here = self._first_thread is None, threading.current_thread()
        self._first_thread = self._first_thread or here
        if self._seen < self._plan.skip:
            if first and (
                self._plan.keep_skipped or (self._plan.recorder == "torch" and _order_is_wanted(self._session))
            ):
                # Seen once with ids, a graph's twin branches come out exact in torch.profiler's trace too.
                with contextlib.suppress(KernelmarkError):
                    self._warm_up = recordings.CuptiRecording(self._session, self._plan.max_events, self._stop_warm_up)
        elif self._plan.recorder != "torch" or here is self._first_thread:
            self._start()

    def _start(self) -> None:
        if self._recording is None:
            self._stop_warm_up()
            self._warm_up_result = None
            self._stop_at = None if self._plan.count is None else self._seen + self._plan.count
            self._recording = recordings.start(
                self._session, self._plan.recorder, self._plan.max_events, self._on_torch_profiler
            )

    def _stop_warm_up(self) -> None:
        warm_up, self._warm_up = self._warm_up, None
        if warm_up is not None:
            self._warm_up_result = warm_up.stop()

    def _on_torch_profiler(self) -> None:
        warn_once("torch.profiler is starting, and only one profiler can run at a time, so this profile ends here.")
        self.close()

    def _guarded(self, action: Callable[[], None]) -> None:
        with self._lock:
            if self.closed:
                return
            try:
                action()
            except Exception as error:
                self.failure, self.closed = error, True
                self._held.close()
                warn_of_failure("Profiling", error)

    def close(self) -> None:
        self._guarded(self._finish)

    def _finish(self) -> None:
        self.closed = True
        self._held.close()
        self._stop_warm_up()
        recording, self._recording = self._recording, None
        if recording is not None:
            self._on_result(recording.stop())
        elif self._warm_up_result is not None and self._plan.keep_skipped:
            self._warm_up_result.warnings.append(
                f"The program ended during the {self._plan.skip:,} warm-up replays, so these are its first replays."
            )
            self._on_result(self._warm_up_result)
        else:
            unit = "steps" if self._plan.by_steps else "replays"
            self.failure = KernelmarkError(
                f"Nothing was recorded: the profile ended after {self._seen:,} {unit}, and skips {self._plan.skip:,}. "
                "Skip fewer, or run more."
            )


def _order_is_wanted(session: Session) -> bool:
    """Whether some graph branches and has no record order yet. In a chain the order is known."""
    graphs = (entry.graph for entry in session.captures.registry.captured() if entry.graph.record_order is None)
    return not all(map(_is_chain, graphs))


def _is_chain(graph: Graph) -> bool:
    return sum(target == source + 1 for source, target in graph.edges) == len(graph.nodes) - 1
