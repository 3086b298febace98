"""CUPTI has one set of buffer callbacks per process, so starting ours would take another profiler's records.

CUPTI has no harmless way to ask who uses it: `cuptiActivityGetEnabledKinds` crashes in 13.2 when called before any use.
"""

from __future__ import annotations

import os

from kernelmark.cuda import libraries
from kernelmark.model.errors import KernelmarkError

EXEMPT = "KERNELMARK_EXEMPT"
"""Names the Python process in which the library that `kernelmark run` injects does nothing."""

_INJECTED = {"libToolsInjection": "Nsight Systems", "libcuda-injection": "Nsight Compute"}


class BusyError(KernelmarkError):
    """Another profiler is active."""


def injected_tool() -> str | None:
    """The name of the NVIDIA tool that started this process, if one did."""
    for library in libraries.loaded(*_INJECTED):
        return next(tool for prefix, tool in _INJECTED.items() if os.path.basename(library).startswith(prefix))
    path = os.environ.get("CUDA_INJECTION64_PATH")
    if path and path == os.environ.get("KERNELMARK_LIBRARY"):
        return None if os.environ.get(EXEMPT) == str(os.getpid()) else "`kernelmark run`"
    return f"The tool in CUDA_INJECTION64_PATH ({path})" if path else None


def refuse_if_busy() -> None:
    if tool := injected_tool():
        raise BusyError(f"{tool} is profiling this process. Run without it to use km.profile().")
