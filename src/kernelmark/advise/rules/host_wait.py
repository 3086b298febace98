"""A GPU that has nothing to do because the host has not launched its next work.

No faster kernel wins that time back. A typical cause is a loop that loads each batch only once it is needed. Shorten
what the host does there, or do it while the GPU is still busy.
"""

from kernelmark.advise.rule import NOTABLE, Finding, Subject
from kernelmark.analyse.idle import OUTSIDE
from kernelmark.model.kinds import CallKind, call_kind
from kernelmark.model.units import percent, time


def check(subject: Subject) -> Finding | None:
    idle = subject.analysis.idle
    waited = idle.waiting_for_host_ns
    if waited <= NOTABLE * idle.span_ns:
        return None
    first = idle.host[0]
    doing = "outside any op or range" if first.name == OUTSIDE else f"in {first.name}"
    text = (
        f"The GPU waits for the host {percent(waited, idle.span_ns)} of the time ({time(waited)}); "
        f"for {percent(first.wait_ns, waited)} of that the host is {doing}."
    )
    if call_kind(first.name) == CallKind.GRAPH_LAUNCH:
        text += " Profiling slows graph launches, so this may not happen unobserved."
    return Finding("host_wait", text, None, waited)
