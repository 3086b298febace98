"""Turn the logs of eager code into host ranges, which give kernels the labels that a capture would have given them.

The job only logs when each op, backward node and scope began and ended. `_Sweep` goes through those in order of time,
and works out each thread's *frame* (its place in the stack of scopes) at each moment. A backward node takes the frame
of the forward op that made it, which autograd's sequence numbers identify. `_scope_ranges` then makes a range of each
stay in a frame.
"""

from __future__ import annotations

import enum
import functools
import operator
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from kernelmark.capture.mirror import Mirror, NoMirror
from kernelmark.capture.stack import NO_FIELDS, Frame, common_frame
from kernelmark.model import fields
from kernelmark.model.arrays import Bools, Ints
from kernelmark.model.kinds import SCOPE_KINDS, RangeKind, annotation_kind
from kernelmark.model.labels import Fields
from kernelmark.model.trace import HostRange, HostThread
from kernelmark.record import notes
from kernelmark.record.journal import Journal
from kernelmark.record.op_calls import FunctionFrame, OpCall, OpTables

_OP_ROW, _NODE_ROW, _SCOPE_ROW = range(3)

Forward = tuple[Frame | None, str | None]
"""The frame and the source line of a forward op."""
UNKNOWN: Forward = None, None


class Row(NamedTuple):
    """An op, a backward node or a change of scope. native/torch_ops.cpp says what the fields mean."""

    thread: int
    system_thread: int
    start_ns: int
    end_ns: int
    kind: int
    position: int
    first_number: int
    end_number: int
    autograd_thread: int


_ROW = np.dtype([(name, np.int64) for name in Row._fields])


class BackwardCall(NamedTuple):
    """One call of `backward()`: the thread that made it, and the frame that it was made in."""

    start_ns: int
    end_ns: int
    caller: int
    around: Frame | None


class _Logs:
    """What a journal holds of eager code, with the frames of the scope stack made again."""

    def __init__(self, journal: Journal, end_ns: int) -> None:
        self.end_ns = end_ns
        self.frames: dict[int, Frame | None] = {-1: None}
        self.backward_calls: list[BackwardCall] = []
        self._journal = journal
        self._tables = OpTables()
        self._flops: dict[int, int] = {}
        self.describe = functools.cache(self._describe)
        for note in journal.notes:
            if isinstance(note, notes.Scope):
                self.frames[len(self.frames) - 1] = self._frame(note)
            elif isinstance(note, notes.BackwardCall):
                self.backward_calls.append(
                    BackwardCall(note.start_ns, note.end_ns, note.ident, self.frames[note.scope])
                )
            elif isinstance(note, notes.Flops):
                self._flops[note.description] = note.flops
            elif isinstance(note, notes.LabelsRanOut):
                self.end_ns = note.since_ns
            elif isinstance(note, notes.Function | notes.Dtype | notes.OpSchema):
                self._tables.add(note)

    def _frame(self, note: notes.Scope) -> Frame:
        frame = (FunctionFrame if note.is_function else Frame)(
            self.frames[note.parent], note.names, note.fields, note.lane
        )
        frame.inherited = dict.fromkeys(note.handed_down, True)
        return frame

    def _describe(self, offset: int) -> OpCall:
        """Decode the op call whose description lies at an offset in the journal's text."""
        try:
            return self._tables.describe(self._journal.text(offset).decode(), self._flops.get(offset))
        except LookupError:
            # The process was killed before it had explained this op.
            return OpCall({})


class _Event(enum.IntEnum):
    """The kinds of event in the sweep. Events at equal times are taken in this order. A pass is a `backward()` call."""

    OP_END = 0
    NODE_END = 1
    PASS_END = 2
    SCOPE = 3
    PASS_START = 4
    NODE_START = 5
    OP_START = 6


class _InBackward(NamedTuple):
    """A backward node, or the work between two."""

    frame: Frame
    forward: Forward
    mirror: Mirror
    twins: dict[Frame | None, Frame]
    """Where the scopes that are open on the thread belong meanwhile."""


@dataclass
class _Thread:
    """One host thread's state during the sweep, and what it has done so far."""

    host: HostThread
    scope: Frame | None = None
    nodes: list[_InBackward] = field(default_factory=list)
    """The backward nodes that are running, innermost last."""
    gap: _InBackward | None = None
    """Set between two nodes of a backward pass."""
    frames: list[tuple[int, Frame | None]] = field(default_factory=list)
    """From each time on, the frame that its launches belong to."""
    numbers: list[int] = field(default_factory=list)
    origins: list[Frame | None] = field(default_factory=list)
    """From each of `numbers` on, autograd nodes were made under the frame at the same index."""
    made_by_ops: dict[int, Forward] = field(default_factory=dict)
    """By sequence number, the forward op that made each autograd node."""

    @property
    def in_backward(self) -> _InBackward | None:
        return self.gap or (self.nodes[-1] if self.nodes else None)

    def frame(self) -> Frame | None:
        """Return the frame that a launch on this thread would belong to now."""
        return self.scope if (backward := self.in_backward) is None else _placed(backward, self.scope)

    def forward_of(self, number: int) -> Forward:
        """Find where the autograd node with a sequence number was made: by its op, or else by the scope then open."""
        at = bisect_right(self.numbers, number)
        return self.made_by_ops.get(number) or ((self.origins[at - 1], None) if at else UNKNOWN)


def _placed(backward: _InBackward, scope: Frame | None) -> Frame:
    """Return the frame for a scope that is open during backward. One that opened meanwhile lies in its node's frame."""
    if scope is not None and scope not in backward.twins:
        if "backward_of" in scope.inherited:
            return scope
        under, forward = _placed(backward, scope.parent), backward.forward[0]
        if fields.MODULE in scope.fields and fields.MODULE not in _fields_around(scope.parent):
            # A module that runs again, as under checkpointing, is named from its root.
            while forward is not None and fields.MODULE in _fields_around(forward):
                forward = forward.parent
            under = backward.mirror.of(forward)
        backward.twins[scope] = Frame(under, scope.names, scope.fields)
    return backward.twins.get(scope, backward.frame)


def _fields_around(frame: Frame | None) -> set[str]:
    """Return the names of the fields that a frame or any frame around it has."""
    return set() if frame is None else {key for outer in frame.lineage() for key in outer.fields}


class _Sweep:
    """Goes through the logs in order of time, and finds each thread's frame at each moment."""

    def __init__(self, logs: _Logs, options: notes.EagerLabelling) -> None:
        self._logs, self._options = logs, options
        self.threads: dict[int, _Thread] = {}
        self._by_autograd_number: dict[int, _Thread] = {}
        self._passes: dict[BackwardCall, Mirror] = {}
        self._unknown_pass = self._mirror(None)
        self.ops: list[HostRange] = []

    def run(self, rows: Iterable[Row]) -> None:
        """Sort the starts and ends of all rows and passes by time, and apply each to its thread."""
        events: list[tuple[int, _Event, Any, Any]] = []
        # The wall clock can stand still or be set back, and an end must come after its start all the same.
        for row in rows:
            if (thread := self.threads.get(row.system_thread)) is None:
                thread = self.threads[row.system_thread] = _Thread(HostThread(row.thread, row.system_thread))
            if row.kind != _NODE_ROW:
                self._by_autograd_number[row.autograd_thread] = thread
            if row.kind == _SCOPE_ROW:
                events.append((row.start_ns, _Event.SCOPE, thread, row))
            else:
                start, end = (
                    (_Event.OP_START, _Event.OP_END) if row.kind == _OP_ROW else (_Event.NODE_START, _Event.NODE_END)
                )
                events += (row.start_ns, start, thread, row), (max(row.end_ns, row.start_ns + 1), end, thread, row)
        for call in self._logs.backward_calls:
            end_ns = max(call.end_ns, call.start_ns + 1)
            events += (call.start_ns, _Event.PASS_START, None, call), (end_ns, _Event.PASS_END, None, call)
        events.sort(key=operator.itemgetter(0, 1))
        for time_ns, kind, thread, details in events:
            if time_ns > self._logs.end_ns:
                break
            self._apply(time_ns, kind, thread, details)

    def _apply(self, time_ns: int, kind: _Event, thread: _Thread, details: Any) -> None:
        """Apply one event. `details` is its `Row`, or for a pass, which has no thread, its `BackwardCall`."""
        if kind is _Event.PASS_START:
            self._passes[details] = self._mirror(details.around)
        elif kind is _Event.PASS_END:
            self._end_pass(time_ns, self._passes.pop(details))
        elif kind is _Event.OP_START:
            thread.frames.append((time_ns, self._start_op(thread, details)))
        else:
            if kind is _Event.SCOPE:
                thread.scope = self._logs.frames[details.position]
                thread.numbers.append(details.first_number)
                thread.origins.append(thread.frame())
            elif kind is _Event.NODE_START:
                self._start_node(thread, details)
            elif kind is _Event.NODE_END:
                self._end_node(thread)
            thread.frames.append((time_ns, thread.frame()))

    def _start_op(self, thread: _Thread, row: Row) -> Frame | None:
        """Add an op's range, note which autograd nodes it made, and return the frame of its launches."""
        call, frame = self._logs.describe(row.position), thread.frame()
        if frame is not None and fields.OP in frame.fields:
            # A capture or the compiler has described it already.
            return frame
        if self._options.modules:
            frame = call.scope_under(frame)
        op_fields = call.fields
        if (backward := thread.in_backward) and (source := backward.forward[1]) and fields.SOURCE not in op_fields:
            op_fields = op_fields | {fields.SOURCE: source}
        thread.made_by_ops |= dict.fromkeys(
            range(row.first_number, row.end_number), (frame, op_fields.get(fields.SOURCE))
        )
        if self._options.ops and op_fields:
            self.ops.append(
                HostRange(row.start_ns, row.end_ns, thread.host, RangeKind.OP, op_fields[fields.OP], op_fields)
            )
        return frame

    def _mirror(self, around: Frame | None) -> Mirror:
        return (Mirror if self._options.backward else NoMirror)(around or Frame(None), 0)

    def _pass_of(self, thread: _Thread) -> Mirror:
        """Find the `backward()` call that a node on this thread runs for, since the node does not say.

        It is the newest call made by this thread. Failing that, it is the newest of all, if a single thread made them
        all."""
        calls = [call for call in self._passes if call.caller == thread.host.ident] or list(self._passes)
        return self._passes[calls[-1]] if len({call.caller for call in calls}) == 1 else self._unknown_pass

    def _start_node(self, thread: _Thread, row: Row) -> None:
        """Enter the backward twin of the node's forward frame, and settle the scope of the gap before the node."""
        mirror, gap = self._pass_of(thread), thread.gap
        last = gap.forward[0] if gap is not None and gap.mirror is mirror else None
        if row.first_number < 0:
            # Autograd accumulates into a parameter straight after the last node that uses it.
            forward: Forward = last, None
        else:
            maker = self._by_autograd_number.get(row.autograd_thread)
            forward = UNKNOWN if maker is None else maker.forward_of(row.first_number)
        if gap is not None:
            gap.frame.settle_under(gap.mirror.of(common_frame((last, forward[0]))))
        thread.gap = None
        frame, open_already = mirror.of(forward[0]), [] if thread.scope is None else thread.scope.lineage()
        thread.nodes.append(_InBackward(frame, forward, mirror, dict.fromkeys(open_already, frame)))

    def _end_node(self, thread: _Thread) -> None:
        """Leave a backward node, and open the gap that lasts until the next one."""
        node = thread.nodes.pop()
        if node.mirror is not self._unknown_pass:
            # What runs next is this node's summing or the next node's hooks: `_start_node` settles its scope.
            gap = _InBackward(Frame(node.mirror.of(None)), (node.forward[0], None), node.mirror, {})
            thread.gap = gap._replace(twins={scope: gap.frame for scope, to in node.twins.items() if to is node.frame})

    def _end_pass(self, time_ns: int, mirror: Mirror) -> None:
        for thread in self.threads.values():
            if thread.gap is not None and thread.gap.mirror is mirror:
                thread.gap = None
                thread.frames.append((time_ns, thread.frame()))


@dataclass(slots=True)
class _Visit:
    """One unbroken stay of a thread in a frame."""

    frame: Frame
    in_backward: bool
    start_ns: int
    end_ns: int = 0


def _scope_ranges(thread: _Thread, end_ns: int) -> Iterator[HostRange]:
    """Make the ranges of each stay of a thread in a frame.

    They come in order of their starts, so that of two with the same times the outer one comes first."""
    visits: list[_Visit] = []
    open_visits: dict[Frame | None, _Visit] = {}
    for time_ns, frame in (*thread.frames, (end_ns, None)):
        entered = []
        while frame is not None and frame not in open_visits:
            entered.append(frame)
            frame = frame.parent
        while open_visits and next(reversed(open_visits)) is not frame:
            open_visits.popitem()[1].end_ns = time_ns
        in_backward = frame is not None and open_visits[frame].in_backward
        for frame in reversed(entered):
            in_backward = in_backward or fields.PHASE in frame.fields
            visits.append(open_visits.setdefault(frame, _Visit(frame, in_backward, time_ns)))
    for visit in visits:
        yield from (HostRange(visit.start_ns, visit.end_ns, thread.host, *part) for part in _parts(visit))


def _parts(visit: _Visit) -> Iterator[tuple[RangeKind, str, Fields]]:
    """Yield the kind, name and fields of each range for one visit. A range has one name, and a frame any number."""
    frame, own = visit.frame, visit.frame.fields
    if fields.OP in own:
        yield from ((RangeKind.ASSIGNED, name, NO_FIELDS) for name in frame.names)
        yield RangeKind.OP, str(own[fields.OP]), own
    elif not frame.names:
        if fields.PHASE in own:
            yield RangeKind.BACKWARD, fields.BACKWARD, NO_FIELDS
        if others := {key: value for key, value in own.items() if key != fields.PHASE}:
            yield RangeKind.ASSIGNED, "", others
    else:
        for at, name in enumerate(frame.names, 1):
            given = own if at == len(frame.names) else NO_FIELDS
            if fields.CLASS in own:
                yield RangeKind.MODULE, name, given
                continue
            kind = annotation_kind(name)
            if visit.in_backward or type(frame) is FunctionFrame:
                yield RangeKind.ASSIGNED, name if kind in SCOPE_KINDS else "", given
            # The recording has a range of its own for the DataLoader, with or without automatic labels.
            elif kind is not RangeKind.DATA_LOADER:
                yield kind, name, given


def _hold_any(starts_ns: Ints, ends_ns: Ints, times_ns: Ints) -> Bools:
    """Say for each interval whether any of `times_ns`, which are sorted, lies in it."""
    return np.searchsorted(times_ns, starts_ns) < np.searchsorted(times_ns, ends_ns, "right")


def eager_ranges(journal: Journal, end_ns: int, calls_ns: Ints) -> list[HostRange]:
    """Make the ranges of scopes and ops, if the recording labelled eager work.

    `calls_ns` has a time in each of the trace's calls, in order. Modules and ops get a range only if they hold one."""
    options = next((note for note in journal.notes if isinstance(note, notes.EagerLabelling)), None)
    if options is None:
        return []
    logs, rows = _Logs(journal, end_ns), np.frombuffer(journal.ops, _ROW)
    matters = (rows["kind"] != _OP_ROW) | (rows["first_number"] < rows["end_number"])
    sweep = _Sweep(logs, options)
    sweep.run(map(Row._make, rows[matters | _hold_any(rows["start_ns"], rows["end_ns"], calls_ns)].tolist()))
    ranges = [row for thread in sweep.threads.values() for row in _scope_ranges(thread, logs.end_ns)] + sweep.ops
    times = np.array([row[:2] for row in ranges], np.int64).reshape(-1, 2)
    is_needed = _hold_any(times[:, 0], times[:, 1], calls_ns)
    always = RangeKind.ANNOTATION, RangeKind.OPTIMIZER, RangeKind.STEP
    return [row for row, needed in zip(ranges, is_needed.tolist(), strict=True) if needed or row.kind in always]
