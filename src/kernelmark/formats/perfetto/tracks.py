"""The tracks of a `.pftrace`: a group per GPU, and real processes and threads for the host."""

from __future__ import annotations

import itertools
from collections.abc import Callable

import numpy as np

from kernelmark.formats.drawing import Drawing
from kernelmark.formats.perfetto import wire
from kernelmark.model.trace import Ints
from kernelmark.timeline.rows import FIRST_MADE_UP_ID

_LAST = 2**31 - 1
"""The largest pid, tid or rank among siblings, which are 32-bit fields."""
_PROFILERS_OWN = frozenset({"Spans", "Traces", "", -1})
"""The pids under which Kineto notes its own window and overhead. They share one heading."""

SliceThread = int | tuple[int | str, str, bool]
"""Anything with a sequence of slices: a row's index, (pid, tid, False), or (pid, title, True) for asynchronous ones."""


class Identities:
    """Gives out the numbers that must differ across the ranks of one file: track uuids, pids and tids."""

    def __init__(self) -> None:
        self.uuids = itertools.count(1)
        self._made_up = itertools.count(FIRST_MADE_UP_ID)
        self._used: set[tuple[str, int]] = set()

    def claim(self, kind: str, preferred: int | str) -> int:
        """Return the trace's own pid or tid, or a made-up one if Perfetto cannot take that or another has it."""
        number = int(preferred) if str(preferred).isdecimal() and len(str(preferred)) <= 10 else 0
        while not 0 < number <= _LAST or (kind, number) in self._used:
            number = next(self._made_up)
        self._used.add((kind, number))
        return number


class TrackTree:
    """Gives each row, thread and counter of one drawing the uuid of its track.

    A track is described when it is first used, so none is empty. A thread has one for each level of overlap."""

    def __init__(self, drawing: Drawing, identities: Identities, title: str | None) -> None:
        self._drawing = drawing
        self._identities = identities
        self._prefix = "" if title is None else f"{title}: "
        self._uuids: dict[object, int] = {}
        self._pids: dict[int | str, int] = {}
        self._unwritten: list[bytes] = []
        self._numbers: dict[SliceThread, int] = {}
        self._threads: list[SliceThread] = []

    def new_descriptors(self) -> bytes:
        """Take the packets that describe the tracks made since the last call. They go before those tracks' events."""
        descriptors, self._unwritten = self._unwritten, []
        return b"".join(descriptors)

    def thread(self, key: SliceThread) -> int:
        """Return a small number for a thread, by which its slices can be sorted."""
        if (number := self._numbers.get(key)) is None:
            number = self._numbers[key] = len(self._threads)
            self._threads.append(key)
        return number

    def uuids(self, thread: int, level: Ints) -> Ints:
        """Return the track of each of a thread's slices, given their levels of overlap."""
        levels, inverse = np.unique(level, return_inverse=True)
        return np.array([self._level(self._threads[thread], number) for number in levels.tolist()], np.int64)[inverse]

    def row(self, index: int, level: int = 0) -> int:
        """Return the track of a row of the layout. Rows that differ only in their level of overlap are shown as one."""
        rows = self._drawing.layout.rows
        if ("row", index, level) in self._uuids:
            return self._uuids["row", index, level]
        place = rows[index].place._replace(level=0)
        first = next((row for row in rows if row.place == place), rows[index])
        parent = self._process(first.pid)
        return self._track(
            ("row", index, level),
            lambda uuid: wire.child_track(uuid, parent, first.title, first.sort_index, f"row {first.tid}"),
        )

    def counter(self, pid: int | str, name: str) -> int:
        parent = self._process(pid)
        return self._track(("counter", pid, name), lambda uuid: wire.counter_track(uuid, parent, name))

    def _level(self, thread: SliceThread, level: int) -> int:
        if isinstance(thread, int):
            return self.row(thread, level)
        pid, name, asynchronous = thread
        return self._child(pid, name, level) if asynchronous else self._host_thread(pid, name, level)

    def _track(self, key: object, describe: Callable[[int], bytes]) -> int:
        """Return the uuid for a key. On first use, `describe` makes the track's descriptor from it."""
        if key not in self._uuids:
            self._uuids[key] = next(self._identities.uuids)
            self._unwritten.append(describe(self._uuids[key]))
        return self._uuids[key]

    def _process(self, pid: int | str) -> int:
        if pid in _PROFILERS_OWN:
            return self._track("profiler", lambda uuid: wire.group_track(uuid, self._prefix + "profiler"))
        name = self._prefix + self._drawing.process_title(pid)
        if pid in self._drawing.gpu_titles:
            return self._track(("process", pid), lambda uuid: wire.group_track(uuid, name))
        if pid not in self._pids:
            self._pids[pid] = self._identities.claim("pid", pid)
        return self._track(("process", pid), lambda uuid: wire.process_track(uuid, self._pids[pid], name))

    def _host_thread(self, pid: int | str, tid: str, level: int) -> int:
        """Return the track of a host thread. Only a real process has real threads, and the others get child tracks."""
        name = self._drawing.thread_titles.get((pid, tid), "thread" if tid.lstrip("-").isdecimal() or not tid else tid)
        if level or pid in self._drawing.gpu_titles or pid in _PROFILERS_OWN:
            name = f"{name} {tid}" if name == "thread" else name  # Perfetto adds the tid to real threads only.
            return self._child(pid, f"{name}: overlapping" if level else name, level, tid)
        self._process(pid)

        def describe(uuid: int) -> bytes:
            number = self._identities.claim("tid", tid)
            title = f"{name} {tid}".strip() if name == "thread" and str(number) != tid else name
            return wire.thread_track(uuid, self._pids[pid], number, title)

        return self._track(("thread", pid, tid), describe)

    def _child(self, pid: int | str, name: str, level: int, owner: object = None) -> int:
        parent = self._process(pid)
        return self._track(
            ("child", pid, name, owner, level), lambda uuid: wire.child_track(uuid, parent, name, _LAST, name)
        )
