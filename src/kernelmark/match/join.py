"""The matcher's entry point."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from kernelmark.match import messages
from kernelmark.match.arrays import filled, gather
from kernelmark.match.eager import label_eager
from kernelmark.match.graphs import FOREIGN, GraphMatcher, Verdicts
from kernelmark.match.groups import group_replays
from kernelmark.match.host import Nesting
from kernelmark.match.launches import Launches, find_launches, take_census
from kernelmark.match.table import LabelTable, used_only
from kernelmark.match.unverified import is_unverifiable, join_by_id
from kernelmark.model.errors import KernelmarkError
from kernelmark.model.labelled import Attribution, Labelled, Match
from kernelmark.model.labels import RECORDED_TYPES, REPLAY_MARKER, Labels
from kernelmark.model.trace import Ints, Trace


def label_trace(
    trace: Trace, labels: Labels | None, launched: Mapping[int, int] | None = None, *, refuse_misfit: bool = True
) -> Labelled:
    """Give each GPU event all that can be known of it.

    `launched` maps a launch's correlation to the index of its graph, where a live process knows it. Without `labels`,
    those in the trace itself are used. Labels that fit no replay are refused, or only warned of."""
    launched = launched or {}
    launches = find_launches(trace, launched)
    embedded = trace.embedded if labels is None else None
    attribution = _blank(launches, labels or Labels()) if embedded is None else _copy(embedded, launches)
    table = LabelTable(attribution.labels, attribution.table)
    named, same_process = _named_graphs(launches, labels or Labels(), launched)
    censuses = take_census(launches, named)
    verdicts = Verdicts.none(len(launches)) if embedded is None else _embedded_verdicts(launches, attribution)
    warnings = list(trace.warnings)
    try:
        if labels is not None and not len(launches):
            if labels.graphs:
                raise KernelmarkError(messages.no_replays(launches, labels))
        elif labels is not None and is_unverifiable(labels):
            warnings.append(join_by_id(launches, table, attribution))
        elif labels is not None:
            verdicts = GraphMatcher(launches, censuses, table, attribution).run(same_process=same_process)
            if not verdicts.choices:
                raise KernelmarkError(messages.misfit(launches, labels, verdicts))
            warnings += messages.shortfalls(launches, verdicts, attribution)
    except KernelmarkError as refusal:
        if refuse_misfit:
            raise
        warnings.append(str(refusal))
    label_eager(trace, launches.replay, table, attribution)
    attribution.table, attribution.label = used_only(table.rows, attribution.label)
    replays = group_replays(launches, censuses, verdicts, attribution.labels)
    return Labelled(trace, attribution, launches.replay, replays, warnings)


def _blank(launches: Launches, labels: Labels) -> Attribution:
    size = len(launches.replay)
    match = np.where(launches.replay >= 0, np.int8(Match.UNKNOWN_GRAPH), np.int8(Match.NONE))
    graph = np.full(size, -1, np.int16 if len(labels.graphs) < 1 << 15 else np.int32)
    return Attribution(labels, [], filled(size), graph, filled(size), match)


def _copy(embedded: Attribution, launches: Launches) -> Attribution:
    label, match = embedded.label.astype(np.int32), embedded.match.astype(np.int8)
    match[(launches.replay >= 0) & (match == Match.NONE)] = Match.EMBEDDED
    return Attribution(embedded.labels, embedded.table, label, embedded.graph, embedded.node, match)


def _embedded_verdicts(launches: Launches, attribution: Attribution) -> Verdicts:
    """What an earlier match decided about each replay, read back from its events."""
    if not len(launches) or not attribution.labels.graphs:
        return Verdicts.none(len(launches))
    events, graphs = launches.events, attribution.labels.graphs
    graph = np.maximum.reduceat(attribution.graph[events], launches.offset).astype(np.int32)
    counts = attribution.match[events] != Match.EXTRA_RECORD
    found = np.add.reduceat(counts, launches.offset, dtype=np.int32)
    # Copies and memsets may leave no record in any replay, so the fullest replay says how many to expect.
    fullest = filled(len(graphs) + 1, 0)
    np.maximum.at(fullest, graph, found)
    kernels = [sum(node.type == "kernel" for node in g.nodes) for g in graphs]
    recorded = [sum(node.type in RECORDED_TYPES for node in g.nodes) for g in graphs]
    expected = np.clip(fullest[:-1], kernels, recorded)
    timed = np.logical_and.reduceat(launches.trace.gpu.duration[events] >= 0, launches.offset)
    return Verdicts(graph, [(index,) for index in range(len(graphs))], (found >= gather(expected, graph)) & timed, [])


def _named_graphs(launches: Launches, labels: Labels, launched: Mapping[int, int]) -> tuple[Ints, bool]:
    """Per replay, `Census.named`; and whether the labels can be from the process that was profiled."""
    trace = launches.trace
    named, same_process = filled(len(launches)), True
    is_marker = np.array([name.startswith(REPLAY_MARKER) for name in trace.names], bool)
    markers = {REPLAY_MARKER + graph.marker: index for index, graph in enumerate(labels.graphs) if graph.marker}
    if markers and is_marker.any():
        name = gather(trace.ranges.name, Nesting(trace, is_marker[trace.ranges.name]).around(launches.call))
        marked = gather(np.array([markers.get(text, FOREIGN) for text in trace.names], np.int32), name)
        # Markers differ from run to run. If none is ours, these labels can still fit by signatures.
        same_process = bool((marked >= 0).any() or (marked == -1).all())
        if same_process:
            named = marked
    if launched:
        known = np.array([launched.get(correlation, -1) for correlation in launches.correlation.tolist()], np.int32)
        named = np.where((known >= 0) & (known < len(labels.graphs)), known, named)
    return named, same_process
