"""Deciding which graph each replay is of: first the exact fits, then the near ones in the light of those."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Set
from dataclasses import dataclass

import numpy as np

from kernelmark.match.evidence import LOSSY_SHAPES, MAX_SLACK, Evidence, convincing, most_unknown_kernels
from kernelmark.match.fit import Fit, Records, compare
from kernelmark.match.launches import GraphLaunches, RecordSet
from kernelmark.match.outcome import Labeller, Option, Outcome
from kernelmark.match.pattern import Patterns
from kernelmark.match.structure import NO_FIT
from kernelmark.match.table import LabelTable
from kernelmark.model.arrays import distinct_rows, filled
from kernelmark.model.labelled import Attribution, Match
from kernelmark.model.labels import Graph
from kernelmark.model.trace import Bools, Ints

FOREIGN = -2
"""As `RecordSet.named`: the launch is of a graph that is not in the labels."""

Judge = Callable[[Ints, list[Outcome]], Bools]
"""Given some rows and each option's outcome for them, which options hold for which row."""


@dataclass
class Decisions:
    """One row per replay."""

    choice: Ints
    """Indexes `choices`; -1 where no graph fits."""
    choices: list[tuple[int, ...]]
    """Each is the graphs that a replay may be of."""
    whole: Bools
    near_miss: Option | None = None
    """The closest that a graph came to a replay that nothing fits."""

    @classmethod
    def none(cls, replays: int) -> Decisions:
        return cls(filled(replays), [], np.zeros(replays, bool))


class GraphMatcher:
    def __init__(
        self, launches: GraphLaunches, record_sets: list[RecordSet], table: LabelTable, into: Attribution
    ) -> None:
        self.launches, self.record_sets, self.table, self.into = launches, record_sets, table, into
        self.records = Records(launches.trace, record_sets)
        self.patterns = Patterns(table.labels, launches.trace.signatures, bodies=not len(launches.uncorrelated))
        self.labeller = Labeller(launches, table)
        self.decisions = Decisions.none(len(launches))
        self._choices: dict[tuple[int, ...], int] = {}
        self._listed: dict[int, set[int]] = {}
        """By exec id, the graphs that the labels say it came from."""
        self._proved: dict[int, set[int]] = {}
        """By exec id, the graphs that its replays fit exactly."""
        self._fitted_exactly: set[int] = set()

    def run(self, *, same_process: bool) -> Decisions:
        """`same_process` is false for labels known to be of another run, whose exec ids mean nothing here."""
        # The usual form of each executable comes first, and says what its other replays are of.
        record_sets = [record_set for record_set in self.record_sets if record_set.named != FOREIGN]
        record_sets.sort(key=lambda record_set: (-len(record_set.rows), -record_set.counts.sum()))
        exact = [self._exact_options(record_set) for record_set in record_sets]
        if same_process:
            self._listed = _trusted_exec_ids(self.table.labels.graphs, record_sets, exact)
        cut_off = self.launches.cut_off()
        usual: dict[int, RecordSet] = {}
        for record_set, options in zip(record_sets, exact, strict=True):
            # What is left of a damaged replay can be all of a smaller graph, so suspects wait for the near fits.
            rows = record_set.rows[~cut_off[record_set.rows]]
            if record_set.exec_id in self._proved:
                options = _among(options, self._proved[record_set.exec_id])
            elif record_set.exec_id > 0:
                other = usual.setdefault(record_set.exec_id, record_set)
                if len(other.rows) > len(record_set.rows) and _overlap(record_set, other) == record_set.counts.sum():
                    continue
            options = _among(options, self._listed.get(record_set.exec_id)) or options
            self._settle(record_set, rows, options, 0, lambda _, outcomes: np.array([o.slack == 0 for o in outcomes]))
            for choice in set(self.decisions.choice[rows].tolist()) - {-1}:
                self._fitted_exactly.update(self.decisions.choices[choice])
                if record_set.exec_id > 0:
                    self._proved.setdefault(record_set.exec_id, set()).update(self.decisions.choices[choice])
        self._settle_near(list(zip(record_sets, exact, strict=True)))
        return self.decisions

    def _options(self, record_set: RecordSet, among: Set[int] | None, *, use_ids: bool, exact: bool) -> list[Option]:
        """The patterns worth a closer look. `among` holds the graphs to choose from, where those are known."""
        size, is_kernel = int(record_set.counts.sum()), self.records.is_kernel[record_set.signature]
        kernels = int(record_set.counts[is_kernel].sum())
        unknown_kernels = self.patterns.unknown_kernels(record_set.signature[is_kernel], record_set.counts[is_kernel])
        allowed = 0 if exact else size if among is not None else most_unknown_kernels(size)
        options = []
        for pattern in map(self.patterns.all.__getitem__, np.flatnonzero(unknown_kernels <= allowed).tolist()):
            graphs = tuple(graph for graph in pattern.graphs if among is None or graph in among)
            if exact:
                plausible = pattern.kernels <= size and (pattern.conditional or kernels <= pattern.kernels)
            else:
                plausible = pattern.conditional or size <= 2 * pattern.size + pattern.copies
            if graphs and plausible:
                fit = compare(pattern, record_set, self.records, use_ids=use_ids)
                if fit.matched or (among is not None and pattern.conditional):
                    options.append(Option(fit, graphs))
        return options

    def _exact_options(self, record_set: RecordSet) -> list[Option]:
        among = {record_set.named} if record_set.named >= 0 else None
        ways = [record_set.exec_id > 0]
        # Where a full set of ids fits no graph, our idea of the numbering may be off, as with nested child graphs.
        if record_set.exec_id > 0 and len(set(record_set.node_id.tolist()) - {-1}) == record_set.counts.sum():
            ways.append(False)
        for use_ids in ways:
            options = self._options(record_set, among, use_ids=use_ids, exact=True)
            if options := [o for o in options if not (o.fit.missing or o.fit.extra or o.fit.contradicted)]:
                return (
                    [o for o in options if not o.fit.needs_allowances]
                    if any(o.fit.perfect for o in options)
                    else options
                )
        return []

    def _near_options(self, record_set: RecordSet, exact: list[Option]) -> list[Option]:
        among = {record_set.named} if record_set.named >= 0 else self._proved.get(record_set.exec_id)
        exact = exact if among is None else _among(exact, among)
        near = self._options(record_set, among, use_ids=record_set.exec_id > 0, exact=False)
        options = exact + [o for o in near if all(o.fit.pattern is not other.fit.pattern for other in exact)]
        if among is None:
            agreeing = [option for option in options if not option.fit.contradicted]
            return _among(agreeing, self._listed.get(record_set.exec_id)) or options
        return options

    def _settle_near(self, record_sets: list[tuple[RecordSet, list[Option]]]) -> None:
        pending = []
        repeats: Counter[bytes] = Counter()
        one_off_losses: Counter[int] = Counter()
        for record_set, exact in record_sets:
            if len(rows := record_set.rows[self.decisions.choice[record_set.rows] < 0]):
                pending.append((record_set, rows, exact))
                repeats[record_set.content] += len(rows)
        # Options are found twice and not kept: a trace can have thousands of damaged replays.
        for record_set, _, exact in pending:
            if repeats[record_set.content] == 1 and not self._identified(record_set):
                options = self._near_options(record_set, exact)
                one_off_losses.update(graph for option in options if _lost_some(option.fit) for graph in option.graphs)
        lossy = {graph: count for graph, count in one_off_losses.items() if count >= LOSSY_SHAPES}
        unlabelled: list[RecordSet] = []
        pending.sort(key=lambda item: repeats[item[0].content])
        while pending:
            record_set, rows, exact = pending.pop()
            options, identified = self._near_options(record_set, exact), self._identified(record_set)
            # Where records are lost all the time, the same loss also comes again by chance.
            by_chance = max((lossy.get(graph, 1) for option in options for graph in option.graphs), default=1)
            repeated = recurs = repeats[record_set.content] > by_chance
            if options and not identified and not repeated:
                # It may as well be a damaged replay of a graph that is known to be missing from the labels.
                best = max(option.fit.matched for option in options)
                overlap = max((_overlap(record_set, other) for other in unlabelled), default=0)
                repeated = overlap >= best
                if overlap == record_set.counts.sum():
                    continue
            plausible = [o for o in options if convincing(o.fit, 0, self._evidence(o, identified, repeated, True))]
            if plausible:
                rivals = [o for o in options if o.fit.extra <= max(h.fit.extra for h in plausible) + MAX_SLACK]
                slack = MAX_SLACK if identified or not repeated else 0
                self._settle(record_set, rows, rivals, slack, self._judge(rivals, identified, repeated, lossy.keys()))
            if (self.decisions.choice[rows] < 0).all():
                unlabelled += [record_set] if recurs else []
                known = self.decisions.near_miss
                nearest = min(options, key=lambda option: option.fit.missing + option.fit.extra, default=None)
                if nearest is not None and (known is None or nearest.fit.matched > known.fit.matched):
                    self.decisions.near_miss = nearest

    def _identified(self, record_set: RecordSet) -> bool:
        return record_set.named >= 0 or record_set.exec_id in self._proved

    def _evidence(self, option: Option, identified: bool, repeated: bool, lossy: bool) -> Evidence:
        return Evidence(identified, not self._fitted_exactly.isdisjoint(option.graphs), repeated, lossy)

    def _judge(self, options: list[Option], identified: bool, repeated: bool, lossy: Set[int]) -> Judge:
        """A replay is of the convincing graph with the fewest faults, or of any with no more extra records."""

        def judge(rows: Ints, outcomes: list[Outcome]) -> Bools:
            at_an_end = (rows == 0) | (rows == len(self.launches) - 1) | self.launches.trace.partial
            slack = np.array([outcome.slack for outcome in outcomes])
            convinced = np.zeros(slack.shape, bool)
            for index, option in enumerate(options):
                expected = at_an_end | (not lossy.isdisjoint(option.graphs))
                for amount, is_lossy in set(zip(slack[index].tolist(), expected.tolist(), strict=True)):
                    evidence = self._evidence(option, identified, repeated, is_lossy)
                    if amount != NO_FIT and convincing(option.fit, amount, evidence):
                        convinced[index] |= (slack[index] == amount) & (expected == is_lossy)
            extra = slack + [[option.fit.extra] for option in options]
            faults = extra + slack + [[option.fit.missing] for option in options]
            best = convinced & (faults == np.where(convinced, faults, faults.max()).min(axis=0))
            rival = (slack != NO_FIT) & (extra <= np.where(best, extra, -1).max(axis=0))
            holds: Bools = best | rival & [[not option.fit.contradicted] for option in options]
            return holds

        return judge

    def _settle(self, record_set: RecordSet, rows: Ints, options: list[Option], max_slack: int, judge: Judge) -> None:
        for some, events in self.launches.chunks(rows) if options else ():
            entries = record_set.entries(self.launches.trace, events)
            outcomes = [self.labeller.outcome(option, events, entries, max_slack) for option in options]
            holds = judge(some, outcomes).T
            examples, which = distinct_rows(holds.astype(np.int8)) if len(options) > 1 else ([holds.argmax()], None)
            for number, example in enumerate(examples):
                chosen = np.flatnonzero(holds[example]).tolist()
                if chosen:
                    same = holds[:, 0] if which is None else which == number
                    self._write(some, events, same, [options[i] for i in chosen], [outcomes[i] for i in chosen])

    def _write(self, rows: Ints, events: Ints, these: Bools, options: list[Option], outcomes: list[Outcome]) -> None:
        graphs = tuple(sorted({graph for option in options for graph in option.graphs}))
        rows, events = rows[these], events[these]
        label, match = outcomes[0].label[these], outcomes[0].match[these]
        if len(graphs) == 1:
            self.into.graph[events] = graphs[0]
            self.into.node[events] = outcomes[0].node[these]
        else:
            extra = match == Match.EXTRA_RECORD
            for outcome in outcomes[1:]:
                label = self.table.shared(label, outcome.label[these])
                extra &= outcome.match[these] == Match.EXTRA_RECORD
            match = np.where(extra, Match.EXTRA_RECORD, Match.AMBIGUOUS)
        self.into.label[events], self.into.match[events] = label, match
        if graphs not in self._choices:
            self._choices[graphs] = len(self.decisions.choices)
            self.decisions.choices.append(graphs)
        self.decisions.choice[rows] = self._choices[graphs]
        for option, outcome in zip(options, outcomes, strict=True):
            if not option.fit.missing and option.fit.record_set.timed.all():
                self.decisions.whole[rows] |= outcome.slack[these] == 0


def _among(options: list[Option], graphs: Set[int] | None) -> list[Option]:
    narrowed = [Option(option.fit, tuple(g for g in option.graphs if g in (graphs or ()))) for option in options]
    return [option for option in narrowed if option.graphs]


def _trusted_exec_ids(
    graphs: list[Graph], record_sets: list[RecordSet], exact: list[list[Option]]
) -> dict[int, set[int]]:
    """By exec id, the graphs that list it. Empty if one id is of another graph here: the ids are from another run."""
    listed: dict[int, set[int]] = {}
    for index, graph in enumerate(graphs):
        for exec_id in graph.exec_ids:
            listed.setdefault(exec_id, set()).add(index)
    fitting: dict[int, set[int]] = {}
    for record_set, options in zip(record_sets, exact, strict=True):
        if options and record_set.exec_id in listed:
            fitting.setdefault(record_set.exec_id, set()).update(graph for option in options for graph in option.graphs)
    return {} if any(listed[exec_id].isdisjoint(found) for exec_id, found in fitting.items()) else listed


def _lost_some(fit: Fit) -> bool:
    return fit.missing > 0 and not fit.extra and 2 * fit.matched >= fit.pattern.size


def _overlap(first: RecordSet, second: RecordSet) -> int:
    _, ours, theirs = np.intersect1d(first.keys, second.keys, assume_unique=True, return_indices=True)
    return int(np.minimum(first.counts[ours], second.counts[theirs]).sum())
