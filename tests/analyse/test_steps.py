"""A step is its graphs, its eager work and its idle time, and each wait has a cause."""

import csv
import io
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernelmark.analyse.analysis import Analysis
from kernelmark.api.result import Result, load
from kernelmark.model.kinds import RangeKind
from kernelmark.model.trace import Track
from tests.support.environment import DATA
from tests.support.made import Made, add_true_step

US, MS = 1000, 1_000_000


def training(wait, *, steps=5, sync=False):
    """Each step waits 5 ms for the host, launches 2 ms of graph and 1 ms of eager work, and lasts 8 ms and 20 µs."""
    made = Made()
    graph = made.graph("g", ["net/a", "net/b"])
    for step in range(steps):
        now = step * (8 * MS + 20 * US)
        made.range(f"ProfilerStep#{step}", now, 8 * MS + 20 * US)
        wait(made, now)
        now += 5 * MS + 10 * US
        made.replay(graph, [(now, MS), (now + MS + 10 * US, MS)], call=(now - 10 * US, 10 * US))
        made.eager("optimizer", now + 2 * MS + 10 * US, MS, call=(now + US, US))
        if sync:
            made.range("aten::item", now + 3 * US, 3 * MS + 7 * US, RangeKind.COMPOSITE_OP)
            made.range("aten::_local_scalar_dense", now + 4 * US, 3 * MS + 6 * US, RangeKind.OP)
            made.range("step", now, 3 * MS, RangeKind.PYTHON, fields={"source": "train.py:40"})
            made.call("cudaStreamSynchronize", now + 5 * US, 3 * MS + 5 * US)
    return made


def causes(report):
    return {cause.text: cause.wait_ns for cause in report.steps.causes}


def sampled(made, now):
    made.range("tokenise", now, 5 * MS, RangeKind.PYTHON, fields={"source": "/src/data.py:7"})


def loading(made, now):
    sampled(made, now)
    made.range("DataLoader", now, 5 * MS, RangeKind.DATA_LOADER)
    made.range("aten::stack", now + MS, MS, RangeKind.OP)


def collecting(made, now):
    loading(made, now)
    made.range("garbage collection", now, 5 * MS, RangeKind.GC, thread=Track(100, 2))


def small_ops(made, now):
    for at in range(now, now + 5 * MS, 100 * US):
        made.range(f"aten::op{at}", at, 100 * US, RangeKind.OP)


@pytest.mark.parametrize(
    ("wait", "cause"),
    [
        (sampled, "tokenise (data.py:7)"),
        (loading, "DataLoader (data.py:7)"),
        (collecting, "garbage collection"),
        (small_ops, "dispatching ops"),
        (lambda made, now: made.range("aten::mm", now, 5 * MS, RangeKind.OP), "aten::mm"),
        (lambda made, now: made.range("schedule", now, 5 * MS), "schedule"),
        (lambda made, now: made.call("cudaMalloc", now, 5 * MS), "cudaMalloc"),
        (lambda made, now: made.range("elsewhere", now, 5 * MS, thread=Track(100, 2)), "other host code"),
    ],
)
def test_a_planted_wait_is_named_and_measured(wait, cause):
    report = training(wait).report()
    steps = report.steps
    assert (steps.count, steps.found_by, steps.median_ns) == (5, "ranges", 8 * MS + 20 * US)
    assert (steps.graph_ns, steps.eager_ns, steps.idle_ns) == (2 * MS, MS, 5 * MS + 20 * US)
    assert causes(report) == {cause: 5 * MS, "launching graphs": 10 * US, "gaps inside replays": 10 * US}
    assert (report.findings[0].kind, report.findings[0].stake_ns) == ("host_wait", pytest.approx(25 * MS, rel=0.01))
    assert ("does not show what that host code is" in report.render()) == (cause == "other host code")


def test_the_minor_lines_of_a_function_share_a_row():
    def many_lines(made, now):
        made.range("forward", now, MS, RangeKind.PYTHON, fields={"source": "net.py:1"})
        for line in range(10):
            made.range(
                "forward", now + MS + line * 400 * US, 400 * US, RangeKind.PYTHON, fields={"source": f"net.py:2{line}"}
            )

    rows = [" ".join(line.split()) for line in training(many_lines).report().render().splitlines()]
    assert any(row.startswith("forward (10 lines of net.py) 4.000") for row in rows)
    assert any(row.startswith("forward (net.py:1) 1.000") for row in rows)


def test_a_finding_weighs_all_lines_of_a_function_and_charges_them_to_no_single_one():
    def two_functions(made, now):
        for name, line, start, length in ("log", 9, 0, 2000), ("load", 1, 2000, 1800), ("load", 2, 3800, 1200):
            made.range(name, now + start * US, length * US, RangeKind.PYTHON, fields={"source": f"a.py:{line}"})

    finding = training(two_functions).report().findings[0]
    assert "for 60% of that the host is in load, longest at a.py:1." in finding.text


def test_a_finding_gives_the_line_and_the_fix():
    first = training(loading).report().to_dict()["findings"][0]
    assert first["source"] == "/src/data.py:7"
    assert "num_workers" in first["text"]


def test_a_synchronising_call_is_named_for_its_op_and_saves_no_more_than_it_held_the_host():
    report = training(lambda made, now: None, sync=True).report()
    assert causes(report)["host code after aten::item"] == 4 * 5 * MS // 5
    [finding] = [each for each in report.findings if each.kind == "synchronisation"]
    assert (finding.source, finding.stake_ns) == ("train.py:40", 4 * (3 * MS + 5 * US))
    assert finding.text.startswith("aten::item (train.py:40)")


def test_autograds_thread_is_late_because_of_the_main_thread():
    made, autograd = Made(), Track(100, 2)
    made.eager("a", 10, 10, call=(0, 5))
    made.range("between", 20, 900, RangeKind.PYTHON)
    made.eager("a", 930, 10, kernel="backward", call=(920, 10), thread=autograd)
    assert [(cause.name, cause.wait_ns) for cause in made.report().idle.causes] == [
        ("between", 900),
        ("launching kernels", 10),
    ]


def launch_bound():
    """Steps of 10 ms in which 100 kernels run for 1 ms."""
    made = Made()
    for step in range(4):
        made.range("ProfilerStep#", step * 10 * MS, 10 * MS)
        for now in range(step * 10 * MS + 90 * US, (step + 1) * 10 * MS, 100 * US):
            made.eager("net", now, 10 * US, call=(now - US, US))
    return made.labelled()


def test_a_graph_saves_only_the_waits_that_the_unwatched_program_has():
    finding = Result(add_true_step(launch_bound(), 6 * MS)).report().findings[0]
    assert (finding.kind, finding.stake_ns) == ("launch_bound", pytest.approx(4 * 5 * MS, rel=0.001))
    assert finding.text.endswith("cut the step from 6.00 ms to about 1.00 ms.")


def test_waits_that_watching_caused_give_no_finding():
    findings = Result(add_true_step(launch_bound(), MS)).report().findings
    assert findings == []


@pytest.mark.parametrize("median_ns", [None, 6 * MS])
def test_in_watched_time_no_step_is_predicted_and_an_older_files_median_is_only_shown(median_ns):
    labelled = launch_bound()
    labelled.trace.unwatched_step_ns = median_ns
    report = Result(labelled).report()
    steps, finding = report.to_dict()["steps"], report.findings[0]
    assert (steps["true_time"], steps["mean_ns"], steps["unwatched_ns"]) == (False, 10 * MS, median_ns)
    assert (finding.kind, finding.stake_ns) == ("launch_bound", 4 * 9 * MS)
    assert finding.text.endswith("could remove that wait, but part or all of it is the profiler's.")
    unwatched = ", 6.00 ms unwatched (median)" if median_ns else ""
    assert f"Step: 10.0 ms under the profiler{unwatched}" in report.render().splitlines()


def test_kinds_have_their_own_statistics_and_stand_side_by_side():
    made = Made()
    graphs = {size: made.graph(f"size {size}", ["net/attn", "net/mlp"]) for size in (16, 8)}
    for step, size in enumerate([8, 16, 8, 8, 16, 8]):
        now = step * MS
        made.range("ProfilerStep#", now, MS)
        made.replay(graphs[size], [(now + 10, size * US), (now + 100 * US, 5 * US)], call=(now, 10))
    report = made.report()
    assert [(kind.name, kind.count, kind.graph_ns) for kind in report.steps.kinds] == [
        ("size 8", 4, 13 * US),
        ("size 16", 2, 21 * US),
    ]
    attn = next(row for row in csv.DictReader(io.StringIO(report.render("csv"))) if row["label"] == "net/attn")
    assert (attn["step_ns"], attn["kind_size_8_ns"], attn["kind_size_16_ns"]) == ("10667", "8000", "16000")
    assert ["attn", "8.00", "16.00"] in [line.split() for line in report.render().splitlines()]


def test_each_gpu_has_its_own_step():
    made = Made()
    for step in range(3):
        made.range("ProfilerStep#", 1000 * step, 1000)
        made.eager("a", 1000 * step + 10, 200, call=(1000 * step, 5))
        made.eager("b", 1000 * step + 20, 700, call=(1000 * step + 5, 5), device=1)
    steps = made.report().steps
    assert [(each.position, each.eager_ns, each.idle_ns) for each in steps.devices] == [(0, 200, 800), (1, 700, 300)]
    assert (steps.count, steps.mean_ns, steps.eager_ns) == (3, 1000, 450)


@pytest.mark.parametrize(("path", "said"), [("fit", "a scope."), ("fit/encoder", "a scope below the root.")])
def test_time_is_said_to_be_below_the_root_only_where_there_is_one(path, said):
    made = Made()
    made.eager(path, 0, MS)
    assert Result(made.labelled()).report().coverage.endswith(f"All GPU time is in {said}")


def test_the_report_on_a_real_program_opens_with_its_step():
    report = load(DATA / "steps/gpt.json.gz").report()
    steps = json.loads(report.render("json"))["steps"]
    assert steps["median_ns"] == pytest.approx(24.6 * MS, rel=0.01)
    assert steps["graph_ns"] + steps["eager_ns"] + steps["idle_ns"] == steps["mean_ns"]
    assert steps["causes"][0]["wait_ns"] == pytest.approx(11 * MS, rel=0.05)
    lines = report.render().splitlines()
    assert lines[2].startswith("Step: 24.4 ms under the profiler")
    assert sum(line.startswith("scope") for line in lines) == 1
    assert "% in GPT itself" in report.coverage


def test_without_steps_the_json_says_so():
    made = Made()
    made.eager("a", 0, 10)
    assert made.report().to_dict()["steps"] is None


spans = st.tuples(st.integers(0, 300), st.integers(0, 40))


@st.composite
def stepped(draw):
    made = Made()
    graph = made.graph("g", ["a", "b"])
    for start in range(0, 300, 100):
        made.range("ProfilerStep#", start, 100)
    for _ in range(draw(st.integers(1, 4))):
        made.replay(graph, [draw(spans), draw(spans)], call=draw(spans))
    for _ in range(draw(st.integers(0, 6))):
        made.eager("c", *draw(spans), call=draw(st.none() | spans), device=draw(st.integers(0, 1)))
    for _ in range(draw(st.integers(0, 5))):
        made.range("r", *draw(spans), draw(st.sampled_from(sorted(set(RangeKind) - {RangeKind.STEP}))))
        made.call("cudaStreamSynchronize", *draw(spans))
    return Analysis(made.labelled())


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(stepped())
def test_the_split_agrees_with_counting_nanoseconds_and_everything_adds_up(analysis):
    times, labelled, gpu = analysis.step_times, analysis.labelled, analysis.gpu
    if times is None:
        return
    device = np.array([track.device for track in labelled.trace.tracks])[gpu.track]
    for sample, step in enumerate(times.step):
        instants = np.arange(labelled.steps.start[step], labelled.steps.end[step])[:, None]
        own = device == analysis.devices[times.device[sample]].device
        running = own & (gpu.start <= instants) & (instants < gpu.start + gpu.duration)
        graphed, busy = (running & (labelled.replay >= 0)).any(axis=1).sum(), running.any(axis=1).sum()
        split = times.graph[sample], times.eager[sample], times.idle[sample]
        assert split == (graphed, busy - graphed, len(instants) - busy)
    assert all((each >= 0).all() for each in times.causes.values())
    steps, idle = analysis.step_summary, analysis.idle_in_steps
    for split in steps, *steps.kinds, *steps.devices:
        assert split.graph_ns + split.eager_ns + split.idle_ns == split.mean_ns
    assert sum(cause.wait_ns for cause in steps.causes) == steps.idle_ns
    assert sum(cause.wait_ns for cause in idle.causes if cause.by_host) == idle.waiting_for_host_ns
    for savings in idle.synchronisations, idle.launch_bound:
        assert sum(each.wait_ns for each in savings) <= idle.waiting_for_host_ns <= times.idle.sum()
