"""From the expressions by which compiled code reached its modules to the scopes that eager code would have."""

from __future__ import annotations

import functools
import inspect
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from types import CodeType
from typing import Any, NamedTuple

from kernelmark.adapters.torch.module_tree import Module
from kernelmark.adapters.torch.modules import Place, member_frame, place_of, root_frame
from kernelmark.adapters.torch.weight_owners import Owner
from kernelmark.capture.stack import Frame

_SELF = "self"
_OWNER_OF_METHOD = "__self__"


class Reference(NamedTuple):
    """How traced code reached a module: `L['self'].layers[0].mlp` is the variable `self` and the path ("layers", "0",
    "mlp")."""

    variable: str
    path: tuple[str, ...]
    class_name: str

    def holds(self, other: Reference) -> bool:
        """Whether `other` is reached through this module."""
        return self.variable == other.variable and other.path[: len(self.path)] == self.path


Chain = tuple[Reference, ...]
"""The modules whose calls were under way, from the outside in."""


def parse_chain(entries: Iterable[Iterable[str]]) -> Chain:
    """Parse the expressions and class names that the compiler noted. torch.compile's own wrappers are left out."""
    chain = []
    for expression, class_name in entries:
        words = re.findall(r"[^\s.,()\[\]'\"]+", expression)
        start = next((at + 1 for at, word in enumerate(words) if word in ("L", "G")), 0)
        variable, *path = words[start:] or [expression]
        # An expression such as `list(dict.keys(...))[2]` hides the name, and keeps its odd words as a best effort.
        chain.append(
            Reference(variable, tuple(word for word in path if word not in ("_modules", "_orig_mod")), class_name)
        )
    return tuple(reference for reference in chain if reference.class_name != "OptimizedModule")


@functools.lru_cache(1 << 14)
def _holder(chain: Chain, at: int) -> int | None:
    """Find the nearest module around `chain[at]` whose own expression starts that one's, and return its index."""
    return next((outer for outer in reversed(range(at)) if chain[outer].holds(chain[at])), None)


class ModuleFrames:
    """The frames of the modules in the compiled code that runs under one frame."""

    def __init__(self, base: Frame) -> None:
        self.base = base
        self._place = place_of(base)
        self._frames: dict[Chain, Frame] = {(): base}

    @property
    def running(self) -> Module | None:
        """The module in whose call the compiled code runs. It is not kept, since these frames may outlive the call."""
        return None if self._place is None else self._place.module()

    def frame_of(self, chain: Chain) -> Frame:
        if chain not in self._frames:
            self._frames[chain] = self._enter(self.frame_of(chain[:-1]), chain)
        return self._frames[chain]

    def _enter(self, parent: Frame, chain: Chain) -> Frame:
        """Make the frame of a chain's last module, named from the module that holds it, or else as a model of its
        own."""
        (variable, path, class_name), outer = chain[-1], place_of(parent)
        holder, below = None, path
        if (at := _holder(chain, len(chain) - 1)) is not None:
            holder, below = place_of(self.frame_of(chain[: at + 1])), path[len(chain[at].path) :]
        elif (inside := self._path_in_running_module(chain)) is not None:
            holder, below = self._place, inside
        if outer is None or holder is None:
            named = path if variable == _SELF else (variable, *path)
            return root_frame(parent, ".".join(named) if path else class_name, Place("", class_name))
        if not below:
            return parent
        return member_frame(
            parent, outer, Place(".".join(filter(None, (holder.dotted, *below))), class_name, holder.root)
        )

    def _path_in_running_module(self, chain: Chain) -> tuple[str, ...] | None:
        """Find the path from the running module to the chain's last module. None if that is not known to be in it."""
        reference = chain[-1]
        if self._place is None:
            return None
        if not reference.path:
            return () if len(chain) == 1 and reference.class_name == self._place.class_name else None
        if self.running is None or (path := _below_self(self.running, reference)) is None:
            return None
        member = self._place.find(".".join(path)) if path else self.running
        return path if type(member).__name__ == reference.class_name else None


def _below_self(module: Module, reference: Reference) -> tuple[str, ...] | None:
    """Strip from a reference the words by which `forward`, or a wrapper around it, reaches its own module.

    Another model of the same build may be an argument, so no other words will do. A wrapper that takes `*args`, as
    Accelerate's does for mixed precision, has the module in `args[0]`."""
    words = reference.variable, *reference.path
    if reference.variable == _SELF and _OWNER_OF_METHOD not in words:
        return reference.path
    function: Any = module.forward
    if not inspect.ismethod(function):
        # The program has put a wrapper in the place of the bound method, and the wrapper holds that method.
        function = inspect.unwrap(function, stop=inspect.ismethod)
        if getattr(function, _OWNER_OF_METHOD, None) is module and _OWNER_OF_METHOD in words:
            return words[words.index(_OWNER_OF_METHOD) + 1 :]
    for code in _codes_of(function if inspect.ismethod(function) else type(module).forward):
        if code.co_argcount:
            own_name: tuple[str, ...] = code.co_varnames[:1]
        elif code.co_flags & inspect.CO_VARARGS:
            own_name = code.co_varnames[code.co_kwonlyargcount], "0"
        else:
            continue
        if words[: len(own_name)] == own_name:
            return words[len(own_name) :]
    return None


def _codes_of(function: Any) -> list[CodeType]:
    """List the code of a function and of each one that it wraps, from the outside in."""
    wrappers: list[Any] = []
    innermost = inspect.unwrap(function, stop=wrappers.append)
    return [layer.__code__ for layer in (*wrappers, innermost) if hasattr(layer, "__code__")]


class Relocation:
    """Renames the modules in code that several layers share, from the traced layer to the one that it runs for.

    The weights among the inputs show which that is. Where they do not, a module that may be another one gets only its
    class."""

    def __init__(self, users: Sequence[Chain], owners: Sequence[Owner | None], call_site: Chain | None) -> None:
        """For each input, `users` has the modules that used it when it was traced, and `owners` where it lies now.

        `call_site` is where a nested region is called. It is None for a piece of a model that was split."""
        self._call_site = call_site
        paths: dict[Reference, set[tuple[str, ...]]] = defaultdict(set)
        for chain, owner in zip(users, owners, strict=True):
            for reference, path in _aligned(chain, owner) if owner else ():
                paths[reference].add(path)
        self._known = {old: old._replace(variable=_SELF, path=new.pop()) for old, new in paths.items() if len(new) == 1}

    def __call__(self, chain: Chain) -> Chain:
        site = self._call_site or ()
        # The region was traced at its first call site, whose modules lead the chain.
        outside = (
            len(site)
            if [reference.class_name for reference in chain[: len(site)]]
            == [reference.class_name for reference in site]
            else 0
        )
        moved = list(site[:outside])
        for at in range(outside, len(chain)):
            moved.append(self._known.get(chain[at]) or self._follow_holder(chain, at, moved, outside))
        return (*site, *moved[outside:])

    def _follow_holder(self, chain: Chain, at: int, moved: list[Reference], outside: int) -> Reference:
        """Rename a module that no weight identifies: it moves with the module that holds it, unless it may be another
        one."""
        reference, holder = chain[at], _holder(chain, at)
        held_in = () if holder is None else chain[holder].path
        if self._call_site is None:
            may_differ = _has_index(reference.path) and not _has_index(held_in)
        else:
            may_differ = holder is None or holder < outside
        if may_differ:
            return Reference(".".join((reference.variable, *reference.path, "")), (), reference.class_name)
        if holder is None:
            return reference
        new = moved[holder]
        return Reference(new.variable, new.path + reference.path[len(held_in) :], reference.class_name)


def _has_index(path: tuple[str, ...]) -> bool:
    return any(word.isdigit() for word in path)


def _aligned(chain: Chain, owner: Owner) -> Iterable[tuple[Reference, tuple[str, ...]]]:
    """Pair the modules that used a weight with the paths of the nearest modules of their classes that hold it."""
    depths = reversed(range(len(owner.classes)))
    for reference in reversed(chain):
        for depth in depths:
            if owner.classes[depth] == reference.class_name:
                yield reference, owner.path[:depth]
                break
