"""Reports the start and the return of chosen Python functions, through `sys.monitoring` (Python 3.12 and later).

Nothing is wrapped or replaced, so torch.compile, pickle and the program itself see the functions as they were. All
other code runs as fast as before.
"""

from __future__ import annotations

import sys
from types import CodeType
from typing import Any, Protocol

from kernelmark.adapters.patches import Patches

_monitoring: Any = getattr(sys, "monitoring", None)

_UNCLAIMED_TOOL_IDS = (3, 4)
"""The others are by convention for debuggers, coverage, profilers and optimizers."""


def claim_tool_id(patches: Patches) -> int | None:
    """Take a tool id of `sys.monitoring` until `patches` is closed. Return None if there is none to take."""
    for tool in _UNCLAIMED_TOOL_IDS if _monitoring is not None else ():
        if _monitoring.get_tool(tool) is None:
            _monitoring.use_tool_id(tool, "kernelmark")
            patches.callback(_monitoring.free_tool_id, tool)
            return tool
    return None


class Listener(Protocol):
    def on_start(self) -> None: ...

    def on_return(self) -> None:
        """The function has returned. This is not called when it raises an error."""


class FunctionCalls(Patches):
    """Reports calls until it is closed. It reports none where `sys.monitoring` is missing or has no free tool id."""

    def __init__(self) -> None:
        super().__init__()
        self._tool: int | None = None
        self._listeners: dict[int, tuple[CodeType, Listener]] = {}
        """By the id of the code, which is quicker to hash than the code."""

    def wants(self, code: CodeType) -> bool:
        """Whether the calls of a function can be reported, and are not yet."""
        return id(code) not in self._listeners and self._claim_tool()

    def report(self, code: CodeType, listener: Listener) -> None:
        """Tell `listener` of each call of a function that `wants` has accepted."""
        self._listeners[id(code)] = code, listener
        _monitoring.set_local_events(self._tool, code, _monitoring.events.PY_START | _monitoring.events.PY_RETURN)
        self.callback(_monitoring.set_local_events, self._tool, code, 0)

    def _claim_tool(self) -> bool:
        if self._tool is None and (tool := claim_tool_id(self)) is not None:
            self._tool, events = tool, _monitoring.events
            for event, callback in (events.PY_START, self._on_start), (events.PY_RETURN, self._on_return):
                _monitoring.register_callback(tool, event, callback)
                self.callback(_monitoring.register_callback, tool, event, None)
        return self._tool is not None

    def _on_start(self, code: CodeType, offset: int) -> None:
        self._listeners[id(code)][1].on_start()

    def _on_return(self, code: CodeType, offset: int, result: object) -> None:
        self._listeners[id(code)][1].on_return()
