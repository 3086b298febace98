"""The steps, the loops, the run, the memory and a server's batches in the header of a labelled trace.

A file that holds its steps means the same in every later release, however steps are found by then. Times in the file
are nanoseconds on the clock of its events' `ts`.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np

from kernelmark.model.memory import Memory
from kernelmark.model.run import Loop, Run
from kernelmark.model.server import Phase, Serving
from kernelmark.model.steps import FoundBy, Steps
from kernelmark.model.trace import Trace

ABSENT = msgspec.Raw(b"null")

_LIMIT = 2**62
"""Keeps the sum or the difference of two numbers within a column's 64 bits."""
_Time = Annotated[int, msgspec.Meta(gt=-_LIMIT, lt=_LIMIT)]
_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
_Part = TypeVar("_Part")


class SavedSteps(msgspec.Struct, omit_defaults=True):
    """The columns of `Steps`."""

    found_by: FoundBy
    kind_names: list[str]
    start: list[_Time]
    end: list[_Time]
    host_start: list[_Time]
    host_end: list[_Time]
    process: list[_Count]
    kind: list[_Count]
    gpu_events: list[_Count]
    whole: list[bool]
    source: str | None = None


def save_steps(steps: Steps, offset: int) -> msgspec.Raw:
    """Encode the steps. `offset` is what to add to a time of the trace to get the file's."""
    if steps.found_by is None:
        return ABSENT
    saved = SavedSteps(
        found_by=steps.found_by,
        kind_names=steps.kind_names,
        start=_shifted(steps.start.tolist(), offset),
        end=_shifted(steps.end.tolist(), offset),
        host_start=_shifted(steps.host_start.tolist(), offset),
        host_end=_shifted(steps.host_end.tolist(), offset),
        process=steps.process.tolist(),
        kind=steps.kind.tolist(),
        gpu_events=steps.gpu_events.tolist(),
        whole=steps.whole.tolist(),
        source=steps.source,
    )
    return _encoded(saved)


def save_loops(loops: list[Loop], offset: int) -> msgspec.Raw:
    return _encoded([_shifted_loop(loop, offset) for loop in loops]) if loops else ABSENT


def save_run(run: Run | None) -> msgspec.Raw:
    return _encoded(run)


def save_serving(serving: Serving | None) -> msgspec.Raw:
    return _encoded(serving)


def restore_serving(trace: Trace, serving: msgspec.Raw) -> None:
    trace.serving = _restored(trace, "serving", serving, _read_serving)


def save_memory(memory: Memory | None) -> msgspec.Raw:
    return _encoded(memory)


def restore_memory(trace: Trace, memory: msgspec.Raw) -> None:
    trace.memory = _restored(trace, "memory", memory, lambda text: msgspec.json.decode(text, type=Memory, strict=False))


def restore_steps(trace: Trace, steps: msgspec.Raw, loops: msgspec.Raw, run: msgspec.Raw) -> None:
    """Put the stored steps, loops and run in the trace. One that is damaged is left out, with a warning."""
    trace.stored_steps = _restored(trace, "steps", steps, lambda text: _read_steps(text, -trace.origin_ns))
    trace.loops = _restored(trace, "loops", loops, lambda text: _read_loops(text, -trace.origin_ns)) or []
    trace.run = _restored(trace, "run", run, _read_run)


def _restored(trace: Trace, key: str, text: msgspec.Raw, read: Callable[[msgspec.Raw], _Part]) -> _Part | None:
    """Read one stored part. If it is damaged, warn and return None."""
    if text == ABSENT:
        return None
    try:
        return read(text)
    except (msgspec.DecodeError, ValueError) as error:
        trace.warnings.append(
            f'The "{key}" stored in {trace.name} cannot be read, so the result does without: {error}. '
            "The file is damaged, or a newer kernelmark wrote it."
        )
        return None


def _read_steps(text: msgspec.Raw, offset: int) -> Steps:
    """Decode the steps. Raises `ValueError` if they are out of order, or do not fit together."""
    saved = msgspec.json.decode(text, type=SavedSteps, strict=False)
    times = [_shifted(column, offset) for column in (saved.start, saved.end, saved.host_start, saved.host_end)]
    start, end, host_start, host_end = times
    if any(len(column) != len(saved.whole) for column in (*times, saved.process, saved.kind, saved.gpu_events)):
        raise ValueError("its lists differ in length")
    if max(saved.kind, default=-1) >= len(saved.kind_names) or len(set(saved.kind_names)) < len(saved.kind_names):
        raise ValueError("its kinds do not fit their names")
    if saved.process != sorted(saved.process):
        raise ValueError("its processes are out of order")
    for _, group in itertools.groupby(range(len(start)), saved.process.__getitem__):
        rows = list(group)
        own = slice(rows[0], rows[-1] + 1)
        _check_intervals(start[own], end[own])
        _check_intervals(host_start[own], host_end[own])
    return Steps(
        start=np.array(start, np.int64),
        end=np.array(end, np.int64),
        process=np.array(saved.process, np.int32),
        kind=np.array(saved.kind, np.int32),
        whole=np.array(saved.whole, np.bool_) & (np.array(start) < np.array(end)),
        kind_names=saved.kind_names,
        found_by=saved.found_by,
        source=saved.source,
        host_start=np.array(host_start, np.int64),
        host_end=np.array(host_end, np.int64),
        gpu_events=np.array(saved.gpu_events, np.int64),
    )


def _read_loops(text: msgspec.Raw, offset: int) -> list[Loop]:
    loops = [_shifted_loop(loop, offset) for loop in msgspec.json.decode(text, type=list[Loop], strict=False)]
    for loop in loops:
        if len(loop.start) != len(loop.end):
            raise ValueError("a loop's lists differ in length")
        _check_intervals(loop.start, loop.end)
    return loops


def _read_run(text: msgspec.Raw) -> Run:
    run = msgspec.json.decode(text, type=Run, strict=False)
    _check_amounts(msgspec.to_builtins(run))
    if sum(part.wall_ns for part in run.parts) != run.wall_ns:
        raise ValueError("its parts do not add up to its wall time")
    return run


def _read_serving(text: msgspec.Raw) -> Serving:
    serving = msgspec.json.decode(text, type=Serving, strict=False)
    _check_intervals([batch.start_ns for batch in serving.watched], [batch.end_ns for batch in serving.watched])
    if not serving.watched or not all(batch.true_ns for batch in serving.timed):
        raise ValueError("it lacks batches or their times")
    for batch in *serving.watched, *serving.timed:
        if len(batch.host_ns) != len(Phase) or not 0 < batch.load.tokens <= batch.padded_tokens:
            raise ValueError("a batch's figures do not fit together")
    return serving


def _check_intervals(start: list[int], end: list[int]) -> None:
    times = [-_LIMIT, *itertools.chain.from_iterable(zip(start, end, strict=True)), _LIMIT]
    if times != sorted(times):
        raise ValueError("its times are out of order")


def _check_amounts(value: Any) -> None:
    """Refuse negative and huge numbers anywhere in a value, since all those in a run are counts or lengths of time."""
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            _check_amounts(item)
    elif isinstance(value, int | float) and not 0 <= value < _LIMIT:
        raise ValueError("it has a count or a time that is negative or too large")


def _shifted(times: list[int], offset: int) -> list[int]:
    return [time + offset for time in times]


def _shifted_loop(loop: Loop, offset: int) -> Loop:
    return msgspec.structs.replace(loop, start=_shifted(loop.start, offset), end=_shifted(loop.end, offset))


def _encoded(value: object) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(value))
