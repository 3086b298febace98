"""Replacing other packages' attributes for a while."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any, TypeVar

Function = Callable[..., Any]
_Wrapper = TypeVar("_Wrapper", bound=Function)

_HIDDEN_SUFFIX = " (hidden from warnings, like importlib._bootstrap)"


def hidden_from_warnings(wrapper: _Wrapper) -> _Wrapper:
    """Make `warnings.warn` leave out the frames of `wrapper` when it counts a `stacklevel`.

    Decorate every function that stands between the program and something that it calls. A warning from the callee
    then shows the file and line that it shows without us. `Patches.wrap` does this to its wrappers.

    Python leaves out the frames of its import system, which it knows by "importlib" and "_bootstrap" in the name of
    their file (`warnings._is_internal_frame`). So this adds those words to the end of the function's file name, and
    its calls cost what they did. It cannot help where the callee is C code, whose warnings start from our frame.
    """
    if isinstance(wrapper, FunctionType) and not wrapper.__code__.co_filename.endswith(_HIDDEN_SUFFIX):
        wrapper.__code__ = _in_file(wrapper.__code__, wrapper.__code__.co_filename + _HIDDEN_SUFFIX)
    return wrapper


@functools.cache
def _in_file(code: CodeType, file_name: str) -> CodeType:
    # Some wrappers are made again at every step. With one code object they keep what the interpreter has specialised.
    return code.replace(co_filename=file_name)


class Patches(contextlib.ExitStack):
    """A set of monkey patches, which `close` undoes.

    A wrapper must be harmless afterwards: if someone has wrapped it in turn, it is left in place."""

    def wrap(self, owner: object, name: str, make_wrapper: Callable[[Any], Function]) -> None:
        """Replace the attribute `name` of a class, module or object with `make_wrapper(original)`, until `close`."""
        original, inherited = getattr(owner, name), name not in vars(owner)
        stored = vars(owner).get(name)
        wrapper = functools.wraps(original)(hidden_from_warnings(make_wrapper(original)))
        setattr(owner, name, wrapper)

        @self.callback
        def restore() -> None:
            if vars(owner).get(name) is not wrapper:
                return
            if inherited:
                delattr(owner, name)
            else:
                setattr(owner, name, stored)


class SharedPatches:
    """Patches with a reference count: they are installed while anyone holds them.

    Captures on several threads need the same hooks, and these must be installed only once."""

    def __init__(self, install: Callable[[Patches], None]) -> None:
        self._install = install
        self._patches = Patches()
        self._holders = 0
        self._pauses = 0
        # Reentrant, because a garbage collection can release a hold at any point.
        self._lock = threading.RLock()

    def hold(self) -> Callable[[], None]:
        """Install the patches if nobody holds them yet, and return a function that releases this hold.

        If installing them fails, those already made are undone, and the error is raised."""
        with self._lock:
            try:
                self._change(holders=1)
            except BaseException:
                self._change(holders=-1)
                raise
        return lambda: self._change(holders=-1)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Remove the patches during a block, for all threads, whoever holds them."""
        self._change(pauses=1)
        try:
            yield
        finally:
            self._change(pauses=-1)

    def _change(self, holders: int = 0, pauses: int = 0) -> None:
        with self._lock:
            was_on = self._holders > 0 and not self._pauses
            self._holders += holders
            self._pauses += pauses
            is_on = self._holders > 0 and not self._pauses
            if was_on and not is_on:
                self._patches.close()
            elif is_on and not was_on:
                self._install(self._patches)
