"""A GPU that idles although its next work has been launched.

The work is held back: by an event of another stream, say, or by another process on the GPU. The timeline shows which.
"""

from kernelmark.advise.rule import NOTABLE, Finding, Subject
from kernelmark.model.units import percent, time


def check(subject: Subject) -> Finding | None:
    idle = subject.analysis.idle
    lost = idle.between_launches_ns
    if lost <= NOTABLE * idle.span_ns:
        return None
    text = f"The GPU idles {percent(lost, idle.span_ns)} of the time ({time(lost)}) "
    if len(subject.analysis.labelled.trace.calls):
        text += "with its next work launched but not begun: latency, or a wait for an event or another process."
    else:
        text += "between replays or kernels. The trace lacks their launches, so it cannot tell why."
    return Finding("between_launches", text, None, lost)
