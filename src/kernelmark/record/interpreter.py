"""Measures where this interpreter keeps its threads, frames and code, so that native code can read Python's stacks.

The offsets differ in every version of Python. Each is found by looking for a value that we know, inside an object that
must hold it. The native library then checks the result, by reading the stack that is measuring it.
"""

from __future__ import annotations

import ctypes
import functools
import os
import sys
import threading
from collections.abc import Iterable
from ctypes import c_uint32, c_uint64, c_void_p
from types import FrameType
from typing import Any

from kernelmark.model import user_code
from kernelmark.model.errors import log_failure, warn_once
from kernelmark.record.native_calls import call

_NO_OFFSET = (1 << 64) - 1
_WORD = 8
_POINTER_FLAGS = 7
"""From Python 3.14 on, a frame keeps flags in the low bits of its pointer to the code."""
_FRAME_IN_FRAME_OBJECT = 24
"""From Python 3.11 on, a frame object points to the interpreter's own frame, after its header and `f_back`."""
_STATE_WORDS, _FRAME_WORDS, _INTERPRETER_WORDS = 24, 14, 2048
_C_THREAD_BYTES = 1024
"""All are searched only this far, which is less than the size of each structure."""
_MOST_MEASUREMENTS = 6
"""Even beside threads that come and go all the time, fewer than one in a hundred goes wrong."""


class _Layout(ctypes.Structure):
    """InterpreterLayout in native/python_stacks.h."""

    _fields_ = tuple(
        (name, c_uint64)
        for name in (
            *("interpreter", "code_type", "current_thread", "is_python_310", "first_thread"),
            *("next_thread", "thread_ident", "thread_frame", "frame_in_link"),
            *("frame_previous", "frame_code", "frame_instruction"),
            *("code_file", "code_name", "code_first_line", "code_line_table", "code_instructions"),
            *("ascii_data", "wide_data", "system_thread_id"),
        )
    )


def _python_function(name: str, *takes: type[c_void_p]) -> Any:
    """A copy of our own, since the types that are set on `ctypes.pythonapi` are shared with the program."""
    return ctypes.PYFUNCTYPE(c_void_p, *takes)((name, ctypes.pythonapi))


def _offset_of(value: int, address: int, words: int, ignored_bits: int = 0) -> int:
    """Raises ValueError if none of the first words at the address has the value."""
    return _WORD * [word & ~ignored_bits for word in (c_uint64 * words).from_address(address)].index(value)


def _word_at(address: int) -> int:
    return c_uint64.from_address(address).value


def _measure_code(layout: _Layout) -> None:
    code = _measure_code.__code__.replace(co_firstlineno=0x1234567, co_name="another name")
    size = type(code).__basicsize__
    layout.code_type = id(type(code))
    layout.code_file = _offset_of(id(code.co_filename), id(code), size // _WORD)
    layout.code_name = _offset_of(id(getattr(code, "co_qualname", code.co_name)), id(code), size // _WORD)
    layout.code_line_table = _offset_of(id(code.co_linetable), id(code), size // _WORD)
    layout.code_first_line = 4 * list((c_uint32 * (size // 4)).from_address(id(code))).index(code.co_firstlineno)
    # A string's letters, and then a zero, come straight after its header.
    layout.ascii_data = sys.getsizeof("") - 1
    wide = "".join(["\u20ac"] * 3)
    layout.wide_data = sys.getsizeof(wide) - 2 * (len(wide) + 1)


def _frame_address(frame: FrameType) -> int:
    return id(frame) if sys.version_info < (3, 11) else _word_at(id(frame) + _FRAME_IN_FRAME_OBJECT)


def _measure_frames(layout: _Layout, state: int) -> None:
    # The caller's frame stands still at this call, so its instruction is the one that `f_lasti` gives.
    caller = sys._getframe(1)
    address, code = _frame_address(caller), caller.f_code
    layout.frame_code = _offset_of(id(code), address, _FRAME_WORDS, _POINTER_FLAGS)
    layout.frame_previous = _offset_of(address, _frame_address(sys._getframe()), _FRAME_WORDS)
    if sys.version_info < (3, 11):
        layout.is_python_310 = 1
        # It counts instructions of two bytes, in a 32-bit field.
        layout.frame_instruction = 4 * list((c_uint32 * (2 * _FRAME_WORDS)).from_address(address)).index(
            caller.f_lasti // 2
        )
    else:
        layout.code_instructions = type(code).__basicsize__
        instruction = id(code) + layout.code_instructions + caller.f_lasti
        layout.frame_instruction = _offset_of(instruction, address, _FRAME_WORDS)

    # No Python function may be called for these reads, or its frame would be the current one.
    here, words = _frame_address(sys._getframe()), (c_uint64 * _STATE_WORDS).from_address(state)[:]
    if sys.version_info[:2] in ((3, 11), (3, 12)):
        # The thread points to a small structure on the C stack, which points to the frame.
        layout.thread_frame = 7 * _WORD
        layout.frame_in_link = _WORD * (c_uint64 * 2).from_address(words[7])[:].index(here)
    else:
        layout.thread_frame, layout.frame_in_link = _WORD * words.index(here), _NO_OFFSET


def _measure() -> _Layout:
    layout, get_state = _Layout(), _python_function("PyThreadState_Get")
    state = get_state()
    layout.current_thread = ctypes.cast(get_state, c_void_p).value
    layout.interpreter = _python_function("PyInterpreterState_Get")()
    first = _python_function("PyInterpreterState_ThreadHead", c_void_p)(layout.interpreter)
    layout.first_thread = _offset_of(first, layout.interpreter, _interpreter_words())
    # Each version begins a thread's state with the previous thread and the next.
    layout.next_thread = _WORD
    layout.thread_ident = _offset_of(threading.get_ident(), state, _STATE_WORDS)
    layout.system_thread_id = _offset_of_native_id(threading.get_ident())
    _measure_code(layout)
    _measure_frames(layout, state)
    return layout


def _offset_of_native_id(c_thread: int) -> int:
    """Find this thread's id in the C library's structure for it.

    The id begins a word. The upper half of an address is a number near 32,600, which an id may be too."""
    halves = (c_uint32 * (_C_THREAD_BYTES // 4)).from_address(c_thread)
    return _WORD * halves[::2].index(threading.get_native_id())


def _interpreter_words() -> int:
    """Until Python 3.12 the list of threads is among the first members. Later, large members come before it."""
    return 16 if sys.version_info < (3, 12) else _INTERPRETER_WORDS


def _reads_this_stack(layout: _Layout) -> bool:
    frame, try_layout = sys._getframe(), call("km_try_layout")
    name = getattr(frame.f_code, "co_qualname", frame.f_code.co_name)
    return bool(try_layout(ctypes.byref(layout), os.fsencode(f"{frame.f_code.co_filename}:{frame.f_lineno}\n{name}")))


@functools.cache
def can_read_stacks() -> bool:
    """Give the native library the rules of `user_code` and this interpreter's layout. Return whether that is known."""
    for pattern, is_users in user_code.rules():
        call("km_add_user_code_rule")(os.fsencode(pattern), is_users)
    # A free-threaded build has other object headers.
    return "t" not in sys.abiflags and _finds_the_layout()


def _finds_the_layout() -> bool:
    """Measure the interpreter until two results in a row agree, and one that does reads this stack rightly.

    A thread that begins or ends in the middle of a measurement changes the list of threads. That makes it fail, or
    find another member that points to the same thread."""
    earlier = b""
    for _ in range(_MOST_MEASUREMENTS):
        try:
            layout = _measure()
        except (ValueError, AttributeError):
            log_failure("Measuring the interpreter")
            continue
        if bytes(layout) == earlier and _reads_this_stack(layout):
            return True
        earlier = bytes(layout)
    return False


@functools.cache
def prepare_stack_reading(activities: Iterable[tuple[str, int]]) -> bool:
    """Tell the native library how to sample stacks. Return whether it can.

    `activities` are patterns for "file:function", each with the number that a sample inside such a function gets."""
    for pattern, activity in activities:
        call("km_add_activity_rule")(pattern.encode(), activity)
    if can_read_stacks():
        return True
    warn_once(
        "the stacks of this Python cannot be sampled, so waits for the host get no source line. That takes a CPython "
        "with the GIL, and the system call process_vm_readv."
    )
    return False
