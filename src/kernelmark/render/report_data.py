"""The numbers and findings of a report on one trace, before any layout."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from kernelmark.advise.findings import findings
from kernelmark.advise.rule import Finding
from kernelmark.analyse.analysis import Analysis, GraphCounts, Totals
from kernelmark.analyse.communication import Communication
from kernelmark.analyse.coverage import coverage
from kernelmark.analyse.critical import CriticalPath
from kernelmark.analyse.grouping import KERNEL, LANE, PATH, field_names
from kernelmark.analyse.idle import Idle
from kernelmark.analyse.launches import Launches
from kernelmark.analyse.parts import Part
from kernelmark.analyse.table import TableSize, TimeRow, TimeTable
from kernelmark.render.columns import data_keys
from kernelmark.render.document import DATA_VERSION, Record, plain
from kernelmark.render.tables.outline import no_value
from kernelmark.render.tables.scopes import scope_columns
from kernelmark.render.view import View

_MOST_GRAPH_TABLES = 4
_MOST_TIMELINE_EVENTS = 100_000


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
class TypicalRun:
    """The replay or step whose elapsed time is the median."""

    name: str
    elapsed_ns: int
    events: list[TimelineEvent]
    """By start. Events of one lane may overlap."""
    no_critical_path: str | None
    """Why no event is marked critical."""


class ReportData:
    """Each attribute is computed on first use."""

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
        analysis, wanted = self._analysis, self._wanted
        grouped, matched = bool(analysis.grouping(self.by).key.any()), wanted is None or bool(wanted.any())
        asked = self._view.warnings(field_names(analysis.labelled), grouped=grouped, matched=matched)
        return [*analysis.warnings, *asked]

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

    def timeline(self, table: TimeTable) -> TypicalRun | None:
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
        return TypicalRun(part.name, int((start + duration).max()), drawn, analysis.why_no_schedule(part))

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
        keys = "events", *data_keys(scope_columns(self._whole, []))
        records = []
        for row in [*self.rows, rest] if rest.events and self.by != PATH else self.rows:
            graph, per_replay = only_home.get(row.path, (None, None))
            record = {"label": row.label if row.path else no_value(self.by), **{key: getattr(row, key) for key in keys}}
            spread = {key: per_replay and getattr(per_replay, key) for key in ("median_ns", "spread_ns")}
            records.append({**record, "graph": graph, **spread})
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
