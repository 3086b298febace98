"""A GPU that has nothing to do because the host has not launched its next work.

No faster kernel wins that time back. A typical cause is a loop that loads each batch only once it is needed. Shorten
what the host does there, or do it while the GPU is still busy.
"""

import os
from collections import Counter
from itertools import groupby

from kernelmark.advise import remedies
from kernelmark.advise.changes import workers_set_the_pace
from kernelmark.advise.explained import total_ns
from kernelmark.advise.finding import NOTABLE, Finding, time_range
from kernelmark.advise.subject import Subject
from kernelmark.analyse.host import DATA_LOADER, LAUNCHING_GRAPHS, UNKNOWN
from kernelmark.analyse.idle import CauseTime
from kernelmark.model.facts import PYTORCH
from kernelmark.model.trace import Signature
from kernelmark.model.transfers import is_pageable_copy, is_upload
from kernelmark.model.units import percent

_DOING = {"gc": "in {}", "data_loader": "in the {}", "launch": "{}"}
_HAS_A_SETTING = "data_loader", "gc"
# For each tensor from a DataLoader's worker, the program opens a socket to the worker to get its shared memory. The
# figures are what a training loop with one tensor in a batch lost, on a host whose system calls are slow.
_HAND_OVER_NS = 1_500_000
_PINNED_HAND_OVER_NS = 500_000
"""With `pin_memory=True` another thread does that, and the step only loses Python's lock to it for a while."""


def check_for_a_setting(subject: Subject) -> Finding | None:
    """Find a cause that one setting removes. That is easier than hiding it, which later rules would advise."""
    lines = _longest([cause for cause in subject.host_waits if cause.kind in _HAS_A_SETTING])
    if (wait_ns := total_ns(lines)) <= NOTABLE * subject.idle.span_ns:
        return None
    subject.explained.add(lines)
    text = f"The GPU waits {subject.amount(wait_ns)} while the host is {_doing(lines)}."
    advice, stake_ns = _setting(subject, lines)
    return Finding("host_wait", f"{text} {advice}", None, stake_ns, lines[0].source)


def check(subject: Subject) -> Finding | None:
    """Find the host's own work in the waits that no other rule has explained."""
    causes = subject.host_waits
    if (wait_ns := total_ns(causes)) <= NOTABLE * subject.idle.span_ns:
        return None
    text = f"{_opening(subject, wait_ns)} waits for the host {subject.amount(wait_ns)}"
    subject.explained.add(causes)
    if 2 * total_ns(cause for cause in causes if cause.kind == UNKNOWN.kind) > wait_ns:
        return Finding("host_wait", f"{text}, mostly in code that the trace does not show.", None, wait_ns)
    lines, stake_ns = _longest([cause for cause in causes if cause.kind != UNKNOWN.kind]), wait_ns
    text += f"; for {percent(total_ns(lines), wait_ns)} of that the host is {_doing(lines)}."
    if lines[0].kind in _HAS_A_SETTING:
        advice, stake_ns = _setting(subject, lines)
        text += f" {advice}"
    elif lines[0].kind == "python" and lines[0].cause not in subject.between_launches:
        if not _makes_data(subject):
            # Nothing shows that this work could be done at another time.
            return Finding("host_wait", text, None, stake_ns, lines[0].source, claims_saving=False)
        advice, stake_ns = _work_ahead(subject, wait_ns)
        text += f" {advice}"
    elif lines[0].cause == LAUNCHING_GRAPHS and not subject.analysis.true_step:
        text += " Profiling slows graph launches, so this may not happen unobserved."
    return Finding("host_wait", text, None, stake_ns, lines[0].source)


def _setting(subject: Subject, lines: list[CauseTime]) -> tuple[str, int]:
    """Name the setting that removes a cause, and find its stake."""
    if lines[0].kind != DATA_LOADER.kind:
        return f"{remedies.COLLECT_LESS}.", total_ns(lines)
    # Workers that are there already cost their hand-over already.
    batch = [] if workers_set_the_pace(subject.analysis) else _batch(subject)
    return _with_hand_over(subject, subject.dialect.say(remedies.MORE_WORKERS), total_ns(lines), batch)


def _makes_data(subject: Subject) -> bool:
    """Tell whether the host's work prepares data for the GPU, in that the GPU's longest wait ends with an upload."""
    ops = subject.work.all_ops
    if not ops:
        return False
    longest = max(ops, key=lambda op: op.gap_ns)
    # The wait before the first op is whatever the ops and the other waits leave of the step.
    windows, step = subject.analysis.labelled.steps, subject.analysis.labelled.step[ops[0].events[0]]
    step_ns = int(windows.end[step] - windows.start[step]) if subject.steps and step >= 0 else 0
    before_first_ns = step_ns - sum(op.gap_ns + op.time_ns for op in ops)
    return is_upload((ops[0] if before_first_ns > longest.gap_ns else longest).kernels[0])


def _work_ahead(subject: Subject, wait_ns: int) -> tuple[str, int]:
    """Advise doing the host's work earlier, and find its stake. Workers are named only where they would win most."""
    batch = _batch(subject)
    if PYTORCH not in subject.dialect.names or 2 * len(batch) * subject.samples * _PINNED_HAND_OVER_NS > wait_ns:
        return f"{remedies.WORK_AHEAD[remedies.ANY]}.", wait_ns
    return _with_hand_over(subject, remedies.WORK_AHEAD[PYTORCH], wait_ns, batch)


def _opening(subject: Subject, wait_ns: int) -> str:
    """Say what the figure leaves out. The findings are ranked later, so this one may be read first."""
    # Launches are accounted for even where they are too few for a finding.
    if subject.idle.waiting_for_host_ns == wait_ns:
        return "The GPU"
    explained = (cause for cause in subject.idle.causes if cause.by_host and subject.explained.lost_ns[cause.cause])
    is_launching = all(cause.cause in subject.between_launches for cause in explained)
    return f"Apart from {'launches' if is_launching else 'launches and what other findings name'}, the GPU"


def _batch(subject: Subject) -> list[Signature]:
    """Find the uploads of a step's batch, one for each tensor. They are taken to be its longest run of uploads."""
    kernels = (kernel for op in subject.work.all_ops for kernel in op.kernels)
    return max((list(run) for uploads, run in groupby(kernels, is_upload) if uploads), key=len, default=[])


def _with_hand_over(subject: Subject, change: str, wait_ns: int, batch: list[Signature]) -> tuple[str, int]:
    """Finish the advice to move work into a DataLoader's workers, and find its stake.

    Workers win the whole wait back, but for handing each batch over. That is said only where it is notable."""
    span_ns, tensors = subject.idle.span_ns, len(batch) * subject.samples
    if subject.analysis.true_step is None or tensors * _HAND_OVER_NS <= NOTABLE * span_ns:
        return f"{change}.", wait_ns
    advice = f"{change}. {remedies.RECEIVE_IN_A_THREAD}." if all(map(is_pageable_copy, batch)) else f"{change}."
    least_ns = max(wait_ns - tensors * _PINNED_HAND_OVER_NS, 0)
    stake_ns = (least_ns + wait_ns) // 2
    saving = time_range(least_ns / subject.samples, wait_ns / subject.samples)
    return f"{advice} That would save {saving} a step ({percent(stake_ns, span_ns)}).", stake_ns


def _longest(causes: list[CauseTime]) -> list[CauseTime]:
    """Find the cause with the most waiting. It is listed once for each line on which it was seen, longest first."""
    waits = Counter[tuple[str, str]]()
    for cause in causes:
        waits[cause.kind, cause.name] += cause.wait_ns
    return [cause for longest, _ in waits.most_common(1) for cause in causes if (cause.kind, cause.name) == longest]


def _doing(lines: list[CauseTime]) -> str:
    first, name = lines[0], lines[0].text
    if first.source and percent(first.wait_ns, total_ns(lines)) != percent(1, 1):
        name = f"{first.name}, longest at {os.path.basename(first.source)}"
    return _DOING.get(first.kind, "in {}").format(name)
