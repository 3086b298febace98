"""A graph whose replays are much longer than their kernels.

The GPU needs up to a microsecond to go from one node to the next, so 1,000 kernels of 2 µs lose up to a third of their
replay. Fuse them into fewer, larger kernels.
"""

from kernelmark.advise.changes import a_replay_of
from kernelmark.advise.finding import NOTABLE, WORTH_A_WORD, Finding
from kernelmark.advise.subject import Subject
from kernelmark.analyse.faults import may_lack_iterations
from kernelmark.analyse.waits import INSIDE_REPLAYS
from kernelmark.model.units import count, percent, time


def check(subject: Subject) -> Finding | None:
    if subject.part.unit != "replay":
        return None
    table = subject.table
    gaps, elapsed = table.gaps.median_ns, table.elapsed.median_ns
    if gaps <= NOTABLE * elapsed:
        return None
    labelled = subject.analysis.labelled
    if may_lack_iterations(labelled)[labelled.replay[subject.part.events[0]]]:
        return None
    # Merging kernels, which an earlier rule may have advised, takes their gaps away too.
    stake = subject.explained.rest_ns(INSIDE_REPLAYS, gaps * table.samples)
    if stake <= NOTABLE * elapsed * table.samples:
        return None
    if subject.analysis.true_step:
        # The true step may be too short for gaps as wide as the profiler makes them.
        stake = min(stake, subject.idle.inside_replays_ns)
        if stake <= WORTH_A_WORD * subject.idle.span_ns:
            return None
    replay = a_replay_of(subject.analysis, subject.part)
    text = (
        f"Gaps between kernels are {percent(gaps, elapsed)} of {replay} ({time(gaps)} around "
        f"{count(table.events / table.samples)} kernels). Fewer, larger kernels would close them; "
        "profiling widens them."
    )
    return Finding("gaps", text, None, stake)
