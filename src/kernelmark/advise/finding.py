"""What a rule returns."""

from __future__ import annotations

import os
from dataclasses import dataclass

from kernelmark.model.units import time
from kernelmark.model.user_code import is_installed

NOTABLE = 0.1
"""The share of the time below which idling is no finding."""
WORTH_A_WORD = 0.02
"""The share of the time below which exposed communication or a launch-bound region is no finding."""

_LONGEST_LABEL = 72
"""A longer label would fill a finding's first line in a terminal."""
_ONE_FIGURE = 1.25
"""An estimate whose ends are nearer than this is given as one figure."""


@dataclass
class Finding:
    """A change that would save time, or a fault."""

    kind: str
    """The name of the rule's file."""
    text: str
    label: str | None
    """The scope or kernel that it is about."""
    stake_ns: int
    """Roughly what could be gained over the whole trace."""
    source: str | None = None
    """The line of the program that it is about."""
    is_about_run: bool = False
    """`stake_ns` is over the whole run instead."""
    claims_saving: bool = True
    """False where the trace does not show how much of the stake any change would win."""


def brief(label: str, longest: int = _LONGEST_LABEL) -> str:
    """Shorten a long path from its start, since the end tells the most."""
    steps = label.split("/")
    while len(steps) > 1 and len("/".join(steps)) > longest:
        steps.pop(0)
    return label if "/".join(steps) == label else "…/" + "/".join(steps)


def with_line(place: str, source: str | None, *more: str) -> str:
    """Put the file's name and the line in brackets after a place, with any further remarks."""
    remarks = [os.path.basename(source), *more] if source else more
    return f"{place} ({', '.join(remarks)})" if remarks else place


def with_package(place: str, source: str | None) -> str:
    """Do as `with_line`, but give an installed file from its package on, since many have a file of that name."""
    inside = path_in_package(source) if source else None
    return f"{place} ({inside})" if inside else with_line(place, source)


def path_in_package(source: str) -> str | None:
    """Cut the path of an installed file down to its package and what follows. Any other file has none."""
    return source.rpartition("-packages/")[2] if is_installed(source) else None


def time_range(least_ns: float, most_ns: float) -> str:
    """Word an estimate, as in "about 2 ms" or "1 ms to 3 ms"."""
    if most_ns <= _ONE_FIGURE * least_ns:
        return f"about {time((least_ns + most_ns) / 2)}"
    return f"{time(least_ns)} to {time(most_ns)}"
