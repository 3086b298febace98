"""What the rules so far have accounted for. Each rule looks only at the rest, so one cause gets one finding."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from kernelmark.advise.ops import Op
from kernelmark.analyse.host import IdleCause
from kernelmark.analyse.idle import CauseTime

EXPOSED_COLLECTIVES = IdleCause("call", "collectives with no computation beside them")
"""The GPU is not idle then, but its time is lost all the same."""
ENGINES_WORK = IdleCause("range", "a server's work between its batches")


@dataclass
class Explained:
    """The ops and the lost time for which a finding has named a change."""

    ops: set[Op] = field(default_factory=set)
    lost_ns: Counter[IdleCause] = field(default_factory=Counter)
    """By cause, the time in the whole trace that those changes would win back."""

    def add(self, waits: Iterable[CauseTime]) -> None:
        """Mark some waits as explained."""
        for wait in waits:
            self.lost_ns[wait.cause] += wait.wait_ns

    def rest_ns(self, cause: IdleCause, all_ns: int) -> int:
        """Find how much of a cause's time is not explained yet."""
        return max(all_ns - self.lost_ns[cause], 0)

    def rest(self, waits: Iterable[CauseTime]) -> list[CauseTime]:
        """List what is left of some waits, the longest first."""
        left = (replace(wait, wait_ns=self.rest_ns(wait.cause, wait.wait_ns)) for wait in waits)
        return sorted((wait for wait in left if wait.wait_ns), key=lambda wait: -wait.wait_ns)


def total_ns(waits: Iterable[CauseTime]) -> int:
    return sum(wait.wait_ns for wait in waits)


def cut_to(waits: list[CauseTime], most_ns: float) -> list[CauseTime]:
    """Shorten all of some waits alike, until they add up to `most_ns` at most."""
    share = min(most_ns / (total_ns(waits) or 1), 1)
    return [replace(wait, wait_ns=round(share * wait.wait_ns)) for wait in waits]
