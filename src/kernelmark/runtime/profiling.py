"""`profile`: record a block of code, and get its labelled result."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from kernelmark.api.result import Result
from kernelmark.assemble.joining import join
from kernelmark.assemble.windows import read_window
from kernelmark.capture.registry import Captured
from kernelmark.model.errors import KernelmarkError, warn_of_failure, warn_on_failure
from kernelmark.model.labelled import Labelled
from kernelmark.record.counters import SAMPLING, SHORTEST_SECONDS, CounterRecorder
from kernelmark.record.journal import Journal
from kernelmark.record.recorder import MOST_EVENTS
from kernelmark.record.window import RECORDED_WARM_UP_REPLAYS, Phase, Plan, Window
from kernelmark.runtime import recordings, torch_traces
from kernelmark.runtime.profile_memory import ProfileMemory
from kernelmark.runtime.recordings import RECORDERS, CuptiRecording, TorchRecording
from kernelmark.runtime.session import session

_MOST_COUNTER_SECONDS = 60


@dataclass(frozen=True)
class _Options:
    recorder: str
    max_events: int
    counter_seconds: float


class Profile(Result):
    """Records inside its `with` block, and is a `Result` afterwards. Its failures warn, and never reach the job."""

    def __init__(self, plan: Plan, options: _Options) -> None:
        self._options = options
        self._window = Window(plan)
        self._process: int | None = None
        self._lock = threading.RLock()
        self._hooks = contextlib.ExitStack()
        self._recording: CuptiRecording | TorchRecording | None = None
        self._warm_up: CuptiRecording | None = None
        self._first_thread: int | None = None
        self._counters: CounterRecorder | None = None
        self._memory = ProfileMemory()
        self._is_over = False
        self._result: Labelled | None = None
        self._failure: Exception | None = None
        self._steps = 0
        self._close_step: Callable[[], None] | None = None

    def __enter__(self) -> Profile:
        if self._process is not None:
            raise KernelmarkError("This profile has been used already. Call km.profile() again for a new one.")
        self._process = os.getpid()
        session.before_profile()
        self._hooks.enter_context(session.hook_frameworks(lambda adapter: adapter.watch_replays()))
        observer = _ReplayObserver(self._before_replay, self._after_replay)
        session.profilers.observers.append(observer)
        self._hooks.callback(session.profilers.observers.remove, observer)
        if not self._window.plan.skip:
            self._before_unit()
        if not self._window.plan.of_replays:
            self._begin_step()
        return self

    def __exit__(self, kind: object = None, error: BaseException | None = None, traceback: object = None) -> None:
        self._memory.error = error
        self._finish()
        if self._result is not None:
            torch_traces.say_warnings(self._result)
        # What follows the last `step()` is no step, so its range is closed only once nothing records it.
        with contextlib.suppress(RuntimeError):
            self._end_step()

    def step(self) -> None:
        """Say that one step of the program is over, for `steps=`."""
        if self._process is None or self._is_over:
            return
        if not self._steps and self._awaits_replays_in_vain():
            self._window = Window(replace(self._window.plan, of_replays=False))
        self._end_step()
        self._steps += 1
        if not self._window.plan.of_replays:
            self._after_unit()
            self._before_unit()
        self._begin_step()

    def _awaits_replays_in_vain(self) -> bool:
        """Whether `skip` came without a unit, and the program has shown no graph. Then it counts steps, as in `run`."""
        plan = self._window.plan
        has_graphs = self._window.units_seen or session.captures.registry.count
        return bool(plan.of_replays and plan.skip and plan.count is None and not has_graphs)

    def _begin_step(self) -> None:
        self._close_step = session.profilers.open_ranges((f"ProfilerStep#{self._steps}",))

    def _end_step(self) -> None:
        close, self._close_step = self._close_step, None
        if close is not None:
            close()

    def _before_replay(self) -> None:
        """Start recording if this replay is the first of the window. A skipped one may start a warm-up recording."""
        if self._recording is not None or not self._is_live:
            return
        is_first, self._first_thread = self._first_thread is None, self._first_thread or threading.get_ident()
        uses_torch = self._options.recorder == "torch"
        if self._window.units_seen < (self._window.plan.skip or 0):
            if is_first and uses_torch and session.captures.registry.lacks_a_record_order():
                # Seen once with ids, a graph's twin branches come out exact in torch.profiler's trace too.
                with self._guarded(), contextlib.suppress(KernelmarkError):
                    self._warm_up = CuptiRecording(session, self._end_warm_up, None, self._options.max_events)
        # torch.profiler belongs to the thread that starts it, and backward graphs are replayed on another.
        elif self._window.plan.of_replays and (not uses_torch or threading.get_ident() == self._first_thread):
            self._before_unit()

    def _after_replay(self) -> None:
        if self._window.plan.of_replays:
            self._after_unit()
        if self._warm_up is not None and self._window.units_seen >= RECORDED_WARM_UP_REPLAYS:
            with self._guarded():
                self._end_warm_up()

    def _before_unit(self) -> None:
        """Tell the window that a step or a replay begins, and start recording if it says so."""
        with self._guarded():
            if self._is_live and self._window.before_unit(time.monotonic()):
                self._start()

    def _after_unit(self) -> None:
        """Tell the window that a step or a replay is over, and stop recording if the window is full."""
        with self._guarded():
            self._window.after_unit(time.monotonic())
            if self._is_live and self._window.phase is Phase.DONE and self._recording and self._recording.can_stop_here:
                self._stop()

    @property
    def _is_live(self) -> bool:
        """Whether the profile is not over, and is this process's. A child of `os.fork` has a copy, but no recording."""
        return not self._is_over and os.getpid() == self._process

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        """Hold the lock, and turn a failure of ours into a warning that ends the profile and lets the job go on."""
        # In a child of fork, the lock may be held by a thread that is gone.
        with self._lock if os.getpid() == self._process else contextlib.nullcontext():
            try:
                yield
            except Exception as error:
                self._failure, self._is_over = error, True
                self._hooks.close()
                warn_of_failure("Profiling", error)

    def _start(self) -> None:
        options = self._options
        self._end_warm_up()
        if options.counter_seconds and not session.is_recording:
            with warn_on_failure(SAMPLING):
                self._counters = CounterRecorder(options.counter_seconds)
        self._recording = recordings.start(session, options.recorder, self._finish, None, options.max_events)
        self._memory.start()
        if self._counters is not None:
            with warn_on_failure(SAMPLING):
                self._counters.start()

    def _stop(self) -> None:
        self._is_over = True
        self._hooks.close()
        # Reading the memory takes a while, which must not show in the trace.
        if self._recording is not None:
            self._recording.stop()
        self._memory.stop()

    def _end_warm_up(self) -> None:
        """End the recording of the skipped replays, if there is one. Labelling it teaches the graphs their record
        order."""
        warm_up, self._warm_up = self._warm_up, None
        if warm_up is not None:
            warm_up.stop()
            self._label(warm_up)

    def _finish(self) -> None:
        """Stop, wait for the last records, and make the result."""
        if os.getpid() != self._process:
            return
        with self._guarded(), contextlib.ExitStack() as held:
            held.callback(self._close_counters)
            self._stop()
            self._end_warm_up()
            recording, self._recording = self._recording, None
            if recording is not None:
                self._result = self._label(recording)
                self._memory.add_to(self._result)

    def _label(self, recording: CuptiRecording | TorchRecording) -> Labelled:
        """Wait for a stopped recording's last records, and join them with the labels of the captured graphs."""
        recording.finish()
        if isinstance(recording, TorchRecording):
            return torch_traces.label_profiler(recording.profiler)
        try:
            trace, launches = read_window(Journal(recording.recorder.log), session.captures.registry)
        finally:
            recording.recorder.release()
        trace.name = "the live profile"
        if self._counters is not None:
            with warn_on_failure(SAMPLING):
                trace.warnings += self._counters.add_to(trace)
        return join(session.captures.registry, trace, launches, same_clock=True)

    def _close_counters(self) -> None:
        counters, self._counters = self._counters, None
        if counters is not None:
            counters.close()

    @property
    def _labelled(self) -> Labelled:
        if self._result is None and self._process not in (None, os.getpid()):
            raise KernelmarkError("This profile belongs to the process that forked this one. Read its result there.")
        if not self._is_over:
            raise KernelmarkError("The profile has no result yet. Ask for it after its `with` block.")
        self._finish()
        if self._result is None:
            raise KernelmarkError(
                f"The profile has no result. {self._failure or self._why_nothing()}"
            ) from self._failure
        return self._result

    def _why_nothing(self) -> str:
        plan = self._window.plan
        return (
            f"Nothing was recorded: the profile ended after {self._window.units_seen:,} "
            f"{'replays' if plan.of_replays else 'steps'}, and skips {plan.skip:,}. Skip fewer, or run more."
        )


@dataclass(eq=False)
class _ReplayObserver:
    """Adapts two callbacks to `profilers.Observer`. It compares by identity, so that removing it removes no other."""

    before: Callable[[], None]
    after: Callable[[], None]

    def before_replay(self, captured: Captured | None) -> None:
        self.before()

    def after_replay(self) -> None:
        self.after()


def profile(
    recorder: str = "cupti",
    *,
    skip: int = 0,
    replays: int | None = None,
    steps: int | None = None,
    max_events: int = MOST_EVENTS,
    counters: bool | float = False,
) -> Profile:
    """Record the GPU work of a `with` block. Afterwards, call `report` or `export` on it.

    recorder: "cupti" is exact and quick. "torch" uses torch.profiler, which adds CPU ops.
    replays, steps: stop after this many graph replays, or this many calls of `step`.
    skip: let this many pass first, in the same unit. Alone, it counts replays if the program has graphs, else steps.
    max_events: the CUPTI recorder drops and counts what comes after this many, which bounds its memory.
    counters: also sample DRAM bytes and the activity of the SMs and tensor cores, for the first 60 ms or this many
        seconds.
    """
    if recorder not in RECORDERS:
        raise KernelmarkError(f'recorder is {recorder!r}. Use "cupti" or "torch".')
    if replays is not None and steps is not None:
        raise KernelmarkError("A profile counts replays or steps, not both. Leave one out.")
    if counters and recorder != "cupti":
        raise KernelmarkError('Counters need the CUPTI recorder. Leave out recorder="torch".')
    if not isinstance(counters, int | float) or not 0 <= counters <= _MOST_COUNTER_SECONDS:
        raise KernelmarkError(f"counters is {counters!r}. Use True, or up to {_MOST_COUNTER_SECONDS} seconds.")
    seconds = SHORTEST_SECONDS if counters is True else counters
    limits = {"skip": (skip, 0), "replays": (replays, 1), "steps": (steps, 1), "max_events": (max_events, 1)}
    for name, (value, least) in limits.items():
        if value is not None and (not isinstance(value, int) or value < least):
            raise KernelmarkError(f"{name} is {value!r}. Use a whole number from {least} up.")
    plan = Plan(of_replays=steps is None, skip=skip, count=replays or steps)
    return Profile(plan, _Options(recorder, max_events, seconds))
