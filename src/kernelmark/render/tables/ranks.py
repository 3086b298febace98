"""Each rank's time, whom the others wait for, and each label's spread across the ranks."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence

from kernelmark.advise.finding import brief
from kernelmark.model.units import time
from kernelmark.ranks.spread import LatePlace, LateRank, Rank, SpreadRow
from kernelmark.render.blocks import Block, Grid, GridLine, Heading, Sentence, more
from kernelmark.render.columns import COUNT, ROUGH_SHARE, TIME, Column, Scale
from kernelmark.render.tables.outline import outline_of, title_of

_LONGEST_SCOPE = 52
_LONGEST_DOING = 36
"""In the terminal, a scope's name and a late rank's activity are cut to these many characters."""
_WORTH_A_LINE = 0.05
"""Every rank comes last now and then. A short table leaves out waits below this share of the longest."""

_Shorten = Callable[[str, int], str]
"""Fits a name into so many characters."""


def _per(unit: str) -> str:
    return "in the whole trace" if unit == "trace" else f"per {unit} (mean)"


def _scale(rows: Sequence[SpreadRow]) -> Scale:
    return Scale.reaching(max((row.max_ns for row in rows), default=0))


def rank_blocks(ranks: Sequence[tuple[Rank, int]], unit: str, stragglers: Collection[str]) -> list[Block]:
    """Make the table of how each rank spends its time. Each rank is given with its number of steps or replays."""
    scale = Scale.reaching(max(rank.gpu.span_ns / repeats for rank, repeats in ranks))
    repeats = {rank.name: number for rank, number in ranks}
    columns: list[Column[Rank]] = [
        Column(f"{unit}s", lambda rank: None if unit == "trace" else repeats[rank.name], COUNT, optional=1),
        Column("computing", lambda rank: rank.computing_ns / repeats[rank.name], scale.time),
        Column("only in collectives", lambda rank: rank.communication_ns / repeats[rank.name], scale.time),
        Column("idle", lambda rank: rank.idle_ns / repeats[rank.name], scale.time),
        Column("elapsed", lambda rank: rank.gpu.span_ns / repeats[rank.name], scale.time),
        Column("", lambda rank: "straggler" if rank.name in stragglers else None),
    ]
    lines = [GridLine(rank.name, rank) for rank, _ in ranks]
    return [Heading(f"Ranks: {scale.unit} {_per(unit)}"), Grid("rank", lines, columns)]


def _why(row: LateRank | LatePlace, shorten: _Shorten) -> str | None:
    """Say what a late rank was doing, for the column "why". The rows of its collectives leave that empty."""
    if isinstance(row, LatePlace) or row.reason.cause == "unknown":
        return None
    state = "computing" if row.reason.cause == "computation" else "idle"
    return f"{state}: {shorten(row.reason.doing, _LONGEST_DOING)}" if row.reason.doing else state


def _last_in(row: LateRank | LatePlace) -> str:
    return f"{row.last:,} of {row.calls if isinstance(row, LatePlace) else row.collectives:,}"


def _collective(row: LateRank | LatePlace) -> str | None:
    return row.collective if isinstance(row, LatePlace) and row.label else None


def _late_rank_columns(shorten: _Shorten) -> list[Column[LateRank | LatePlace]]:
    return [
        Column("collective", _collective, optional=2),
        Column("last in", _last_in),
        Column("others wait", lambda row: row.peers_wait_ns, TIME),
        Column("why", lambda row: _why(row, shorten), optional=1),
    ]


def late_rank_blocks(
    ranks: Sequence[LateRank], unit: str, most: int | None, *, whole_names: bool = False
) -> list[Block]:
    """List the ranks that the others wait for, and under each the collectives to which it comes late."""
    shorten: _Shorten = (lambda name, longest: name) if whole_names else brief
    waited_for = [rank for rank in ranks if rank.peers_wait_ns]
    shown = waited_for if most is None else _worth_a_line(waited_for)[:most]
    rest = more(len(waited_for) - len(shown))
    if not shown:
        return rest
    lines = [line for rank in shown for line in _late_rank_lines(rank, most, shorten)]
    grid = Grid("rank, scope", lines, _late_rank_columns(shorten))
    blocks = [Heading(f"Whom the others wait for: {_per(unit)}"), grid, *rest]
    if late_start_ns := sum(place.late_start_ns for rank in ranks for place in rank.places):
        blocks.append(
            Sentence(f"This leaves out one wait of {time(late_start_ns)}, since the traces began at different times.")
        )
    return blocks


def _worth_a_line(ranks: Sequence[LateRank]) -> list[LateRank]:
    least_ns = _WORTH_A_LINE * max((rank.peers_wait_ns for rank in ranks), default=0)
    return [rank for rank in ranks if rank.is_straggler or rank.peers_wait_ns >= least_ns]


def _late_rank_lines(rank: LateRank, most: int | None, shorten: _Shorten) -> Iterator[GridLine[LateRank | LatePlace]]:
    yield GridLine(rank.name, rank)
    for place in _cut([place for place in rank.places if place.wait_ns], most):
        yield GridLine(shorten(place.label, _LONGEST_SCOPE) or place.collective, place, indent=1)


def _cut(places: list[LatePlace], most: int | None) -> list[LatePlace]:
    """Gather all but the first places in one, so that the lines still add up."""
    if most is None or len(places) <= most:
        return places
    rest = places[most - 1 :]
    gathered = LatePlace(
        label="",
        collective=f"({len(rest):,} more)",
        calls=sum(place.calls for place in rest),
        last=sum(place.last for place in rest),
        wait_ns=sum(place.wait_ns for place in rest),
        late_start_ns=sum(place.late_start_ns for place in rest),
        peers_wait_ns=sum(place.peers_wait_ns for place in rest),
        excess_ns=sum(place.excess_ns for place in rest),
    )
    return [*places[: most - 1], gathered]


def spread_share(row: SpreadRow) -> float:
    """Return the range of a row's times over the ranks, as a share of the longest."""
    return (row.max_ns - row.min_ns) / (row.max_ns or 1)


def _longest_on(row: SpreadRow) -> str:
    """Name the rank with a row's longest time. In a collective that rank is the one that waits, not the slow one."""
    if row.max_ns == row.min_ns:
        return ""
    return f"{row.slowest} (waits)" if row.collective else row.slowest


def spread_columns(rows: Sequence[SpreadRow]) -> list[Column[SpreadRow]]:
    """Make the columns that show how a label's time varies across the ranks."""
    times = _scale(rows).time
    return [
        Column("min", lambda row: row.min_ns, times),
        Column("median", lambda row: row.median_ns, times, optional=1, leads=True),
        Column("max", lambda row: row.max_ns, times),
        Column("spread", spread_share, ROUGH_SHARE, optional=2, hint="From min to max, as a share of max"),
        Column("longest on", _longest_on),
    ]


def spread_blocks(rows: Sequence[SpreadRow], by: str, unit: str) -> list[Block]:
    """Make the table of each label's time across the ranks, or nothing if there are no rows."""
    lines = outline_of(rows, by)
    shown = [line.row for line in lines]
    heading = Heading(f"Across ranks: {_scale(shown).unit} {_per(unit)}")
    return [heading, Grid(title_of(by), lines, spread_columns(shown))] if lines else []
