"""The step in true time, against a simulator whose unwatched steps are the oracle."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kernelmark as km
from kernelmark.api.result import Result
from kernelmark.model.run import HostTime, InnerLoop, TrueSteps
from tests.analyse.test_steps import stepped
from tests.support.made import add_true_step
from tests.support.simulator import LOOP, MS, US, Hook, Launch, Replay, Request, Sync, Wait, simulate

WAIT, SYNC = 50, 60
LAUNCH_BOUND = Launch(10, kernels=30, host_ns=60 * US, gpu_ns=20 * US, lines=10)
BOUND_BY_GPU = Launch(10, kernels=30, host_ns=60 * US, gpu_ns=400 * US, lines=10)
BOUND_BY_GPU_UNTIL_WATCHED = Launch(10, kernels=30, host_ns=100 * US, gpu_ns=160 * US, lines=10)
PROGRAMS = {
    "launch-bound": lambda wait: [wait, LAUNCH_BOUND, Sync(SYNC)],
    "never synchronised": lambda wait: [wait, LAUNCH_BOUND],
    "bound by the GPU": lambda wait: [wait, BOUND_BY_GPU, Sync(SYNC)],
    "bound by the GPU until watched": lambda wait: [wait, BOUND_BY_GPU_UNTIL_WATCHED, Sync(SYNC)],
    "a graph": lambda wait: [wait, Replay(10), Sync(SYNC)],
}
WITHOUT_EVERY_FOURTH = [number for number in range(26) if number % 4]


def steps_of(simulation):
    """The JSON's steps, checked against the program's clock."""
    steps = simulation.result.report().to_dict()["steps"]
    assert (steps["true_time"], steps["source"]) == (True, LOOP)
    assert steps["mean_ns"] == pytest.approx(simulation.mean_step_ns, abs=1)
    assert steps["graph_ns"] + steps["eager_ns"] + steps["idle_ns"] == steps["mean_ns"]
    assert sum(cause["wait_ns"] for cause in steps["causes"]) == steps["idle_ns"]
    return steps


def wait_ns(steps, line):
    return sum(cause["wait_ns"] for cause in steps["causes"] if cause["source"] == f"/src/train.py:{line}")


def text_of(result):
    return " ".join(result.report().render().split())


@pytest.mark.parametrize("every", [1, 4])
@pytest.mark.parametrize(("length_ms", "overhead"), [(1, 1.0), (5, 0.5), (20, 0.0)])
@pytest.mark.parametrize("program", PROGRAMS)
def test_a_planted_wait_is_named_and_measured_within_a_tenth(program, length_ms, overhead, every):
    wait = Wait(WAIT, every, ns=length_ms * MS)
    # One sample places a wait of 1 ms only to a fifth, so that needs a hundred waits.
    simulation = simulate(PROGRAMS[program](wait), overhead=overhead, unwatched=range(400 if length_ms == 1 else 40))
    steps = steps_of(simulation)
    assert wait_ns(steps, WAIT) == pytest.approx(wait.ns / every, rel=0.1)
    assert wait_ns(steps, SYNC) < 20 * US


@pytest.mark.parametrize(
    "watched", [[0, 1, 4, 5, 8, 9, 12, 13], [1, 2, 3, 4, 5, 6, 7, 9, 10, 11], WITHOUT_EVERY_FOURTH], ids=len
)
@pytest.mark.parametrize("hidden_ms", [0, 8])
def test_a_periodic_wait_counts_as_often_as_the_run_has_it_and_not_the_window(watched, hidden_ms):
    wait, graph = Wait(WAIT, 4, ns=20 * MS), Replay(10, gpu_ns=8 * MS)
    body = [graph, wait, Sync(SYNC)] if hidden_ms else [wait, graph, Sync(SYNC)]
    steps = steps_of(simulate(body, watched=watched, overhead=0.5))
    assert wait_ns(steps, WAIT) == pytest.approx((20 - hidden_ms) * MS / 4, rel=0.05)


@pytest.mark.parametrize("watched", [range(20), WITHOUT_EVERY_FOURTH], ids=["seen", "unseen"])
def test_a_wait_behind_queued_work_costs_nothing(watched):
    simulation = simulate([Replay(10, gpu_ns=30 * MS), Wait(WAIT, 4, ns=20 * MS), Sync(SYNC)], watched=watched)
    assert wait_ns(steps_of(simulation), WAIT) < 50 * US
    assert simulation.result.report().findings == []


@pytest.mark.parametrize(
    ("body", "cost_us"),
    [
        ([*[Hook(10), Launch(10, kernels=3)] * 8, Sync(SYNC)], 800),
        ([Hook(10), Launch(10, kernels=3)] * 8, 800),
        ([Wait(WAIT), Hook(10, ns=300 * US), Replay(10), Sync(SYNC)], 300),
        ([*[Hook(10), Launch(10, kernels=3, gpu_ns=200 * US)] * 8, Sync(SYNC)], 100),
        ([Hook(10), Launch(10, kernels=3, gpu_ns=200 * US)] * 8, 0),
        ([Replay(10), Hook(20, ns=500 * US), Sync(SYNC)], 0),
        ([Request(WAIT), *[Hook(10), Launch(10, kernels=3)] * 8, Sync(SYNC)], 0),
    ],
    ids=["launch-bound", "no sync", "before a graph", "only the first", "GPU-bound", "after a graph", "a server"],
)
def test_our_own_hooks_are_taken_out_of_the_step_as_far_as_they_held_up_the_gpu(body, cost_us):
    alone = simulate([action for action in body if not isinstance(action, Hook)], queue_depth=30)
    hooked = simulate(body, overhead=2.0, queue_depth=30)
    assert hooked.mean_step_ns - alone.mean_step_ns == pytest.approx(cost_us * US, abs=30 * US)
    steps = hooked.result.report().to_dict()["steps"]
    assert steps["mean_ns"] == pytest.approx(alone.mean_step_ns, rel=0.015, abs=40 * US)
    assert steps["graph_ns"] + steps["eager_ns"] + sum(each["wait_ns"] for each in steps["causes"]) == steps["mean_ns"]
    # A cost of about 1% of the step is not worth a sentence.
    assert ("longer in the run, which is taken out here" in text_of(hooked.result)) == (cost_us > 100)


def test_a_brief_sync_just_before_a_wait_is_not_taken_for_part_of_it():
    body, watched = [Wait(WAIT, 4, ns=5 * MS), Launch(10, lines=25), Sync(SYNC)], [1, 2, 3, 4, 5, 6, 7, 9, 10, 11]
    steps = steps_of(simulate(body, seed=101, overhead=1.0, watched=watched))
    assert wait_ns(steps, WAIT) == pytest.approx(5 * MS / 4, rel=0.1)


def test_a_wait_that_only_the_slowed_host_exposes_costs_nothing():
    simulation = simulate([BOUND_BY_GPU_UNTIL_WATCHED, Wait(WAIT, ns=MS), Sync(SYNC)], overhead=1.0)
    assert simulation.result._analysis.step_summary.idle_ns > 2 * MS
    assert steps_of(simulation)["idle_ns"] < 200 * US


def test_a_wait_that_outlasts_a_full_queue_costs_the_rest():
    simulation = simulate([Wait(WAIT, 4, ns=20 * MS), BOUND_BY_GPU], queue_depth=30, overhead=0.5)
    assert wait_ns(steps_of(simulation), WAIT) == pytest.approx(simulation.idle_by_source["/src/train.py:50"], rel=0.1)


@pytest.mark.parametrize("seed", range(3))
def test_brief_lines_that_the_window_sampled_unevenly_still_take_their_whole_time(seed):
    body = [Wait(WAIT, 4, ns=20 * MS), Launch(10, gpu_ns=100 * US, lines=25)]
    simulation = simulate(body, seed=seed, queue_depth=128)
    assert wait_ns(steps_of(simulation), WAIT) == pytest.approx(simulation.idle_by_source["/src/train.py:50"], rel=0.1)


def test_a_line_that_waits_for_room_in_the_queue_is_no_cause():
    steps = steps_of(simulate([BOUND_BY_GPU], queue_depth=500, kernel_overhead=-0.04))
    assert {cause["kind"] for cause in steps["causes"] if cause["wait_ns"] > 50 * US} <= {"missing"}


def test_a_wait_keeps_its_length_where_the_profiler_slows_the_kernels_too():
    simulation = simulate([Wait(WAIT, ns=MS), Replay(10, gpu_ns=20 * MS), Sync(SYNC)], kernel_overhead=0.03)
    steps = steps_of(simulation)
    assert (wait_ns(steps, WAIT), steps["graph_ns"]) == pytest.approx((MS, 20 * MS), rel=0.05)


def test_a_stall_in_the_window_is_no_cost_of_the_true_step():
    stall = Wait(10, every=1000, phase=503, ns=100 * MS)
    simulation = simulate([stall, Launch(10), Sync(SYNC)], watched=range(500, 520), overhead=0.5)
    causes = steps_of(simulation)["causes"]
    assert (causes[0]["name"], causes[1]["wait_ns"] < 50 * US) == ("launching kernels", True)


def test_the_data_loaders_wait_has_its_line_and_its_true_saving():
    body = [Wait(WAIT, 2, ns=30 * MS, in_data_loader=True), LAUNCH_BOUND, Sync(SYNC)]
    report = simulate(body, overhead=1.0, watched=[0, 1, 3, 5, 6, 7, 9, 11]).result.report()
    first = report.findings[0]
    assert (first.kind, first.source, "num_workers" in first.text) == ("host_wait", "/src/train.py:50", True)
    assert first.stake_ns / report.steps.count == pytest.approx(15 * MS, rel=0.02)


@pytest.mark.parametrize(
    ("kind", "body", "changed"),
    [
        ("launch_bound", [Launch(10, lines=25), Sync(SYNC)], [Replay(10, gpu_ns=MS), Sync(SYNC)]),
        (
            "synchronisation",
            [Wait(WAIT, ns=4 * MS), BOUND_BY_GPU_UNTIL_WATCHED, Sync(SYNC)],
            [Wait(WAIT, ns=4 * MS), BOUND_BY_GPU_UNTIL_WATCHED],
        ),
    ],
)
def test_a_saving_is_what_the_change_saves_without_a_profiler(kind, body, changed):
    before, after = simulate(body, overhead=1.0), simulate(changed)
    report = before.result.report()
    [finding] = [finding for finding in report.findings if finding.kind == kind]
    assert finding.stake_ns / report.steps.count == pytest.approx(before.mean_step_ns - after.mean_step_ns, rel=0.1)
    assert finding.source == ("/src/train.py:60" if kind == "synchronisation" else None)


def two_kinds(**options):
    """Every fourth step has a second graph and a wait: steps of 2 ms, and of 2 + 6 + 4."""
    extra = Replay(11, 4, gpu_ns=6 * MS, graph="update"), Sync(SYNC + 1, 4), Wait(WAIT, 4, ns=4 * MS)
    return simulate([Replay(10, gpu_ns=2 * MS), Sync(SYNC), *extra], overhead=0.5, **options)


def test_kinds_have_their_true_times_and_the_runs_weights():
    simulation = two_kinds(watched=[0, 1, 4, 5, 8, 9])
    steps = steps_of(simulation)
    kinds = sorted(steps["kinds"], key=lambda kind: kind["mean_ns"])
    assert [kind["share"] for kind in kinds] == pytest.approx([0.75, 0.25])
    assert [kind["mean_ns"] for kind in kinds] == pytest.approx([2 * MS, 12 * MS], rel=0.02)
    assert (steps["graph_ns"], wait_ns(steps, WAIT)) == pytest.approx((3.5 * MS, MS), rel=0.03)
    rows = {row["label"]: row["step_ns"] for row in simulation.result.report().to_dict()["rows"]}
    assert rows["net/update"] == pytest.approx(1.5 * MS, rel=0.02)


def test_a_kind_in_which_the_host_runs_ahead_keeps_its_own_gpu_time():
    body = [Replay(10, gpu_ns=5 * MS), Replay(11, 2, 1, gpu_ns=MS, graph="update"), Sync(SYNC, 2, 1)]
    kinds = steps_of(simulate(body, overhead=0.5))["kinds"]
    assert sorted(kind["mean_ns"] for kind in kinds) == pytest.approx([5 * MS, 6 * MS], rel=0.02)


def test_kinds_that_the_window_lacks_are_a_part_of_their_own():
    simulation = two_kinds(watched=WITHOUT_EVERY_FOURTH)
    first = steps_of(simulation)["causes"][0]
    assert (first["kind"], first["wait_ns"]) == ("missing", pytest.approx(3 * MS, rel=0.02))
    rows = [line.split() for line in simulation.result.report().render().splitlines()]
    assert float(next(row for row in rows if row[:1] == ["idle"])[1]) < 0.1


def test_the_report_says_once_which_figures_are_from_which_steps():
    result = simulate([Launch(10), Sync(SYNC)], overhead=1.0).result
    result._labelled.trace.run.inner_loops = [InnerLoop("/src/train.py:4", 4, 500 * US, "micro_batches")]
    text = text_of(result)
    assert (
        "Step: 2.02 ms A step is a turn of the loop at train.py:1. Inside it, the loop at train.py:4 turns 4 times "
        "(micro-batches, 500 µs each). The step and its idle time are means over 200 steps with no profiler. "
        "The kernels' times are from 20 watched steps of 4.02 ms."
    ) in text
    assert text.count("4.02") == 1


def test_a_saved_file_gives_the_same_true_step(tmp_path):
    result = km.load(km.__path__[0] + "/demo/labelled.json.gz")
    labelled = add_true_step(result._labelled, result.report().steps.mean_ns - MS)
    Result(labelled).export(tmp_path / "saved.json.gz")
    steps = km.load(tmp_path / "saved.json.gz").report().steps
    assert (steps.is_true_time, steps.causes) == (True, Result(labelled).report().steps.causes)


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ({"mean_step_ns": None, "true_steps": []}, "No step of the run was timed without a profiler."),
        ({"source": "/src/train.py:7"}, "The run was timed by the loop at train.py:7, and not by these steps."),
        ({"true_steps": [TrueSteps([], 9, MS)]}, "The window has none of the kinds of step that ran without"),
        ({"mean_step_ns": 500 * US}, "a step takes 500 µs, which is less than its GPU work in the window (1.00 ms)."),
    ],
)
def test_without_a_true_step_the_report_is_in_watched_time_and_says_why(change, why):
    result = simulate([Launch(10), Sync(SYNC)], overhead=1.0, unwatched=range(9)).result
    for name, value in change.items():
        setattr(result._labelled.trace.run, name, value)
    report, text = result.report(), text_of(result)
    assert (report.steps.is_true_time, report.steps.mean_ns) == (False, pytest.approx(4 * MS, rel=0.02))
    assert ("under the profiler" in text, why in text, "cut the step" in text) == (True, True, False)
    assert ("launch_bound" in [finding.kind for finding in report.findings]) == ("less than" not in why)


@pytest.mark.filterwarnings("error")
@settings(max_examples=120, derandomize=True, deadline=None, database=None)
@given(stepped(), st.integers(1, 400), st.integers(0, 300), st.booleans())
def test_on_any_window_the_true_step_adds_up(analysis, mean_ns, line_ns, in_data_loader):
    labelled = add_true_step(analysis.labelled, mean_ns)
    labelled.trace.run.true_steps[0].host = [HostTime("f", "a.py:1", line_ns, in_data_loader)]
    report = Result(labelled).report()
    if (steps := report.steps) and steps.is_true_time:
        assert steps.mean_ns == mean_ns
        for split in steps, *steps.kinds, *steps.devices:
            assert split.graph_ns + split.eager_ns + split.idle_ns == split.mean_ns
        assert sum(cause.wait_ns for cause in steps.causes) == steps.idle_ns
        assert all(cause.wait_ns > 0 for cause in steps.causes)
        assert "Step: " in report.render()
