"""Gives backward kernels the scope of their forward op."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from threading import get_ident
from typing import Any

from kernelmark.capture import stack
from kernelmark.capture.stack import Frame
from kernelmark.frameworks import forward_log, torch_ops
from kernelmark.frameworks import torch_private as private
from kernelmark.frameworks.forward_log import UNKNOWN, Forward
from kernelmark.frameworks.options import options_of
from kernelmark.frameworks.patches import Function, Patches, SharedPatches
from kernelmark.model import fields
from kernelmark.model.errors import shielded

AutogradNode = Any
_TAG = "kernelmark"
_PHASE = {fields.PHASE: fields.BACKWARD}
_FROM_BACKWARD_CALL = ("options", "namer")


class Mirror:
    """Twins of forward frames, for one backward pass. Being entries of their own, they get spans of their own."""

    def __init__(self, around: Frame, thread: int) -> None:
        """`around` is the frame of the `backward()` call. Its fields and lane hold where forward says nothing."""
        self._around = around
        lineage = around.lineage()
        merged = {key: value for frame in lineage for key, value in frame.fields.items()}
        for key in fields.MODULE, fields.CLASS, fields.OWNERS:
            merged.pop(key, None)
        lane = next((frame.lane for frame in reversed(lineage) if frame.lane is not None), None)
        self._root = Frame(None, (), merged | _PHASE, lane)
        self._unscoped = Frame(around, (), _PHASE)
        self._root.thread = self._unscoped.thread = thread
        self._move = stack.mover(self._root)
        self._handed = {key: around.inherited.get(key) for key in _FROM_BACKWARD_CALL}
        self._named: dict[Frame, bool] = {}

    def of(self, forward: Frame | None) -> Frame:
        if forward is None or forward.inherited.get("forward_only"):
            return self._unscoped
        twin = self._move(forward) or self._root
        if twin not in self._named:
            self._named[twin] = any(frame.names or frame.fields for frame in forward.lineage())
            twin.hand_down(**self._handed, backward_of=(forward, self._around))
        return twin if self._named[twin] else self._unscoped

    def between(self, frames: Iterable[Frame | None]) -> Frame:
        """For work that belongs to no one forward op: adding up gradients, and the hooks on tensors."""
        return Frame(self.of(stack.common_frame(frames))).hand_down(backward_of=(None, self._around))


class _Pass:
    """One call of `backward` or `grad`. It hooks every node before, and unhooks it after."""

    def __init__(self, around: Frame, creates_graph: bool) -> None:
        self._around = around
        self._options = options_of(around)
        self._creates_graph = creates_graph
        self._caller = get_ident()
        self._lent_by_outer_pass = stack.lent.get(self._caller)
        self._mirrors: dict[int, Mirror] = {}
        self._forward: dict[AutogradNode, Forward] = {}
        self._made: set[AutogradNode] = set()
        self._gaps: dict[int, tuple[Frame, Frame | None]] = {}
        self._handles: list[Any] = []

    def hook(self, roots: Iterable[AutogradNode]) -> None:
        forward_log.note(self._around)
        users: dict[AutogradNode, list[Frame | None]] = {}
        pending = [node for node in dict.fromkeys(roots) if node is not None]
        seen = set(pending)
        while pending:
            node = pending.pop()
            forward = self._forward[node] = node.metadata.get(_TAG) or forward_log.find(node)
            for following, _ in node.next_functions:
                if hasattr(following, "variable"):
                    users.setdefault(following, []).append(forward.frame)
                elif following is not None and following not in seen:
                    seen.add(following)
                    pending.append(following)
        # Accumulating into a parameter has no forward op: it belongs to whatever used the parameter.
        self._forward |= {node: Forward(stack.common_frame(frames)) for node, frames in users.items()}
        for node, forward in self._forward.items():
            before, after = self._hooks(node.name(), forward, node in users)
            self._handles += node.register_prehook(before), node.register_hook(after)
        outside = self._mirror().of(None)
        stack.enter(stack.StandIn(outside), self)
        stack.lend(outside)

    def _hooks(self, name: str, forward: Forward, accumulates: bool) -> tuple[Callable[..., None], Callable[..., None]]:
        origin = forward.frame if self._options.backward else None

        # Autograd restores the thread's dispatch modes before each node, so stopping ours lasts for one node.
        def before(gradients: object) -> None:
            mirror = self._mirror()
            if gap := self._gaps.pop(get_ident(), None):
                _move_to(gap[0], mirror.between([gap[1], origin]))
            frame = mirror.between([origin]) if accumulates else mirror.of(origin)
            if self._options.ops:
                if torch_ops.MODE_SENSITIVE_NODES.fullmatch(name) and torch_ops.stop():
                    frame = Frame(frame, (), {fields.OP: name})
                if forward.source:
                    frame = Frame(frame).hand_down(source=forward.source)
            stack.lend(frame)

        def after(produced: Iterable[Any], gradients: object) -> None:
            if self._options.ops:
                torch_ops.stop()
            # What runs next is this node's summing or the next node's tensor hooks: `before` settles its scope.
            gap = self._mirror().between([None])
            self._gaps[get_ident()] = gap, origin
            stack.lend(gap)
            if self._creates_graph:
                self._tag_new(produced, forward_log.find)

        return before, after

    def _mirror(self) -> Mirror:
        ident = get_ident()
        if ident not in self._mirrors:
            # The caller waits while one thread works for it. A second device's thread runs beside that one.
            beside = ident != self._caller and any(other != self._caller for other in self._mirrors)
            kind = Mirror if self._options.backward else _NoMirror
            self._mirrors[ident] = kind(self._around, ident if beside else self._around.thread)
        return self._mirrors[ident]

    def _tag_new(self, tensors: Iterable[Any], find: Callable[[AutogradNode], Forward]) -> None:
        """Nodes made by this pass bear its thread's numbers, which a later pass could not tell from the caller's."""
        pending = [getattr(tensor, "grad_fn", None) for tensor in tensors]
        while pending:
            node = pending.pop()
            if node is not None and node not in self._forward and node not in self._made:
                self._made.add(node)
                node.metadata.setdefault(_TAG, find(node))
                pending += (following for following, _ in node.next_functions)

    def unhook(self, result: object) -> None:
        for handle in self._handles:
            handle.remove()
        for ident in self._mirrors:
            stack.lent.pop(ident, None)
        if self._lent_by_outer_pass is not None:
            stack.lent[self._caller] = self._lent_by_outer_pass
        stack.leave(self)
        if self._creates_graph:
            leaves = [node.variable.grad for node in self._forward if hasattr(node, "variable")]
            self._tag_new([*leaves, *(result if isinstance(result, tuple) else ())], lambda node: UNKNOWN)
        # The hooks refer to this object, and a cycle would keep the autograd graph alive until the next collection.
        self._forward.clear()
        self._made.clear()


class _NoMirror(Mirror):
    """With `backward=False`, everything lies in the scope around the call."""

    def of(self, forward: Frame | None) -> Frame:
        return Frame(self._around)


def _move_to(frame: Frame, settled: Frame) -> None:
    frame.parent, frame.inherited = settled.parent, settled.inherited


def under_running_node(base: Frame) -> Frame:
    """For a capture that begins inside a backward node, as those of `reduce-overhead` do."""
    running_node = private.RUNNING_NODE.get()
    node = running_node and running_node()
    return base if node is None else Frame(Mirror(base, base.thread).of(forward_log.find(node).frame))


def _hooked(run: Function) -> Function:
    def run_hooked(outputs: Any, *args: Any, **kwargs: Any) -> object:
        around = stack.current()
        if around is None or not (options_of(around).backward or options_of(around).ops):
            return run(outputs, *args, **kwargs)
        one_pass, result = _Pass(around, creates_graph=bool(args[2:3] and args[2])), None
        try:
            with shielded("Labelling a backward pass"):
                one_pass.hook(getattr(output, "node", None) or output.grad_fn for output in outputs)
            result = run(outputs, *args, **kwargs)
        finally:
            with shielded("Labelling a backward pass"):
                one_pass.unhook(result)
        return result

    return private.untraced(run_hooked)


def _anchoring(initialise: Function) -> Function:
    """Checkpointing recomputes a whole region inside one node's backward, but its scopes belong where they were."""

    def initialise_anchored(checkpoint: object, recompute: Function, *args: object, **kwargs: object) -> None:
        forward = stack.current()

        def recompute_in_place(*inputs: object, **named: object) -> object:
            now = stack.current()
            if now is None or "backward_of" not in now.inherited:
                return recompute(*inputs, **named)
            frame = Mirror(now.inherited["backward_of"][1], now.thread).of(forward)
            stack.enter(frame, frame)
            try:
                return recompute(*inputs, **named)
            finally:
                stack.leave(frame)

        watched = options_of(forward).backward
        initialise(checkpoint, recompute_in_place if watched else recompute, *args, **kwargs)

    return private.untraced(initialise_anchored)


def _install(patches: Patches) -> None:
    patches.callback(forward_log.hooks.hold())
    private.RUN_BACKWARD.wrap(patches, _hooked)
    private.CHECKPOINT.wrap(patches, _anchoring)


hooks = SharedPatches(_install)
