"""Gives backward kernels the scope of their forward op."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from threading import get_ident
from typing import Any

from kernelmark.adapters.options import options_of
from kernelmark.adapters.patches import Function, Patches, SharedPatches, hidden_from_warnings
from kernelmark.adapters.torch import ops as torch_ops
from kernelmark.adapters.torch import private
from kernelmark.adapters.torch.forward_log import UNKNOWN, Forward, ForwardLog
from kernelmark.adapters.torch.scopes import Scopes
from kernelmark.capture.mirror import Mirror, NoMirror
from kernelmark.capture.stack import Frame, StandIn, common_frame
from kernelmark.model.errors import warn_on_failure

AutogradNode = Any
_TAG = "kernelmark"


@dataclass(slots=True)
class _Worker:
    """A thread that runs nodes of a pass."""

    mirror: Mirror
    gap: Frame | None = None
    """The frame that has been open since its last node ended. The next node decides where it belongs."""
    last_origin: Frame | None = None


class _Pass:
    """One call of `backward` or `grad`. It hooks every node before, and unhooks it after."""

    def __init__(self, hooks: BackwardHooks, around: Frame, creates_graph: bool) -> None:
        self._hooks = hooks
        self._stack = hooks.stack
        self._around = around
        self._options = options_of(around)
        self._creates_graph = creates_graph
        self._caller = get_ident()
        self._caller_listened = self._options.ops and hooks.ops.listen(False)
        self._lent_by_outer_pass = self._stack.lent.get(self._caller)
        self._workers: dict[int, _Worker] = {}
        self._forward: dict[AutogradNode, Forward] = {}
        self._parameters: dict[AutogradNode, list[Frame | None]] = {}
        self._made: set[AutogradNode] = set()
        self._handles: list[Any] = []

    def hook(self, roots: Iterable[AutogradNode]) -> None:
        """Walk autograd's graph from `roots`, find each node's forward frame, and hook its start and its end."""
        self._hooks.forward_log.note(self._around)
        known, parameters, handles, after = self._forward, self._parameters, self._handles, self._after
        pending = [node for node in roots if node is not None]
        while pending:
            if (node := pending.pop()) in known:
                continue
            origin, source = known[node] = (
                self._hooks.tagged_any and node.metadata.get(_TAG)
            ) or self._hooks.forward_log.find(node)
            for following, _ in node.next_functions:
                if hasattr(following, "variable"):
                    parameters.setdefault(following, []).append(origin)
                elif following is not None:
                    pending.append(following)
            handles += node.register_prehook(partial(self._before, origin, source, False)), node.register_hook(after)
        # Accumulating into a parameter has no forward op: it belongs to whatever used the parameter.
        for node, users in parameters.items():
            before = partial(self._before, common_frame(users), None, True)
            handles += node.register_prehook(before), node.register_hook(after)
        outside = self._new_worker().mirror.of(None)
        self._stack.enter(StandIn(outside), self)
        self._stack.lend(outside)

    def _before(self, origin: Frame | None, source: str | None, of_parameter: bool, gradients: object) -> None:
        """Put this thread in the backward twin of a node's forward frame, as the node starts."""
        if not self._workers:
            # The pass is over. An interrupt can come between making a hook and keeping its handle.
            return
        worker = self._workers.get(get_ident()) or self._new_worker()
        mirror = worker.mirror
        if worker.gap is not None:
            last = worker.last_origin
            worker.gap.settle_under(mirror.shared(last if last is origin else common_frame((last, origin))))
        worker.gap, worker.last_origin = None, origin
        frame = mirror.shared(origin) if of_parameter else mirror.of(origin)
        self._stack.lend(Frame(frame).hand_down(source=source) if source else frame)
        if self._options.ops:
            self._hooks.ops.listen(True)

    def _after(self, produced: Iterable[Any], gradients: object) -> None:
        """Put this thread in a frame for the gap between two nodes, as a node ends."""
        if not self._workers:
            return
        if self._options.ops:
            self._hooks.ops.listen(False)
        # What runs next is this node's summing or the next node's tensor hooks: `_before` settles its scope.
        worker = self._workers[get_ident()]
        worker.gap = Frame(worker.mirror.shared(None))
        self._stack.lend(worker.gap)
        if self._creates_graph:
            self._tag_new(produced, self._hooks.forward_log.find)

    def _new_worker(self) -> _Worker:
        ident = get_ident()
        # The caller waits while one thread works for it. A second device's thread runs beside that one.
        beside = ident != self._caller and any(other != self._caller for other in self._workers)
        kind = Mirror if self._options.backward else NoMirror
        return self._workers.setdefault(ident, _Worker(kind(self._around, ident if beside else self._around.thread)))

    def _tag_new(self, tensors: Iterable[Any], find: Callable[[AutogradNode], Forward]) -> None:
        """Store the forward frame on each node that this pass made behind `tensors`, for a double backward.

        These nodes bear the numbers of autograd's thread, which a later pass could not tell from the caller's."""
        self._hooks.tagged_any = True
        pending = [getattr(tensor, "grad_fn", None) for tensor in tensors]
        while pending:
            node = pending.pop()
            if node is not None and node not in self._forward and node not in self._made:
                self._made.add(node)
                node.metadata.setdefault(_TAG, find(node))
                pending += (following for following, _ in node.next_functions)

    @warn_on_failure("Labelling a backward pass")
    def unhook(self, result: object) -> None:
        """Remove the hooks, and put every thread back in its own frame. It is safe to repeat."""
        if self._options.ops:
            self._hooks.ops.listen(self._caller_listened)
        for handle in self._handles:
            handle.remove()
        if self._caller in self._workers:
            # A scope that a node left open goes on, but no longer as part of that node.
            self._stack.lend(self._around)
        for ident in self._workers:
            self._stack.lent.pop(ident, None)
        self._workers.clear()
        if self._lent_by_outer_pass is not None:
            self._stack.lent[self._caller] = self._lent_by_outer_pass
        self._stack.leave(self)
        if self._creates_graph:
            leaves = [node.variable.grad for node in self._parameters]
            self._tag_new([*leaves, *(result if isinstance(result, tuple) else ())], lambda node: UNKNOWN)
        # The hooks refer to this object, and a cycle would keep the autograd graph alive until the next collection.
        for nodes in self._forward, self._parameters, self._made, self._handles:
            nodes.clear()


class BackwardHooks:
    """Hooks on `backward`, `grad` and checkpointing, which start a `_Pass` for each backward pass in a capture."""

    def __init__(self, scopes: Scopes, forward_log: ForwardLog, ops: torch_ops.OpLabels) -> None:
        self._scopes = scopes
        self.stack = scopes.stack
        self.forward_log = forward_log
        self.ops = ops
        self.entry_points = SharedPatches(self._hook_entry_points)
        """The hooks on `backward` and on checkpointing."""
        self.tagged_any = False
        """Asking a node for its metadata allocates some, so until one has a tag we do not."""

    def under_running_node(self, base: Frame) -> Frame:
        """Return the frame of the backward node that is running, or `base` if there is none.

        The captures of `reduce-overhead` begin inside such a node."""
        running_node = private.RUNNING_NODE.get()
        node = running_node and running_node()
        return base if node is None else Frame(Mirror(base, base.thread).of(self.forward_log.find(node)[0]))

    def current(self) -> Frame | None:
        """Return this thread's frame. In eager code nothing hooks the nodes, so this asks whether one is running."""
        frame = self._scopes.current()
        options = options_of(frame)
        if frame is not None and options.eager and options.backward and "backward_of" not in frame.inherited:
            return self.under_running_node(frame)
        return frame

    def _hooked(self, run: Function) -> Function:
        """Wrap the function through which every backward pass starts. Its third argument is `create_graph`."""

        def run_hooked(outputs: Any, *args: Any, **kwargs: Any) -> object:
            around = self.stack.current()
            options = options_of(around)
            if around is None or options.eager or not (options.backward or options.ops):
                return run(outputs, *args, **kwargs)
            one_pass, result = _Pass(self, around, creates_graph=bool(args[2:3] and args[2])), None
            try:
                with warn_on_failure("Labelling a backward pass"):
                    one_pass.hook(getattr(output, "node", None) or output.grad_fn for output in outputs)
                result = run(outputs, *args, **kwargs)
            finally:
                try:
                    one_pass.unhook(result)
                except BaseException:
                    # Ctrl-C can arrive just here, and later work would stay in backward.
                    one_pass.unhook(result)
                    raise
            return result

        return private.untraced(run_hooked)

    def _anchoring(self, initialise: Function) -> Function:
        """Wrap the start of a checkpointed region, so that its recomputed work keeps the scopes that it had in forward.

        PyTorch recomputes the whole region inside the backward of one of its nodes."""

        def initialise_anchored(checkpoint: object, recompute: Function, *args: object, **kwargs: object) -> None:
            forward = self._scopes.current()

            @hidden_from_warnings
            def recompute_in_place(*inputs: object, **named: object) -> object:
                now = self.current()
                if now is None or "backward_of" not in now.inherited:
                    return recompute(*inputs, **named)
                frame = Mirror(now.inherited["backward_of"][1], now.thread).of(forward)
                self.stack.enter(frame, frame)
                try:
                    return recompute(*inputs, **named)
                finally:
                    self.stack.leave(frame)

            watched = options_of(forward).backward
            initialise(checkpoint, recompute_in_place if watched else recompute, *args, **kwargs)

        return private.untraced(initialise_anchored)

    def _hook_entry_points(self, patches: Patches) -> None:
        private.RUN_BACKWARD.wrap(patches, self._hooked)
        private.CHECKPOINT.wrap(patches, self._anchoring)

    def install(self, patches: Patches) -> None:
        patches.callback(self.stack.listen(self.forward_log.note))
        patches.callback(self.entry_points.hold())
