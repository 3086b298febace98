"""What the matcher tells the user: why labels say less than they could, and how to mend it."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from kernelmark.match.graphs import Verdicts
from kernelmark.match.groups import either
from kernelmark.match.launches import Launches
from kernelmark.model.labelled import Attribution, Match
from kernelmark.model.labels import Labels
from kernelmark.model.text import counted

_MOST_NOTES = 10


def no_replays(launches: Launches, labels: Labels) -> str:
    return (
        f"{launches.trace.name} has no graph replays for {labels.source} to label. "
        "Profile while a graph replays, or leave the labels out to report eager work alone."
    )


def misfit(launches: Launches, labels: Labels, verdicts: Verdicts) -> str:
    replays = f"{counted(len(launches), 'replay')} in {launches.trace.name}"
    if not labels.graphs:
        return f"There is no graph in {labels.source} for the {replays}. Capture under kernelmark.graph() or enable()."
    return (
        f"No graph in {labels.source} fits any of the {replays}.{_nearest(labels, verdicts)} "
        "Use labels saved by the run that was profiled, after its captures."
    )


def shortfalls(launches: Launches, verdicts: Verdicts, attribution: Attribution) -> Iterator[str]:
    labels = attribution.labels
    if unknown := int((verdicts.choice < 0).sum()):
        yield (
            f"No graph in {labels.source} fits {unknown:,} of the {len(launches):,} replays, which stay unlabelled."
            f"{_nearest(labels, verdicts)} Watch every capture with kernelmark.enable(), and save labels after the last."
        )
    alike = [choice for choice, graphs in enumerate(verdicts.choices) if len(graphs) > 1]
    if alike:
        names = either([labels.graphs[index].name for index in verdicts.choices[alike[0]]])
        yield (
            f"Several graphs that look the same ({names}) fit {counted(int(np.isin(verdicts.choice, alike).sum()), 'replay')}"
            ", whose events get only what those graphs share. To tell them apart, profile in the process that "
            "captured them, with kernelmark.enable() or kernelmark.graph() in use."
        )
    unsure = launches.replay[(attribution.match == Match.AMBIGUOUS) & (attribution.graph >= 0)]
    if twins := int(verdicts.whole[unsure].sum()):
        yield (
            f"Parallel branches run the same kernels, so several nodes fit {counted(twins, 'event')}, which get only "
            "what those nodes share. Node ids tell them apart: profile with kernelmark.profile(), or PyTorch 2.12 or later."
        )
    damaged = int(((verdicts.choice >= 0) & ~verdicts.whole).sum())
    if damaged:
        effect = f", so several nodes fit {counted(len(unsure) - twins, 'event')}" if len(unsure) > twins else ""
        yield (
            f"Records are missing or untimed in {counted(damaged, 'replay')}{effect}. "
            "Synchronize the device before the profiler starts and before it stops."
        )
    if extra := int((attribution.match == Match.EXTRA_RECORD).sum()):
        yield (
            f"No node accounts for {counted(extra, 'record')} in replays that otherwise fit; they stay unlabelled. "
            "If a graph was changed after its capture, capture it again."
        )
    notes: dict[str, list[str]] = {}
    for index in sorted({graph for graphs in verdicts.choices for graph in graphs}):
        for note in labels.graphs[index].notes:
            notes.setdefault(note, []).append(labels.graphs[index].name)
    for note, (name, *others) in list(notes.items())[:_MOST_NOTES]:
        yield f"Graph {name}{f' and {len(others):,} more' if others else ''}: {note}"
    if len(notes) > _MOST_NOTES:
        yield f"See {labels.source} for {counted(len(notes) - _MOST_NOTES, 'more note')} on what was not labelled."


def _nearest(labels: Labels, verdicts: Verdicts) -> str:
    if not verdicts.near_misses:
        return ""
    option = max(verdicts.near_misses, key=lambda option: option.fit.matched)
    fit = option.fit
    differences = []
    if fit.missing:
        differences.append(f"no record for {fit.missing:,} of its {counted(fit.pattern.size, 'node')}")
    if fit.extra:
        differences.append(f"no node for {counted(fit.extra, 'record')}")
    how = f"there is {' and '.join(differences)}" if differences else "its kernels ran in another order"
    return f" The nearest is {labels.graphs[option.graphs[0]].name}, but {how}."
