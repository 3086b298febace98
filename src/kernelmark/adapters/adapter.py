"""What kernelmark asks of a framework. Each framework's adapter overrides what it can offer."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Protocol

from kernelmark.adapters.memory import MemorySource
from kernelmark.adapters.options import LabelOptions
from kernelmark.model.compiling import CompilerSaid

Hooks = contextlib.AbstractContextManager[object]
"""Installed hooks. They are in place when they are returned, and leaving the context takes them off."""


class CallListener(Protocol):
    """Hears, on the program's threads, of the calls that its steps repeat."""

    def on_model_call(self, part: Hashable, *, records_gradients: bool, is_in_eval_mode: bool) -> None:
        """A module or a compiled function is about to run, inside no other."""

    def on_update(self, optimizer: Hashable) -> None:
        """An optimizer has made its step."""

    def on_loop_jump(self) -> bool:
        """A loop is going back to its start. Return whether its later jumps are wanted too.

        Only frameworks that have no calls to hook report this."""


class EagerLabelling(Protocol):
    """Labels work outside graphs, in the recording that is under way."""

    distinct_ops: int
    """How many have been explained, counting each new shape and source line."""

    @property
    def cost_seconds(self) -> float: ...

    def explain_new_ops(self) -> None: ...

    def keep_only_ranges(self) -> None: ...

    def stop(self) -> None: ...


class Adapter:
    """The hooks on one framework. Making one hooks nothing, and it is made only once the program has imported that."""

    framework: str | None = None
    """As a trace names it."""

    needs_injection = False
    """The framework makes its graphs and ranges in native code, where only the injected library sees them."""

    has_no_steps_to_report = False
    """`report_calls` tells only of the first use. Eager work is then recorded from there on, and cut afterwards."""

    memory: MemorySource | None = None

    def watch_captures(self, options: LabelOptions) -> Hooks:
        """Label every capture that begins."""
        return contextlib.nullcontext()

    def watch_replays(self) -> Hooks:
        """Tell the session's observers of every replay, of graphs with no labels too."""
        return contextlib.nullcontext()

    def label_eager(self, options: LabelOptions) -> EagerLabelling | None:
        """Start to label the work outside graphs, or return None if this framework cannot."""
        return None

    def time_batches(self, note: Callable[[int, int], None]) -> Hooks:
        """Give `note` the start and the end of each wait for the next batch of data."""
        return contextlib.nullcontext()

    def report_calls(self, listener: CallListener, on_first_use: Callable[[], None]) -> Hooks:
        """Tell `listener` of the calls that steps repeat, after `on_first_use` of the GPU."""
        return contextlib.nullcontext()

    def prepare_injection(self, journals: Path, make_way: Callable[[], None]) -> None:
        """Save what the collector needs into `journals`, and call `make_way` before the framework's profiler starts."""

    @property
    def is_inside_a_call(self) -> bool:
        """Whether this thread is in a call that `report_calls` has told of, or in a backward pass."""
        return False

    def compilations(self) -> int:
        """Return a number that grows whenever the framework compiles."""
        return 0

    def take_compiler_events(self) -> list[CompilerSaid]:
        """Hand over what the compiler has said since the last call, while `report_calls` was in force."""
        return []

    def current_stream(self) -> int | None:
        """Return the stream on which this thread's work goes, if an event can be put there at no cost to it."""
        return None

    def is_profiling(self) -> bool:
        """Whether the framework's own profiler is active. This is known only while `report_calls` is in force."""
        return False

    @property
    def has_profiled(self) -> bool:
        """Whether the framework's own profiler has run in this process."""
        return False

    def forget_labels(self) -> None:
        """Drop what is kept about captured graphs, for `km.clear_labels`."""
