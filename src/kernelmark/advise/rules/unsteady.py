"""Replays or steps of which a few take far longer than the rest.

One step of 200 ms among nine of 10 ms, as when a kernel is compiled, triples the mean. Profile after the warm-up.
"""

from kernelmark.advise.rule import NOTABLE, Finding, Subject
from kernelmark.model.units import time


def check(subject: Subject) -> Finding | None:
    table, elapsed = subject.table, subject.table.elapsed
    excess = elapsed.sum_ns - table.samples * elapsed.median_ns
    if table.samples <= 2 or not elapsed.max_ns > 1.5 * elapsed.median_ns > 0 or excess <= NOTABLE * elapsed.sum_ns:
        return None
    text = (
        f"The slowest {table.unit} took {time(elapsed.max_ns)} and the median one {time(elapsed.median_ns)}: "
        "trust medians over means and shares."
    )
    return Finding("unsteady", text, None, excess)
