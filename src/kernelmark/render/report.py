"""The report on one trace."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from kernelmark.advise.rule import WORTH_A_WORD
from kernelmark.analyse.grouping import KERNEL, PATH
from kernelmark.analyse.table import TableSize, TimeTable
from kernelmark.model.fields import OP
from kernelmark.model.text import counted
from kernelmark.model.units import percent, time
from kernelmark.render.blocks import Block, Heading, Numbered, Sentence
from kernelmark.render.document import Document, file_name
from kernelmark.render.report_data import ReportData
from kernelmark.render.tables.communication import communication_blocks
from kernelmark.render.tables.idle import idle_blocks, launch_blocks, queue_sentence
from kernelmark.render.tables.scopes import critical_blocks, graph_list_blocks, scope_blocks

_SHORT_LIST = 5


class Report(ReportData, Document):
    """Where the time went. Print it, save it, or read its attributes."""

    def _inputs(self) -> Sequence[str]:
        return self.name, self._analysis.labelled.attribution.labels.source

    def _page(self) -> str:
        from kernelmark.render.html.report import report_page

        return report_page(self)

    def _blocks(self) -> list[Block]:
        gpu, view = self.gpu, self._view
        launches = f", {counted(self.graphs.launches, 'replay')}" if self.graphs.launches else ""
        blocks: list[Block] = [Heading(f"{file_name(self.name)}: {counted(gpu.events, 'GPU event')}{launches}")]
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
                yield from scope_blocks(table)
            if self.by == PATH and self._wanted is None and _too_coarse(table):
                few = replace(shape, top=shape.top or (None if self._view.full else 2 * _SHORT_LIST))
                ops = analysis.table(part, OP, few)
                named = 2 * ops.unlabelled.sum_ns < ops.summed.sum_ns
                yield from scope_blocks(ops if named else analysis.table(part, KERNEL, few))
        if self._graphs and not any(part.unit == "replay" for part in self._shown):
            listed = [analysis.table(part, PATH, TableSize(depth=1)) for part in self._graphs[:_SHORT_LIST]]
            yield from graph_list_blocks(listed, len(self._graphs) - len(listed))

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
                    yield from critical_blocks(path, self._view.top or (top and top + 3))
        if collectives := analysis.communication(folded=not full if self._view.fold is None else self._view.fold):
            yield from communication_blocks(collectives, top)
        outside_replays = self.idle.idle_ns - self.idle.inside_replays_ns
        if self.idle.idle_ns and (full or outside_replays > 0.1 * self.idle.span_ns):
            yield from idle_blocks(self.idle, 20 if full else 3, 0 if full else WORTH_A_WORD)
        if full and self.launches.launches:
            yield from (*launch_blocks(self.launches), queue_sentence(self.launches))


def _too_coarse(table: TimeTable) -> bool:
    """Scopes do not say where the time went if they cover little of it, or if one with many kernels holds it all."""
    whole, many = table.summed.sum_ns, 2 * _SHORT_LIST * table.samples
    lump = any(not row.rest and row.self_ns > 0.8 * whole and row.events > many for row in table.rows)
    return lump or 2 * table.unlabelled.sum_ns >= whole
