"""A scope for each `nn.Module` that runs during a capture or a profile."""

from __future__ import annotations

import itertools
import sys
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch

from kernelmark.adapters.options import options_of
from kernelmark.adapters.patches import Function, Patches
from kernelmark.adapters.torch import private
from kernelmark.adapters.torch.scopes import Scopes
from kernelmark.capture.stack import Frame
from kernelmark.model import fields
from kernelmark.model.errors import warn_of_failure
from kernelmark.model.labels import Fields
from kernelmark.model.text import scope_name

Module = Any
_COMPILED_WRAPPER, _COMPILED_ATTRIBUTE = "OptimizedModule", "_orig_mod"


class _Tree:
    """A root module, and the dotted names of everything in it. It keeps none of them alive."""

    def __init__(self, root: Module) -> None:
        self.root = weakref.ref(root)
        self.title = ""
        self._names: dict[int, tuple[weakref.ref[Module], list[str]]] = {}
        for dotted, module in root.named_modules(remove_duplicate=False):
            if _COMPILED_ATTRIBUTE in dotted:
                dotted = ".".join(part for part in dotted.split(".") if part != _COMPILED_ATTRIBUTE)
            self._names.setdefault(id(module), (weakref.ref(module), []))[1].append(dotted)

    def __len__(self) -> int:
        return len(self._names)

    def names_of(self, module: Module) -> list[str]:
        reference, names = self._names.get(id(module), (_nothing, []))
        return names if reference() is module else []


def _nothing() -> None:
    return None


class Place(NamedTuple):
    """The innermost module around a frame. The references are weak, since frames outlive models."""

    dotted: str
    """Empty for a root."""
    class_name: str
    root: Callable[[], Module | None] = _nothing
    module: Callable[[], Module | None] = _nothing

    def find(self, dotted: str) -> Module | None:
        module = self.module()
        try:
            return None if module is None else module.get_submodule(dotted)
        except AttributeError:
            return None


def place_of(frame: Frame) -> Place | None:
    return frame.inherited.get("module")


def root_frame(parent: Frame, title: str, place: Place) -> Frame:
    frame = Frame(parent, (scope_name(title),), {fields.MODULE: title, fields.CLASS: place.class_name})
    frame.inherited = {**parent.inherited, "module": place}
    return frame


class _Member(NamedTuple):
    """How a module's frame follows from that of an outer module of the same tree."""

    outer: Place
    place: Place
    indexes: str
    """Those that come first in its name under `outer`, as in ".3". They join the name before them: `layers.3`."""
    steps: tuple[str, ...]
    fields: Fields

    @classmethod
    def of(cls, outer: Place, place: Place) -> _Member:
        inside = place.dotted.startswith(f"{outer.dotted}.")
        steps = [""] if inside else []
        for part in (place.dotted[len(outer.dotted) + 1 :] if inside else place.dotted).split("."):
            if steps and part.isdigit():
                steps[-1] += f".{part}"
            else:
                steps.append(scope_name(part))
        indexes = steps.pop(0) if inside else ""
        return cls(outer, place, indexes, tuple(steps), {fields.MODULE: place.dotted, fields.CLASS: place.class_name})

    def frame(self, parent: Frame) -> Frame:
        outer, place, indexes, steps, own = self
        if not indexes:
            frame = Frame(parent, steps, own)
        elif parent.names and parent.fields.get(fields.MODULE) == outer.dotted:
            frame = Frame(parent.parent, (*parent.names[:-1], parent.names[-1] + indexes, *steps), own)
        else:
            frame = Frame(parent, (indexes[1:], *steps), own)
        frame.inherited = {**parent.inherited, "module": place}
        return frame


def member_frame(parent: Frame, outer: Place, place: Place) -> Frame:
    """For a module of the same tree as `outer`."""
    return _Member.of(outer, place).frame(parent)


class Namer:
    """Names modules by their place in the outermost model that holds them. One per capture or profile."""

    def __init__(self, *, reuses_frames: bool = False) -> None:
        """In a capture each call needs a frame of its own, to get a span of its own."""
        self._reuses_frames = reuses_frames
        self._trees: dict[int, _Tree] = {}
        self._roots: dict[_Tree, Place] = {}
        self._uncalled_roots: dict[_Tree, Frame] = {}
        self._last_calls: dict[int, tuple[Frame, weakref.ref[Module], Frame]] = {}
        """By a module's id: the parent of its last call, the module, and that call's frame."""
        self._members: dict[tuple[int, int], _Member] = {}
        """By the ids of the outer place and of the module. Eager code makes the same calls in every step."""

    def forget(self) -> None:
        for known in self._trees, self._roots, self._uncalled_roots, self._last_calls, self._members:
            known.clear()

    def enter(self, parent: Frame, module: Module) -> Frame:
        """The frame for a call of `module`, or `parent` if it needs none."""
        last = self._last_calls.get(id(module))
        if last is not None and last[0] is parent and last[1]() is module:
            return last[2]
        frame = self._frame(parent, module)
        if self._reuses_frames:
            self._last_calls[id(module)] = parent, weakref.ref(module), frame
        return frame

    def _frame(self, parent: Frame, module: Module) -> Frame:
        outer = parent.inherited.get("module")
        if (member := self._members.get((id(outer), id(module)))) is not None and member.place.module() is module:
            return member.frame(parent)
        class_name = type(module).__name__
        if class_name == _COMPILED_WRAPPER or (outer is not None and outer.module() is module):
            return parent
        root = None if outer is None else outer.root()
        tree = None if root is None else self._tree(root)
        if outer is None or tree is None or not tree.names_of(module):
            tree = self._tree_of(module)
            if tree.root() is module:
                return self._root(parent, tree)
            if outer is None or root is not tree.root():
                uncalled = self._uncalled_roots.get(tree)
                if uncalled is None or uncalled.parent is not parent:
                    uncalled = self._uncalled_roots[tree] = self._root(parent, tree)
                parent, outer = uncalled, uncalled.inherited["module"]
        names = tree.names_of(module)
        # A shared module has several names. The one under its caller is meant.
        dotted = names[0] if len(names) == 1 else next((n for n in names if n.startswith(f"{outer.dotted}.")), names[0])
        if not dotted:
            return self._root(parent, tree)
        member = self._members.get(key := (id(outer), id(module)))
        if member is None or member.place.module() is not module:
            member = self._members[key] = _Member.of(outer, Place(dotted, class_name, outer.root, weakref.ref(module)))
        return member.frame(parent)

    def enter_running(self, parent: Frame) -> Frame:
        """Enter the modules whose calls are under way but had no hook: around the capture, or in compiled code."""
        running = [module for frame in _python_frames() if (module := _self_of(frame)) is not None][::-1]
        outer = place_of(parent)
        entered = [at for at, module in enumerate(running) if outer is not None and module is outer.module()]
        for module in running[entered[-1] + 1 if entered else 0 :]:
            parent = self.enter(parent, module)
        return parent

    def _tree(self, root: Module) -> _Tree:
        tree = self._trees.get(id(root))
        if tree is None or tree.root() is not root:
            tree = self._trees[id(root)] = _Tree(root)
        return tree

    def _root(self, parent: Frame, tree: _Tree) -> Frame:
        if tree not in self._roots:
            # A module that is made for one call, as a loss often is, leaves its title to the next.
            self._roots = {other: place for other, place in list(self._roots.items()) if place.module() is not None}
            class_name, taken = type(tree.root()).__name__, {other.title for other in list(self._roots)}
            titles = (class_name if number == 1 else f"{class_name}#{number}" for number in itertools.count(1))
            tree.title = next(title for title in titles if title not in taken)
            self._roots[tree] = Place("", class_name, tree.root, tree.root)
        return root_frame(parent, tree.title, self._roots[tree])

    def _tree_of(self, module: Module) -> _Tree:
        if not self._holders(module):
            # The model itself may never be called: a program can run its `forward`, or its layers one by one.
            for candidate in (*_modules_in_reach(), module):
                if type(candidate).__name__ != _COMPILED_WRAPPER:
                    self._tree(candidate)
        return max(self._holders(module), key=len)

    def _holders(self, module: Module) -> list[_Tree]:
        return [tree for tree in list(self._trees.values()) if tree.root() is not None and tree.names_of(module)]


def _python_frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def _self_of(frame: FrameType) -> Module | None:
    # Reading a frame's locals keeps them alive, so look only at the methods that run a module.
    code = frame.f_code
    if code.co_name not in ("forward", "_call_impl", "_wrapped_call_impl") or not code.co_argcount:
        return None
    owner = frame.f_locals.get(code.co_varnames[0])
    return owner if issubclass(type(owner), torch.nn.Module) else None


def _modules_in_reach() -> Iterator[Module]:
    """Those that are running, and the globals of the main program."""
    yield from (module for frame in _python_frames() if (module := _self_of(frame)) is not None)
    main_globals = list(getattr(sys.modules.get("__main__"), "__dict__", {}).values())
    yield from (value for value in main_globals if issubclass(type(value), torch.nn.Module))


def install(scopes: Scopes, patches: Patches) -> None:
    current, enter, leave = scopes.current, scopes.stack.enter, scopes.stack.leave

    def scoped(call: Function) -> Function:
        def call_in_scope(module: Module, /, *args: object, **kwargs: object) -> object:
            parent = frame = current()
            if parent is not None and options_of(parent).modules:
                try:
                    frame = parent.inherited["namer"].enter(parent, module)
                except Exception as error:
                    warn_of_failure("Naming a module", error)
            if frame is None or frame is parent:
                return call(module, *args, **kwargs)
            entry = object()
            try:
                enter(frame, entry)
                return call(module, *args, **kwargs)
            finally:
                try:
                    leave(entry)
                except BaseException:
                    # Ctrl-C can arrive just here. If the program goes on, an open frame would label all its later work.
                    leave(entry)
                    raise

        return call_in_scope

    # Not global module hooks: compiled modules warn about those, and they push every call onto a slow path.
    private.MODULE_CALL.wrap(patches, scoped)
