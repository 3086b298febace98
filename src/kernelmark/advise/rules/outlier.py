"""A numbered layer that takes longer than its siblings.

Copies of one layer do the same work, so a slow one is likely a fault: `layers.17/mlp` takes 120 µs and the 31 others
40 µs, because it alone was left unquantised. Compare their kernels with `--by kernel --filter`.
"""

from kernelmark.advise.finding import Finding, brief
from kernelmark.advise.subject import Subject
from kernelmark.analyse.grouping import PATH
from kernelmark.analyse.outliers import scope_traits, slowest_sibling
from kernelmark.analyse.table import TableSize
from kernelmark.model.units import time


def check(subject: Subject) -> Finding | None:
    analysis, part = subject.analysis, subject.part
    table = analysis.table(part, PATH, TableSize())
    if 2 * table.unlabelled.sum_ns > table.summed.sum_ns:
        return None
    odd = slowest_sibling(table, scope_traits(analysis.labelled, part.typical))
    if odd is None:
        return None
    # The table shows no median for steps of several kinds.
    is_mixed = part.unit == "step" and len(analysis.step_kinds) > 1
    figure, own, usual = "median", float(odd.median_ns), float(odd.usual_ns)
    if is_mixed:
        figure, own, usual = "mean", odd.mean_ns, odd.usual_mean_ns
    text = (
        f"{brief(odd.label)} takes a {figure} of {time(own)}, {own / usual:.1f} times as long as is usual for its "
        f"{odd.siblings:,} numbered siblings ({time(usual)})."
    )
    return Finding("outlier", text, odd.label, round(max(own - usual, 0) * part.samples))
