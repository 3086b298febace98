"""A call that makes the host wait for the GPU, which then has to wait for the host.

The two take turns instead of working side by side: with `loss.item()` at the end of each step, the next batch is
loaded only once the GPU has run dry. Keep the value on the GPU, or read it a step later.
"""

from kernelmark.advise.explained import cut_to, total_ns
from kernelmark.advise.finding import NOTABLE, Finding, with_package
from kernelmark.advise.rules.pageable_copy import pageable_bytes
from kernelmark.advise.subject import Subject
from kernelmark.analyse.capturing import reads_back
from kernelmark.model.fields import op_name
from kernelmark.model.kinds import CallKind, call_kind
from kernelmark.model.ops import as_called


def check(subject: Subject) -> Finding | None:
    idle = subject.idle
    if not idle.synchronisations:
        return None
    worst = idle.synchronisations[0]
    stake = min(worst.wait_ns, total_ns(subject.host_waits))
    if stake <= NOTABLE * idle.span_ns:
        return None
    # The advice on a pageable copy ends its wait too.
    if call_kind(worst.name) is CallKind.MEMCPY and any(map(pageable_bytes, subject.explained.ops)):
        return None
    subject.explained.add(cut_to(subject.host_waits, stake))
    source = worst.source or _line_of_read(subject, worst.name)
    text = (
        f"{with_package(worst.name, source)} holds the host until the GPU has run dry. If the result can wait, "
        f"the host could work ahead and save up to {subject.amount(stake)}."
    )
    return Finding("synchronisation", text, None, stake, source)


def _line_of_read(subject: Subject, name: str) -> str | None:
    """Find the line of a call that was too short for a stack sample, from the copy that it waits for."""
    analysis = subject.analysis
    reads = reads_back(analysis.labelled, analysis.steps) if analysis.steps else []
    lines = {read.source for read in reads if read.op and op_name(as_called(read.op)) == op_name(name)}
    return lines.pop() if len(lines) == 1 else None
