"""What `kernelmark run` tells the processes of the program and the collector."""

from __future__ import annotations

from typing import NamedTuple

# The variables that carry this to each process. The program's `os.environ` does not show them.
SETTINGS = "KERNELMARK_RUN"
JOURNALS = "KERNELMARK_JOURNALS"
LIBRARY = "KERNELMARK_LIBRARY"
OBSTACLE = "KERNELMARK_OBSTACLE"
"""Why the native library cannot be injected, if it cannot."""
EXEMPT = "KERNELMARK_EXEMPT"
"""Names the Python process in which the injected library does nothing."""
INJECTION_HOOKS = ("CUDA_INJECTION64_PATH", "NVTX_INJECTION64_PATH")


class Settings(NamedTuple):
    """The command's flags, with None where the user gave none."""

    output: str
    overwrite: bool = False
    recorder: str = "cupti"
    skip: int | None = None
    replays: int | None = None
    steps: int | None = None
    seconds: float | None = None
    signal: str | None = None
    step: str | None = None
    modules: bool = True
    ops: bool = True
    by: str = "path"
    monitor: tuple[str, int] | None = None
    """The host and the first port."""
    fold: bool = False
    counters: bool = False
    check: bool = False
    every_kernel: bool = False
    command_process: int = 0
    """The `kernelmark run` that the user started."""
    started_ns: int = 0
    program_name: str = "the program"
    """The title of its reports."""

    @property
    def profiles(self) -> bool:
        """Whether there are windows. The monitor and the checks load no profiler."""
        return not self.has_probes or self.signal is not None

    @property
    def has_probes(self) -> bool:
        """Whether graphs get kernels of ours. The native library is then not injected, since it would load CUPTI."""
        return self.monitor is not None or self.check
