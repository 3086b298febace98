"""The window's state machine, with no clock and no program."""

import itertools
import random

import pytest

from kernelmark.record.settings import Settings
from kernelmark.record.window import Phase, Window, plan_for


def play(lengths, *, disturbed_at=(), known=None, **flags):
    """Return the numbers of the first and the last unit that a window records, or None for one that never fills."""
    window, now, first = Window(plan_for(Settings("", **flags), **{"has_graphs": False} | (known or {}))), 0.0, None
    for number, length in enumerate(itertools.islice(lengths, 5000)):
        if number in disturbed_at:
            window.disturb()
        if window.before_unit(now):
            first = number
        now += length
        if window.after_unit(now):
            assert window.phase is Phase.DONE
            return first, number
    return None


def steady(seconds):
    return itertools.repeat(seconds)


@pytest.mark.parametrize(
    ("flags", "known", "expected"),
    [
        ({}, {}, (7, 27)),
        ({"steps": 5}, {}, (7, 12)),
        ({"skip": 3, "steps": 5}, {}, (3, 8)),
        ({"skip": 0}, {}, (0, 19)),
        ({"seconds": 0.105, "skip": 1}, {}, (1, 11)),
        ({"seconds": 10, "steps": 2, "skip": 1}, {}, (1, 3)),
        ({"signal": "USR1", "skip": 0}, {}, (0, 19)),
        ({"counters": True}, {}, (7, 28)),
        ({"replays": 4}, {"has_graphs": True}, (10, 13)),
        ({"replays": 4, "signal": "USR1"}, {"has_graphs": True}, (0, 3)),
        ({"skip": 3}, {"has_graphs": True}, (3, 22)),
        ({}, {"has_graphs": True, "has_only_replays": True}, (10, 29)),
        ({"skip": 50}, {"is_repeat": True}, (2, 22)),
    ],
)
def test_what_the_flags_record_of_steps_of_10_ms(flags, known, expected):
    assert play(steady(0.01), known=known, **flags) == expected


def test_a_server_gets_longer_phases():
    assert play(steady(1 / 128), known={"has_graphs": True, "is_server": True}) == (104, 156)
    assert play(steady(1 / 128), known={"has_graphs": True, "is_server": True}, signal="USR1") == (154, 206)


@pytest.mark.parametrize("has_graphs", [False, True])
def test_any_program_is_timed_for_over_a_second_after_a_signal(has_graphs):
    assert play(steady(1 / 128), known={"has_graphs": has_graphs}, signal="USR1") == (154, 174)


def test_an_injected_program_warms_up_for_a_second_and_is_not_timed():
    assert play(steady(1 / 1024), known={"is_injected": True}) == (1024, 1043)


def test_a_slow_program_needs_few_steps():
    assert play(steady(5.0)) == (5, 8)
    assert play(itertools.chain([5.0], steady(0.01)), skip=0) == (0, 19)


def test_uneven_steps_are_timed_for_longer():
    assert play(itertools.cycle([0.01, 0.011]))[0] == 2 + 10
    assert play(itertools.cycle([0.01, 0.01, 0.01, 0.05]))[0] == 2 + 24


def test_launches_that_wait_for_nothing_are_recorded_at_once():
    assert play(steady(10e-6))[0] == 1


def test_compiling_begins_the_warm_up_again_but_not_a_skip():
    assert play(steady(0.01), disturbed_at=[5])[0] == 5 + 7
    assert play(steady(0.01), disturbed_at=[5], skip=8)[0] == 8


@pytest.mark.parametrize("seed", range(50))
def test_any_window_of_steps_fills_with_its_count_and_one_spare(seed):
    chance = random.Random(seed)
    steps, lengths = chance.randint(1, 40), iter(lambda: chance.lognormvariate(-5, 2), None)
    first, last = play(lengths, steps=steps, disturbed_at=chance.sample(range(30), 3), skip=chance.choice([None, 9]))
    assert last - first == steps


@pytest.mark.parametrize(("flags", "first"), [({"skip": 9, "steps": 3}, 9), ({"steps": 3}, 8)])
def test_an_owner_that_is_late_unless_warned_never_starts_in_the_middle_of_a_step(flags, first):
    window = Window(plan_for(Settings("", **flags), has_graphs=True))
    for number in range(50):
        is_late = not window.may_start_at_next_unit
        if number:
            window.after_unit(number / 100)
        if window.before_unit(number / 100, is_late=is_late):
            break
    assert (number, is_late) == (first, False)
