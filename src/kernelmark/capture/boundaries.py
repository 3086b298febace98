"""Notes, at each change of scope, how far a capture has come.

The driver lists nodes in creation order, so the node count says it exactly. But counting takes time linear in the
count. While all work seems to be on one stream, that stream's newest node stands in for the count, in constant time.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from threading import get_ident

from kernelmark.capture.stack import Frame
from kernelmark.cuda.driver import Driver, StreamReader
from kernelmark.model.errors import KernelmarkError, without_frames

Boundary = tuple[int | None, Sequence[int], int, Frame | None]
"""One change of scope: the node count, the last stream's tips, that stream, and the frame from here on.

With no count there is exactly one tip, and nothing depended on it yet. A plain tuple is quickest to make."""

COUNT_WHILE_CHEAP = 64
"""Up to this many nodes a count takes under 1 µs, which is less than asking for the stream's tip."""
COUNT_WHILE_FORKS_UNSEEN = 4000
"""Where the framework does not report forks, count until that costs about 25 µs, and see if the graph branches."""


class BoundaryLog:
    """The boundaries of one capture. `note` adds one, and is called at every change of scope on any thread."""

    def __init__(
        self, driver: Driver, stream: int, current_stream: Callable[[], int] | None, thread: int, sees_forks: bool
    ) -> None:
        """Start on a `stream` that `thread` is capturing. `Watcher` explains the other arguments."""
        self._driver = driver
        self._streams = StreamReader(driver)
        # With buffers of its own, which only the capturing thread uses, the common case needs no lock.
        self._lone_tip = StreamReader(driver).lone_tip
        found = self._streams.capture_of(stream)
        if found is None:
            raise KernelmarkError("The stream is not capturing. Begin the capture first, then watch it.")
        self.capture_id, self.graph = found
        self.origin = self._stream = stream
        self.thread = thread
        self._current_stream = current_stream
        self._count_below = COUNT_WHILE_CHEAP if sees_forks else COUNT_WHILE_FORKS_UNSEEN
        self._count = 0
        self._last_tips = (0,)
        self._branched = False
        # Reentrant, because a garbage collection can abandon another capture, and so change the scope, at any point.
        self._lock = threading.RLock()
        self.own: list[Boundary] = []
        """The boundaries of the capturing thread, and of autograd's threads while they work for it."""
        self.other_threads: list[list[Boundary]] = []
        """The boundaries of other threads that put work into this capture."""
        self._open_logs: dict[int, list[Boundary]] = {}
        """By thread, its entry in `other_threads` that still grows."""
        self._other_streams: dict[int, int] = {}
        self.failure: Exception | None = None

    @property
    def active(self) -> bool:
        """Whether the capture is still under way, and has not failed."""
        with self._lock:
            return self._streams.tips(self.origin, self.capture_id) is not None

    def expect_branches(self) -> None:
        """Work may go to another stream from now on, so count at every boundary."""
        self._branched = True

    def note(self, frame: Frame | None) -> None:
        """Add a boundary, after which nodes belong to `frame`."""
        thread = get_ident() if frame is None else frame.thread
        if thread != self.thread:
            self._note_other_thread(thread, frame)
            return
        if self._open_logs and get_ident() in self._open_logs:
            # An autograd thread that opened a scope of its own, and now works for the capturing thread.
            self._close_other_thread(get_ident())
        stream = self._stream
        if self._current_stream is not None and (now := self._current_stream()) != stream:
            self._stream, self._branched = now, True
        tip = 0 if self._branched else self._lone_tip(stream)
        if tip and self._count >= self._count_below:
            if tip != self._last_tips[0]:
                self._last_tips = (tip,)
            self.own.append((None, self._last_tips, stream, frame))
            return
        with self._lock:
            tips, before = self._streams.tips(stream, self.capture_id), self._count
            if not self._recount(tips):
                return
            # The graph branches if the stream has no lone tip, or if nodes were added while its tips stood still.
            if (self._count and not tip) or (self._count > before and self.own and tips == [*self.own[-1][1]]):
                self._branched = True
            self.own.append((self._count, tips or [], stream, frame))

    def _note_other_thread(self, thread: int, frame: Frame | None) -> None:
        """Add a boundary to another thread's own list, if that thread's stream has joined this capture."""
        if self._current_stream is None:
            return
        now = self._current_stream()
        stream = self._other_streams.get(thread, now)
        with self._lock:
            tips = self._streams.tips(stream, self.capture_id)
            if thread not in self._open_logs and tips is None:
                return
            self._branched = True
            self._other_streams[thread] = now
            if self._recount(tips):
                if thread not in self._open_logs:
                    self.other_threads.append(self._open_logs.setdefault(thread, []))
                self._open_logs[thread].append((self._count, tips or [], stream, frame))

    def _close_other_thread(self, thread: int) -> None:
        self._note_other_thread(thread, None)
        self._open_logs.pop(thread, None)

    def _recount(self, tips: list[int] | None) -> bool:
        """Count the graph's nodes again, and return whether that worked. `tips` are those just read, if any."""
        # The graph's handle dangles once the capture has ended or failed, so first see a stream that is still in it.
        if tips is None and self._streams.tips(self.origin, self.capture_id) is None:
            return False
        try:
            self._count = self._driver.node_count(self.graph)
        except KernelmarkError as error:
            self.failure = without_frames(error)
            return False
        return True

    def close(self) -> None:
        """Note the end of the capture."""
        self.expect_branches()
        last = Frame(None)
        last.thread = self.thread
        self.note(last)
        for thread in list(self._open_logs):
            self._close_other_thread(thread)
