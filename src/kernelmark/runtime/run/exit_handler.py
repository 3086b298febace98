"""Work at the end of the program, which must then end as it would have."""

from __future__ import annotations

import atexit
import contextlib
import sys
from collections.abc import Callable


class ExitHandler:
    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def register(self) -> None:
        """Call this late, so that the action comes before the frameworks' own exit handlers."""
        atexit.unregister(self)
        atexit.register(self)
        # Forked workers run no exit handlers.
        if (workers := sys.modules.get("multiprocessing.util")) is not None:
            workers.Finalize(None, self, exitpriority=100)

    def __call__(self) -> None:
        self._action()
        # After Ctrl-C, Python ends by SIGINT only if the last code that it compiled and ran ended in KeyboardInterrupt.
        # Writing a result imports modules, and making a dataclass or a named tuple runs such code.
        if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
            with contextlib.suppress(KeyboardInterrupt):
                exec("raise KeyboardInterrupt")
