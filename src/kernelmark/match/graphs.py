"""Deciding which graph each replay is of: first the exact fits, then the near ones in the light of those."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from kernelmark.match.arrays import distinct_rows, filled
from kernelmark.match.evidence import LOSSY_SHAPES, MAX_SLACK, Evidence, convincing, most_strangers
from kernelmark.match.fit import Fit, Records, compare
from kernelmark.match.launches import Census, Launches
from kernelmark.match.outcome import Labeller, Option, Outcome
from kernelmark.match.pattern import find_patterns
from kernelmark.match.structure import NO_FIT
from kernelmark.match.table import LabelTable
from kernelmark.model.labelled import Attribution, Match
from kernelmark.model.trace import Bools, Ints

FOREIGN = -2
"""As `Census.named`: the launch is of a graph that is not in the labels."""

Judge = Callable[[Ints, list[Outcome]], Bools]
"""Given some rows and each option's outcome for them, which options hold for which row."""


@dataclass
class Verdicts:
    """One row per replay."""

    choice: Ints
    """Indexes `choices`; -1 where no graph fits."""
    choices: list[tuple[int, ...]]
    """Each is the graphs that a replay may be of."""
    whole: Bools
    near_misses: list[Option]
    """For replays that nothing fits, graphs that come close."""

    @classmethod
    def none(cls, replays: int) -> Verdicts:
        return cls(filled(replays), [], np.zeros(replays, bool), [])


class GraphMatcher:
    def __init__(self, launches: Launches, censuses: list[Census], table: LabelTable, into: Attribution) -> None:
        self.launches, self.censuses, self.table, self.into = launches, censuses, table, into
        self.records = Records(launches.trace, censuses)
        self.patterns = find_patterns(table.labels, launches.trace.signatures)
        self.labeller = Labeller(launches, table)
        self.verdicts = Verdicts.none(len(launches))
        self._choices: dict[tuple[int, ...], int] = {}
        self._listed: dict[int, set[int]] = {}
        """By exec id, the graphs that the labels say it came from."""
        self._proved: dict[int, set[int]] = {}
        """By exec id, the graphs that its replays fit exactly."""
        self._witnessed: set[int] = set()

    def run(self, *, same_process: bool) -> Verdicts:
        """`same_process` is false where the labels are known to be of another run, whose exec ids mean nothing here."""
        for index, graph in enumerate(self.table.labels.graphs if same_process else []):
            for exec_id in graph.exec_ids:
                self._listed.setdefault(exec_id, set()).add(index)
        censuses = [census for census in self.censuses if census.named != FOREIGN]
        exact = [self._exact_options(census) for census in censuses]
        for census, options in zip(censuses, exact, strict=True):
            graphs = {graph for option in options for graph in option.graphs}
            if graphs and graphs.isdisjoint(self._listed.get(census.exec_id, graphs)):
                self._listed.clear()
        cut_off = self.launches.cut_off()
        for census, options in zip(censuses, exact, strict=True):
            # What is left of a replay that was cut off can be all of a smaller graph, so it waits for the near fits.
            rows = census.rows[~cut_off[census.rows]]
            options = _among(options, self._listed.get(census.exec_id)) or options
            self._settle(census, rows, options, 0, lambda _, outcomes: np.array([o.slack == 0 for o in outcomes]))
            for choice in set(self.verdicts.choice[rows].tolist()) - {-1}:
                self._witnessed.update(self.verdicts.choices[choice])
                if census.exec_id > 0:
                    self._proved.setdefault(census.exec_id, set()).update(self.verdicts.choices[choice])
        self._settle_near(list(zip(censuses, exact, strict=True)))
        return self.verdicts

    def _options(self, census: Census, *, use_ids: bool, exact: bool) -> list[Option]:
        size = int(census.counts.sum())
        kernels = int(census.counts[self.records.is_kernel[census.signature]].sum())
        options = []
        for pattern in self.patterns:
            if census.named >= 0 and census.named not in pattern.graphs:
                continue
            if exact:
                plausible = pattern.kernels <= size and (pattern.conditional or kernels <= pattern.kernels)
            else:
                plausible = pattern.conditional or size <= 2 * pattern.size + pattern.copies
            if not plausible:
                continue
            strangers = 0 if exact else most_strangers(size)
            fit = compare(pattern, census, self.records, use_ids=use_ids, strangers=strangers)
            if fit is not None and (fit.matched or (census.named >= 0 and pattern.conditional)):
                options.append(Option(fit, (census.named,) if census.named >= 0 else tuple(pattern.graphs)))
        return options

    def _exact_options(self, census: Census) -> list[Option]:
        # Where ids fit no graph, our idea of the numbering may be off, as with nested child graphs.
        for use_ids in (True, False) if census.exec_id > 0 else (False,):
            options = self._options(census, use_ids=use_ids, exact=True)
            options = [o for o in options if not (o.fit.missing or o.fit.extra or o.fit.contradicted)]
            if options:
                return options
        return []

    def _settle_near(self, censuses: list[tuple[Census, list[Option]]]) -> None:
        pending = []
        shapes: Counter[int] = Counter()
        for census, exact in censuses:
            rows = census.rows[self.verdicts.choice[census.rows] < 0]
            if len(rows):
                options = self._options(census, use_ids=census.exec_id > 0, exact=False)
                options = exact + [o for o in options if all(o.fit.pattern is not e.fit.pattern for e in exact)]
                pending.append((census, rows, options))
                if len(rows) == 1:
                    shapes.update(graph for o in options if _lost_some(o.fit) for graph in o.graphs)
        lossy = {graph for graph, count in shapes.items() if count >= LOSSY_SHAPES}
        repeats: Counter[bytes] = Counter()
        for census, rows, _ in pending:
            repeats[_content(census)] += len(rows)
        strangers: list[Census] = []
        for census, rows, options in sorted(pending, key=lambda item: -repeats[_content(item[0])]):
            proved = self._proved.get(census.exec_id)
            identified = census.named >= 0 or proved is not None
            repeated = repeats[_content(census)] > 1
            if proved is not None and census.named < 0:
                options = _among(options, proved)
            elif options and not identified:
                options = (
                    _among([o for o in options if not o.fit.contradicted], self._listed.get(census.exec_id)) or options
                )
                # It may as well be a damaged replay of a graph that is known to be missing from the labels.
                best = max(option.fit.matched for option in options)
                repeated = repeated or any(_overlap(census, other) >= best for other in strangers)
            hopeful = [o for o in options if convincing(o.fit, 0, self._evidence(o, identified, repeated, True))]
            if hopeful:
                rivals = [o for o in options if o.fit.extra <= max(h.fit.extra for h in hopeful) + MAX_SLACK]
                slack = MAX_SLACK if identified or not repeated else 0
                self._settle(census, rows, rivals, slack, self._judge(rivals, identified, repeated, lossy))
            if (self.verdicts.choice[rows] < 0).all():
                if repeats[_content(census)] > 1:
                    strangers.append(census)
                if options:
                    self.verdicts.near_misses.append(min(options, key=lambda o: o.fit.missing + o.fit.extra))

    def _evidence(self, option: Option, identified: bool, repeated: bool, lossy: bool) -> Evidence:
        return Evidence(identified, not self._witnessed.isdisjoint(option.graphs), repeated, lossy)

    def _judge(self, options: list[Option], identified: bool, repeated: bool, lossy: set[int]) -> Judge:
        """A replay is of the convincing graph with the fewest faults, or of any graph that needs no more extra records."""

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
            return best | rival & [[not option.fit.contradicted] for option in options]

        return judge

    def _settle(self, census: Census, rows: Ints, options: list[Option], max_slack: int, judge: Judge) -> None:
        for some, events in self.launches.chunks(rows) if options else ():
            symbols = census.symbols(self.launches.trace, events)
            outcomes = [self.labeller.outcome(option, events, symbols, max_slack) for option in options]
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
            self._choices[graphs] = len(self.verdicts.choices)
            self.verdicts.choices.append(graphs)
        self.verdicts.choice[rows] = self._choices[graphs]
        for option, outcome in zip(options, outcomes, strict=True):
            if not option.fit.missing and option.fit.census.timed.all():
                self.verdicts.whole[rows] |= outcome.slack[these] == 0


def _among(options: list[Option], graphs: set[int] | None) -> list[Option]:
    narrowed = [Option(option.fit, tuple(g for g in option.graphs if g in (graphs or ()))) for option in options]
    return [option for option in narrowed if option.graphs]


def _lost_some(fit: Fit) -> bool:
    return fit.missing > 0 and not fit.extra and 2 * fit.matched >= fit.pattern.size


def _content(census: Census) -> bytes:
    return np.repeat(census.keys >> 1, census.counts).tobytes()


def _overlap(first: Census, second: Census) -> int:
    _, ours, theirs = np.intersect1d(first.keys, second.keys, assume_unique=True, return_indices=True)
    return int(np.minimum(first.counts[ours], second.counts[theirs]).sum())
