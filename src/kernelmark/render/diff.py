"""The comparison of two runs."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from kernelmark.analyse.analysis import EAGER_WORK, Analysis
from kernelmark.analyse.causes import causes
from kernelmark.analyse.compare import Change, Comparison, compare
from kernelmark.analyse.grouping import KERNEL, PATH
from kernelmark.analyse.pairing import pair
from kernelmark.analyse.tree import Path, fold
from kernelmark.model.errors import KernelmarkError
from kernelmark.model.kernel_names import short_kernel
from kernelmark.model.text import counted
from kernelmark.model.units import percent, time
from kernelmark.render.blocks import Block, Heading, Numbered, more
from kernelmark.render.document import DATA_VERSION, Document, Record, first_few, plain
from kernelmark.render.tables.changes import GROWTH, change_blocks, kernel_grid
from kernelmark.render.tables.outline import no_value

TOTAL = "(all kernels)"

_SHORT_LIST = 8
_MOST_TABLES = 4
_MOST_REGRESSIONS = 40


@dataclass
class Regression:
    label: str
    """In full; "(all kernels)" for the sum of everything."""
    graph: str
    before_ns: int
    after_ns: int
    noise_ns: int
    text: str


class Diff(Document):
    """What changed from one run to another. Print it, save it, or read `comparisons` and `regressions`."""

    def __init__(
        self, before: Analysis, after: Analysis, by: str = PATH, *, fail_above: float | None = None, full: bool = False
    ) -> None:
        if fail_above is not None and not 0 <= fail_above < float("inf"):
            raise KernelmarkError(f"The limit is {fail_above} percent. Give a number from 0 up.")
        for side in before, after:
            if not side.gpu.timed.any():
                causes = "".join(f" {warning}" for warning in side.labelled.warnings)
                name = side.labelled.trace.name
                raise KernelmarkError(f"{name} has no timed GPU event to compare. Profile that run again.{causes}")
        self._sides, self._full = (before, after), full
        self._pairing = pair(before, after)
        self.before, self.after = before.labelled.trace.name, after.labelled.trace.name
        self.by, self.fail_above = by, fail_above
        self.only_before, self.only_after = self._pairing.only_before, self._pairing.only_after
        """Graphs with no counterpart."""

    def _compare(self, by: str) -> list[Comparison]:
        return [compare(self._sides[0], one, self._sides[1], other, by) for one, other in self._pairing.pairs]

    @cached_property
    def comparisons(self) -> list[Comparison]:
        """One for each pair of graphs, and one for the work outside them."""
        return self._compare(self.by)

    @cached_property
    def regressions(self) -> list[Regression]:
        """The labels that grew by more than `fail_above` percent and more than their noise, causes first."""
        if self.fail_above is None:
            return []
        found = []
        for each in self.comparisons if self.by == PATH else [*self.comparisons, *self._compare(PATH)]:
            grown = [row for row in each.rows if row.exceeds(self.fail_above)]
            explaining = {row.path: row for row in causes(each.rows)}
            grown.sort(key=lambda row: (row.path not in explaining, -row.change_ns))
            added: dict[Path, list[str]] = defaultdict(list)
            for row in explaining.values():
                if row.verdict == "added":
                    added[row.path[:-1]].append(row.label)
            if each.summed.exceeds(self.fail_above):
                grown.append(each.summed)
            for row in grown:
                text = f"{row.label or TOTAL} {_told(row)} per {each.after.unit}"
                if len(self.comparisons) > 1 and each.after.unit == "replay":
                    text += f" of {each.after.name}"
                if added[row.path]:
                    text += f"; new in it: {', '.join(added[row.path][:3])}"
                times = row.before_ns, row.after_ns, row.noise_ns
                found.append(Regression(row.label or TOTAL, each.after.name, *times, text))
        return list({each.text: each for each in found}.values())

    @cached_property
    def warnings(self) -> list[str]:
        found = [*dict.fromkeys(each for side in self._sides for each in side.labelled.warnings), *self._pairing.notes]
        for trace, names in (self.before, self.only_before), (self.after, self.only_after):
            if names:
                listed = first_few(names)
                found.append(f"{trace} has {counted(len(names), 'graph')} with no counterpart to compare: {listed}.")
        if any(each.before.samples == each.after.samples == 1 for each in self.comparisons):
            found.append("With one replay a side, noise cannot be measured and is taken as over 10%. Profile more.")
        if shares := self._lopsided:
            found.append(
                f"{percent(shares[0], 1)} of the time is {no_value(self.by)} in {self.before} and "
                f"{percent(shares[1], 1)} in {self.after}. Give each its labels, or compare with --by kernel."
            )
        return found

    @cached_property
    def _lopsided(self) -> list[float] | None:
        """The unlabelled share of each side, if one side is labelled much less than the other."""
        shares = [
            sum(getattr(each.unlabelled, side) for each in self.comparisons)
            / (sum(getattr(each.summed, side) for each in self.comparisons) or 1)
            for side in ("before_ns", "after_ns")
        ]
        return shares if abs(shares[0] - shares[1]) > 0.2 else None

    @cached_property
    def findings(self) -> list[str]:
        """The outcome in a few sentences: the total, then the scopes that explain it."""
        found = [] if any(map(_changed, self.comparisons)) else ["Nothing changed beyond its noise."]
        for position, each in enumerate(self._worth_showing()[:_MOST_TABLES]):
            what = each.after.name if len(self.comparisons) > 1 else "Summed GPU time"
            found.append(f"{what} {_told(each.summed)} per {each.after.unit}.")
            telling = each.elapsed.verdict != each.summed.verdict or each.before.unit != each.after.unit
            if telling and each.after.name != EAGER_WORK:
                found[-1] += f" Elapsed time {_told(each.elapsed)}."
            if not position:
                found += self._explanations(each)
        return found

    def _explanations(self, comparison: Comparison) -> Iterator[str]:
        rows = comparison.rows
        families = defaultdict(list)
        family_of = dict(zip((row.path for row in rows), fold([row.path for row in rows])[0], strict=True))
        for row in causes(rows):
            # A scope that one side lacks may be there all the same, among its unlabelled work.
            if not (self._lopsided and row.verdict in ("added", "removed")):
                families[family_of[row.path], row.verdict].append(row)
        ranked = sorted(families.items(), key=lambda item: -abs(sum(row.change_ns for row in item[1])))
        for (family, verdict), members in ranked[:3]:
            if len(members) > 2:
                change = abs(sum(row.change_ns for row in members))
                yield f"{len(members):,} of {'/'.join(family)} are {verdict}, by {time(change)} together."
            else:
                for row in members:
                    yield f"{short_kernel(row.label) if self.by == KERNEL else row.label} {_told(row)}."

    def to_dict(self) -> Record:
        return {
            "kernelmark_diff": DATA_VERSION,
            "before": self.before,
            "after": self.after,
            "by": self.by,
            "fail_above": self.fail_above,
            "findings": self.findings,
            "regressions": plain(self.regressions),
            "comparisons": plain(self.comparisons),
            "only_before": self.only_before,
            "only_after": self.only_after,
            "warnings": self.warnings,
        }

    def _sections(self) -> dict[str, Callable[[], list[Record]]]:
        def flat(items: Callable[[Comparison], Sequence[object]]) -> list[Record]:
            return [{**plain(item), "graph": each.after.name} for each in self.comparisons for item in items(each)]

        return {"rows": lambda: flat(lambda each: each.rows), "kernels": lambda: flat(lambda each: each.kernels)}

    def _inputs(self) -> Sequence[str]:
        return [self.before, self.after, *(side.labelled.attribution.labels.source for side in self._sides)]

    def _page(self) -> str:
        from kernelmark.render.html.diff import diff_page

        grown = [each.text for each in self.regressions]
        title = " → ".join(self._names)
        return diff_page(title, self.comparisons, self.by, self.findings, self.warnings, self.fail_above, grown)

    @property
    def _names(self) -> list[str]:
        names = [os.path.basename(name) for name in (self.before, self.after)]
        return names if names[0] != names[1] else [self.before, self.after]

    def _worth_showing(self) -> list[Comparison]:
        """The comparisons in which anything changed, the largest change first; if there is none, the first."""
        if self._full:
            return self.comparisons
        changed = filter(_changed, self.comparisons)
        return (
            sorted(changed, key=lambda each: -abs(each.summed.change_ns) * each.after.samples) or self.comparisons[:1]
        )

    def _blocks(self) -> list[Block]:
        before, after = self._names
        blocks: list[Block] = [Heading(f"From {before} to {after}"), Numbered(self.findings)]
        shown = self._worth_showing()[: None if self._full else _MOST_TABLES]
        for each in shown:
            blocks += change_blocks(each, self.by, self._full)
            if kernels := each.kernels[: None if self._full else _SHORT_LIST]:
                heading = Heading(f"Kernels added or removed, per {each.after.unit}")
                blocks += [heading, kernel_grid(kernels), *more(len(each.kernels) - len(kernels))]
        if hidden := len(self.comparisons) - len(shown):
            changed = len(self._worth_showing()) - len(shown)
            blocks.append(Heading(f"{counted(hidden, 'more comparison')}, {changed or 'none'} with a change"))
        if self.fail_above is not None:
            limit = f"by more than {self.fail_above:g}%, beyond its noise"
            blocks.append(Heading(f"FAILED: grown {limit}" if self.regressions else f"Passed: no label grew {limit}"))
            if listed := self.regressions[: None if self._full else _MOST_REGRESSIONS]:
                blocks += [Numbered([each.text for each in listed]), *more(len(self.regressions) - len(listed))]
        return blocks


def _changed(comparison: Comparison) -> bool:
    rows = comparison.summed, comparison.elapsed, *comparison.rows
    return bool(comparison.kernels) or any(row.verdict != "same" for row in rows)


def _told(change: Change) -> str:
    if change.verdict == "added":
        return f"is new, and takes {time(change.after_ns)}"
    if change.verdict == "removed":
        return f"is gone, and took {time(change.before_ns)}"
    span = f"{time(change.before_ns)} to {time(change.after_ns)}"
    if change.verdict == "same":
        return f"is the same within its noise of {time(change.noise_ns)} ({span})"
    growth = f" ({GROWTH.spell(change.change_percent)})" if change.before_ns and change.after_ns else ""
    return f"{'grew' if change.verdict == 'slower' else 'shrank'} from {span}{growth}"
