"""Tells the running profilers which graph a launch belongs to."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator

from kernelmark.adapters import host
from kernelmark.capture import launches
from kernelmark.capture.registry import Captured
from kernelmark.model.labels import REPLAY_MARKER, UNLABELLED_MARKER


@contextlib.contextmanager
def replaying(captured: Captured | None) -> Iterator[None]:
    """Around exactly one launch. `captured` is None for a graph without labels."""
    for observer in list(launches.observers):
        observer.before_replay()
    to_torch = host.torch_is_profiling()
    marker = captured.graph.marker if captured else UNLABELLED_MARKER
    with host.torch_marker(f"{REPLAY_MARKER}{marker}") if to_torch else contextlib.nullcontext():
        start_ns = time.time_ns()
        yield
        launch = launches.Launch(start_ns, time.time_ns(), captured)
    if to_torch:
        launches.under_torch_profiler.append(launch)
    for observer in list(launches.observers):
        observer.after_replay(launch)
