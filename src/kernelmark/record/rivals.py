"""CUPTI has one set of buffer callbacks per process, so starting ours would take another profiler's records."""

from __future__ import annotations

import os

from kernelmark.model.errors import KernelmarkError
from kernelmark.native import libraries
from kernelmark.record import cupti

_INJECTED = {"libToolsInjection": "Nsight Systems", "libcuda-injection": "Nsight Compute"}


class BusyError(KernelmarkError):
    """Another profiler is active."""


def injected_tool() -> str | None:
    """The name of the NVIDIA tool that started this process, if one did."""
    for prefix, tool in _INJECTED.items():
        if libraries.loaded(prefix):
            return tool
    path = os.environ.get("CUDA_INJECTION64_PATH")
    return f"The tool in CUDA_INJECTION64_PATH ({path})" if path else None


def refuse_if_busy() -> None:
    if tool := injected_tool():
        raise BusyError(f"{tool} is profiling this process. Run without it to use km.profile().")
    try:
        loaded = cupti.load()
    except KernelmarkError:
        return
    if loaded.someone_is_tracing():
        raise BusyError(
            "Another profiler is active. Stop it first, or, if it is torch.profiler, "
            "label its trace with km.export_chrome_trace."
        )
