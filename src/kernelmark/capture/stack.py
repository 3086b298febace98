"""The scopes that are open now, in this thread or task. Kept outside captures too, so this must stay cheap."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from threading import Lock, get_ident
from typing import Any

NO_FIELDS: dict[str, Any] = {}


class Frame:
    """One entry into a scope. With no names, it only adds fields or a lane to the scope around it."""

    __slots__ = ("cleanup", "depth", "fields", "inherited", "lane", "names", "owner", "parent", "previous", "thread")

    depth: int
    thread: int
    """The thread on whose behalf this runs. Autograd's threads work for the one that called `backward`."""
    inherited: dict[str, Any]
    """What adapters hand down to inner frames. Replace it, never change it."""

    def __init__(
        self,
        parent: Frame | None,
        names: tuple[str, ...] = (),
        fields: dict[str, Any] = NO_FIELDS,
        lane: str | int | None = None,
    ) -> None:
        self.parent = parent
        self.names = names
        self.fields = fields
        self.lane = lane
        if parent is None:
            self.depth, self.thread, self.inherited = 0, get_ident(), NO_FIELDS
        else:
            self.depth, self.thread, self.inherited = parent.depth + 1, parent.thread, parent.inherited
        self.owner: object = None
        self.previous: Frame | None = None
        self.cleanup: Callable[[], None] | None = None

    def hand_down(self, **values: object) -> Frame:
        self.inherited = {**self.inherited, **values}
        return self

    def lineage(self) -> list[Frame]:
        """From the outermost frame to this one."""
        frames = []
        frame: Frame | None = self
        while frame is not None:
            frames.append(frame)
            frame = frame.parent
        return frames[::-1]

    def settle_under(self, parent: Frame) -> None:
        """For a frame whose place is known only after its work. Frames inside it keep a stale depth, which at worst
        makes `common_frame` say less."""
        self.parent, self.depth, self.inherited = parent, parent.depth + 1, parent.inherited

    def moved_under(self, parent: Frame | None) -> Frame:
        moved = Frame(parent, self.names, self.fields, self.lane)
        outer = NO_FIELDS if self.parent is None else self.parent.inherited
        if self.inherited is outer:
            return moved
        own = {key: value for key, value in self.inherited.items() if outer.get(key) is not value}
        return moved.hand_down(**own) if own else moved


class StandIn(Frame):
    """Yields to the frame that is lent to the thread. Compiled backward code runs in a stale copy of the context."""

    __slots__ = ()


Listener = Callable[[Frame | None], None]


class ScopeStack:
    __slots__ = ("_listeners_lock", "_top", "lent", "listeners")

    def __init__(self) -> None:
        self.listeners: tuple[Listener, ...] = ()
        """Told of the innermost frame whenever it changes. Empty unless a capture is being watched."""
        self.lent: dict[int, Frame] = {}
        """Per thread, the frame that it works under while it has none of its own, or only a stand-in."""
        self._top: ContextVar[Frame | None] = ContextVar("kernelmark.frame", default=None)
        self._listeners_lock = Lock()

    def listen(self, listener: Listener) -> Callable[[], None]:
        """Returns the function that stops it."""
        with self._listeners_lock:
            self.listeners = (*self.listeners, listener)

        def stop() -> None:
            with self._listeners_lock:
                self.listeners = tuple(other for other in self.listeners if other is not listener)

        return stop

    def current(self) -> Frame | None:
        top = self._top.get()
        return self.lent.get(get_ident(), top) if self.lent and (top is None or type(top) is StandIn) else top

    def lend(self, frame: Frame) -> None:
        """Make this thread work under `frame`. The scopes that it has left open move there."""
        self.lent[get_ident()] = frame
        top, left_open = self._top.get(), []
        while top is not None and type(top) is not StandIn:
            left_open.append(top)
            top = top.previous
        for old in reversed(left_open):
            frame = old.moved_under(frame)
            frame.owner, frame.previous, frame.cleanup = old.owner, top, old.cleanup
            self._top.set(top := frame)
        for listener in self.listeners:
            listener(frame)

    def announce(self) -> None:
        frame = self.current()
        for listener in self.listeners:
            listener(frame)

    def enter(self, frame: Frame, owner: object) -> None:
        frame.owner = owner
        frame.previous = self._top.get()
        self._top.set(frame)
        for listener in self.listeners:
            listener(frame)

    def leave(self, owner: object) -> None:
        """Close the newest frame of `owner`, if it has one open."""
        top = frame = self._top.get()
        while frame is not None and frame.owner is not owner:
            frame = frame.previous
        if frame is None:
            return
        self._top.set(top := frame.previous if frame is top else _without(frame, top))
        for listener in self.listeners:
            listener(self.current() if self.lent else top)
        if frame.cleanup is not None:
            frame.cleanup()

    def replace(self, owner: object, frame: Frame) -> None:
        """Make `frame` the innermost, in place of the one that `owner` has open."""
        top = self._top.get()
        if top is not None and top.owner is owner:
            self._top.set(top.previous)
        else:
            self.leave(owner)
        self.enter(frame, owner)


def _without(closed: Frame, top: Frame | None) -> Frame | None:
    # Ranges that are pushed and popped, and marks in generators, need not close in the order they opened.
    above = []
    while top is not None and top is not closed:
        above.append(top)
        top = top.previous
    replaced, previous = {closed: closed.parent}, closed.previous
    for old in reversed(above):
        new = old.moved_under(None if old.parent is None else replaced.get(old.parent, old.parent))
        new.owner, new.previous, new.cleanup = old.owner, previous, old.cleanup
        replaced[old] = previous = new
    return previous


def mover(root: Frame | None) -> Callable[[Frame | None], Frame | None]:
    """A function that gives each frame's twin in a copy of its whole tree under `root`."""
    twins: dict[Frame | None, Frame | None] = {None: root}

    def move(frame: Frame | None) -> Frame | None:
        if frame is not None and frame not in twins:
            twins[frame] = frame.moved_under(move(frame.parent))
        return twins[frame]

    return move


def common_frame(frames: Iterable[Frame | None]) -> Frame | None:
    """The innermost frame that encloses all of them."""
    others = iter(frames)
    shared = next(others, None)
    for other in others:
        while shared is not other:
            if shared is None or other is None:
                return None
            shared, other = (shared.parent, other) if shared.depth > other.depth else (shared, other.parent)
    return shared
