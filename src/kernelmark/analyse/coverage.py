"""How much of the graphs' time has a label, and why the rest has none."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

import numpy as np

from kernelmark.analyse.columns import sums
from kernelmark.model.arrays import blocks
from kernelmark.model.fields import CLASS, MODULE
from kernelmark.model.labelled import Labelled, Match
from kernelmark.model.text import counted
from kernelmark.model.units import percent

_LONGEST_ROOT = 40
"""In characters. A longer name would crowd the sentence, which then says "a root"."""

REASONS = {
    "no_labels": "has no labels to match",
    "unknown_graph": "is in replays that fit no labelled graph",
    "ambiguous": "fits several nodes that share no scope",
    "extra_record": "is in records that no node accounts for",
    "unknown_origin": "is in nodes whose origin the file does not show",
    "outside_scopes": "was captured outside every scope",
}


@dataclass(frozen=True)
class Share:
    """Some GPU events, counted and timed."""

    events: int = 0
    sum_ns: int = 0


@dataclass(frozen=True)
class Coverage:
    """How much of the work of graph replays is labelled, which means that it has a path."""

    total: Share
    labelled: Share
    unlabelled: dict[str, Share]
    """By key of `REASONS`, the largest first. Reasons that do not apply are left out."""

    def fraction(self, part: Share) -> float:
        """Return a part's share of graph time, or of graph events where nothing is timed."""
        if self.total.sum_ns:
            return part.sum_ns / self.total.sum_ns
        return part.events / self.total.events if self.total.events else 0.0

    @property
    def share(self) -> float:
        return self.fraction(self.labelled)

    @property
    def sentence(self) -> str:
        if not self.total.events:
            return "The trace has no graph replays."
        if list(self.unlabelled) == ["no_labels"] and not self.labelled.events:
            return f"There are no labels for the {counted(self.total.events, 'event')} of graph replays."
        events = f"{self.labelled.events:,} of {counted(self.total.events, 'event')}"
        parts = [f"{self._percent(self.labelled)} of graph time is labelled ({events})"]
        parts += [f"{self._percent(part)} {REASONS[reason]}" for reason, part in self.unlabelled.items()]
        return "; ".join(parts) + "."

    def _percent(self, part: Share) -> str:
        """Spell a part's share. Rounding never turns some into all or none."""
        if part.events in (0, self.total.events):
            return "100%" if part.events else "0%"
        share = 100 * self.fraction(part)
        return "under 0.1%" if share < 0.1 else f"{min(share, 99.9):.1f}%"


def coverage(labelled: Labelled) -> Coverage:
    """Count the labelled events of replays, and sort the others by why they have no path."""
    attribution, names = labelled.attribution, list(REASONS)
    reason_of = np.full(len(Match), names.index("outside_scopes"), np.int8)
    reason_of[Match.NONE] = names.index("no_labels")
    reason_of[Match.UNKNOWN_GRAPH] = names.index("unknown_graph" if attribution.labels.graphs else "no_labels")
    reason_of[Match.AMBIGUOUS] = names.index("ambiguous")
    reason_of[Match.UNKNOWN_ORIGIN] = names.index("unknown_origin")
    reason_of[Match.EXTRA_RECORD] = names.index("extra_record")
    has_path = np.array([bool(label.path) for label in attribution.table] + [False])
    events, time = np.zeros(len(names) + 1, np.int64), np.zeros(len(names) + 1, np.int64)
    for block in blocks(len(labelled.replay)):
        graphed = labelled.replay[block] >= 0
        reason = np.where(has_path.take(attribution.label[block]), len(names), reason_of.take(attribution.match[block]))
        events += sums(reason, graphed, len(events))
        time += sums(reason, np.maximum(labelled.trace.gpu.duration[block], 0) * graphed, len(time))
    *rest, known = map(Share, events.tolist(), time.tolist())
    reasons = sorted(zip(names, rest, strict=True), key=lambda item: -item[1].sum_ns)
    return Coverage(
        Share(int(events.sum()), int(time.sum())), known, {why: part for why, part in reasons if part.events}
    )


@dataclass(frozen=True)
class RootCoverage:
    """How much of all GPU time is in a scope below the root. A label that is only the model's name says little."""

    below_ns: int
    root_ns: int
    unlabelled_ns: int
    root: str | None
    """What to call the root. It is None if no scope is one."""

    @property
    def sentence(self) -> str:
        """Empty where nothing is labelled."""
        whole = self.below_ns + self.root_ns + self.unlabelled_ns
        if whole == self.unlabelled_ns:
            return ""
        scope = "a scope" if self.root is None else "a scope below the root"
        if whole == self.below_ns:
            return f"All GPU time is in {scope}."
        rest = (self.root_ns, f"in {self.root} itself"), (self.unlabelled_ns, "in no scope")
        told = " and ".join(f"{percent(ns, whole)} {where}" for ns, where in rest if ns)
        return f"Of all GPU time, {percent(self.below_ns, whole)} is in {scope}, {told}."


def root_coverage(labelled: Labelled) -> RootCoverage:
    """Split all GPU time into that below a root, in a root itself, and in no scope.

    A root is a module that no other holds, or an outermost scope with others in it."""
    table, duration = labelled.attribution.table, labelled.trace.gpu.duration
    times = np.zeros(len(table) + 1, np.int64)
    for block in blocks(len(duration)):
        times += sums(
            labelled.attribution.label[block].astype(np.int32) + 1, np.maximum(duration[block], 0), len(times)
        )
    parents = {label.path[:1] for label in table if len(label.path) > 1}
    below, roots = 0, Counter[str]()
    for label, ns in zip(table, times[1:].tolist(), strict=True):
        if not label.path:
            continue
        if label.path in parents or label.path[-1] == label.fields.get(MODULE) == label.fields.get(CLASS):
            roots[label.path[-1]] += ns
        else:
            below += ns
    names = [name for name, ns in roots.most_common() if ns]
    root = names[0] if len(names) == 1 and len(names[0]) <= _LONGEST_ROOT else "a root"
    unlabelled = int(times.sum()) - below - roots.total()
    return RootCoverage(below, roots.total(), unlabelled, root if roots or parents else None)
