"""The run's summary, from made-up messages and samples whose truth is known."""

import ast
import fnmatch
import random

import pytest

from kernelmark.adapters.activities import ACTIVITIES
from kernelmark.collect.followed import _lasting_cost_ns
from kernelmark.collect.run_clock import RunClock
from kernelmark.collect.run_summary import WindowFacts
from kernelmark.record import messages
from kernelmark.record.logs import HEADER_BYTES
from kernelmark.record.samples import Activity, Sample
from tests.support.environment import ROOT
from tests.support.program import US, Program

MS = 1_000_000
THREAD, KEY = 7, (0, False)


class Process:
    def __init__(self):
        self.clock, self.now, self._places = RunClock(0), 500 * MS, {}
        self.clock.take(messages.LoopFound("train.py:1", 9, None))

    def step(self, *stays, state="unwatched", signature=0):
        """Each stay is a line, its milliseconds and perhaps an activity."""
        start, host = self.now, self.clock.host
        for line, length, *activity in stays:
            if line not in self._places:
                self._places[line] = HEADER_BYTES + len(host.places)
                host.places += f"train.py:{line}\nmain\0".encode()
            host.add_samples([Sample(self.now, THREAD, THREAD, self._places[line], *activity or [Activity.NONE])])
            self.now += round(length * MS)
        self.clock.take(messages.Steps(0, start, self.now, 1, 1, signature, state, THREAD, False, True))
        self.clock.advance(is_final=True)

    def run(self, window=None):
        run = self.clock.run(KEY, window, self.now + 100 * MS)
        assert sum(part.wall_ns for part in run.parts) == run.wall_ns == self.now + 100 * MS
        assert sum(stretch.count for stretch in run.stretches) == run.steps
        return run


def parts(run):
    return {(part.kind, part.source): round(part.wall_ns / MS) for part in run.parts}


def test_each_line_has_its_time_in_our_own_hooks():
    process = Process()
    for _ in range(50):
        process.step((2, 0.6), (2, 0.1, Activity.OWN_HOOKS), (3, 0.3))
    lines = [(line.source, line.mean_ns, line.in_hooks_ns) for line in process.run().true_steps[0].host]
    assert lines == [("train.py:2", 700 * US, 100 * US), ("train.py:3", 300 * US, 0)]


@pytest.mark.parametrize("pattern", [pattern for pattern, activity in ACTIVITIES if activity == Activity.OWN_HOOKS])
def test_each_pattern_for_our_own_hooks_names_a_function_of_ours(pattern):
    file, function = pattern.removeprefix("*/").split(":")
    tree = ast.parse((ROOT / "src" / file).read_text())
    assert fnmatch.filter([node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)], function)


def test_a_wait_in_every_fourth_step_is_in_the_mean_and_one_stall_is_not():
    process = Process()
    for number in range(103):
        process.step((2, 10), (3, 80 * (number % 4 == 0)), (4, 900 * (number == 51)))
    run = process.run()
    assert (run.mean_step_ns, parts(run)["stall", "train.py:4"]) == (30 * MS, 880)
    assert {line.source: line.mean_ns for line in run.true_steps[0].host if line.mean_ns} == {
        "train.py:2": 10 * MS,
        "train.py:3": 20 * MS,
    }


def test_a_recompilation_is_a_part_with_its_line():
    process = Process()
    for number in range(60):
        process.step((2, 10), *[(5, 2800, Activity.COMPILING), (6, 0)] * (number == 20))
    run = process.run()
    assert (run.mean_step_ns, parts(run)["compilation", "train.py:5"], parts(run)["steps", None]) == (
        10 * MS,
        2800,
        600,
    )


def test_only_compilation_after_the_first_steps_is_mid_run():
    process = Process()
    for number in range(60):
        process.step((2, 10), *[(5, 700, Activity.COMPILING), (6, 0)] * (number in (0, 20, 21)))
    (compilation,) = [part for part in process.run().parts if part.kind == "compilation"]
    assert (compilation.wall_ns, compilation.mid_run_ns, compilation.count) == (2100 * MS, 1400 * MS, 3)


@pytest.mark.parametrize(("count", "notes"), [(42, ["may differ by 27%."]), (1802, [])])
def test_a_mean_of_few_uneven_steps_is_called_uncertain(count, notes):
    process = Process()
    for number in range(count):
        process.step((2, 4 if number % 10 else 20))
    assert [note[-18:] for note in process.run().notes] == notes


def test_a_long_warm_up_is_left_out_and_a_window_in_it_is_called_untypical():
    process = Process()
    for number in range(144):
        process.step((2, 140 if number < 48 else 12), state="watched" if 10 <= number < 30 else "unwatched")
    run = process.run(WindowFacts(1900 * MS, {0: ["step"]}))
    assert (run.mean_step_ns, "not typical" in run.notes[0]) == (12 * MS, True)


def test_a_window_that_lacks_a_common_kind_of_step_is_called_untypical():
    process = Process()
    for number in range(102):
        process.step((2, 10), signature=int(number % 4 == 0))
    run = process.run(WindowFacts(10**12, {0: ["decode"]}))
    assert [(steps.kinds, steps.count) for steps in run.true_steps] == [(["decode"], 75), ([], 25)]
    assert "25% of the steps made other calls" in run.notes[0]


@pytest.mark.parametrize(
    ("lasting_ms", "mean_ms", "true_steps"), [(0.5, 2, 8), (0.3, 2, 8), (0.2, 2.4, 40), (0, 2.4, 40)]
)
def test_steps_after_a_profiler_count_unless_it_may_explain_most_of_their_growth(lasting_ms, mean_ms, true_steps):
    process = Process()
    for number in range(42):
        process.step((2, 2 if number < 10 else 2.5), state="unwatched" if number < 10 else "slowed")
    run = process.run(WindowFacts(10**12, lasting_cost_ns=lasting_ms * MS))
    assert (run.mean_step_ns, run.true_steps[0].count) == (mean_ms * MS, true_steps)


def test_steps_after_a_profiler_count_where_the_earlier_ones_are_too_uneven_for_a_mean():
    process = Process()
    for number in range(102):
        process.step((2, (350 if number % 2 else 50) + 8 * (number > 8)), state="slowed" if number > 8 else "unwatched")
    assert process.run(WindowFacts(10**12, lasting_cost_ns=8 * MS)).true_steps[0].count == 100


@pytest.mark.parametrize(
    ("lasting_ms", "mean_ns", "note"),
    [(0.2, 10 * MS, None), (1, 10 * MS, "may have added up to 10%"), (4, None, "true time is not known")],
)
def test_with_no_step_before_the_profiler_its_lasting_cost_is_stated(lasting_ms, mean_ns, note):
    process = Process()
    for number in range(30):
        process.step((2, 15 if number < 10 else 10), state="watched" if number < 10 else "slowed")
    run = process.run(WindowFacts(0, lasting_cost_ns=lasting_ms * MS))
    assert (run.mean_step_ns, [note in each for each in run.notes]) == (mean_ns, [True] * bool(note))


def test_the_turns_of_an_unfinished_step_are_not_shared_among_the_others():
    clock = RunClock(0)
    for loop in messages.LoopFound("train.py:1", 9, None), messages.LoopFound("train.py:2", 5, 0):
        clock.take(loop)
    for turn in range(5 * 8 + 7):
        clock.take(messages.Steps(1, turn * MS, (turn + 1) * MS, 1, 1, 0, "unwatched", THREAD, False, True))
        if turn % 8 == 7:
            clock.take(messages.Steps(0, (turn - 7) * MS, (turn + 1) * MS, 1, 1, 0, "unwatched", THREAD, False, True))
    clock.advance(is_final=True)
    assert [loop.turns_per_step for loop in clock.run(KEY, None, None).inner_loops] == [8]


def test_micro_batches_are_counted_without_the_first_step_which_has_only_its_last():
    process = Process()
    for number, turns in enumerate([1] + [4] * 9):
        process.clock.take(messages.Steps(0, number * MS, (number + 1) * MS, 1, turns, 0, "unwatched", 7, True, True))
    process.clock.advance(is_final=True)
    assert [loop.turns_per_step for loop in process.clock.run((0, True), None, None).inner_loops] == [4]


def test_an_inner_loop_is_timed_in_the_true_steps_alone():
    """The first and the watched steps have slow turns, also where the profiler was not recording those very turns."""
    clock, now = RunClock(0), 0
    for loop in messages.LoopFound("train.py:1", 9, None), messages.LoopFound("train.py:2", 5, 0):
        clock.take(loop)
    for state, turn_ms in [("unwatched", 4)] * 2 + [("unwatched", 3)] * 3 + [("watched", 5)] * 3:
        start = now
        for _ in range(8):
            clock.take(messages.Steps(1, now, now := now + turn_ms * MS, 1, 1, 0, "unwatched", THREAD, False, True))
        clock.take(messages.Steps(0, start, now, 1, 1, 0, state, THREAD, False, True))
    clock.advance(is_final=True)
    run = clock.run(KEY, None, None)
    assert (run.mean_step_ns, [loop.mean_ns for loop in run.inner_loops]) == (24 * MS, [3 * MS])


@pytest.mark.parametrize("growth", [0, 0.5])
def test_a_long_run_stays_small_and_shows_its_drift(growth):
    process, chance, count = Process(), random.Random(0), 12_000
    for number in range(count):
        process.step((2, chance.uniform(9, 11) * (1 + growth * number / count)))
    run = process.run()
    assert (run.steps, len(run.stretches) <= 1000) == (count, True)
    assert run.mean_step_ns == pytest.approx(10 * MS * (1 + growth / 2), rel=0.01)
    assert parts(run).get(("drift", None), 0) == pytest.approx(count * 10 * growth * 3 / 8, rel=0.05)


@pytest.mark.parametrize(("slow_steps", "has_drifted"), [(20, False), (50, True)])
def test_a_burst_of_slow_steps_at_the_end_is_no_drift(slow_steps, has_drifted):
    process, chance = Process(), random.Random(0)
    for number in range(100):
        process.step((2, chance.uniform(9, 11) * (3 if number >= 100 - slow_steps else 1)))
    assert (("drift", None) in parts(process.run())) == has_drifted


def test_the_gpus_lag_gives_steps_their_length_when_the_host_runs_ahead():
    clock = RunClock(0)
    clock.take(messages.LoopFound("train.py:1", 9, None))
    for number in range(31):
        clock.take(messages.Lag((1 + number) * MS, number * 19 * MS))
    for number in range(30):
        clock.take(messages.Steps(0, (1 + number) * MS, (2 + number) * MS, 1, 1, 0, "unwatched", THREAD, False, True))
    clock.advance(is_final=True)
    assert clock.run(KEY, None, 700 * MS).mean_step_ns == 20 * MS


def test_a_profiler_may_leave_half_of_a_kernels_launch_and_all_of_a_graphs():
    program = Program()
    for _ in range(10):
        program.kernel("gemm")
    program.launch(program.graph("graph", ["layer"]))
    # Each launch of this program takes 2 µs.
    assert _lasting_cost_ns(program.labelled().trace) == 10 * US + 2 * US
