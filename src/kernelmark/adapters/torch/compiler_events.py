"""Hears from torch.compile why it compiles again, breaks a graph, gives up, or makes no CUDA graph.

PyTorch works all these reasons out whether or not it logs them. So its logs and settings stay as they are.
"""

from __future__ import annotations

import re
import sys
import time
from collections import deque
from collections.abc import Iterable
from typing import Any

from kernelmark.adapters.imports import when_imported
from kernelmark.adapters.patches import Function, Patches
from kernelmark.adapters.torch import private
from kernelmark.model.compiling import CompilerEvent, CompilerSaid
from kernelmark.model.errors import warn_on_failure
from kernelmark.model.user_code import is_user_code

_UTILS = "torch._dynamo.utils"
_NO_REASONS = "recompilations and graph breaks get no reason"
_COMPILATION_ENDED = private.Api(_UTILS, "add_compilation_metrics_to_chromium", _NO_REASONS)
"""It is given the metrics of each compilation as that ends, even where nothing is logged."""
_GRAPH_BREAKS = private.Api(_UTILS, "graph_break_reasons", _NO_REASONS)
_GRAPHS_SKIPPED = private.Api(
    "torch._inductor.cudagraph_utils", "log_cudagraph_skip_and_bump_counter", "skipped CUDA graphs get no reason"
)

_MOST_UNREAD = 1000
"""The newest events are kept, up to this many. A process that waits for a signal reads none."""
_LONGEST_REASON = 160
"""In characters. A guard can print a whole tensor or source line, and a reason must fit in a table."""
_RESUMED = re.compile(r"torch_dynamo_resume_in_(.*)_at_\d+")
"""The name of the rest of a function after a graph break."""
_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_AROUND_THE_REASON = re.compile(r"^\d+/\d+(_\d+)?: |^skipping cudagraphs? (due to )?|\s+# .*|\.? Found from ?:.*")
_IN_PLAIN_WORDS = {"generic_jump TensorVariable": "a branch on a tensor's value"}


class CompilerEvents:
    """Collects what the compiler says, from `listen` on, until it is taken."""

    def __init__(self) -> None:
        self._unread: deque[CompilerSaid] = deque(maxlen=_MOST_UNREAD)
        self._recompiled: dict[str, CompilerEvent] = {}
        """By PyTorch's id for a compilation. Its backward pass and its tuning come later, under the same id."""
        self._last_break: object = None
        self._told: set[CompilerEvent] = set()

    def listen(self) -> Patches:
        patches = Patches()
        patches.callback(when_imported(private.COMPILER, lambda: _COMPILATION_ENDED.wrap(patches, self._on_ending)))
        # Other modules take this function by name, so it must be wrapped as soon as it is there.
        patches.callback(when_imported(_GRAPHS_SKIPPED.module, lambda: _GRAPHS_SKIPPED.wrap(patches, self._on_skip)))
        return patches

    def take(self) -> list[CompilerSaid]:
        return [self._unread.popleft() for _ in range(len(self._unread))]

    def _on_ending(self, original: Function) -> Function:
        def note_and_call(*args: Any, **kwargs: Any) -> object:
            with warn_on_failure("Reading torch.compile's reasons"):
                metrics, *_ = *args, *kwargs.values()
                self._note_compilation(metrics)
                self._note_graph_breaks()
            return original(*args, **kwargs)

        return note_and_call

    def _on_skip(self, original: Function) -> Function:
        def note_and_call(*args: Any, **kwargs: Any) -> object:
            with warn_on_failure("Reading torch.compile's reasons"):
                message, *_ = *args, *kwargs.values()
                frames = _FRAME.findall(message) or _calling_frames()
                self._tell_once(CompilerEvent("skipped_graphs", _reason(message), _users_line(frames)))
            return original(*args, **kwargs)

        return note_and_call

    def _note_compilation(self, metrics: Any) -> None:
        """Note a compilation that has ended, if it failed or was a recompilation."""
        number, wall_ns = str(metrics.compile_id), 1000 * (metrics.duration_us or 0)
        source = f"{metrics.co_filename}:{metrics.co_firstlineno}"
        function = _RESUMED.sub(r"\1", metrics.co_name or "") or None
        if metrics.fail_type and function:
            if metrics.fail_user_frame_filename:
                source = f"{metrics.fail_user_frame_filename}:{metrics.fail_user_frame_lineno}"
            reason = _reason(metrics.fail_reason or metrics.fail_type)
            self._tell_once(CompilerEvent("not_compiled", reason, source, function))
        elif metrics.fail_type and metrics.recompile_reason:
            # At its limit, the compiler stops before it notes the function. An id is a function's and a version's.
            versions = (
                event for its, event in self._recompiled.items() if its.split("/")[:-1] == number.split("/")[:-1]
            )
            reason = f"too many recompilations, the last for {_reason(metrics.recompile_reason)}"
            earlier = next(versions, CompilerEvent("not_compiled", reason))
            self._tell_once(CompilerEvent("not_compiled", reason, earlier.source, earlier.function))
        elif metrics.recompile_reason:
            self._recompiled[number] = CompilerEvent(
                "recompilation", _reason(metrics.recompile_reason), source, function
            )
        if event := self._recompiled.get(number):
            self._unread.append(CompilerSaid(event, time.time_ns() - wall_ns, number, wall_ns))

    def _note_graph_breaks(self) -> None:
        """Note the breaks that are new in PyTorch's list, which only grows until the program resets the compiler."""
        breaks = _GRAPH_BREAKS.get() or []
        first_new = next((at + 1 for at in reversed(range(len(breaks))) if breaks[at] is self._last_break), 0)
        for graph_break in breaks[first_new:]:
            self._last_break = graph_break
            frames = [(frame.filename, frame.lineno) for frame in graph_break.user_stack or ()]
            self._tell_once(CompilerEvent("graph_break", _reason(str(graph_break.reason)), _users_line(frames)))

    def _tell_once(self, event: CompilerEvent) -> None:
        if event not in self._told:
            self._told.add(event)
            self._unread.append(CompilerSaid(event, time.time_ns()))


def _reason(text: str) -> str:
    """Cut one of PyTorch's messages down to its cause, without its id, hints and stack."""
    line = " ".join(_AROUND_THE_REASON.sub("", text.strip().partition("\n")[0]).split()).rstrip(".")
    # The first line of a graph break names only its sort, such as "Failed to trace builtin operator".
    named = re.search(r"Explanation: [^\n`]*(`[^\n`]+`)", text)
    if named and "`" not in line and named[1].strip("`") not in line:
        line += f" {named[1]}"
    line = next((plain for start, plain in _IN_PLAIN_WORDS.items() if line.startswith(start)), line)
    return line if len(line) <= _LONGEST_REASON else line[: _LONGEST_REASON - 1] + "…"


def _calling_frames() -> list[tuple[str, int]]:
    """List the file and line of each caller, from the outermost one inwards."""
    frames, frame = [], sys._getframe().f_back
    while frame is not None:
        frames.append((frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back
    return frames[::-1]


def _users_line(frames: Iterable[tuple[str, object]]) -> str | None:
    """Find the innermost line of the user's code. `frames` go from the outermost one inwards."""
    return next((f"{file}:{line}" for file, line in reversed(list(frames)) if is_user_code(file)), None)
