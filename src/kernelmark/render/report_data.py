"""The numbers and findings of a report on one trace, before any layout."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from kernelmark.advise.finding import Finding
from kernelmark.advise.findings import findings
from kernelmark.analyse.analysis import Analysis, GraphCounts, Totals
from kernelmark.analyse.communication import Communication
from kernelmark.analyse.coverage import coverage, root_coverage
from kernelmark.analyse.critical import CriticalPath
from kernelmark.analyse.devices import Device
from kernelmark.analyse.grouping import KERNEL, LANE, PATH, field_names
from kernelmark.analyse.idle import Idle
from kernelmark.analyse.iterations import Iterations, iterations
from kernelmark.analyse.launches import Launches
from kernelmark.analyse.parts import Part
from kernelmark.analyse.side_by_side import side_by_side
from kernelmark.analyse.steps import StepSummary, StepTotals, step_totals
from kernelmark.analyse.table import TableSize, TimeRow, TimeTable
from kernelmark.analyse.tree import Path
from kernelmark.model.arrays import Ints, concatenated
from kernelmark.model.failure import Check
from kernelmark.model.memory import Memory
from kernelmark.model.run import Run
from kernelmark.model.text import natural_order
from kernelmark.render.blocks import Block, Sentence
from kernelmark.render.schema import VERSION, Record
from kernelmark.render.schema import report as schema
from kernelmark.render.schema.failure import check_records
from kernelmark.render.schema.memory import holder_records, memory_record
from kernelmark.render.schema.serving import serving_record
from kernelmark.render.tables.graphs import side_by_side_blocks
from kernelmark.render.tables.outline import no_value
from kernelmark.render.tables.run import run_blocks, step_sentence
from kernelmark.render.view import View

_MOST_GRAPH_TABLES = 4
"""With more graphs than this, people get one table for all of them."""
_MOST_TIMELINE_EVENTS = 100_000
"""More would make the page too slow to open and to zoom."""
_SOME_EAGER_WORK = 0.01
"""Eager work with less of the GPU time than this, such as the copy of a graph's inputs, needs no table."""
_MUCH_EAGER_WORK = 0.1
"""With this share of the time or of the events outside the graphs, no graph's table stands for the step."""


@dataclass(slots=True)
class TimelineEvent:
    """One box on the page's timeline."""

    start_ns: int
    """After the first event's start."""
    duration_ns: int
    name: str
    label: str
    lane: str
    critical: bool


@dataclass
class TypicalSample:
    """The replay or step whose elapsed time is the median."""

    name: str
    elapsed_ns: int
    events: list[TimelineEvent]
    """By start. Events of one lane may overlap."""
    no_critical_path: str | None
    """Why no event is marked critical."""


class ReportData:
    """What a report on one trace holds, in whatever format. Each part is computed on first use.

    Users get this as the base of `Report`. So the members that only the other modules of `render` need begin with an
    underscore, which keeps them out of a notebook's completions."""

    def __init__(self, analysis: Analysis, view: View) -> None:
        self._analysis, self._view = analysis, view
        self._graphs = analysis.graphs if view.graph is None else analysis.graphs_named(view.graph)
        self._wanted = view.wanted(analysis)
        self.name = analysis.labelled.trace.name
        self.by = view.by

    @property
    def gpu(self) -> Totals:
        return self._analysis.totals

    @property
    def devices(self) -> list[Device]:
        return self._analysis.devices

    @property
    def monitored_launches(self) -> int | None:
        """For a monitor's samples, how many launches there were in all."""
        return self._analysis.labelled.trace.sampled_from

    @property
    def steps(self) -> StepSummary | None:
        """None where the trace has no whole step."""
        return self._analysis.reported_steps

    @property
    def run(self) -> Run | None:
        """The whole run by the program's own clock, where `kernelmark run` timed it."""
        return self._analysis.labelled.trace.run

    @property
    def check(self) -> Check | None:
        """What `kernelmark run --check` found."""
        return self._analysis.labelled.trace.facts.check

    @property
    def memory(self) -> Memory | None:
        """The peak of GPU memory and its holders, where the allocations were recorded."""
        return self._analysis.memory

    @property
    def graphs(self) -> GraphCounts:
        return self._analysis.graph_counts

    @cached_property
    def coverage(self) -> str:
        """Sentences on how much of the graphs' time is labelled, and how much of all time is below the root."""
        return f"{coverage(self._analysis.labelled).sentence} {self._below_root}".rstrip()

    @cached_property
    def _below_root(self) -> str:
        return root_coverage(self._analysis.labelled).sentence

    @property
    def _coverage_note(self) -> str:
        """The coverage as people read it, with nothing on graphs in a trace that has none."""
        return self.coverage if self.graphs.launches else self._below_root

    @cached_property
    def warnings(self) -> list[str]:
        """What is wrong with the trace, and any grouping or filter that found nothing in it."""
        analysis, wanted = self._analysis, self._wanted
        grouped, matched = bool(analysis.grouping(self.by).key.any()), wanted is None or bool(wanted.any())
        asked = self._view.warnings(field_names(analysis.labelled), grouped=grouped, matched=matched)
        return [*analysis.warnings, *asked]

    @cached_property
    def findings(self) -> list[Finding]:
        """The advice, with the largest saving first."""
        # The waits of such a trace are the capture's, and what was captured did not run.
        if self._analysis.labelled.shows_only_a_capture:
            return []
        return findings(self._analysis, self._shown, one_graph=self._view.graph is not None)

    @cached_property
    def _selected(self) -> Part:
        """The whole trace, or all replays of the graphs that were asked for."""
        labelled, name = self._analysis.labelled, self._view.graph
        if name is None:
            return self._analysis.whole
        own = concatenated(np.isin(labelled.replays.group, labelled.groups_named(name)), False)
        return self._analysis.whole.only(own[labelled.replay], name)

    @cached_property
    def _whole(self) -> TimeTable:
        return self._table(self._selected)

    @property
    def rows(self) -> list[TimeRow]:
        """The rows of the whole trace, with its partial replays and its eager work."""
        return [row for row in self._whole.rows if not row.rest]

    @cached_property
    def tables(self) -> list[TimeTable]:
        """A table per replay for each graph, and unless one graph is all there is, a table of all GPU work.

        That one is per step if the trace has steps. It comes first if the graphs are only pieces of the work."""
        parts = list(self._graphs)
        if self._view.graph is None and (len(parts) != 1 or self.graphs.events < self.gpu.events):
            parts.insert(0 if self._graphs_are_pieces else len(parts), self._analysis.overall)
        return [self._table(part) for part in parts]

    @cached_property
    def critical_paths(self) -> list[CriticalPath]:
        """The critical path of each graph that has one."""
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

    def _typical_events(self, table: TimeTable) -> tuple[Part, Ints]:
        """Return a table's part, and the positions of the timed events in that part's `typical`, by their start."""
        analysis, gpu = self._analysis, self._analysis.gpu
        part = analysis.graph(table.name) if table.unit == "replay" else analysis.overall
        order = np.argsort(gpu.start[part.typical], kind="stable")
        return part, order[gpu.duration[part.typical[order]] >= 0]

    def timeline(self, table: TimeTable) -> TypicalSample | None:
        """Return the typical replay or step of one of `tables`, or None if it has no events or too many to draw."""
        analysis, gpu = self._analysis, self._analysis.gpu
        part, order = self._typical_events(table)
        if not 0 < len(order) <= _MOST_TIMELINE_EVENTS:
            return None
        events, plan = part.typical[order], analysis.schedule(part)
        critical = np.zeros(len(part.typical), bool) if plan is None else plan.on_path
        start, duration = gpu.start[events] - gpu.start[events[0]], gpu.duration[events]
        names = (analysis.grouping(by).labels(events) for by in (KERNEL, PATH, LANE))
        columns = start.tolist(), duration.tolist(), *names, critical[order].tolist()
        drawn = [TimelineEvent(*values) for values in zip(*columns, strict=True)]
        return TypicalSample(part.name, int((start + duration).max()), drawn, analysis.why_no_schedule(part))

    def to_dict(self) -> Record:
        server = self._analysis.server_steps
        return {
            "kernelmark_report": VERSION,
            "trace": self.name,
            "by": self.by,
            "gpu": schema.gpu_record(self.gpu),
            "devices": [schema.device_record(device) for device in self.devices],
            "graphs": schema.graphs_record(self.graphs),
            "steps": schema.steps_record(self.steps) if self.steps else None,
            "run": schema.run_record(self.run) if self.run else None,
            **check_records(self.check),
            "memory": memory_record(self.memory) if self.memory else None,
            "serving": serving_record(server, self._analysis.server_attention) if server else None,
            "coverage": self.coverage,
            "findings": [schema.finding_record(finding) for finding in self.findings],
            "rows": self._row_records(),
            "unlabelled": {"events": self._whole.unlabelled.events, "sum_ns": self._whole.unlabelled.sum_ns},
            "tables": [schema.table_record(table) for table in self.tables],
            "critical_paths": [schema.critical_path_record(path) for path in self.critical_paths],
            "conditionals": [schema.conditional_record(node) for node in self._conditionals],
            "launches": schema.launches_record(self.launches),
            "idle": schema.idle_record(self.idle) if self.monitored_launches is None else None,
            "monitored_launches": self.monitored_launches,
            "communication": schema.communication_record(self.communication) if self.communication else None,
            "warnings": self.warnings,
        }

    def _table(self, part: Part) -> TimeTable:
        return self._analysis.table(part, self.by, self._view.for_data, self._wanted)

    def _row_records(self) -> list[Record]:
        """Describe each row of the whole trace. One that only one graph has also gets its time per replay."""
        replayed = [(table, row) for table in self.tables if table.unit == "replay" for row in table.rows]
        graphs_with = Counter(row.path for _, row in replayed)
        in_one_graph = {row.path: (table.name, row) for table, row in replayed if graphs_with[row.path] == 1}
        rest = self._whole.unlabelled
        per_step = self._per_step()
        records = []
        for row in [*self.rows, rest] if rest.events and self.by != PATH else self.rows:
            graph, per_replay = in_one_graph.get(row.path, (None, None))
            label = row.label if row.path else no_value(self.by)
            step_ns, by_kind_ns = per_step(row.path)
            records.append(
                schema.row_record(
                    row, label, graph=graph, per_replay=per_replay, step_ns=step_ns, by_kind_ns=by_kind_ns
                )
            )
        return records

    def _per_step(self) -> Callable[[Path], tuple[int | None, list[int] | None]]:
        """Make the function that gives a row's mean time in a step, and in a step of each kind."""
        steps, analysis = self._opening_steps, self._analysis
        if steps is None:
            return lambda path: (None, None)
        parts = {part.name: part for part in analysis.step_kinds}
        kinds = [parts[kind.name] for kind in steps.kinds]
        columns, size = {kind.name: [kind] for kind in kinds}, replace(self._view.for_data, top=None)
        means = {row.path: row.mean_ns for row in side_by_side(analysis.grouping(self.by), columns, size, self._wanted)}

        def times(path: Path) -> tuple[int, list[int]]:
            own = means.get(path, [0.0] * len(kinds))
            return round(sum(ns * kind.share for ns, kind in zip(own, steps.kinds, strict=True))), list(map(round, own))

        return times

    def _flat_row_records(self) -> list[Record]:
        """Describe the rows for the CSV, in which each kind of step has a column of its own."""
        kinds = [f"{kind.name} ns".replace(" ", "_") for kind in self.steps.kinds] if self.steps else []
        records = self._row_records()
        for record in records:
            if len(by_kind := record.pop("by_kind_ns") or []) > 1:
                # A kind may be called "sum" or "step", and must not take the place of those columns.
                record.update((f"kind_{name}", ns) for name, ns in zip(kinds, by_kind, strict=True))
        return records

    def _sections(self) -> dict[str, Callable[[], list[Record]]]:
        return {
            "rows": self._flat_row_records,
            "steps": lambda: list(map(schema.step_kind_record, self.steps.kinds if self.steps else [])),
            "causes": lambda: list(map(schema.cause_record, self.steps.causes if self.steps else self.idle.causes)),
            "tables": lambda: [
                {"table": table.name, "unit": table.unit, "samples": table.samples, **schema.table_row_record(row)}
                for table in self.tables
                for row in table.rows
            ],
            "critical_paths": lambda: [
                {"graph": path.graph, **schema.critical_scope_record(scope)}
                for path in self.critical_paths
                for scope in path.scopes
            ],
            "memory": lambda: holder_records(self.memory) if self.memory else [],
            "launches": lambda: list(map(schema.launch_kind_record, self.launches.kinds)),
            "launch_bound": lambda: list(map(schema.launch_bound_record, self.idle.launch_bound)),
            "collectives": lambda: list(
                map(schema.collective_record, self.communication.collectives if self.communication else [])
            ),
        }

    @property
    def _opening_steps(self) -> StepSummary | None:
        """The steps with which the report opens. A report on one graph has none."""
        return self.steps if self._view.graph is None else None

    def _run_blocks(self) -> list[Block]:
        """Make the section on the whole run, without the sentences that the step's paragraph has. Its table is last."""
        # A server's run is just the timed steps, which the report has shown.
        if self.run is None or self._view.graph is not None or self._analysis.server_steps:
            return []
        heading, *parts = run_blocks(self.run)
        has_same_steps = self.steps is not None and self.steps.source == self.run.source
        sentences = [] if has_same_steps else [step_sentence(self.run), *([] if self.steps else self.run.notes)]
        return [heading, *(Sentence(text) for text in sentences if text), *parts]

    @cached_property
    def _step_totals(self) -> StepTotals | None:
        """The lines that lead from the table's sum to the step. In true time there are none, since the watched idle
        time would give the step a second length."""
        times, steps = self._analysis.step_times, self._analysis.steps
        return step_totals(times, steps) if times and steps and not self._analysis.has_true_time else None

    def _is_mixed(self, table: TimeTable) -> bool:
        """Whether a table's samples are steps of several kinds."""
        return table.unit == "step" and len(self._analysis.step_kinds) > 1

    @cached_property
    def _conditionals(self) -> list[Iterations]:
        return iterations(self._analysis.labelled, self._view.graph)

    @cached_property
    def _passes(self) -> dict[str, list[Part]]:
        """The graphs by name, with the pieces of one pass together. The most costly comes first."""
        passes = defaultdict(list)
        for graph in self._graphs:
            passes[self._analysis.group_of(graph).variant].append(graph)
        return dict(sorted(passes.items(), key=lambda item: -sum(int(part.timing.summed.sum()) for part in item[1])))

    @cached_property
    def _compared(self) -> dict[str, list[Part]]:
        """What to put side by side, the most costly first: the kinds of step, or else the sizes of a model."""
        analysis = self._analysis
        if len(analysis.server_steps_by_size) > 1 and self._view.graph is None:
            return {size.name: [size] for size in analysis.server_steps_by_size}
        if len(analysis.step_kinds) > 1 and self._view.graph is None:
            return {kind.name: [kind] for kind in analysis.step_kinds}
        models: dict[str, dict[str, list[Part]]] = defaultdict(dict)
        for name, pieces in self._passes.items():
            models[analysis.group_of(pieces[0]).model][name] = pieces
        return next((sizes for sizes in models.values() if len(sizes) > 1), {})

    def _side_by_side_blocks(self, size: TableSize, most: int | None) -> list[Block]:
        """Make the table with a column for each of the `most` costliest of `_compared`, if there are any."""
        names = sorted(list(self._compared)[:most], key=natural_order)
        grouping = self._analysis.grouping(self.by)
        if not (names and grouping.key.any()):
            return []
        columns = {name: self._compared[name] for name in names}
        rows = side_by_side(grouping, columns, size, self._wanted)
        return side_by_side_blocks(rows, names, self.by, columns[names[0]][0].unit, len(self._compared) - len(names))

    @property
    def _eager_share(self) -> float:
        """The share of the summed GPU time that lies outside the graphs."""
        return 1 - self.graphs.sum_ns / (self.gpu.sum_ns or 1)

    @property
    def _graphs_are_pieces(self) -> bool:
        """Whether the graphs' own tables would miss the whole: there are none, or many, or much runs between them."""
        if not 0 < len(self._graphs) <= _MOST_GRAPH_TABLES:
            return True
        if self._eager_share >= _MUCH_EAGER_WORK and self.steps is not None and self.steps.found_by == "ranges":
            return True
        has_many_eager_events = self.graphs.events < (1 - _MUCH_EAGER_WORK) * self.gpu.events
        return len(self._graphs) > 1 and self._eager_share >= _SOME_EAGER_WORK and has_many_eager_events

    @cached_property
    def _shown(self) -> list[Part]:
        """The parts whose tables people see, and which the findings are about."""
        analysis, graphs, full = self._analysis, self._graphs, self._view.full
        if self._view.graph is not None:
            return graphs if full or len(graphs) == 1 else [self._selected]
        if self._leads_with_all_work:
            return [analysis.overall, *(graphs if full else [])]
        shows_eager = self._eager_share >= _SOME_EAGER_WORK or (full and self.graphs.events < self.gpu.events)
        return [*graphs, analysis.eager] if shows_eager and len(analysis.eager.events) else graphs

    @property
    def _leads_with_all_work(self) -> bool:
        """Whether one table of all GPU work says more than a table for each graph."""
        # The table of a graph that is all of the step says more than the step's, which has no gaps.
        is_one_graph = len(self._graphs) <= 1 and self._eager_share < _SOME_EAGER_WORK
        return bool((self._analysis.steps and not is_one_graph) or self._graphs_are_pieces or self._compared)
