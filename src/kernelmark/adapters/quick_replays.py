"""Takes kernelmark's Python out of the launches that only need to be counted. native/replays.cpp is the other half.

Between two launches the processor's caches are cold, and a hook in Python then takes about 4 µs. A server with
piecewise graphs launches one for each layer, so that would be a few percent of its step.
"""

from __future__ import annotations

import ctypes
import sys
import sysconfig
from ctypes import c_char_p, c_int, c_void_p, py_object
from typing import Any, NamedTuple

from kernelmark.adapters.patches import Function, Patches
from kernelmark.cuda import native
from kernelmark.model.errors import KernelmarkError, log_failure

_NO_ARGUMENTS = 4
"""METH_NOARGS."""
_C_API = "PyObject_CallFunctionObjArgs", "PyDict_GetItem", "PyList_Size"


class ReplayHook(NamedTuple):
    """A hook in Python on a class's `replay`, and the conditions under which it does more than count."""

    plain: Function
    hooked: Function
    observers: list[Any]
    """It does while this list has an item."""
    flags: dict[str, Any]
    flag: str
    """It also does while this entry of `flags` is True."""
    all_launches: memoryview


class _MethodDefinition(ctypes.Structure):
    """PyMethodDef."""

    _fields_ = (("name", c_char_p), ("function", c_void_p), ("flags", c_int), ("doc", c_char_p))


class _Settings(ctypes.Structure):
    """km::ReplaySettings."""

    _fields_ = (("functions", c_void_p * len(_C_API)), ("objects", py_object * 6), ("all_launches", c_void_p))


class QuickReplays:
    """Puts a native `replay` method on the graph class, which counts a launch and calls our hook only when it is due.

    There is one for the process, since the native method has no state of its own."""

    def __init__(self) -> None:
        self._library: Any = None
        """It is set while the native method is on the class, or under someone else's wrapper of it."""
        self._is_on = False
        self._counters: dict[int, tuple[memoryview, memoryview]] = {}
        """By the address of a graph object. The native table points into these."""
        self._kept: list[object] = []
        """What the native method refers to. The program may hold that method for ever."""

    def install(self, patches: Patches, owner: type, hook: ReplayHook) -> None:
        """Put the native method in front of the hook. Where that cannot be done, the hook takes every launch."""
        has_gil = not sysconfig.get_config_var("Py_GIL_DISABLED")
        if self._library is not None or not has_gil or vars(owner).get("replay") is not hook.hooked:
            return
        try:
            library = ctypes.PyDLL(str(native.path()))
            functions = tuple(ctypes.cast(getattr(ctypes.pythonapi, name), c_void_p) for name in _C_API)
        except (KernelmarkError, OSError):
            log_failure("Making launches quick")
            return
        objects = hook.plain, hook.hooked, hook.observers, hook.flags, sys.intern(hook.flag), True
        settings = _Settings(functions, tuple(map(py_object, objects)), _address_of(hook.all_launches))
        doc = (hook.plain.__doc__ or "").encode()
        definition = _MethodDefinition(b"replay", ctypes.cast(library.km_replay, c_void_p), _NO_ARGUMENTS, doc)
        new_method = ctypes.PYFUNCTYPE(py_object, py_object, c_void_p)(("PyDescr_NewMethod", ctypes.pythonapi))
        method = new_method(owner, ctypes.addressof(definition))
        self._kept += hook, objects, definition
        # Not even the interpreter's shutdown may free them, since a finaliser can still replay a graph.
        ctypes.pythonapi.Py_IncRef(py_object(self._kept))
        library.km_set_up_replays(ctypes.byref(settings))
        self._library, owner.replay = library, method  # type: ignore[attr-defined]
        self._is_on = True

        @patches.callback
        def remove() -> None:
            self._is_on = False
            for graph in list(self._counters):
                self.forget(graph)
            if vars(owner).get("replay") is method:
                self._library, owner.replay = None, hook.hooked  # type: ignore[attr-defined]

    def count(self, graph: int, launches: memoryview, due: memoryview) -> None:
        """Count the launches of the object at an address natively, up to the one that is due."""
        if self._is_on:
            self._counters[graph] = launches, due
            self._library.km_count_replays(c_void_p(graph), _address_of(launches), _address_of(due))

    def forget(self, graph: int) -> None:
        """Stop counting the launches of the object at an address, before its counters are freed."""
        if graph in self._counters:
            self._library.km_forget_replays(c_void_p(graph))
            del self._counters[graph]


def _address_of(number: memoryview) -> c_void_p:
    return c_void_p(ctypes.addressof(ctypes.c_int64.from_buffer(number)))


quick_replays = QuickReplays()
