"""A GPU that has nothing to do because the host has not launched its next work.

No faster kernel wins that time back. A typical cause is a loop that loads each batch only once it is needed. Shorten
what the host does there, or do it while the GPU is still busy.
"""

import os
from collections import Counter

from kernelmark.advise import remedies
from kernelmark.advise.changes import workers_set_the_pace
from kernelmark.advise.explained import total_ns
from kernelmark.advise.finding import NOTABLE, Finding, time_range
from kernelmark.advise.subject import Subject
from kernelmark.analyse.host import DATA_LOADER, LAUNCHING_GRAPHS, UNKNOWN
from kernelmark.analyse.idle import CauseTime
from kernelmark.model.facts import PYTORCH
from kernelmark.model.transfers import is_upload
from kernelmark.model.units import percent

_DOING = {"gc": "in {}", "data_loader": "in the {}", "launch": "{}"}
_HAS_A_SETTING = "data_loader", "gc"
_HAND_OVER_NS = 3_000_000
"""The most that a step loses by taking its batch from a DataLoader's worker, which comes through a socket and shared
memory. The benchmark `costs` measures it. With `pin_memory=True` a thread does that, but takes Python's lock for it."""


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
        text += ", mostly in code that the trace does not show."
        return Finding("host_wait", text, None, wait_ns, claims_saving=False)
    lines = _longest([cause for cause in causes if cause.kind != UNKNOWN.kind])
    text += f"; for {percent(total_ns(lines), wait_ns)} of that the host is {_doing(lines)}."
    first = lines[0]
    if first.kind in _HAS_A_SETTING:
        advice, stake_ns = _setting(subject, lines)
    elif first.kind == "python" and first.cause not in subject.between_launches and _makes_data(subject):
        advice, stake_ns = _work_ahead(subject, wait_ns)
    else:
        if first.cause == LAUNCHING_GRAPHS and not subject.analysis.true_step:
            text += " Profiling slows graph launches, so this may not happen unobserved."
        # Nothing shows that this work could be left out, or done at another time.
        return Finding("host_wait", text, None, wait_ns, first.source, claims_saving=False)
    return Finding("host_wait", f"{text} {advice}", None, stake_ns, first.source)


def _setting(subject: Subject, lines: list[CauseTime]) -> tuple[str, int]:
    """Name the setting that removes a cause, and find its stake."""
    if lines[0].kind != DATA_LOADER.kind:
        return f"{remedies.COLLECT_LESS}.", total_ns(lines)
    change = subject.dialect.say(remedies.MORE_WORKERS)
    # Workers that are there already cost their hand-over already.
    if workers_set_the_pace(subject.analysis):
        return f"{change}.", total_ns(lines)
    return _with_hand_over(subject, change, total_ns(lines))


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
    if PYTORCH not in subject.dialect.names or 2 * _handing_over_ns(subject) > wait_ns:
        return f"{remedies.WORK_AHEAD[remedies.ANY]}.", wait_ns
    return _with_hand_over(subject, remedies.WORK_AHEAD[PYTORCH], wait_ns)


def _opening(subject: Subject, wait_ns: int) -> str:
    """Say what the figure leaves out. The findings are ranked later, so this one may be read first."""
    # Launches are accounted for even where they are too few for a finding.
    if subject.idle.waiting_for_host_ns == wait_ns:
        return "The GPU"
    explained = (cause for cause in subject.idle.causes if cause.by_host and subject.explained.lost_ns[cause.cause])
    is_launching = all(cause.cause in subject.between_launches for cause in explained)
    return f"Apart from {'launches' if is_launching else 'launches and what other findings name'}, the GPU"


def _handing_over_ns(subject: Subject) -> int:
    """Bound what all the steps would lose in taking their batches from workers. One that uploads none has none."""
    uploads = any(is_upload(kernel) for op in subject.work.all_ops for kernel in op.kernels)
    return subject.samples * _HAND_OVER_NS if uploads else 0


def _with_hand_over(subject: Subject, change: str, wait_ns: int) -> tuple[str, int]:
    """Finish the advice to move work into a DataLoader's workers, and find its stake.

    Workers win the whole wait back, but for handing each batch over. That is said only where it is notable."""
    span_ns, handing_over_ns = subject.idle.span_ns, _handing_over_ns(subject)
    if subject.analysis.true_step is None or handing_over_ns <= NOTABLE * span_ns:
        return f"{change}.", wait_ns
    least_ns = max(wait_ns - handing_over_ns, 0)
    stake_ns = (least_ns + wait_ns) // 2
    saving = time_range(least_ns / subject.samples, wait_ns / subject.samples)
    return f"{change}. That would save {saving} a step ({percent(stake_ns, span_ns)}).", stake_ns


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
