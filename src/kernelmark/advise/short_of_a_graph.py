"""What can still be won in a launch-bound step that no one CUDA graph can hold.

Each way is tried on the typical step, since a compiled or a captured call has a cost on the host too.
"""

from __future__ import annotations

from collections import defaultdict
from itertools import groupby
from typing import NamedTuple

from kernelmark.advise.ops import Op, gpu_time_ns
from kernelmark.advise.pace import Pace
from kernelmark.advise.savings import Replacement, Saving
from kernelmark.advise.subject import Subject
from kernelmark.analyse.capturing import holds_the_host
from kernelmark.analyse.idle import FEWEST_LAUNCHES
from kernelmark.analyse.tree import Path, fold
from kernelmark.model.fields import MODULE, SOURCE

_GRAPHED_CALL = 3, FEWEST_LAUNCHES
"""The host's time for a captured module, counted in plain ops. It copies the inputs, and launches the graph."""


class GraphedModule(NamedTuple):
    """A module that a graph can hold, and what that saves in a step."""

    path: Path
    trains: bool
    saving: Saving


def best_module_to_capture(subject: Subject) -> GraphedModule | None:
    """Find the module whose graph saves most. It must run once in a step, on fixed shapes, and never wait."""
    savings, labels = subject.work.savings, subject.analysis.labelled.attribution
    if savings.pace is None:
        return None
    varying = {labels.table[row].path for row in set(labels.label[subject.varying].tolist()) if row >= 0}
    ruled_out = {path[:depth] for path in varying for depth in range(1, len(path) + 1)}
    captured: dict[Path, list[Replacement]] = {}
    for path, ops in _ops_of_modules(subject.work.all_ops).items():
        if path in ruled_out or any(path[:depth] in captured for depth in range(len(path))):
            continue
        passes = [list(own) for _, own in groupby(ops, lambda op: op.is_backward)]
        if len(ops) > FEWEST_LAUNCHES and len(passes) <= 2 and _can_capture(savings.pace, passes):
            captured[path] = list(map(_graphed, passes))
    # Numbered layers are captured together, each in a graph of its own.
    alike: dict[Path, list[Replacement]] = defaultdict(list)
    for folded, changes in zip(fold(list(captured))[0], captured.values(), strict=True):
        alike[folded] += changes
    modules = (
        GraphedModule(path, changes[-1].ops[0].is_backward, savings.of(changes)) for path, changes in alike.items()
    )
    return max(modules, key=lambda module: module.saving.least_ns, default=None)


def _ops_of_modules(ops: list[Op]) -> dict[Path, list[Op]]:
    """Collect the ops under each module. A module comes before those inside it."""
    found = defaultdict(list)
    for op in ops:
        if isinstance(name := op.known.get(MODULE), str):
            # A path is any functions, then the outermost module, and then the name of this one in that.
            root = next((at for at in range(1, len(op.path) + 1) if ".".join(op.path[at:]) == name), len(op.path))
            for depth in range(max(root, 1), len(op.path) + 1):
                found[op.path[:depth]].append(op)
    return found


def _can_capture(pace: Pace, passes: list[list[Op]]) -> bool:
    """Tell whether the forward pass is one unbroken row of eager launches, and no pass holds the host."""
    ops = [op for own in passes for op in own]
    if ops[0].is_backward or any(op.replay >= 0 or any(map(holds_the_host, op.kernels)) for op in ops):
        return False
    if _begins_again(passes[0]):
        return False
    # A wait has a row too, and so has another module's launch between two calls of this one.
    rows = pace.rows_of([event for op in passes[0] for event in op.events])
    return bool(rows) and max(rows) - min(rows) < len(rows)


def _begins_again(ops: list[Op]) -> bool:
    """Tell whether a module's first op comes again, as it does where the module is called twice in a row.

    A graph has one set of outputs and activations. A second call would overwrite those of the first, with no error."""
    first, *later = (place for place, _ in groupby((op.path, op.name, op.known.get(SOURCE)) for op in ops))
    return first in later


def _graphed(ops: list[Op]) -> Replacement:
    time_ns = gpu_time_ns(ops)
    return Replacement(ops, (time_ns, time_ns), _GRAPHED_CALL, is_one_call=True)
