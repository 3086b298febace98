"""A scope for each `nn.Module` that runs during a capture or a profile."""

from __future__ import annotations

import functools
import itertools
import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import NamedTuple

import torch

from kernelmark.adapters.options import options_of
from kernelmark.adapters.patches import Function, Patches
from kernelmark.adapters.torch import private
from kernelmark.adapters.torch.module_tree import Module, ModuleTree, tree_of
from kernelmark.adapters.torch.scopes import Scopes
from kernelmark.capture.stack import Frame
from kernelmark.model import fields
from kernelmark.model.errors import warn_of_failure
from kernelmark.model.labels import Fields
from kernelmark.model.text import scope_name

Trees = dict[int, ModuleTree]
"""The models that have been met, by the ids of their roots."""

_COMPILED_WRAPPER = "OptimizedModule"
_RUNNING_A_MODULE = frozenset({"forward", "_call_impl", "_wrapped_call_impl"})


def _nothing() -> None:
    return None


served_models: weakref.WeakSet[Module] = weakref.WeakSet()
"""The models that a server has named to us.

A server calls its model's head from outside the model. Its name must not depend on which of the two runs first."""


class Place(NamedTuple):
    """The innermost module around a frame. The references are weak, since frames outlive models."""

    dotted: str
    """Empty for a root."""
    class_name: str
    root: Callable[[], Module | None] = _nothing
    module: Callable[[], Module | None] = _nothing

    def find(self, dotted: str) -> Module | None:
        """Return the submodule with a dotted name, or None if there is none or this module is gone."""
        module = self.module()
        try:
            return None if module is None else module.get_submodule(dotted)
        except AttributeError:
            return None


def place_of(frame: Frame) -> Place | None:
    return frame.inherited.get("module")


@functools.lru_cache(1 << 14)
def _fields_of(name: str, class_name: str) -> Fields:
    """Return a module's fields. All its calls share one dict, by which the log of eager code knows their frames for
    equal."""
    return {fields.MODULE: name, fields.CLASS: class_name}


def root_frame(parent: Frame, title: str, place: Place) -> Frame:
    """Make the frame of an outermost model."""
    frame = Frame(parent, (scope_name(title),), _fields_of(title, place.class_name))
    frame.inherited = {**parent.inherited, "module": place}
    return frame


@functools.lru_cache(1 << 14)
def _naming(outer: str, dotted: str, class_name: str) -> tuple[str, tuple[str, ...], Fields]:
    """Name a module under an outer module of the same tree. Return its leading indexes, its names and its fields.

    Indexes that come first in its name under `outer`, as in ".3", join the name before them: `layers.3`."""
    inside = dotted.startswith(f"{outer}.")
    steps = [""] if inside else []
    for part in (dotted[len(outer) + 1 :] if inside else dotted).split("."):
        if steps and part.isdigit():
            steps[-1] += f".{part}"
        else:
            steps.append(scope_name(part))
    indexes = steps.pop(0) if inside else ""
    return indexes, tuple(steps), _fields_of(dotted, class_name)


def member_frame(parent: Frame, outer: Place, place: Place) -> Frame:
    """Make the frame of a module that is in the same tree as `outer`."""
    indexes, steps, own = _naming(outer.dotted, place.dotted, place.class_name)
    if not indexes:
        frame = Frame(parent, steps, own)
    elif parent.names and parent.fields.get(fields.MODULE) == outer.dotted:
        frame = Frame(parent.parent, (*parent.names[:-1], parent.names[-1] + indexes, *steps), own)
    else:
        frame = Frame(parent, (indexes[1:], *steps), own)
    frame.inherited = {**parent.inherited, "module": place}
    return frame


class Namer:
    """Names modules by their place in the outermost model that holds them. One per capture or profile."""

    def __init__(self, trees: Trees, *, reuses_frames: bool = False) -> None:
        """`reuses_frames` is for eager code. In a capture each call needs a frame of its own, to get a span of its
        own."""
        self._reuses_frames = reuses_frames
        self._trees = trees
        self._roots: dict[ModuleTree, tuple[str, Place]] = {}
        """The title and the place of each outermost model."""
        self._uncalled_roots: dict[ModuleTree, Frame] = {}
        """The frames that stand for models whose parts were called without the model itself."""
        self._calls: dict[tuple[Frame, int], tuple[weakref.ref[Module], Frame]] = {}
        """By a parent and a module's id, the module and its frame. Eager code makes the same calls in every step."""
        self._members: dict[tuple[int, int], tuple[Place, Place]] = {}
        """By the ids of the outer place and of the module: the places of both."""

    def forget(self) -> None:
        self._trees = {}
        for known in self._roots, self._uncalled_roots, self._calls, self._members:
            known.clear()

    def enter(self, parent: Frame, module: Module) -> Frame:
        """Return the frame for a call of `module`, or `parent` if it needs none."""
        if not self._reuses_frames:
            return self._frame(parent, module)
        known = self._calls.get(key := (parent, id(module)))
        if known is not None and known[0]() is module:
            return known[1]
        frame = self._frame(parent, module)
        self._calls[key] = weakref.ref(module), frame
        return frame

    def _frame(self, parent: Frame, module: Module) -> Frame:
        """Make a new frame for a call of `module`."""
        outer = parent.inherited.get("module")
        if (member := self._members.get((id(outer), id(module)))) is not None and member[1].module() is module:
            return member_frame(parent, *member)
        if type(module).__name__ == _COMPILED_WRAPPER or (outer is not None and outer.module() is module):
            return parent
        root = None if outer is None else outer.root()
        if root is not None and (tree := self._tree(root)).names_of(module):
            return self._member(parent, tree, module)
        # The module is no part of the model whose call is under way, if there is one.
        tree = self._tree_of(module)
        if tree.root() is module:
            return self._root(parent, tree)
        if outer is None or root is not tree.root():
            parent = self._uncalled_root(parent, tree)
        return self._member(parent, tree, module)

    def _uncalled_root(self, parent: Frame, tree: ModuleTree) -> Frame:
        """Return a frame for a model whose part is called directly. Such calls in a row share it."""
        frame = self._uncalled_roots.get(tree)
        if frame is None or frame.parent is not parent:
            frame = self._uncalled_roots[tree] = self._root(parent, tree)
        return frame

    def _member(self, parent: Frame, tree: ModuleTree, module: Module) -> Frame:
        """Make the frame of a module of `tree`, under a frame that lies in the same tree."""
        outer, names = parent.inherited["module"], tree.names_of(module)
        # A shared module has several names. The one under its caller is meant.
        dotted = names[0] if len(names) == 1 else next((n for n in names if n.startswith(f"{outer.dotted}.")), names[0])
        if not dotted:
            return self._root(parent, tree)
        member = self._members.get(key := (id(outer), id(module)))
        if member is None or member[1].module() is not module:
            member = self._members[key] = outer, Place(dotted, type(module).__name__, outer.root, weakref.ref(module))
        return member_frame(parent, *member)

    def enter_running(self, parent: Frame) -> Frame:
        """Enter the modules whose calls are under way but had no hook: around the capture, or in compiled code."""
        outer = place_of(parent)
        for module in _running_modules(inside=None if outer is None else outer.module()):
            parent = self.enter(parent, module)
        return parent

    def _tree(self, root: Module) -> ModuleTree:
        tree = self._trees.get(id(root))
        if tree is None or tree.root() is not root:
            tree = self._trees[id(root)] = tree_of(root)
        return tree

    def _root(self, parent: Frame, tree: ModuleTree) -> Frame:
        """Make the frame of an outermost model. It is titled by its class, and a second of that class as `Class#2`."""
        if tree not in self._roots:
            # A module that is made for one call, as a loss often is, leaves its title to the next.
            self._roots = {other: root for other, root in list(self._roots.items()) if other.root() is not None}
            class_name, taken = type(tree.root()).__name__, {title for title, _ in list(self._roots.values())}
            titles = (class_name if number == 1 else f"{class_name}#{number}" for number in itertools.count(1))
            title = next(title for title in titles if title not in taken)
            self._roots[tree] = title, Place("", class_name, tree.root, tree.root)
        return root_frame(parent, *self._roots[tree])

    def _tree_of(self, module: Module) -> ModuleTree:
        """Find the largest model that holds a module, which may be the module itself."""
        if not self._holders(module):
            # The model itself may never be called: a program can run its `forward`, or its layers one by one.
            for candidate in (*_running_modules(), *served_models, *_global_modules(), module):
                # A part of a known tree is never the outermost model.
                if type(candidate).__name__ != _COMPILED_WRAPPER and not self._holders(candidate):
                    self._tree(candidate)
        return max(self._holders(module), key=len)

    def _holders(self, module: Module) -> list[ModuleTree]:
        return [tree for tree in list(self._trees.values()) if tree.root() is not None and tree.names_of(module)]


def _running_modules(inside: Module | None = None) -> list[Module]:
    """List the modules whose calls are under way on this thread, from the outside in. Leave out `inside` and beyond."""
    modules: list[Module] = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        # Reading a frame's locals keeps them alive, so look only at the methods that run a module.
        if (code := frame.f_code).co_name in _RUNNING_A_MODULE and code.co_argcount:
            owner = frame.f_locals.get(code.co_varnames[0])
            if inside is not None and owner is inside:
                break
            if issubclass(type(owner), torch.nn.Module) and not (modules and modules[-1] is owner):
                modules.append(owner)
        frame = frame.f_back
    return modules[::-1]


def _global_modules() -> list[Module]:
    """List the modules among the globals of the main program."""
    main_globals = list(getattr(sys.modules.get("__main__"), "__dict__", {}).values())
    return [value for value in main_globals if issubclass(type(value), torch.nn.Module)]


def install(scopes: Scopes, patches: Patches) -> None:
    """Give every call of a module a frame, until `patches` is closed."""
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
