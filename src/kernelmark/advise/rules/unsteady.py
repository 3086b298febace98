"""Replays or steps of which a few take far longer than the rest of their kind.

One step of 200 ms among nine of 10 ms, as when a kernel is compiled, triples the mean. Profile after the warm-up.
"""

from kernelmark.advise.explained import total_ns
from kernelmark.advise.finding import NOTABLE, Finding
from kernelmark.advise.subject import Subject
from kernelmark.model.units import time

_FAR_LONGER = 1.5
"""Times the median. A host's usual jitter stays well below that."""


def check(subject: Subject) -> Finding | None:
    # The run's clock has judged all steps, and the rule on stalls says more about a single long one.
    if subject.analysis.true_step or subject.analysis.stalls:
        return None
    if subject.steps:
        unit = "step"
        kinds = [(k.name, k.count, k.count * k.mean_ns, k.median_ns, k.max_ns) for k in subject.steps.kinds]
    else:
        table, times = subject.table, subject.table.elapsed
        unit, kinds = table.unit, [(table.name, table.samples, times.sum_ns, times.median_ns, times.max_ns)]
    uneven = [
        (total - samples * median, name, median, longest)
        for name, samples, total, median, longest in kinds
        if samples > 2 and longest > _FAR_LONGER * median > 0
    ]
    excess = sum(excess for excess, *_ in uneven)
    if excess <= NOTABLE * sum(total for _, _, total, *_ in kinds):
        return None
    # Waits that another rule has explained are likely what makes those steps long.
    if total_ns(subject.idle.causes) - total_ns(subject.waits) > excess / 2:
        return None
    _, name, median, longest = max(uneven)
    text = (
        f"The slowest {f'{unit} of {name}' if len(kinds) > 1 else unit} took {time(longest)} and the median one "
        f"{time(median)}, so the mean is not that of a typical one."
    )
    return Finding("unsteady", text, None, excess)
