"""Collectives that run with no computation beside them.

The GPU's cores idle meanwhile, as when all gradients are reduced only after the backward pass. Start each collective
as soon as its input is ready, on a stream of its own, or send less.
"""

from kernelmark.advise.finding import WORTH_A_WORD, Finding, brief
from kernelmark.advise.subject import Subject
from kernelmark.model.units import percent, time


def check(subject: Subject) -> Finding | None:
    found, devices = subject.analysis.communication(folded=True), subject.analysis.devices
    span = sum(device.span_ns for device in devices)
    whole = "the trace" if len(devices) == 1 else f"the time of {len(devices)} GPUs"
    if found is None or found.exposed_ns <= WORTH_A_WORD * span:
        return None
    worst = found.collectives[0]
    text = (
        f"{percent(found.exposed_ns, found.busy_ns)} of communication is exposed: {time(found.exposed_ns)}, or "
        f"{percent(found.exposed_ns, span)} of {whole}, with no computation beside it."
    )
    if len(found.collectives) > 1:
        text += f" The largest part is {brief(worst.label) or worst.name} ({time(worst.exposed_ns)})."
    return Finding("communication", text, worst.label or None, found.exposed_ns)
