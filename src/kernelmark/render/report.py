"""The report on one trace."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from kernelmark.advise.findings import WORTH_A_WORD, Finding, findings
from kernelmark.analyse.analysis import Analysis, GraphCounts, Totals
from kernelmark.analyse.communication import Communication
from kernelmark.analyse.coverage import coverage
from kernelmark.analyse.critical import CriticalPath
from kernelmark.analyse.grouping import KERNEL, LANE, PATH, field_names
from kernelmark.analyse.idle import Idle
from kernelmark.analyse.launches import Launches
from kernelmark.analyse.parts import Part
from kernelmark.analyse.table import TableSize, TimeRow, TimeTable
from kernelmark.model.errors import KernelmarkError
from kernelmark.model.fields import OP
from kernelmark.model.text import counted
from kernelmark.model.trace import Bools
from kernelmark.model.units import percent, time
from kernelmark.render import grids
from kernelmark.render.blocks import Block, Heading, Numbered, Sentence
from kernelmark.render.document import DATA_VERSION, Document, Record, plain

_MOST_GRAPH_TABLES = 4
_SHORT_LIST = 5
_MOST_TIMELINE_EVENTS = 100_000


@dataclass(frozen=True)
class View:
    """What a report was asked to show. `Result.report` describes each."""

    by: str = PATH
    depth: int | None = None
    top: int | None = None
    filter: str | None = None
    fold: bool | None = None
    graph: str | None = None
    full: bool = False

    def __post_init__(self) -> None:
        for name, value in ("depth", self.depth), ("top", self.top):
            if value is not None and value < 1:
                raise KernelmarkError(f"{name} is {value}. Give 1 or more, or leave it out.")

    @property
    def for_data(self) -> TableSize:
        return TableSize(self.depth, self.top, self.fold)

    @property
    def for_people(self) -> TableSize:
        return replace(self.for_data, short=not self.full)

    def wanted(self, analysis: Analysis) -> Bools | None:
        """Per GPU event, whether the filter lets it through."""
        if self.filter is None:
            return None
        return analysis.grouping(PATH).matching(self.filter) | analysis.grouping(self.by).matching(self.filter)


@dataclass(slots=True)
class TimelineEvent:
    start_ns: int
    """After the first event's start."""
    duration_ns: int
    name: str
    label: str
    lane: str
    critical: bool


@dataclass
class Timeline:
    """The replay or step whose elapsed time is the median."""

    name: str
    elapsed_ns: int
    events: list[TimelineEvent]
    """By start. Events of one lane may overlap."""
    no_critical_path: str | None
    """Why no event is marked critical."""


class Report(Document):
    """Where the time went. Print it, save it, or read its attributes, each of which is computed on first use."""

    def __init__(self, analysis: Analysis, view: View) -> None:
        self._analysis, self._view = analysis, view
        self._graphs = analysis.graphs if view.graph is None else [analysis.graph(view.graph)]
        self._wanted = view.wanted(analysis)
        self.name = analysis.labelled.trace.name
        self.by = view.by

    @property
    def gpu(self) -> Totals:
        return self._analysis.totals

    @property
    def graphs(self) -> GraphCounts:
        return self._analysis.graph_counts

    @cached_property
    def coverage(self) -> str:
        """What share of graph time is labelled, and why the rest is not."""
        return coverage(self._analysis.labelled).sentence

    @cached_property
    def warnings(self) -> list[str]:
        found = list(self._analysis.labelled.warnings)
        if self.by not in (PATH, KERNEL, LANE) and not self._analysis.grouping(self.by).key.any():
            choices = ", ".join([PATH, KERNEL, LANE, *field_names(self._analysis.labelled)[:30]])
            found.append(f"No event has the field {self.by!r}. This trace can be grouped by: {choices}.")
        if self._wanted is not None and not self._wanted.any():
            found.append(f"The filter {self._view.filter!r} matches nothing.")
        return found

    @cached_property
    def findings(self) -> list[Finding]:
        return findings(self._analysis, self._shown)

    @cached_property
    def _whole(self) -> TimeTable:
        part = self._analysis.whole
        if self._view.graph is not None:
            replays = self._analysis.labelled.replays
            own = np.append(replays.group == replays.group_names.index(self._view.graph), False)
            part = part.only(own[self._analysis.labelled.replay], self._view.graph)
        return self._table(part)

    @property
    def rows(self) -> list[TimeRow]:
        """Over the whole trace, partial replays and eager work included."""
        return [row for row in self._whole.rows if not row.rest]

    @cached_property
    def tables(self) -> list[TimeTable]:
        """One for each graph, per replay. Where one graph is not all there is, also one for all GPU work: per step
        if the trace has steps. The table that tells most comes first."""
        parts = list(self._graphs)
        if self._view.graph is None and (len(parts) != 1 or self.graphs.events < self.gpu.events):
            parts.insert(0 if self._shown[0].unit != "replay" else len(parts), self._analysis.overall)
        return [self._table(part) for part in parts]

    @cached_property
    def critical_paths(self) -> list[CriticalPath]:
        """For each graph that has one."""
        shape = TableSize(self._view.depth, fold=self._view.fold)
        return [path for part in self._graphs if (path := self._analysis.critical_path(part, shape))]

    @property
    def launches(self) -> Launches:
        return self._analysis.launches

    @property
    def idle(self) -> Idle:
        return self._analysis.idle

    @cached_property
    def communication(self) -> Communication | None:
        return self._analysis.communication(folded=bool(self._view.fold))

    def timeline(self, table: TimeTable) -> Timeline | None:
        """A typical replay or step of one of `tables`; None if it has no events, or too many to draw."""
        analysis, gpu = self._analysis, self._analysis.gpu
        part = analysis.graph(table.name) if table.unit == "replay" else analysis.overall
        events = part.typical
        plan = analysis.schedule(part)
        critical = np.zeros(len(events), bool) if plan is None else plan.on_path
        order = np.argsort(gpu.start[events], kind="stable")
        order = order[gpu.duration[events[order]] >= 0]
        if not 0 < len(order) <= _MOST_TIMELINE_EVENTS:
            return None
        events = events[order]
        start, duration = gpu.start[events] - gpu.start[events[0]], gpu.duration[events]

        def names(by: str) -> list[str]:
            grouping = analysis.grouping(by)
            return ["/".join(grouping.keys[key]) for key in grouping.key[events].tolist()]

        columns = start.tolist(), duration.tolist(), names(KERNEL), names(PATH), names(LANE), critical[order].tolist()
        drawn = [TimelineEvent(*values) for values in zip(*columns, strict=True)]
        return Timeline(part.name, int((start + duration).max()), drawn, analysis.why_no_schedule(part))

    def to_dict(self) -> Record:
        return {
            "kernelmark_report": DATA_VERSION,
            "trace": self.name,
            "by": self.by,
            "gpu": plain(self.gpu),
            "graphs": plain(self.graphs),
            "coverage": self.coverage,
            "findings": plain(self.findings),
            "rows": self._row_records(),
            "unlabelled": {"events": self._whole.unlabelled.events, "sum_ns": self._whole.unlabelled.sum_ns},
            "tables": plain(self.tables),
            "critical_paths": plain(self.critical_paths),
            "launches": plain(self.launches),
            "idle": plain(self.idle),
            "communication": plain(self.communication),
            "warnings": self.warnings,
        }

    def _table(self, part: Part) -> TimeTable:
        return self._analysis.table(part, self.by, self._view.for_data, self._wanted)

    def _row_records(self) -> list[Record]:
        replayed = [(table, row) for table in self.tables if table.unit == "replay" for row in table.rows]
        homes = Counter(row.path for _, row in replayed)
        only_home = {row.path: (table.name, row) for table, row in replayed if homes[row.path] == 1}
        rest = self._whole.unlabelled
        records = []
        for row in [*self.rows, *([rest] if rest.events and self.by != PATH else [])]:
            graph, per_replay = only_home.get(row.path, (None, None))
            records.append(
                {
                    "label": row.label if row.path else grids.no_value(self.by),
                    "events": row.events,
                    "sum_ns": row.sum_ns,
                    "self_ns": row.self_ns,
                    "backward_ns": row.backward_ns,
                    "flops_per_s": row.flops_per_s,
                    "bytes_per_s": row.bytes_per_s,
                    "graph": graph,
                    "median_ns": per_replay and per_replay.median_ns,
                    "spread_ns": per_replay and per_replay.spread_ns,
                }
            )
        return records

    def _sections(self) -> dict[str, Callable[[], list[Record]]]:
        return {
            "rows": self._row_records,
            "tables": lambda: [
                {"table": table.name, "unit": table.unit, "samples": table.samples, **plain(row)}
                for table in self.tables
                for row in table.rows
            ],
            "critical_paths": lambda: [
                {"graph": path.graph, **plain(scope)} for path in self.critical_paths for scope in path.scopes
            ],
            "launches": lambda: plain(self.launches.kinds),
            "queue": lambda: plain(self.launches.queue),
            "host_waits": lambda: plain(self.idle.host),
            "launch_bound": lambda: plain(self.idle.launch_bound),
            "collectives": lambda: plain(self.communication.collectives if self.communication else []),
        }

    def _inputs(self) -> Sequence[str]:
        return self.name, self._analysis.labelled.attribution.labels.source

    def _page(self) -> str:
        from kernelmark.render.html import report_page

        return report_page(self)

    @cached_property
    def _shown(self) -> list[Part]:
        """The parts whose tables people see."""
        analysis, graphs = self._analysis, self._graphs
        if self._view.graph is not None:
            return graphs
        eager = 1 - self.graphs.sum_ns / (self.gpu.sum_ns or 1)
        # Several graphs with much eager work between them are pieces of one step.
        piecewise = len(graphs) > 1 and eager >= 0.01 and self.graphs.events < 0.9 * self.gpu.events
        if not graphs or len(graphs) > _MOST_GRAPH_TABLES or piecewise or (eager >= 0.1 and analysis.steps):
            return [analysis.overall, *(graphs if self._view.full else [])]
        worth_showing = eager >= 0.01 or (self._view.full and self.graphs.events < self.gpu.events)
        return [*graphs, analysis.eager] if worth_showing and len(analysis.eager.events) else graphs

    def _blocks(self) -> list[Block]:
        gpu, view = self.gpu, self._view
        launches = f", {counted(self.graphs.launches, 'replay')}" if self.graphs.launches else ""
        name = os.path.basename(self.name) if os.path.exists(self.name) else self.name
        blocks: list[Block] = [Heading(f"{name}: {counted(gpu.events, 'GPU event')}{launches}")]
        if self._analysis.labelled.shows_only_a_capture:
            blocks.append(
                Sentence("This trace shows a capture and no replay. It can label a trace of replays: give it after -a.")
            )
        if not gpu.events:
            return blocks
        busy = f"The GPU was busy {time(gpu.busy_ns)} of {time(gpu.span_ns)} ({percent(gpu.busy_ns, gpu.span_ns)})."
        blocks.append(Sentence(f"{busy} {self.coverage}" if self.graphs.launches else busy))
        if self.graphs.launches and not (
            self.graphs.labelled_events or self._analysis.labelled.attribution.labels.graphs
        ):
            blocks.append(Sentence("To name the replays' kernels, give the capture's label file (-a LABELS)."))
        # Someone who asks for a certain table has seen the rest, or does not want it.
        overview = view.full or (view.by == PATH and view.filter is None)
        if overview and self.findings:
            blocks += [Heading("Findings"), Numbered([finding.text for finding in self.findings])]
        blocks += self._table_blocks()
        return [*blocks, *self._analysis_blocks()] if overview else blocks

    def _table_blocks(self) -> Iterator[Block]:
        analysis, shape = self._analysis, self._view.for_people
        for part in self._shown:
            table = analysis.table(part, self.by, shape, self._wanted)
            if table.rows or self.by != PATH or self._wanted is not None:
                yield from grids.table_blocks(table)
            if self.by == PATH and self._wanted is None and _too_coarse(table):
                few = replace(shape, top=shape.top or (None if self._view.full else 2 * _SHORT_LIST))
                ops = analysis.table(part, OP, few)
                named = 2 * ops.unlabelled.sum_ns < ops.summed.sum_ns
                yield from grids.table_blocks(ops if named else analysis.table(part, KERNEL, few))
        if self._graphs and not any(part.unit == "replay" for part in self._shown):
            listed = [analysis.table(part, PATH, TableSize(depth=1)) for part in self._graphs[:_SHORT_LIST]]
            yield from grids.graph_list_blocks(listed, len(self._graphs) - len(listed))

    def _analysis_blocks(self) -> Iterator[Block]:
        analysis, full = self._analysis, self._view.full
        top = None if full else _SHORT_LIST
        for part in [part for part in self._shown if part.unit == "replay"]:
            plan = analysis.schedule(part)
            if plan is None:
                if full:
                    yield Heading(f"Critical path of {part.name}")
                    yield Sentence(f"There is none: {analysis.why_no_schedule(part)}.")
            # In a chain, the path is the table over again.
            elif full or not plan.on_path.all():
                folded = any(row.folded for row in analysis.table(part, PATH, self._view.for_people).rows)
                if path := analysis.critical_path(part, TableSize(self._view.depth, fold=folded)):
                    yield from grids.critical_blocks(path, self._view.top or (top and top + 3))
        if talk := analysis.communication(folded=not full if self._view.fold is None else self._view.fold):
            yield from grids.communication_blocks(talk, top)
        outside_replays = self.idle.idle_ns - self.idle.inside_replays_ns
        if self.idle.idle_ns and (full or outside_replays > 0.1 * self.idle.span_ns):
            yield from grids.idle_blocks(self.idle, 20 if full else 3, 0 if full else WORTH_A_WORD)
        if full and self.launches.launches:
            yield from grids.launch_blocks(self.launches)


def _too_coarse(table: TimeTable) -> bool:
    """Scopes do not say where the time went if they cover little of it, or if one with many kernels holds it all."""
    whole, many = table.summed.sum_ns, 2 * _SHORT_LIST * table.samples
    lump = any(not row.rest and row.self_ns > 0.8 * whole and row.events > many for row in table.rows)
    return lump or 2 * table.unlabelled.sum_ns >= whole
