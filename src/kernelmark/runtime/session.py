"""The `Session`: this process's marks, captured graphs, profilers and hooks on frameworks.

What only `kernelmark run` needs, such as the window and the loops, belongs to its `Job` (`run/job.py`).
"""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol, TypeVar

from kernelmark.adapters import host
from kernelmark.adapters.imports import when_imported
from kernelmark.adapters.options import LabelOptions
from kernelmark.adapters.profilers import Profilers
from kernelmark.capture.stack import ScopeStack

if TYPE_CHECKING:
    from kernelmark.adapters.adapter import Adapter, Hooks
    from kernelmark.adapters.cupy import CupyAdapter
    from kernelmark.adapters.torch.adapter import TorchAdapter
    from kernelmark.capture.watcher import Captures
    from kernelmark.runtime.probing import Probing

_Part = TypeVar("_Part")


HOOKED_FRAMEWORKS = ("torch", "cupy")
"""The modules whose adapters label work from inside Python. Each is also the name of a property of the session."""


class _Recording(Protocol):
    @property
    def has_finished(self) -> bool: ...

    def make_way(self) -> None: ...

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
        """Launches are slower from then on, unless CUPTI is detached again."""
        self.before_profile: Callable[[], None] = lambda: None
        """Under `kernelmark run`, ends the command's own window."""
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

    @property
    def cupy(self) -> CupyAdapter:
        from kernelmark.adapters.cupy import CupyAdapter

        return self._part(CupyAdapter, lambda: CupyAdapter(self.captures, self.profilers))

    @property
    def probing(self) -> Probing:
        from kernelmark.runtime.probing import Probing

        def make() -> Probing:
            return Probing(self.captures.registry, self._ensure_labels, lambda: self.torch.graphs, self._is_watched)

        return self._part(Probing, make)

    def _ensure_labels(self) -> Hooks:
        is_on = self.options() is not None
        return contextlib.nullcontext() if is_on else Enabled(self, LabelOptions(modules=True, ops=True))

    def _is_watched(self) -> bool:
        return self.is_recording or bool(self.captures.watching) or host.torch_is_profiling()

    def hook_frameworks(self, hook: Callable[[Adapter], Hooks]) -> contextlib.ExitStack:
        """Hook each framework, now or once the program imports it, until the result is closed."""
        held = contextlib.ExitStack()

        def enter(module: str) -> None:
            held.enter_context(hook(getattr(self, module)))

        for module in HOOKED_FRAMEWORKS:
            held.callback(when_imported(module, functools.partial(enter, module)))
        return held

    @property
    def is_recording(self) -> bool:
        return self.recording is not None and not self.recording.has_finished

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
        self._undo = undo = session.hook_frameworks(lambda adapter: adapter.watch_captures(options))
        with session.lock:
            session.enabled.append(self)
            undo.callback(session.enabled.remove, self)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        with self._session.lock:
            self._undo.close()


session = Session()
