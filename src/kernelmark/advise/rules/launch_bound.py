"""Eager code whose kernels are over before the host can launch the next.

A framework needs about 10 µs for each op, so 300 kernels of 3 µs keep the GPU busy for under a third of the time.
Capture the code in a CUDA graph, which launches them all at once.
"""

from kernelmark.advise.rule import WORTH_A_WORD, Finding, Subject, brief
from kernelmark.model.text import counted
from kernelmark.model.units import time


def check(subject: Subject) -> Finding | None:
    idle = subject.analysis.idle
    if not idle.launch_bound or (region := idle.launch_bound[0]).wait_ns <= WORTH_A_WORD * idle.span_ns:
        return None
    text = (
        f"{brief(region.label)} is launch-bound: its {counted(region.events, 'eager kernel')} run for "
        f"{time(region.sum_ns)} and wait {time(region.wait_ns)} for their launches. "
        "A CUDA graph could remove that wait."
    )
    return Finding("launch_bound", text, region.label, region.wait_ns)
