"""What to tell the user about the state of a trace."""

from __future__ import annotations

import numpy as np

from kernelmark.model.kinds import CallKind
from kernelmark.model.launches import unrecorded_launches
from kernelmark.model.text import counted
from kernelmark.model.trace import Trace


def recording_warnings(trace: Trace) -> list[str]:
    """Warn of GPU events that have no time, and of a profile that has launches and no kernels."""
    return _untimed(trace) + _failed_profile(trace)


def explain_no_events(trace: Trace, how_to_record: str) -> list[str]:
    """Say why a trace has no GPU events, unless it is partial, shows a capture, or is a failed profile."""
    captures = (trace.calls.kind == CallKind.BEGIN_CAPTURE).any()
    if len(trace.gpu) or trace.partial or captures or len(unrecorded_launches(trace)):
        return []
    if trace.facts.check is not None:
        return []  # `--check` records no events.
    if len(trace.calls):
        cause = "the program launched nothing while it was recorded. Record a part of it that uses the GPU."
    elif len(trace.ranges):
        cause = f"only the host was recorded. {how_to_record}"
    else:
        cause = f"nothing in it is a kernel, a CUDA call or a range, as the known profilers write them. {how_to_record}"
    return [f"{trace.name} has no GPU events: {cause}"]


def _untimed(trace: Trace) -> list[str]:
    if not (count := int(np.count_nonzero(~trace.gpu.timed))):
        return []
    return [f"{trace.name} has {counted(count, 'GPU event')} without a valid time, counted but not timed."]


def _failed_profile(trace: Trace) -> list[str]:
    """Warn of a profile that has launches and no kernels, with its likely causes."""
    if trace.is_kernel().any():
        return []
    count = len(unrecorded_launches(trace))
    if not count or trace.partial:
        return []
    return [
        f"{trace.name} has {counted(count, 'launch', 'launches')} and no kernels, so the profile failed. "
        "Likely causes: another profiler (Nsight, DCGM) holds CUPTI; libcupti does not match the driver; "
        "the profile stopped before the GPU ran the work (call torch.cuda.synchronize() inside it); "
        "or an earlier profile in the process tore CUPTI down after the graph was made (set TEARDOWN_CUPTI=0). "
        "Run `kernelmark doctor` on that machine."
    ]
