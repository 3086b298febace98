"""The printed report on one trace: which sections it has, in which order, and how long each may be."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from kernelmark.advise.finding import NOTABLE, WORTH_A_WORD
from kernelmark.analyse.devices import device_titles
from kernelmark.analyse.grouping import KERNEL, PATH
from kernelmark.analyse.parts import Part
from kernelmark.analyse.table import TableSize, TimeTable
from kernelmark.model.fields import OP
from kernelmark.model.text import counted
from kernelmark.model.units import percent, time
from kernelmark.render.blocks import Block, Heading, Numbered, Sentence
from kernelmark.render.document import Document, file_name
from kernelmark.render.failure import check_blocks
from kernelmark.render.report_data import ReportData
from kernelmark.render.tables.communication import communication_blocks
from kernelmark.render.tables.graphs import conditional_blocks, graph_list_blocks
from kernelmark.render.tables.idle import idle_blocks, launch_blocks, queue_sentence
from kernelmark.render.tables.memory import FEW_SCOPES, MANY_SCOPES, memory_blocks
from kernelmark.render.tables.scopes import critical_blocks, scope_blocks
from kernelmark.render.tables.serving import attention_blocks
from kernelmark.render.tables.steps import MOST_KINDS, step_blocks

# Without `full`, these keep the printed report to about two screens. The JSON and the page have everything.
_SHORT_LIST = 5
_CAUSES_OF_IDLE = 3
_CRITICAL_SCOPES = 8
_FINER_ROWS = 10
_COMPARED_ROWS = 12
_MOST_CRITICAL_PATHS = 4
"""With more graphs than this, as in a server, none gets its critical path printed."""
_MOST_MONITORED = 2
"""The monitored graphs that get a table, from the costliest on."""

_ALL_CAUSES_OF_IDLE = 20
"""Even with `full`. A long trace can have a cause for each line of the program."""
_LEAST_UNLABELLED = 0.05
"""Unlabelled work gets a table of its own from this share of the time on."""
_LUMP_SHARE = 0.8
"""A scope that has this share of the time outside any inner scope hides where that time goes."""


class Report(ReportData, Document):
    """Where the time went. Print it, save it, or get its numbers with `to_dict` or `to_frame`."""

    def _inputs(self) -> Sequence[str]:
        return self.name, self._analysis.labelled.attribution.labels.source

    def _page(self) -> str:
        from kernelmark.render.html.report import report_page

        return report_page(self)

    def _blocks(self) -> list[Block]:
        checks = check_blocks(self.check, full=self._view.full)
        if checks and not self.gpu.events:
            return checks
        if self.monitored_launches is not None:
            return [*checks, *self._monitor_blocks(self.monitored_launches)]
        return [*checks, *self._title_blocks(), *self._profile_blocks()]

    def _title_blocks(self) -> Iterator[Block]:
        launches = f", {counted(self.graphs.launches, 'replay')}" if self.graphs.launches else ""
        yield Heading(f"{file_name(self.name)}: {counted(self.gpu.events, 'GPU event')}{launches}")
        if self._analysis.labelled.shows_only_a_capture:
            yield Sentence(
                "This trace shows a capture and no replay. It can label a trace of replays: give it after -a."
            )

    def _profile_blocks(self) -> Iterator[Block]:
        """Yield the sections of a profile's report, in the order in which they are printed."""
        if not self.gpu.events:
            yield from self._run_blocks()
            return
        # A filter picks some of the work, and the step, the findings and the rest would still be about all of it.
        is_about_all = self._view.full or self._view.filter is None
        steps = self._opening_steps if is_about_all else None
        if steps:
            yield from step_blocks(self._analysis, steps, self._view.full)
        else:
            yield from self._label_notes(opening=self._busy_sentences())
        if is_about_all:
            if self.findings:
                yield from (Heading("Findings"), Numbered([finding.text for finding in self.findings]))
            yield from self._run_blocks()
        yield from self._table_blocks()
        if steps:
            yield from self._label_notes()
        if reason := self._analysis.why_no_limits:
            yield Sentence(reason)
        yield from self._graph_blocks()
        if is_about_all:
            yield from self._further_blocks()

    def _monitor_blocks(self, launches: int) -> Iterator[Block]:
        """Yield the report on a monitor's samples, which have the times of scopes and nothing else."""
        view, samples = self._view, counted(self.graphs.launches, "sample")
        yield Heading(f"{file_name(self.name)}: {samples} of {counted(launches, 'launch', 'launches')}")
        for part in self._graphs[: self._at_most(_MOST_MONITORED)]:
            yield from scope_blocks(self._analysis.table(part, self.by, view.for_people, self._wanted), None)
        if len(self._graphs) > _MOST_MONITORED:
            yield from graph_list_blocks(self._passes, self._at_most(MOST_KINDS), monitored=True)

    def _at_most(self, count: int) -> int | None:
        """Return a limit on a number of rows, or None if the user asked for everything."""
        return None if self._view.full else count

    def _cut_to(self, rows: int) -> TableSize:
        """Return the size for a table of about so many rows, unless the user asked for another."""
        size = self._view.for_people
        return replace(size, top=size.top or self._at_most(rows))

    def _busy_sentences(self) -> str:
        titles = device_titles(self.devices) if len(self.devices) > 1 else ["The GPU"]
        return " ".join(
            f"{title} was busy {time(gpu.busy_ns)} of {time(gpu.span_ns)} ({percent(gpu.busy_ns, gpu.span_ns)})."
            for title, gpu in zip(titles, self.devices, strict=True)
        )

    def _label_notes(self, opening: str = "") -> Iterator[Block]:
        """Say how much of the time is labelled, after the `opening` sentences, and how to label the rest."""
        if text := f"{opening} {self._coverage_note}".strip():
            yield Sentence(text)
        labels = self._analysis.labelled.attribution.labels
        # Where a profiler gave each replay one record, labels would have no kernels to name.
        if self.graphs.events > self.graphs.launches > 0 and not (self.graphs.labelled_events or labels.graphs):
            yield Sentence("To name the replays' kernels, give the capture's label file (-a LABELS).")

    def _table_blocks(self) -> Iterator[Block]:
        """Yield the main table of each part that is shown. Where scopes say too little, a finer one follows it."""
        analysis, size = self._analysis, self._view.for_people
        # A server's report is long already, and its table by kind of step has the same rows.
        if analysis.server_steps and self.by == PATH and self._view.graph is None:
            size = self._cut_to(_COMPARED_ROWS)
        is_plain = self.by == PATH and self._wanted is None
        for part in self._shown:
            table = analysis.table(part, self.by, size, self._wanted)
            tables = [table] if table.rows or not is_plain else []
            if is_plain and (finer := self._finer_table(part, table)):
                tables.append(finer)
            # Only the first table goes on from its sum to the step's time.
            step_totals = self._step_totals if part is analysis.steps else None
            for shown in tables:
                yield from scope_blocks(shown, step_totals, mixed=self._is_mixed(table))
                step_totals = None

    def _finer_table(self, part: Part, table: TimeTable) -> TimeTable | None:
        """Make a table by op or by kernel, for all of a part or for its unlabelled work, if scopes say too little."""
        analysis, size = self._analysis, self._cut_to(_FINER_ROWS)
        if not _is_too_coarse(table):
            if table.unlabelled.sum_ns < _LEAST_UNLABELLED * table.summed.sum_ns:
                return None
            part, size = part.only(analysis.grouping().key == 0, "unlabelled work"), self._cut_to(_SHORT_LIST)
        by_op = analysis.table(part, OP, size)
        return analysis.table(part, KERNEL, size) if _is_mostly_unlabelled(by_op) else by_op

    def _graph_blocks(self) -> Iterator[Block]:
        """Yield the tables that compare kinds of step or graphs, and those of attention and of conditional nodes."""
        yield from self._side_by_side_blocks(self._cut_to(_COMPARED_ROWS), self._at_most(MOST_KINDS))
        if self._analysis.batches and self._view.graph is None:
            yield from attention_blocks(self._analysis.server_attention)
        if self._graphs and not self._has_named_the_graphs:
            yield from graph_list_blocks(self._passes, MOST_KINDS)
        yield from conditional_blocks(self._conditionals, self._at_most(_SHORT_LIST))

    @property
    def _has_named_the_graphs(self) -> bool:
        """Whether a list of the graphs would repeat their own tables, or the kinds of step that are named for them."""
        if any(part.unit == "replay" for part in self._shown):
            return True
        if self._analysis.batches and self._view.graph is None:
            return not self._view.full
        return bool(self._opening_steps) and len(self._compared) > 1 and self._compared.keys() <= self._passes.keys()

    def _further_blocks(self) -> Iterator[Block]:
        """Yield the sections that follow the tables: memory, critical paths, collectives, idle time and launches."""
        full = self._view.full
        if self.memory is not None:
            yield from memory_blocks(self.memory, MANY_SCOPES if full else FEW_SCOPES)
        if full or len(self._graphs) <= _MOST_CRITICAL_PATHS:
            for graph in self._graphs:
                yield from self._critical_path_blocks(graph)
        if collectives := self._analysis.communication(folded=self._view.folds_lists):
            yield from communication_blocks(collectives, self._at_most(_SHORT_LIST))
        yield from self._idle_blocks()
        if full and self.launches.launches:
            yield from (*launch_blocks(self.launches), queue_sentence(self.launches))

    def _critical_path_blocks(self, graph: Part) -> list[Block]:
        analysis, view = self._analysis, self._view
        schedule = analysis.schedule(graph)
        if schedule is None:
            why = Sentence(f"There is none: {analysis.why_no_schedule(graph)}.")
            return [Heading(f"Critical path of {graph.name}"), why] if view.full else []
        # In a chain every kernel is on the path, so its table would be the main table over again.
        if schedule.on_path.all() and not view.full:
            return []
        is_folded = any(row.folded for row in analysis.table(graph, PATH, view.for_people).rows)
        path = analysis.critical_path(graph, TableSize(view.depth, fold=is_folded))
        return critical_blocks(path, view.top or self._at_most(_CRITICAL_SCOPES)) if path else []

    def _idle_blocks(self) -> list[Block]:
        """Make the table of the whole trace's idle time. A short report has it only in place of the step's."""
        if self._opening_steps and not self._view.full:
            return []
        idle, gpus = self.idle, len(self.devices)
        if self._view.full:
            return idle_blocks(idle, gpus, _ALL_CAUSES_OF_IDLE) if idle.idle_ns else []
        is_notable = idle.idle_ns - idle.inside_replays_ns > NOTABLE * idle.span_ns
        return idle_blocks(idle, gpus, _CAUSES_OF_IDLE, WORTH_A_WORD) if is_notable else []


def _is_too_coarse(table: TimeTable) -> bool:
    """Whether scopes fail to say where the time went: they cover little of it, or one with many kernels has it all."""
    lump_ns, many_events = _LUMP_SHARE * table.summed.sum_ns, _FINER_ROWS * table.samples
    has_lump = any(not row.rest and row.self_ns > lump_ns and row.events > many_events for row in table.rows)
    return has_lump or _is_mostly_unlabelled(table)


def _is_mostly_unlabelled(table: TimeTable) -> bool:
    return 2 * table.unlabelled.sum_ns >= table.summed.sum_ns
