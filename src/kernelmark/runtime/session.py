"""The one owner of what kernelmark knows and has hooked in this process."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol, TypeVar

from kernelmark.adapters.imports import when_imported
from kernelmark.adapters.options import LabelOptions
from kernelmark.adapters.patches import SharedPatches
from kernelmark.adapters.profilers import Profilers
from kernelmark.capture.stack import ScopeStack
from kernelmark.runtime.gil import shorten_switch_interval

if TYPE_CHECKING:
    from kernelmark.adapters.torch.adapter import TorchAdapter
    from kernelmark.capture.watcher import Captures

_Part = TypeVar("_Part")


class _Recording(Protocol):
    def unhook_in_child(self) -> None: ...


class Session:
    """The parts that load the driver's bindings or a framework are made on first use, so a mark needs neither."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        """Held to change what is enabled, and to start or stop a recording. Marks and replays never take it."""
        self.stack = ScopeStack()
        self.profilers = Profilers()
        self.enabled: list[Enabled] = []
        self.enabled_by_compat: Enabled | None = None
        self.lanes: dict[object, int] = {}
        """The lane numbers that `compat` has given to streams and process groups."""
        self.recording: _Recording | None = None
        """The one that has CUPTI now."""
        self.is_monitored = False
        self.has_recorded = False
        """Launches are slower from then on."""
        self.before_profile: Callable[[], None] = lambda: None
        """Under `kernelmark run`, ends the command's own window."""
        self.quick_thread_switches = SharedPatches(shorten_switch_interval)
        """Held while a thread of ours shares the GIL with the program."""
        self._parts: dict[type, object] = {}
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._after_fork)

    def _after_fork(self) -> None:
        self.lock = threading.RLock()
        if self.recording is not None:
            self.recording.unhook_in_child()

    def _part(self, kind: type[_Part], make: Callable[[], _Part]) -> _Part:
        # Making a part changes nothing outside it, so of two threads that race, one can simply drop its own.
        part = self._parts.get(kind) or self._parts.setdefault(kind, make())
        assert isinstance(part, kind)
        return part

    @property
    def captures(self) -> Captures:
        from kernelmark.capture.watcher import Captures

        return self._part(Captures, lambda: Captures(self.stack))

    @property
    def torch(self) -> TorchAdapter:
        from kernelmark.adapters.torch.adapter import TorchAdapter

        return self._part(TorchAdapter, lambda: TorchAdapter(self.captures, self.profilers, self.options))

    def hook_cupy(self) -> Callable[[], None]:
        """Returns what undoes it."""
        from kernelmark.adapters.cupy import CupyAdapter

        return self._part(CupyAdapter, lambda: CupyAdapter(self.captures, self.profilers)).hooks.hold()

    def options(self) -> LabelOptions | None:
        """Those of the newest `enable` that is still in force."""
        return next((enabled.options for enabled in self.enabled[-1:]), None)

    def disable(self) -> None:
        for enabled in self.enabled[::-1]:
            enabled.__exit__()

    def clear_labels(self) -> None:
        with self.lock:
            self.captures.registry.clear()
            self.profilers.launches_under_torch.clear()
            for part in self._parts.values():
                if forget := getattr(part, "forget_labels", None):
                    forget()


class Enabled:
    """What `enable` returns. As a context manager, it undoes that call at the end of the block."""

    def __init__(self, session: Session, options: LabelOptions) -> None:
        self.options = options
        self._session = session
        self._undo = undo = contextlib.ExitStack()
        undo.callback(when_imported("torch", lambda: undo.enter_context(session.torch.watch_all(options))))
        undo.callback(when_imported("cupy", lambda: undo.callback(session.hook_cupy())))
        with session.lock:
            session.enabled.append(self)
            undo.callback(session.enabled.remove, self)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        with self._session.lock:
            self._undo.close()


session = Session()
