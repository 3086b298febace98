"""Reads the journals of injected processes, stops each once it holds the window, and reports it."""

from __future__ import annotations

import contextlib
import functools
import shutil
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from kernelmark.adapters.jax import module_files
from kernelmark.formats.xplane.hlo import HloModule
from kernelmark.match.host import HostView
from kernelmark.match.join import label_trace
from kernelmark.match.origins import nodes_inside
from kernelmark.model.arrays import concatenated, gather
from kernelmark.model.errors import warn_on_failure
from kernelmark.model.labelled import Labelled
from kernelmark.model.labels import Labels
from kernelmark.model.launches import launch_calls
from kernelmark.model.trace import Ints, RangeKind, Trace
from kernelmark.record import journal
from kernelmark.record.bare_bodies import correlate_bare_bodies
from kernelmark.record.counters import SAMPLING, SHORTEST_SECONDS, CounterRecorder
from kernelmark.record.graph_history import GraphHistory
from kernelmark.record.journal_folders import (
    POLL_SECONDS,
    STOP_SECONDS,
    has_finished,
    is_running,
    journals_in,
    process_of,
    request_stop,
)
from kernelmark.record.nvtx_ranges import add_nvtx_ranges, while_xla_compiles
from kernelmark.runtime.run import output, trimming
from kernelmark.runtime.run.settings import DEFAULT_COUNT, WARM_UP_REPLAYS, Settings

_WARM_UP_STEPS = 5
_WARM_UP_NS = 1_000_000_000
"""Both count from the last kernel that was new. Loading a model and tuning repeat too, but rarely for this long."""
_MOST_EVENTS = 3_000_000
"""Half of what a journal has room for."""
_CHECK_SECONDS = 0.25
_NEVER = 1 << 62

LabelTrace = Callable[[Trace], Labelled]


def collect(folder: Path, settings: Settings) -> None:
    """Returns once the program has ended and every journal has been reported and deleted."""
    written: list[Path] = []
    next_check, give_up_at = 0.0, float("inf")
    # The counters are the whole device's, so this process can sample them, for the first journal to fill.
    counters = None
    with warn_on_failure(SAMPLING):
        counters = CounterRecorder(SHORTEST_SECONDS) if settings.counters else None
    while (running := is_running(settings.root_process)) or journals_in(folder):
        now = time.monotonic()
        if not running:
            give_up_at = min(give_up_at, now + STOP_SECONDS)
        for each in journals_in(folder):
            if has_finished(each) or not is_running(process_of(each)) or now > give_up_at:
                with warn_on_failure("Profiling"):
                    _report(each, settings, written, counters)
                counters = None if written else counters
                shutil.rmtree(each)
            elif not running or (now >= next_check and _has_enough(each, settings)):
                if counters is not None and running:
                    with warn_on_failure(SAMPLING):
                        counters.start()
                        time.sleep(counters.seconds / 2)
                request_stop(each)
        if now >= next_check:
            # A check reads all that there is so far, so checks get rarer as they get longer.
            next_check = now + max(_CHECK_SECONDS, 2 * (time.monotonic() - now))
        time.sleep(POLL_SECONDS)


def read_journal(folder: Path) -> tuple[Labelled, LabelTrace]:
    """All that it holds, and what labels a part of that."""
    read = journal.Journal(folder)
    trace, labels = read.trace(), Labels(source="the program's NVTX ranges")
    in_module = add_nvtx_ranges(trace, read, map(_read_module, module_files(folder.parent, read.process)))
    host, offsets = HostView(trace), np.union1d(read.events["range"], [0])
    nodes = nodes_inside(host, journal.range_rows(offsets), labels)
    history = GraphHistory(read, labels, dict(zip(offsets.tolist(), nodes, strict=True)))
    correlate_bare_bodies(trace, labels.graphs, history.launched)
    if (tuning := while_xla_compiles(trace)).any():
        tuning &= ~concatenated(in_module, False)[host.around(np.arange(len(tuning)))]
        trace = trimming.without(trace, tuning, trace.ranges.kind == RangeKind.INTERNAL)

    def label(part: Trace) -> Labelled:
        launched = {
            at: history.launched[at] for at in history.launched.keys() & np.unique(part.gpu.correlation).tolist()
        }
        return label_trace(part, labels if launched else None, launched, refuse_misfit=False)

    return label(trace), label


@functools.cache
def _read_module(path: Path) -> HloModule:
    return HloModule(path.read_bytes())


def _has_enough(folder: Path, settings: Settings) -> bool:
    count = journal.gpu_record_count(folder)
    if not count or count > _MOST_EVENTS:
        return count > 0
    with warn_on_failure("Profiling"):
        return _choose_window(*read_journal(folder), settings) is not None
    return True


def _choose_window(labelled: Labelled, label: LabelTrace, settings: Settings) -> Callable[[], Labelled] | None:
    """What cuts out the window that the settings ask for, or None if the recording does not hold it."""
    calls, skip = labelled.trace.calls, settings.skip
    launched = np.sort(calls.start[labelled.replays.call[labelled.replays.call >= 0]]).tolist()
    in_steps = settings.steps is not None or settings.seconds is not None
    if settings.replays is not None or (launched and skip is not None and not in_steps):
        first = WARM_UP_REPLAYS if skip is None else skip
        after = first + (settings.replays or DEFAULT_COUNT)
        if len(launched) < after:
            return None
        since, until = launched[first], [*launched, _NEVER][after]
    elif settings.seconds is not None and len(calls) and not labelled.steps.whole.any():
        since = int(calls.start.min()) + (_WARM_UP_NS if skip is None else 0)
        until = since + round(settings.seconds * 1e9)
        if calls.start.max() < until:
            return None
    elif len(chosen := _choose_steps(labelled, settings)):
        return lambda: _cut_to_steps(labelled, label, chosen)
    else:
        return None
    return lambda: _cut(labelled, label, since, until)


def _choose_steps(labelled: Labelled, settings: Settings) -> Ints:
    """Empty if there are too few so far. A loop that only copies is no step: it loads the data."""
    steps, trace, skip = labelled.steps, labelled.trace, settings.skip
    is_kernel = np.array([signature.type == "kernel" for signature in trace.signatures], np.bool_)
    whole = np.intersect1d(np.flatnonzero(steps.whole), labelled.step[is_kernel[trace.gpu.signature]])
    if skip is None and len(whole):
        kernels = np.unique([signature.name for signature in trace.signatures], return_inverse=True)[1]
        first_runs = np.unique(kernels[trace.gpu.signature], return_index=True)[1]
        settled = int(np.searchsorted(steps.start[whole[:-1]], trace.gpu.start[first_runs].max()))
        later = steps.start[whole[settled]] + _WARM_UP_NS
        skip = max(settled + _WARM_UP_STEPS, int(np.searchsorted(steps.start[whole], later)))
    warm = whole[skip:]
    count = settings.steps or (DEFAULT_COUNT if settings.seconds is None else len(warm) + 1)
    if settings.seconds is not None and len(warm):
        count = min(count, 1 + int(np.searchsorted(steps.end[warm], steps.start[warm[0]] + settings.seconds * 1e9)))
    return warm[: count if len(warm) >= count else 0]


def _cut(labelled: Labelled, label: LabelTrace, since: int, until: int) -> Labelled:
    # The body of a conditional node has no launch call, but its replay has.
    call = np.where(labelled.replay >= 0, gather(labelled.replays.call, labelled.replay), launch_calls(labelled.trace))
    return label(trimming.launched_between(labelled.trace, since, until, call))


def _cut_to_steps(labelled: Labelled, label: LabelTrace, chosen: Ints) -> Labelled:
    call = launch_calls(labelled.trace)
    launched, step = labelled.trace.calls.start[call[call >= 0]], labelled.step[call >= 0]
    until = int(launched[launched > launched[step == chosen[-1]].max()].min(initial=_NEVER))
    cut = _cut(labelled, label, int(launched[step == chosen[0]].min()), until)
    if len(cut.steps) and not cut.steps.whole[0] and chosen[0]:
        # Nothing shows when a trace's first step began, so the one before stands in its place.
        return _cut(labelled, label, int(launched[step == chosen[0] - 1].min()), until)
    return cut


def _short_window(labelled: Labelled, label: LabelTrace, settings: Settings) -> Labelled:
    """The last steps, or all of the recording if it has too few."""
    whole, count = np.flatnonzero(labelled.steps.whole), settings.steps or DEFAULT_COUNT
    if settings.replays is None and settings.seconds is None and len(whole) > count:
        return _cut_to_steps(labelled, label, whole[-count:])
    return labelled


def _report(folder: Path, settings: Settings, written: list[Path], counters: CounterRecorder | None) -> None:
    if not journal.gpu_record_count(folder):
        return
    recorded = read_journal(folder)
    if cut := _choose_window(*recorded, settings):
        # The counters were sampled during the last steps.
        last = recorded[0] if counters is None else _short_window(*recorded, settings)
        labelled = cut() if last is recorded[0] else last
    else:
        labelled = _short_window(*recorded, settings)
        if journal.gpu_record_count(folder) > _MOST_EVENTS:
            labelled.warnings.append(f"The recording stopped at its limit of {_MOST_EVENTS:,} GPU events.")
        elif any((settings.skip, settings.replays, settings.steps, settings.seconds)):
            labelled.warnings.append("The program ended before the window was full, so this may include its warm-up.")
    if counters is not None:
        with warn_on_failure(SAMPLING), contextlib.closing(counters):
            labelled.warnings += counters.add_to(labelled.trace)
    rank = labelled.trace.header.get("distributedInfo", {}).get("rank")
    path = output.path_for(settings, rank, written, process_of(folder))
    written.append(path)
    output.deliver(settings, rank, path, labelled)
