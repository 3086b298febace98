"""What to tell the user about the state of a trace."""

from __future__ import annotations

import numpy as np

from kernelmark.formats.chrome.repair import Repair, Repairs
from kernelmark.model.launches import unrecorded_launches
from kernelmark.model.text import counted
from kernelmark.model.trace import Trace


def repairs_warning(name: str, repairs: Repairs) -> list[str]:
    if not (total := sum(repairs.values())):
        return []
    kinds = ", ".join(counted(repairs[repair], *repair.value) for repair in Repair if repairs[repair])
    return [f"{name} is not valid JSON, and was read with {counted(total, 'repair')}: {kinds}."]


def untimed_warning(trace: Trace) -> list[str]:
    if not (count := int(np.count_nonzero(~trace.gpu.timed))):
        return []
    return [f"{trace.name} has {counted(count, 'GPU event')} without a valid time, counted but not timed."]


def failed_profile_warning(trace: Trace) -> list[str]:
    if np.array([signature.type == "kernel" for signature in trace.signatures], np.bool_)[trace.gpu.signature].any():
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
