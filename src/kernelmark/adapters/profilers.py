"""Tells the profilers that are running, ours and PyTorch's, of ranges and of which graph a launch belongs to."""

from __future__ import annotations

import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from kernelmark.adapters import host
from kernelmark.adapters.patches import hidden_from_warnings
from kernelmark.capture.stack import NO_FIELDS

if TYPE_CHECKING:
    from kernelmark.capture.registry import Captured


class SeenLaunch(NamedTuple):
    """One launch of a graph, as our hooks saw it. This is what tells graphs apart that look the same.

    The times enclose the call, on the clock of `time.time_ns`. `captured` is None for a graph without labels."""

    start_ns: int
    end_ns: int
    captured: Captured | None


class Observer(Protocol):
    """Is told before and after each launch of a graph, whether or not anything records."""

    def before_replay(self, captured: Captured | None) -> None: ...

    def after_replay(self) -> None: ...


class Profilers:
    """The listeners to a process's ranges and graph launches. The hooks of every framework report here."""

    def __init__(self) -> None:
        self.observers: list[Observer] = []
        self.range_recorders: list[Callable[[str, dict[str, Any], int, int], None]] = []
        """Our own profilers, while they record: each takes a range's name, fields, start and end."""
        self.launch_recorders: list[Callable[[SeenLaunch], None]] = []
        self.launches_under_torch: deque[SeenLaunch] = deque(maxlen=1_000_000)
        """The latest launches under torch.profiler. If it records no CPU activity, it has no markers around replays.

        The limit is there to bound the memory under a profiler that is never stopped."""

    def open_ranges(self, names: tuple[str, ...], fields: dict[str, Any] = NO_FIELDS) -> Callable[[], None] | None:
        """Open nested ranges in the profilers that are running. The innermost gets the fields.

        Return a function that closes them, or None if no profiler is running."""
        to_torch = host.torch_is_profiling()
        if not to_torch and not self.range_recorders:
            return None
        opened = [
            (name, time.time_ns(), host.torch_range(name).__enter__() if to_torch and name else None)
            for name in names or ([""] if fields else [])
        ]

        def close() -> None:
            for depth, (name, start_ns, torch_range) in enumerate(reversed(opened)):
                if torch_range is not None:
                    torch_range.__exit__(None, None, None)
                for record in self.range_recorders:
                    record(name, NO_FIELDS if depth else fields, start_ns, time.time_ns())

        return close

    @hidden_from_warnings
    def replay(self, captured: Captured | None, launch: Callable[[Any], object], graph: object) -> object:
        """Call `launch(graph)` as if inside `replaying`. This is quicker while steps are timed and nothing records."""
        self._before_replay(captured)
        if self.launch_recorders or host.torch_is_profiling():
            with self._noting(captured):
                result = launch(graph)
        else:
            result = launch(graph)
        self._after_replay()
        return result

    @contextlib.contextmanager
    def replaying(self, captured: Captured | None) -> Iterator[None]:
        """Report the one launch inside the block. `captured` is None for a graph without labels."""
        self._before_replay(captured)
        with self._noting(captured):
            yield
        self._after_replay()

    def _before_replay(self, captured: Captured | None) -> None:
        told = self.observers[:]
        for observer in told:
            observer.before_replay(captured)
        # One observer may have added another, which is to see this launch too.
        if self.observers != told:
            for observer in [added for added in self.observers if added not in told]:
                observer.before_replay(captured)

    def _after_replay(self) -> None:
        for observer in self.observers[:]:
            observer.after_replay()

    @contextlib.contextmanager
    def _noting(self, captured: Captured | None) -> Iterator[None]:
        """Time a launch for the profilers that are recording, and put a marker around it for torch.profiler."""
        to_torch = host.torch_is_profiling()
        with _marker(captured) if to_torch else contextlib.nullcontext():
            start_ns = time.time_ns()
            yield
            launch = SeenLaunch(start_ns, time.time_ns(), captured)
        if to_torch:
            self.launches_under_torch.append(launch)
        for record in list(self.launch_recorders):
            record(launch)


def _marker(captured: Captured | None) -> contextlib.AbstractContextManager[object]:
    """Make the range that names a replay's graph in torch.profiler's trace."""
    # Imported late, because the label model loads msgspec and `import kernelmark` must not.
    from kernelmark.model.labels import REPLAY_MARKER, UNLABELLED_MARKER

    return host.torch_marker(f"{REPLAY_MARKER}{captured.graph.marker if captured else UNLABELLED_MARKER}")
