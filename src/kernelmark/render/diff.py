"""The comparison of two versions of a program."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

from kernelmark.analyse.grouping import PATH, field_names
from kernelmark.diffing.compare import Comparison, compare
from kernelmark.diffing.gate import Gate, Regression, Verdict
from kernelmark.diffing.pairing import pair
from kernelmark.diffing.step_changes import StepComparison, compare_steps
from kernelmark.diffing.true_times import has_true_time
from kernelmark.diffing.work import Runs, side_name
from kernelmark.model.errors import KernelmarkError
from kernelmark.model.text import counted, listed
from kernelmark.model.units import percent
from kernelmark.render.blocks import Block, Heading, Numbered, Sentence, more
from kernelmark.render.diff_findings import changed_comparisons, diff_findings
from kernelmark.render.document import Document
from kernelmark.render.schema import VERSION, Record
from kernelmark.render.schema import diff as schema
from kernelmark.render.tables.changes import change_blocks, kernel_grid, step_blocks
from kernelmark.render.tables.outline import no_value
from kernelmark.render.view import View

# Without `full`, these cut the printed comparison short. The JSON has everything.
_SHORT_LIST = 8
_MOST_TABLES = 4
_MOST_REGRESSIONS = 40

_MOST_UNLABELLED_GAP = 0.2
"""If the sides' unlabelled shares of the time differ by more than this, a warning says that one may lack its labels."""


def _check_comparable(runs: Runs) -> None:
    """Refuse a run that has no times, and a monitor's samples beside a profile."""
    for run in runs:
        if not run.gpu.timed.any():
            causes = "".join(f" {warning}" for warning in run.labelled.warnings)
            name = run.labelled.trace.name
            raise KernelmarkError(f"{name} has no timed GPU event to compare. Profile that run again.{causes}")
    # The monitor's time for a scope includes the gaps between its kernels, so the same code would seem to have changed.
    names = {run.labelled.trace.sampled_from is not None: run.labelled.trace.name for run in runs}
    if len(names) > 1:
        raise KernelmarkError(
            f"{names[True]} holds a monitor's samples and {names[False]} a profile, which time a scope differently. "
            "Record both sides in the same way."
        )


class Diff(Document):
    """What changed from one version of a program to another. Print it, save it, or read its `verdict`."""

    def __init__(
        self,
        before: Runs,
        after: Runs,
        by: str = PATH,
        *,
        fail_above: float | None = None,
        full: bool = False,
        notes: Sequence[str] = (),
    ) -> None:
        if fail_above is not None and not 0 <= fail_above < float("inf"):
            raise KernelmarkError(f"The limit is {fail_above} percent. Give a number from 0 up.")
        self._sides, self._runs, self._full, self._notes = (before, after), [*before, *after], full, notes
        _check_comparable(self._runs)
        self._pairing = pair(before, after)
        self._files = [[run.labelled.trace.name for run in side] for side in self._sides]
        self.before, self.after = (names[0] for names in self._files)
        self.by, self.fail_above = by, fail_above
        self.only_before, self.only_after = self._pairing.only_before, self._pairing.only_after
        """Graphs with no counterpart."""

    @cached_property
    def comparisons(self) -> list[Comparison]:
        """The changes in GPU work: in each pair of graphs, and in each kind of step or else outside graphs."""
        return compare(self._pairing.pairs, self.by)

    @cached_property
    def steps(self) -> list[StepComparison]:
        """The changes in the step: first for all steps, then, if there are several kinds, for each that both have."""
        return compare_steps(*self._sides, self._pairing.steps) if self._pairing.steps else []

    @cached_property
    def _gate(self) -> Gate | None:
        """The judge of the comparison, or None without `fail_above`. It sees the scopes, whatever the grouping."""
        if self.fail_above is None:
            return None
        scopes = self.comparisons if self.by == PATH else [*self.comparisons, *compare(self._pairing.pairs, PATH)]
        return Gate(self.fail_above, self._sides, self._pairing, self.steps, scopes)

    @property
    def verdict(self) -> Verdict | None:
        """Whether the second side is "slower" or "not_slower", or "cannot_tell". None without `fail_above`."""
        return self._gate.verdict if self._gate else None

    @cached_property
    def regressions(self) -> list[Regression]:
        """Why the gate does not pass: what is slower, causes first, and what it cannot tell."""
        return self._gate.regressions if self._gate else []

    @cached_property
    def warnings(self) -> list[str]:
        """What makes the comparison less sure or less complete, with the warnings of each run."""
        grouped = any(run.grouping(self.by).key.any() for run in self._runs)
        fields = sorted({name for run in self._runs for name in field_names(run.labelled)})
        warnings = [
            *(warning for run in self._runs for warning in run.warnings),
            *self._notes,
            *self._pairing.notes,
            *View(self.by).warnings(fields, grouped=grouped, matched=True),
            *self._unpaired_warnings(),
            *self._evidence_warnings(),
        ]
        return list(dict.fromkeys(warnings))

    def _unpaired_warnings(self) -> Iterator[str]:
        """Name the graphs and the kinds of step that only one side has."""
        for side, runs in enumerate(self._sides):
            for unit, noun in ("replay", ("graph", "graphs")), ("step", ("kind of step", "kinds of step")):
                if names := [work.name for work in self._pairing.unpaired if (work.side, work.unit) == (side, unit)]:
                    count = counted(len(names), *noun)
                    yield f"{side_name(runs)} has {count} with no counterpart to compare: {listed(names)}."

    def _evidence_warnings(self) -> Iterator[str]:
        """Say where a side lacks what a sure comparison needs: true time, several samples, or labels."""
        only_watched = [run.labelled.trace.name for run in self._runs if not has_true_time(run)]
        if self.steps and 0 < len(only_watched) < len(self._runs):
            yield (
                f"There is no true step time in {listed(only_watched)}, so the steps under the profiler are compared. "
                "Record both sides with `kernelmark run` to compare true times."
            )
        if all(comparison.summed.noise_ns is None for comparison in self.comparisons):
            yield f"A side has only one {self.comparisons[0].after.unit}, so noise cannot be measured. Profile more."
        if shares := self._unequal_unlabelled_shares:
            yield (
                f"{percent(shares[0], 1)} of the time is {no_value(self.by)} in {self.before} and "
                f"{percent(shares[1], 1)} in {self.after}. Give each its labels, or compare with --by kernel."
            )

    @cached_property
    def _unequal_unlabelled_shares(self) -> list[float] | None:
        """The unlabelled share of each side, if one side is labelled much less than the other."""
        shares = [
            sum(getattr(comparison.unlabelled, side) for comparison in self.comparisons)
            / (sum(getattr(comparison.summed, side) for comparison in self.comparisons) or 1)
            for side in ("before_ns", "after_ns")
        ]
        return shares if abs(shares[0] - shares[1]) > _MOST_UNLABELLED_GAP else None

    @cached_property
    def findings(self) -> list[str]:
        """The outcome in a few sentences: the step, the GPU's work, and the scopes that explain it."""
        return diff_findings(self.steps, self.comparisons, self.by)

    def to_dict(self) -> Record:
        return {
            "kernelmark_diff": VERSION,
            "before": self.before,
            "after": self.after,
            "before_runs": self._files[0],
            "after_runs": self._files[1],
            "by": self.by,
            "fail_above": self.fail_above,
            "verdict": self.verdict,
            "findings": self.findings,
            "regressions": [schema.regression_record(regression) for regression in self.regressions],
            "steps": [schema.step_record(kind) for kind in self.steps],
            "comparisons": [schema.comparison_record(comparison) for comparison in self.comparisons],
            "only_before": self.only_before,
            "only_after": self.only_after,
            "warnings": self.warnings,
        }

    def _sections(self) -> dict[str, Callable[[], list[Record]]]:
        return {
            "rows": lambda: [
                schema.flat_row_record(row, comparison.after.name)
                for comparison in self.comparisons
                for row in comparison.rows
            ],
            "kernels": lambda: [
                {**schema.kernel_record(kernel), "graph": comparison.after.name}
                for comparison in self.comparisons
                for kernel in comparison.kernels
            ],
            "steps": lambda: [
                {**schema.change_record(part), "kind": kind.after.name} for kind in self.steps for part in kind.parts()
            ],
        }

    def _inputs(self) -> Sequence[str]:
        return [*self._files[0], *self._files[1], *(run.labelled.attribution.labels.source for run in self._runs)]

    def _page(self) -> str:
        from kernelmark.render.html.diff import diff_page

        return diff_page(
            " → ".join(self._names), self.by, self.steps, self.comparisons, self.findings, self.warnings, self._gate
        )

    @property
    def _names(self) -> list[str]:
        """Name each side by its first file, with no folder unless that is what tells them apart."""
        paths = [self.before, self.after]
        names = [os.path.basename(path) for path in paths]
        return [
            name if len(files) == 1 else f"{name} and {len(files) - 1} more"
            for name, files in zip(names if names[0] != names[1] else paths, self._files, strict=True)
        ]

    def _blocks(self) -> list[Block]:
        before, after = self._names
        blocks: list[Block] = [Heading(f"From {before} to {after}"), Numbered(self.findings)]
        blocks += step_blocks(self.steps, self._full)
        changed = changed_comparisons(self.comparisons)
        shown = self.comparisons if self._full else changed[: _MOST_TABLES - bool(self.steps)] or self.comparisons[:1]
        for comparison in shown:
            blocks += change_blocks(comparison, self.by, self._full)
            if kernels := comparison.kernels[: None if self._full else _SHORT_LIST]:
                heading = Heading(f"Kernels added or removed, per {comparison.after.unit}")
                blocks += [heading, kernel_grid(kernels), *more(len(comparison.kernels) - len(kernels))]
        if hidden := len(self.comparisons) - len(shown):
            hidden_changes = max(len(changed) - len(shown), 0)
            blocks.append(Heading(f"{counted(hidden, 'more comparison')}, {hidden_changes or 'none'} with a change"))
        if self._gate is not None:
            blocks += [Heading(": ".join(self._gate.headline)), *map(Sentence, self._gate.caveats)]
            blocks += self._regression_blocks()
        return blocks

    def _regression_blocks(self) -> list[Block]:
        """List the regressions. A long list loses its middle, since the causes come first and the step comes last."""
        texts = [regression.text for regression in self.regressions]
        hidden = 0 if self._full else max(len(texts) - _MOST_REGRESSIONS, 0)
        shown = texts[: -_SHORT_LIST - hidden] + texts[-_SHORT_LIST:]
        return [Numbered(shown), *more(hidden)] if shown else []
