"""A run of collectives that each move so little that their start is all they cost.

A collective takes tens of microseconds however small it is, so reducing 300 small gradients one by one takes as long
as moving hundreds of megabytes. Put their data in one buffer, and make one call.
"""

import numpy as np

from kernelmark.advise.explained import EXPOSED_COLLECTIVES
from kernelmark.advise.finding import Finding
from kernelmark.advise.ops import Op
from kernelmark.advise.savings import Replacement
from kernelmark.advise.subject import Subject
from kernelmark.analyse.collectives import CollectiveKind
from kernelmark.model.units import size, time

_FEWEST = 8
"""A few in a row are usual, as for the loss and some metrics, and cost little."""
_BYTES_PER_NS = 100, 5
"""From NVLink to a modest network. A trace does not say which joins the GPUs."""


def check(subject: Subject) -> Finding | None:
    calls = subject.analysis.collectives
    if not len(calls.events):
        return None
    kinds = np.repeat(calls.kind, np.diff(calls.first, append=len(calls.events)))
    kind_of = {event: calls.kinds[kind] for event, kind in zip(calls.events.tolist(), kinds.tolist(), strict=True)}

    def collective(op: Op) -> CollectiveKind | None:
        return next((kind_of[event] for event in op.events if event in kind_of), None)

    def small_kind(op: Op) -> tuple[str, str] | None:
        kind = collective(op)
        # A send or a receive may be waiting for its peer instead.
        if kind is None or not kind.bytes or kind.direction or 2 * kind.bytes / _BYTES_PER_NS[1] > op.time_ns:
            return None
        return kind.name, kind.group

    def moved(found: list[Op]) -> int:
        return sum(kind.bytes or 0 for op in found if (kind := collective(op)))

    def say(found: Replacement) -> str:
        count, first = len(found.ops), collective(found.ops[0])
        assert first is not None
        return (
            f"calls {first.name} {count:,} times in a row, on {size(moved(list(found.ops)) // count)} and for "
            f"{time(found.old_ns / count)} each. Put their data in one bucket, and make one call."
        )

    found = []
    # With no computation between them, none needs another's result.
    for ops in subject.work.runs(small_kind, _FEWEST):
        # The longest may have waited for a late rank, and so would the one call.
        longest = max(op.time_ns for op in ops)
        found.append(
            Replacement(ops, (longest + moved(ops) / _BYTES_PER_NS[0], longest + moved(ops) / _BYTES_PER_NS[1]))
        )
    if finding := subject.work.advise("small_collectives", found, say):
        subject.explained.lost_ns[EXPOSED_COLLECTIVES] += finding.stake_ns
    return finding
