"""Which loop makes a program's steps. The programs here are real Python on a made-up clock."""

import asyncio
import contextlib
import itertools
import sys
import threading
from collections import Counter

import pytest

from kernelmark.record import interpreter
from kernelmark.runtime.loops.sites import Sites
from kernelmark.runtime.loops.tracker import Called, LoopTracker
from kernelmark.runtime.loops.tree import choose_step


class Program:
    def __init__(self, natively):
        self._sites = Sites(lambda loop: None, reads_stacks_natively=natively and interpreter.prepare_stack_reading(()))
        self._tracker, self.now, self.ended, self.evaluations = LoopTracker(self), 1, [], []

    def on_step(self, step, thread):
        self.ended.append(step)

    def on_evaluation(self, loop, start_ns, end_ns, thread):
        self.evaluations.append(end_ns - start_ns)

    def call(self, part="model", takes=10, kind=Called.MODEL, **facts):
        site = self._sites.here()
        self._root = site.loops[0]
        self._tracker.on_call((kind, site, part, part, self.now, threading.get_ident()), **facts)
        self.now += takes

    def update(self, part="optimizer"):
        self.call(part, takes=0, kind=Called.UPDATE)

    def mark(self):
        """Note that the next line begins the loop that the author means."""
        self.meant = f"{__file__}:{sys._getframe(1).f_lineno + 1}"

    def steps(self, wanted=None):
        """Check the chosen loop. Count its steps, and give the commonest length."""
        self._tracker.finish(self.now)
        loop = choose_step(self._root, wanted)
        assert loop.source == self.meant
        steps = [step for step in self.ended if step.loop is loop and step.trains == loop.trains]
        return len(steps), Counter(step.end_ns - step.start_ns for step in steps).most_common(1)[0][0]


@pytest.fixture(params=[True, False], ids=["native hash", "walked stack"])
def program(request):
    return Program(request.param)


def test_a_gan_calls_one_module_three_times_and_has_two_optimizers(program):
    program.mark()
    for _ in range(30):
        program.call("D")
        program.call("G")
        program.call("D")
        program.update("D's")
        program.call("D")
        program.update("G's")
    assert program.steps() == (30, 40)


def test_accumulation_ends_with_the_update(program):
    program.mark()
    for number in range(40):
        program.call()
        if number % 4 == 3:
            program.update()
    assert program.steps() == (10, 40)


def test_a_loop_over_micro_batches_is_part_of_the_step(program):
    program.mark()
    for _ in range(10):
        for _ in range(4):
            program.call()
        program.update()
    assert program.steps() == (10, 40)


def test_evaluation_and_checkpoints_do_not_make_the_epoch_the_step(program):
    for _ in range(5):
        program.mark()
        for _ in range(10):
            program.call()
            program.update()
        for _ in range(6):
            program.call(kind=Called.EVALUATION)
        program.now += 500
    assert (program.steps(), program.evaluations[1:]) == ((50, 10), [60] * 4)


@pytest.mark.parametrize("in_eval_mode", [False, True])
def test_a_rollout_is_part_of_the_step(program, in_eval_mode):
    program.mark()
    for _ in range(6):
        for _ in range(128):
            program.call(takes=2, kind=Called.EVALUATION if in_eval_mode else Called.MODEL)
        for _ in range(4):
            for _ in range(4):
                program.call()
                program.update()
    assert program.steps() == (6, 416)


def test_tokens_are_the_steps_of_requests_unless_step_says_otherwise(program):
    def generate():
        program.call("encoder")
        program.mark()
        for _ in range(48):
            program.call("decoder")

    line = sys._getframe().f_lineno + 1
    for _ in range(3):
        generate()
    assert program.steps() == (144, 10)
    program.meant = f"{__file__}:{line}"
    assert program.steps(f"test_loops.py:{line + 1}") == (3, 490)


def test_a_loop_over_layers_is_no_step(program):
    program.mark()
    for _ in range(12):
        for layer in range(8):
            program.call(layer)
    assert program.steps() == (12, 80)


@pytest.mark.parametrize("calls_a_module", [True, False], ids=["after a module", "with no module, as in Pyro"])
def test_a_loop_over_optimizers_is_no_step(program, calls_a_module):
    program.mark()
    for _ in range(12):
        program.call(takes=0) if calls_a_module else None
        program.now += 30
        for parameter in range(6):
            program.update(parameter)
            program.now += 1
    assert program.steps() == (12, 36)


def test_a_loop_that_trains_another_model_in_each_turn_makes_steps(program):
    program.mark()
    for member in range(12):
        program.call(member)
        program.update(-member)
    assert program.steps() == (12, 10)


def test_a_slow_warm_up_gives_way_as_soon_as_the_main_loop_has_more_steps(program):
    for _ in range(10):
        program.call(takes=1000)
        program.update()
    program.mark()
    for _ in range(12):
        program.call()
        program.update()
    assert program.steps() == (12, 10)


@pytest.mark.parametrize(("steps", "later_part"), [(5, "decoder"), (11, "model")])
def test_a_loop_that_calls_other_things_or_is_long_is_no_warm_up(program, steps, later_part):
    program.mark()
    for _ in range(steps):
        program.call(takes=1000)
    for _ in range(50):
        program.call(later_part)
    assert program.steps() == (steps, 1000)


def test_a_warm_up_loop_gives_way_to_the_main_one(program):
    def step():
        program.call()

    for _ in range(3):
        step()
    program.mark()
    for _ in range(20):
        step()
    assert program.steps() == (20, 10)


def test_handlers_continue_and_inner_tests_make_no_loops_of_their_own(program):
    numbers = itertools.count()
    program.mark()
    while (number := next(numbers)) < 30:
        with contextlib.suppress(KeyError):
            program.call()
            if number % 3 == 0:
                raise KeyError
        try:
            if number % 5 == 0:
                program.now += 10
                continue
        finally:
            program.now += 0
        program.call("head")
    assert program.steps() == (30, 20)


def test_a_generator_and_a_coroutine(program):
    def tokens():
        program.mark()
        for _ in range(15):
            program.call()
            yield

    async def serve():
        for _ in tokens():
            await asyncio.sleep(0)

    asyncio.run(serve())
    assert program.steps() == (15, 10)


def test_code_with_no_source_file(program):
    exec(compile("for _ in range(9):\n    program.call()", "made up.py", "exec"), {"program": program})
    program.meant = "made up.py:1"
    assert program.steps() == (9, 10)


def test_the_sweeps_of_a_solver_are_a_part_of_its_time_step(program):
    program.mark()
    for _ in range(30):
        for _ in range(20):
            program.now += 250_000
            program.call(None, takes=0, kind=Called.JUMP)
        program.now += 300_000
        program.call(None, takes=0, kind=Called.JUMP)
    assert program.steps() == (30, 5_300_000)


def test_a_slow_loop_over_cases_is_not_the_time_step(program):
    for _ in range(3):
        program.mark()
        for _ in range(101):
            program.now += 5_000_000
            program.call(None, takes=0, kind=Called.JUMP)
        program.call(None, takes=0, kind=Called.JUMP)
    assert program.steps() == (300, 5_000_000)


@pytest.mark.parametrize(
    ("sweep_ms", "is_time_step", "is_costly"), [(2, True, True), (4, True, False), (7, False, False)]
)
def test_a_time_step_takes_a_tenth_of_a_second_at_most_and_its_quick_sweeps_are_costly(
    program, sweep_ms, is_time_step, is_costly
):
    for _ in range(10):
        for _ in range(20):
            program.now += sweep_ms * 1_000_000
            program.call(None, takes=0, kind=Called.JUMP)
        program.call(None, takes=0, kind=Called.JUMP)
    sweeps = program.ended[0].loop
    outer = sweeps.parent
    assert (outer.is_time_step, outer.costly_inner_loops() == [sweeps]) == (is_time_step, is_costly)
