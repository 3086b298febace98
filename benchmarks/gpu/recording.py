"""From the end of the last replay to a printed report and to a timeline, beside torch.profiler."""

import statistics
import tempfile
import time
from pathlib import Path

import torch

import kernelmark as km
from benchmarks.gpu.common import seconds, target

NODES, REPLAYS = 1000, 200
SCOPES = 100, NODES
TURNS = 5
"""Our time is so short that one full garbage collection doubles it, so it is the median of this many profiles."""
x = torch.zeros(256, device="cuda").add_(1)


def captured(scopes):
    graph = torch.cuda.CUDAGraph()
    with km.graph(graph):
        for layer in range(scopes):
            with km.mark(f"layers.{layer}"):
                for _ in range(NODES // scopes):
                    x.add_(1)
    return graph


graphs = {scopes: captured(scopes) for scopes in SCOPES}


def replay(count=REPLAYS, scopes=SCOPES[0]):
    for _ in range(count):
        graphs[scopes].replay()
    torch.cuda.synchronize()


def record(profiler, count=REPLAYS, scopes=SCOPES[0]):
    """Profile some replays. Returns the stopped profiler, the time of the replays, and the time to stop it."""
    with profiler:
        running = seconds(lambda: replay(count, scopes))
        end = time.perf_counter()
    return profiler, running, time.perf_counter() - end


def labelled_events(profile):
    return profile.report().to_dict()["graphs"]["labelled_events"]


def time_to_report(scopes):
    """Time one profile from its last replay to the text of its report, which has the findings."""
    profile, _, stopping = record(km.profile(), scopes=scopes)
    reporting = seconds(lambda: str(profile.report()))
    whole = f"{labelled_events(profile):,} kernels labelled"
    print(f"{scopes:,} scopes: {stopping:.3f} s to stop and {reporting:.3f} s to report; {whole}", flush=True)
    return stopping + reporting


for scopes in SCOPES:
    replay(scopes=scopes)
unobserved = seconds(replay)
turns = [{scopes: time_to_report(scopes) for scopes in SCOPES} for _ in range(TURNS)]
with tempfile.TemporaryDirectory() as folder:
    our_timelines, our_replays = {}, record(km.profile())[1]
    for suffix in ".json", ".pftrace":
        ours, running, our_stop = record(km.profile())
        our_replays = min(our_replays, running)
        our_timelines[suffix] = our_stop + seconds(lambda: ours.export(Path(folder, f"ours{suffix}")))  # noqa: B023
    ours, long_replays, _ = record(km.profile(), 10 * REPLAYS)
    labelled = labelled_events(ours)

    their_replays = min(record(torch.profiler.profile())[1] for _ in range(2))
    theirs, running, their_stop = record(torch.profiler.profile())
    their_replays = min(their_replays, running)
    their_timeline = their_stop + seconds(lambda: theirs.export_chrome_trace(f"{folder}/theirs.json"))
    their_table = their_stop + seconds(theirs.key_averages)

print(f"{NODES * REPLAYS:,} kernels")
for scopes in SCOPES:
    our_table = statistics.median(turn[scopes] for turn in turns)
    ratio = their_table / our_table
    times = f"{our_table:.3f} s against {their_table:.1f} s"
    target(ratio >= 60, f"table of {scopes:,} scopes: {times}, {ratio:.0f} times sooner (at least 60)")
for suffix, our_timeline in our_timelines.items():
    ratio = their_timeline / our_timeline
    target(ratio >= 3, f"{suffix}: {our_timeline:.2f} s against {their_timeline:.1f} s, {ratio:.1f} times (at least 3)")
times = [f"{total / REPLAYS * 1e6:,.0f}" for total in (our_replays, their_replays, unobserved)]
target(
    our_replays <= 1.01 * their_replays,
    "a replay: {} µs against {} (no slower, within 1%); {} unobserved".format(*times),
)
target(labelled == 10 * NODES * REPLAYS, f"{labelled:,} of {10 * NODES * REPLAYS:,} kernels recorded and labelled")
print(f"In that long profile, a replay took {long_replays / (10 * REPLAYS) * 1e6:,.0f} µs")
