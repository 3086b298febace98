"""The scopes that are open now, in this thread or task. Kept outside captures too, so this must stay cheap."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from threading import RLock, get_ident
from typing import Any

NO_FIELDS: dict[str, Any] = {}


class Frame:
    """One entry into a scope. With no names, it only adds fields or a lane to the scope around it."""

    __slots__ = ("cleanup", "depth", "fields", "inherited", "lane", "names", "owner", "parent", "previous", "thread")

    depth: int
    thread: int
    """The thread on whose behalf this runs. Autograd's threads work for the one that called `backward`."""
    inherited: dict[str, Any]
    """What adapters hand down to inner frames, such as the options in force. Frames share it, so never change it in
    place."""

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
        """The token that it was entered with, and that leaves it."""
        self.previous: Frame | None = None
        """The frame below it on the stack. That need not be `parent`, which says where it lies in the model."""
        self.cleanup: Callable[[], None] | None = None
        """Called when it is left."""

    def hand_down(self, **values: object) -> Frame:
        """Add values to what this frame and those made under it inherit, and return this frame."""
        self.inherited = {**self.inherited, **values}
        return self

    def lineage(self) -> list[Frame]:
        """List the frames from the outermost one to this one."""
        frames = []
        frame: Frame | None = self
        while frame is not None:
            frames.append(frame)
            frame = frame.parent
        return frames[::-1]

    def settle_under(self, parent: Frame) -> None:
        """Give a new parent to a frame whose place is known only after its work.

        Frames inside it keep a stale depth, which at worst makes `common_frame` say less."""
        self.parent, self.depth, self.inherited = parent, parent.depth + 1, parent.inherited

    def moved_under(self, parent: Frame | None) -> Frame:
        """Return a copy of this frame with another parent. It keeps the values that it handed down itself."""
        moved = Frame(parent, self.names, self.fields, self.lane)
        outer = NO_FIELDS if self.parent is None else self.parent.inherited
        if self.inherited is outer:
            return moved
        own = {key: value for key, value in self.inherited.items() if outer.get(key) is not value}
        return moved.hand_down(**own) if own else moved


class StandIn(Frame):
    """A frame that gives way to the one that is lent to the thread (see `ScopeStack.lend`).

    Compiled backward code runs in a stale copy of the context, where an ordinary frame would hide the lent one."""

    __slots__ = ()


Listener = Callable[[Frame | None], None]


class ScopeStack:
    """The open frames of each thread and asyncio task, as a linked list in a context variable."""

    __slots__ = ("_listeners_lock", "_listening", "_top", "lent", "listeners")

    def __init__(self) -> None:
        self.listeners: tuple[Listener, ...] = ()
        """Told of the innermost frame whenever it changes. Empty unless a capture is being watched."""
        self.lent: dict[int, Frame] = {}
        """Per thread, the frame that it works under while it has none of its own, or only a stand-in."""
        self._top: ContextVar[Frame | None] = ContextVar("kernelmark.frame", default=None)
        self._listening: dict[object, Listener] = {}
        """What `listeners` is a copy of."""
        # Reentrant, because a garbage collection can abandon a capture, and so stop a listener, at any point.
        self._listeners_lock = RLock()

    def listen(self, listener: Listener) -> Callable[[], None]:
        """Call `listener` at each change of the innermost frame, on any thread. Return a function that stops that."""
        self._listening[token := object()] = listener
        self._copy_listeners()

        def stop() -> None:
            self._listening.pop(token, None)
            self._copy_listeners()

        return stop

    def _copy_listeners(self) -> None:
        with self._listeners_lock:
            # A copy is out of date if a garbage collection has stopped a listener just after it was made.
            while self.listeners != (listeners := tuple(self._listening.copy().values())):
                self.listeners = listeners

    def current(self) -> Frame | None:
        """Return the innermost frame of this thread or task."""
        top = self._top.get()
        return self.lent.get(get_ident(), top) if self.lent and (top is None or type(top) is StandIn) else top

    def lend(self, frame: Frame) -> None:
        """Make this thread work under `frame`, and move the scopes that it has left open there.

        Autograd's threads need this: they open no frames, but each node that they run belongs to some forward scope."""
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
        """Tell the listeners of the current frame again, as is needed when the current stream changes."""
        frame = self.current()
        for listener in self.listeners:
            listener(frame)

    def enter(self, frame: Frame, owner: object) -> None:
        """Make `frame` the innermost, until `leave` is called with the same `owner`."""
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
    """Take a frame out of the middle of the stack, and return the new top. Those above it are replaced with copies.

    Ranges that are pushed and popped, and marks in generators, need not close in the order in which they opened."""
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
    """Return a function that copies a frame and its ancestors to under `root`. Each is copied only once."""
    twins: dict[Frame | None, Frame | None] = {None: root}

    def move(frame: Frame | None) -> Frame | None:
        if frame is not None and frame not in twins:
            twins[frame] = frame.moved_under(move(frame.parent))
        return twins[frame]

    return move


def common_frame(frames: Iterable[Frame | None]) -> Frame | None:
    """Return the innermost frame that encloses all of them, which is their lowest common ancestor."""
    others = iter(frames)
    shared = next(others, None)
    for other in others:
        while shared is not other:
            if shared is None or other is None:
                return None
            shared, other = (shared.parent, other) if shared.depth > other.depth else (shared, other.parent)
    return shared
