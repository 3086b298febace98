"""A scope for each `nn.Module` that runs during a capture."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch

from kernelmark.adapters.options import options_of
from kernelmark.adapters.patches import Function, Patches
from kernelmark.adapters.torch import private
from kernelmark.capture.stack import Frame, ScopeStack
from kernelmark.model import fields
from kernelmark.model.errors import warn_of_failure
from kernelmark.model.text import scope_name

Module = Any
_COMPILED_WRAPPER, _COMPILED_ATTRIBUTE = "OptimizedModule", "_orig_mod"


class _Tree:
    """A root module, and the dotted names of everything in it."""

    def __init__(self, root: Module) -> None:
        self.root = root
        self.title: str | None = None
        self.names: dict[int, list[str]] = {}
        for dotted, module in root.named_modules(remove_duplicate=False):
            if _COMPILED_ATTRIBUTE in dotted:
                dotted = ".".join(part for part in dotted.split(".") if part != _COMPILED_ATTRIBUTE)
            self.names.setdefault(id(module), []).append(dotted)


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


def member_frame(parent: Frame, outer: Place, place: Place) -> Frame:
    """For a module of the same tree as `outer`. An index joins the name before it: `layers.3`."""
    inside = place.dotted.startswith(f"{outer.dotted}.")
    parts = (place.dotted[len(outer.dotted) + 1 :] if inside else place.dotted).split(".")
    steps: list[str] = []
    under: Frame | None = parent
    if inside and parts[0].isdigit() and parent.names and parent.fields.get(fields.MODULE) == outer.dotted:
        steps, under = list(parent.names), parent.parent
    for part in parts:
        if steps and part.isdigit():
            steps[-1] += f".{part}"
        else:
            steps.append(scope_name(part))
    frame = Frame(under, tuple(steps), {fields.MODULE: place.dotted, fields.CLASS: place.class_name})
    frame.inherited = {**parent.inherited, "module": place}
    return frame


class Namer:
    """Names modules by their place in the outermost model that holds them. One per capture."""

    def __init__(self) -> None:
        self._trees: dict[int, _Tree] = {}
        self._titles: dict[str, int] = {}
        self._uncalled_roots: dict[tuple[Frame, int], Frame] = {}

    def forget(self) -> None:
        """Let go of the models."""
        self._trees.clear()

    def enter(self, parent: Frame, module: Module) -> Frame:
        """The frame for a call of `module`, or `parent` if it needs none."""
        outer, class_name = place_of(parent), type(module).__name__
        if class_name == _COMPILED_WRAPPER or (outer is not None and outer.module() is module):
            return parent
        root = None if outer is None else outer.root()
        tree = None if root is None else self._tree(root)
        if outer is None or tree is None or id(module) not in tree.names:
            tree = self._tree_of(module)
            if outer is None or root is not tree.root:
                if tree.root is module:
                    return self._root(parent, tree)
                key = parent, id(tree.root)
                parent = self._uncalled_roots.get(key) or self._uncalled_roots.setdefault(key, self._root(parent, tree))
                outer = parent.inherited["module"]
        names = tree.names[id(module)]
        # A shared module has several names. The one under its caller is meant.
        dotted = names[0] if len(names) == 1 else next((n for n in names if n.startswith(f"{outer.dotted}.")), names[0])
        if not dotted:
            return self._root(parent, tree)
        return member_frame(parent, outer, Place(dotted, class_name, outer.root, weakref.ref(module)))

    def enter_running(self, parent: Frame) -> Frame:
        """Enter the modules whose calls are under way but had no hook: around the capture, or in compiled code."""
        running = [module for frame in _python_frames() if (module := _self_of(frame)) is not None][::-1]
        outer = place_of(parent)
        entered = [at for at, module in enumerate(running) if outer is not None and module is outer.module()]
        for module in running[entered[-1] + 1 if entered else 0 :]:
            parent = self.enter(parent, module)
        return parent

    def _tree(self, root: Module) -> _Tree:
        return self._trees.get(id(root)) or self._trees.setdefault(id(root), _Tree(root))

    def _root(self, parent: Frame, tree: _Tree) -> Frame:
        class_name = type(tree.root).__name__
        if tree.title is None:
            number = self._titles[class_name] = self._titles.get(class_name, 0) + 1
            tree.title = class_name if number == 1 else f"{class_name}#{number}"
        return root_frame(parent, tree.title, Place("", class_name, weakref.ref(tree.root), weakref.ref(tree.root)))

    def _tree_of(self, module: Module) -> _Tree:
        holders = [tree for tree in self._trees.values() if id(module) in tree.names]
        if not holders:
            # The model itself may never be called: a program can run its `forward`, or its layers one by one.
            for candidate in (*_modules_in_reach(), module):
                if type(candidate).__name__ != _COMPILED_WRAPPER:
                    self._tree(candidate)
            holders = [tree for tree in self._trees.values() if id(module) in tree.names]
        return max(holders, key=lambda tree: len(tree.names))


def _python_frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def _self_of(frame: FrameType) -> Module | None:
    # Reading a frame's locals keeps them alive, so look only at the methods that run a module.
    code = frame.f_code
    if code.co_name not in ("forward", "_call_impl", "_wrapped_call_impl") or code.co_varnames[:1] != ("self",):
        return None
    owner = frame.f_locals.get("self")
    return owner if issubclass(type(owner), torch.nn.Module) else None


def _modules_in_reach() -> Iterator[Module]:
    """Those that are running, and the globals of the main program."""
    yield from (module for frame in _python_frames() if (module := _self_of(frame)) is not None)
    main_globals = list(getattr(sys.modules.get("__main__"), "__dict__", {}).values())
    yield from (value for value in main_globals if issubclass(type(value), torch.nn.Module))


def install(stack: ScopeStack, patches: Patches) -> None:
    def scoped(call: Function) -> Function:
        def call_in_scope(module: Module, /, *args: object, **kwargs: object) -> object:
            parent = frame = stack.current()
            if parent is not None and options_of(parent).modules:
                try:
                    frame = parent.inherited["namer"].enter(parent, module)
                except Exception as error:
                    warn_of_failure("Naming a module", error)
            if frame is None or frame is parent:
                return call(module, *args, **kwargs)
            entry = object()
            stack.enter(frame, entry)
            try:
                return call(module, *args, **kwargs)
            finally:
                stack.leave(entry)

        return call_in_scope

    # Not global module hooks: compiled modules warn about those, and they push every call onto a slow path.
    private.MODULE_CALL.wrap(patches, scoped)
