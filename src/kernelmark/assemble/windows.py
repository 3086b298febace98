"""Makes a trace from the journal of a window that Python code recorded, with all that the host did meanwhile."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import numpy as np

from kernelmark.adapters.profilers import SeenLaunch
from kernelmark.assemble.eager_ranges import eager_ranges
from kernelmark.assemble.host_ranges import add_ranges
from kernelmark.assemble.joining import seen_launches
from kernelmark.capture.registry import Registry
from kernelmark.model import fields
from kernelmark.model.errors import warn_on_failure
from kernelmark.model.kinds import CallKind, RangeKind, step_kind
from kernelmark.model.labels import CONDITIONAL, Fields
from kernelmark.model.trace import HostRange, HostThread, Trace, Track
from kernelmark.record import notes
from kernelmark.record.journal import Journal
from kernelmark.record.samples import Sample, place_at, samples_in

_WAITS = RangeKind.PYTHON, RangeKind.DATA_LOADER
"""The kinds of range that only serve to say why the GPU waited."""
_LOW_HALF = 0xFFFFFFFF
"""CUPTI's own id of a thread is the low 32 bits of `pthread_self()`."""


def read_window(journal: Journal, registry: Registry) -> tuple[Trace, list[SeenLaunch]]:
    """Return the trace, and the launches of graphs that `joining.join` needs to label it."""
    trace = journal.trace()
    end_ns = _end_of(journal, trace)
    rows = _of_working_threads(journal, trace, [*_noted_ranges(journal), *_sampled_ranges(journal, end_ns)], end_ns)
    with warn_on_failure("Labelling eager work"):
        middles_ns = np.sort(trace.calls.start.astype(np.int64) + trace.calls.duration // 2) + trace.epoch_ns
        rows += eager_ranges(journal, end_ns, middles_ns)
    add_ranges(trace, list(map(_with_step_kind, rows)), functools.partial(_track_of, journal))

    launches = seen_launches(registry, (note for note in journal.notes if isinstance(note, notes.Launch)))
    if any(isinstance(note, notes.LabelsRanOut) for note in journal.notes):
        trace.warnings.append(
            "The profile is too long for automatic labels, so its later eager kernels have none. Record less."
        )
    trace.warnings += _unawaited_bodies(trace, launches)
    return trace, launches


def add_samples(journal: Journal, trace: Trace) -> None:
    """Add just the stack samples, for a Python process that was recorded by injection."""
    end_ns = _end_of(journal, trace)
    rows = _of_working_threads(journal, trace, list(_sampled_ranges(journal, end_ns)), end_ns)
    add_ranges(trace, rows, functools.partial(_track_of, journal))


def _end_of(journal: Journal, trace: Trace) -> int:
    """Return when the recording stopped, or else when its last call ended, on the wall clock."""
    return journal.stopped_ns or trace.epoch_ns + int((trace.calls.start + trace.calls.duration).max(initial=0))


def _track_of(journal: Journal, thread: HostThread) -> Track:
    """Return a thread's track, under the same kind of id that CUPTI gave to its calls."""
    has_system_ids = journal.machine is None or journal.machine.has_system_thread_ids
    return Track(journal.process, thread.native_id if has_system_ids else thread.ident & _LOW_HALF)


def _of_working_threads(journal: Journal, trace: Trace, rows: list[HostRange], end_ns: int) -> list[HostRange]:
    """Drop the ranges that began after the end, and the samples and DataLoader waits of threads that launch nothing.

    A server has many threads that only wait. The main thread stays, since autograd's threads launch for it."""
    launching = {trace.tracks[track] for track in np.unique(trace.calls.track).tolist()}
    main_thread = journal.machine and journal.machine.main_thread
    threads = {row.thread for row in rows}
    kept = {thread for thread in threads if thread.ident == main_thread or _track_of(journal, thread) in launching}
    return [row for row in rows if row.start_ns <= end_ns and (row.thread in kept or row.kind not in _WAITS)]


def _noted_ranges(journal: Journal) -> Iterator[HostRange]:
    for note in journal.notes:
        if isinstance(note, notes.Range):
            thread = HostThread(note.ident, note.native_id)
            yield HostRange(note.start_ns, note.end_ns, thread, RangeKind(note.kind), note.name, note.fields)


def _sampled_ranges(journal: Journal, end_ns: int) -> Iterator[HostRange]:
    """Give a range to each stay of a thread in one line of the user's code."""

    @functools.cache
    def name_and_fields(place: int) -> tuple[str, Fields]:
        function, source = place_at(journal.places, place)
        return function, {fields.SOURCE: source}

    def stay(sample: Sample, until_ns: int) -> Iterator[HostRange]:
        if sample.place and min(until_ns, end_ns) > sample.time_ns:
            thread = HostThread(sample.ident, sample.native_id)
            yield HostRange(
                sample.time_ns, min(until_ns, end_ns), thread, RangeKind.PYTHON, *name_and_fields(sample.place)
            )

    current: dict[int, Sample] = {}
    for sample in samples_in(journal.samples):
        last = current.setdefault(sample.ident, sample)
        if last.place != sample.place:
            yield from stay(last, sample.time_ns)
            current[sample.ident] = sample
    for last in current.values():
        yield from stay(last, end_ns)


def _with_step_kind(row: HostRange) -> HostRange:
    """Add to a step's range the kind of step that its name gives, if any."""
    kind = row.kind == RangeKind.STEP and step_kind(row.name)
    return row._replace(fields=row.fields | {fields.STEP_KIND: kind}) if kind else row


def _unawaited_bodies(trace: Trace, launches: list[SeenLaunch]) -> list[str]:
    """Warn if a graph that ends in a conditional node was launched after the last synchronisation.

    CUPTI holds its buffers for a graph's own nodes, but not for a conditional body that is still running."""
    calls = trace.calls
    waits = calls.start[calls.kind == CallKind.SYNCHRONIZE]
    awaited = trace.epoch_ns + int(waits.max(initial=0))
    for captured in {launch.captured for launch in launches if launch.start_ns > awaited and launch.captured}:
        graph = captured.graph
        conditionals = {at for at, node in enumerate(graph.nodes) if node.type == CONDITIONAL}
        if conditionals and conditionals - {source for source, _ in graph.edges}:
            return [
                f"Graph {graph.name!r} ends in a conditional node, so the last kernels of its body may be missing. "
                "Synchronize before the profile ends."
            ]
    return []
