"""Measuring the interpreter's layout, beside threads that come and go."""

import ctypes
import threading

import pytest

from kernelmark.record import interpreter


def lacks_the_thread():
    raise ValueError("140392884343616 is not in list")


def finds_another_member(measure=interpreter._measure):
    layout = measure()
    layout.first_thread += 8
    return layout


@pytest.mark.parametrize("disturbed", [lacks_the_thread, finds_another_member])
@pytest.mark.parametrize("when", [0, 1])
def test_one_disturbed_measurement_is_passed_over(monkeypatch, disturbed, when):
    measure, tried, reads = interpreter._measure, [], interpreter._reads_this_stack
    measurements = iter([*[measure] * when, disturbed, measure, measure])
    monkeypatch.setattr(interpreter, "_measure", lambda: next(measurements)())
    monkeypatch.setattr(interpreter, "_reads_this_stack", lambda layout: tried.append(bytes(layout)) or reads(layout))
    assert interpreter._finds_the_layout()
    assert tried == [bytes(measure())]


def test_an_interpreter_that_cannot_be_measured_is_given_up(monkeypatch):
    monkeypatch.setattr(interpreter, "_measure", lacks_the_thread)
    assert not interpreter._finds_the_layout()


def test_the_upper_half_of_an_address_is_not_taken_for_a_threads_id(monkeypatch):
    offset, words = interpreter._measure().system_thread_id, (ctypes.c_uint32 * 256).from_address(threading.get_ident())
    # The C library's structure begins with an address. Only a copy of it can be given another id.
    copy = type(words)(*words)
    copy[offset // 4] = copy[1] = 32_600
    monkeypatch.setattr(threading, "get_native_id", lambda: 32_600)
    assert interpreter._offset_of_native_id(ctypes.addressof(copy)) == offset
