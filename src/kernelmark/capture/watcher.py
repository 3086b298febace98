"""Watches one capture from its beginning to just before its end, and labels a kept graph again after edits."""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter
from threading import get_ident

from kernelmark.capture.attribute import attribute
from kernelmark.capture.boundaries import BoundaryLog
from kernelmark.capture.describe import Description, describe
from kernelmark.capture.registry import Captured, Draft, Registry
from kernelmark.capture.stack import Frame, ScopeStack, mover
from kernelmark.cuda import driver as cuda
from kernelmark.model.labels import UNKNOWN_ID
from kernelmark.model.text import counted

_signature_of = attrgetter("type", "name", "grid", "block", "bytes")


class Captures:
    """The captures that are being watched, and the graphs that came of the earlier ones."""

    def __init__(self, stack: ScopeStack) -> None:
        self.stack = stack
        self.registry = Registry()
        self.watching: dict[int, Watcher] = {}
        """By the driver's capture id."""

    def expect_branches(self) -> None:
        """Tell every capture that work may go to another stream from now on."""
        for watcher in list(self.watching.values()):
            watcher.log.expect_branches()


class Watcher:
    """Follows the scopes during one capture on `stream`, from its creation until `finish` or `abandon`."""

    def __init__(
        self,
        captures: Captures,
        stream: int,
        name: str | None,
        current_stream: Callable[[], int] | None = None,
        *,
        sees_forks: bool = False,
    ) -> None:
        """`current_stream` says where the calling thread's framework launches work, if there is such a thing.

        `sees_forks` promises a call of `expect_branches` when the program makes one stream wait for another."""
        self._driver = cuda.load()
        self._name = name
        self._captures = captures
        frame = captures.stack.current()
        thread = get_ident() if frame is None else frame.thread
        self.log = BoundaryLog(self._driver, stream, current_stream, thread, sees_forks)
        self.log.note(frame)
        self._stop_listening = captures.stack.listen(self.log.note)
        captures.watching[self.log.capture_id] = self

    def abandon(self) -> None:
        """Stop following, and make no labels."""
        self._stop_listening()
        self._captures.watching.pop(self.log.capture_id, None)

    def finish(self) -> Draft | None:
        """Stop following, and describe the graph. Call this before the capture ends.

        It returns None if the capture has failed or is empty."""
        self.abandon()
        if not self.log.active:
            return None
        self.log.close()
        if self.log.failure:
            raise self.log.failure
        described = describe(self._driver, self.log.graph)
        if not described.nodes:
            return None
        origins = attribute(self.log, described)
        for node, stream in zip(described.nodes, origins.streams, strict=False):
            node.stream = stream
        notes = []
        if origins.uncertain:
            notes.append(
                f"{counted(origins.uncertain, 'node')} went to a stream that kernelmark could not see, "
                "and got only the scope that is certain"
            )
        return Draft(self._name, described, _with_children(self._captures.registry, described, origins.frames), notes)


def _with_children(registry: Registry, described: Description, frames: list[Frame | None]) -> list[Frame | None]:
    """Extend the frames of a graph's own nodes with those of its child graphs' nodes.

    These lie in the scope around the child graph. A copy of a labelled graph keeps its own scopes too."""
    frames = frames + [frames[holder] for holder in described.holder]
    if not described.children:
        return frames
    driver = cuda.load()
    # Only a graph that is known to be alive can be asked about, since its handles dangle afterwards.
    alive = [(entry, graph) for entry in registry.captured() if entry.kept_graph and (graph := entry.kept_graph())]
    originals = [entry for entry, graph in alive if driver.nodes(graph) == entry.handles]
    for child, members in described.children.items():
        for original in originals:
            if len(original.frames) == len(members) and driver.is_copy(child, original.handles[0]):
                move = mover(frames[members.start])
                frames[members.start : members.stop] = map(move, original.frames)
                break
    return frames


def after_edits(registry: Registry, captured: Captured, graph: int) -> Captured:
    """Return the labels of a kept graph as it is now: `captured`, or new ones if the program has changed it since."""
    described = describe(cuda.load(), graph)
    before = captured.graph

    def unchanged(old: int, new: int) -> bool:
        return _signature_of(before.nodes[old]) == _signature_of(described.nodes[new])

    same_nodes = list(described.position) == captured.handles and len(described.nodes) == len(before.nodes)
    if same_nodes and described.edges == before.edges and all(unchanged(at, at) for at in range(len(before.nodes))):
        return captured
    frames: list[Frame | None] = [None] * len(described.position)
    for old, handle in enumerate(captured.handles):
        new = described.position.get(handle)
        # A destroyed node's handle can be reused, so among changed nodes a handle alone proves nothing.
        if new is not None and (same_nodes or unchanged(old, new)):
            frames[new] = captured.frames[old]
            described.nodes[new].stream = before.nodes[old].stream
    if same_nodes:
        for was, now in zip(before.nodes, described.nodes, strict=True):
            now.id = was.id
    else:
        _renumber(described, {handle: before.node_id(old) for old, handle in enumerate(captured.handles)}, frames)
    return registry.add(Draft(f"{before.name} (edited)", described, _with_children(registry, described, frames), []))


def _renumber(described: Description, old_ids: dict[int, int], frames: list[Frame | None]) -> None:
    """Set the ids of an edited graph's nodes, which no longer equal their positions: a destroyed node leaves a gap.

    The driver gives them from 13.1 on. Before that, only the nodes that are known from the capture get one."""
    driver = cuda.load()
    for node in described.nodes:
        node.id = UNKNOWN_ID
    for handle, at in described.position.items():
        known = driver.local_id(handle)
        if known is None and frames[at] is not None:
            known = old_ids[handle]
        if known is not None:
            described.nodes[at].id = None if known == at else known
