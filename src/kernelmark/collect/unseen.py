"""Tells at once of a process that uses a GPU where this run cannot see it. This imports nothing heavy.

Otherwise the user would learn it only when the program ends, which a server may never do.
"""

from __future__ import annotations

import contextlib
import time
from pathlib import Path

from kernelmark.collect.processes import members_of_run
from kernelmark.model.errors import say

_FIRST_LOOK_SECONDS, _LONGEST_PAUSE_SECONDS = 0.25, 10.0
"""A look reads every process's environment, so looks become rarer as the run goes on."""
_HAS_A_CONTEXT, _HAS_PYTORCH, _HAS_PYTHON = b"/nvidia-uvm", b"/libtorch_python.so", b".cpython-"
"""Among the files that a process has mapped."""


class UnseenProcesses:
    """Looks for a process that uses a GPU and has no file mapped with `seen_by` in its name. It tells of the first."""

    def __init__(self, journals: Path, seen_by: bytes, explanation: str) -> None:
        self._journals, self._seen_by, self._explanation = journals, seen_by, explanation
        self._started = time.monotonic()
        self._next_look = self._started + _FIRST_LOOK_SECONDS
        self._settled: set[int] = set()
        self._has_told = False

    @classmethod
    def under_check(cls, journals: Path) -> UnseenProcesses:
        """Look for processes that `--check` cannot check.

        Markers need a second executable that is launched in place of the program's own. Only PyTorch shows us every way
        in which a program can reach its executable, so only there is it certain that the two stay the same."""
        explanation = (
            "uses the GPU without PyTorch, and --check can put markers only into PyTorch's graphs. To find a fault "
            "there, run it under compute-sanitizer."
        )
        return cls(journals, _HAS_PYTORCH, explanation)

    @classmethod
    def without_injection(cls, journals: Path, obstacle: str) -> UnseenProcesses:
        """Look for programs that only injection could record. One in Python tells of the obstacle by itself."""
        return cls(journals, _HAS_PYTHON, f"uses the GPU, but cannot be profiled. {obstacle}")

    def poll(self) -> None:
        if self._has_told or (now := time.monotonic()) < self._next_look:
            return
        self._next_look = now + min(max((now - self._started) / 4, _FIRST_LOOK_SECONDS), _LONGEST_PAUSE_SECONDS)
        for process in set(members_of_run(self._journals)) - self._settled:
            with contextlib.suppress(OSError):
                self._look_at(process)

    def _look_at(self, process: int) -> None:
        mapped = Path(f"/proc/{process}/maps").read_bytes()
        if self._seen_by in mapped:
            self._settled.add(process)
        elif _HAS_A_CONTEXT in mapped and not self._has_told:
            name = Path(f"/proc/{process}/comm").read_text(errors="replace").strip()
            self._has_told = True
            say(f"process {process} ({name}) {self._explanation}")
