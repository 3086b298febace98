"""The sentences that open a report on several ranks."""

from __future__ import annotations

from kernelmark.advise.rules.straggler import all_of, why_late
from kernelmark.analyse.grouping import KERNEL
from kernelmark.model.kernel_names import short_kernel
from kernelmark.model.text import counted
from kernelmark.model.units import percent, time
from kernelmark.ranks.missing import ranks_in_words
from kernelmark.ranks.spread import LateRank, Spread
from kernelmark.render.blocks import capitalised

_MOST_EXPLAINED = 3
"""Further stragglers are only named, and the table gives their causes."""


def ranks_finding(spread: Spread, stragglers: list[LateRank], by: str) -> str:
    """Say who the stragglers are, what is not known, and how large a pipeline's bubble is."""
    if len(spread.ranks) < 2:
        return "There is no other rank to compare with."
    per = "" if spread.unit == "trace" else f" per {spread.unit}"
    if stragglers:
        sentences = [_who(stragglers, per), *_why(stragglers, per, by)]
        if spread.missing:
            sentences.append(f"Nothing is known of {ranks_in_words(spread.missing)}.")
    elif spread.missing:
        sentences = [f"No rank is blamed, since the others may be waiting for {ranks_in_words(spread.missing)}."]
        if not spread.communicates:
            sentences = ["No rank stands out among those that left a trace."]
    else:
        sentences = ["No rank stands out."]
    if spread.may_overlook and not any(straggler.collectives for straggler in stragglers):
        sentences.append("Too few of their collectives end together, so who waits for whom is not known.")
    if bubble := spread.bubble:
        sentences.append(
            f"{'Apart from that, the' if stragglers else 'The'} ranks spend {time(bubble.ns)}{per} "
            f"({percent(bubble.ns, bubble.step_ns)}) waiting for each other's data. In a pipeline that is the bubble: "
            "more micro-batches, or an interleaved schedule, shrink it."
        )
    return " ".join(sentences)


def _who(stragglers: list[LateRank], per: str) -> str:
    """Name the stragglers, and say how long the others wait for them. `per` is, for example, " per step"."""
    worst = stragglers[0]
    wait = f"the others wait {time(sum(straggler.peers_wait_ns for straggler in stragglers))}{per}"
    if len(stragglers) == 1:
        if not worst.collectives:
            return f"The straggler is {worst.name}."
        return (
            f"The straggler is {worst.name}: it enters {worst.last:,} of {counted(worst.collectives, 'collective')} "
            f"last, and {wait} for it."
        )
    names = all_of([straggler.name for straggler in stragglers])
    return f"The stragglers are {names}" + (f": {wait} for them." if worst.collectives else ".")


def _why(stragglers: list[LateRank], per: str, by: str) -> list[str]:
    """Give a sentence on the cause to each of the worst stragglers."""
    sentences = []
    for straggler in stragglers[:_MOST_EXPLAINED]:
        reason = straggler.reason
        if by == KERNEL and reason.cause == "computation" and reason.doing:
            reason = reason._replace(doing=short_kernel(reason.doing))
        sentences.append(why_late("It" if len(stragglers) == 1 else capitalised(straggler.name), reason, per))
    return sentences
