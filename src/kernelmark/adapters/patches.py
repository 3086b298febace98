"""Replacing other packages' attributes for a while."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

Function = Callable[..., Any]


class Patches(contextlib.ExitStack):
    """Undone by `close`. A wrapper must be harmless afterwards, since someone may have wrapped it in turn."""

    def wrap(self, owner: object, name: str, make_wrapper: Callable[[Any], Function]) -> None:
        original, inherited = getattr(owner, name), name not in vars(owner)
        stored = vars(owner).get(name)
        wrapper = functools.wraps(original)(make_wrapper(original))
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
    """Installed while anyone holds them: captures on several threads need the same hooks, once."""

    def __init__(self, install: Callable[[Patches], None]) -> None:
        self._install = install
        self._patches = Patches()
        self._holders = 0
        self._pauses = 0
        # Reentrant, because a garbage collection can release a hold at any point.
        self._lock = threading.RLock()

    def hold(self) -> Callable[[], None]:
        """Returns what lets go."""
        self._change(holders=1)
        return lambda: self._change(holders=-1)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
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
