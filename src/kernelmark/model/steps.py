"""The steps of a program: one pass of its main loop each."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from kernelmark.model.trace import Bools, Ints, no_ints

FoundBy = Literal["ranges", "marks", "optimizer", "repetition"]
""""ranges" are the step ranges of a profiler or a server, and "marks" are user ranges whose name says step."""


@dataclass
class Steps:
    """One row per step that left GPU events, by process and then by time. With no rows, none were found.

    A step begins once the host has begun it and the GPU has finished the work before it. It ends once both have
    finished it. So the steps of a process never overlap, however far the host runs ahead.
    """

    start: Ints = field(default_factory=no_ints)
    end: Ints = field(default_factory=no_ints)
    process: Ints = field(default_factory=no_ints)
    kind: Ints = field(default_factory=no_ints)
    """Indexes `kind_names`. Steps of one kind do the same work, so their times can be compared."""
    whole: Bools = field(default_factory=lambda: np.empty(0, np.bool_))
    """The trace holds all of the step. Only these belong in statistics."""
    kind_names: list[str] = field(default_factory=list)
    """Distinct, and fit to show."""
    found_by: FoundBy | None = None

    def __len__(self) -> int:
        return len(self.start)
