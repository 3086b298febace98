"""The dotted names of the modules in a model. A server captures hundreds of graphs of one, so they are read once."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from itertools import chain
from operator import attrgetter
from typing import Any

Module = Any
_COMPILED_ATTRIBUTE = "_orig_mod"
_children_of = attrgetter("_modules")


class ModuleTree:
    """A root module, and the dotted names of everything in it. It keeps none of them alive."""

    def __init__(self, root: Module) -> None:
        self.root = weakref.ref(root)
        self._names: dict[int, tuple[weakref.ref[Module], list[str]]] = {}
        for dotted, module in root.named_modules(remove_duplicate=False):
            if _COMPILED_ATTRIBUTE in dotted:
                dotted = ".".join(part for part in dotted.split(".") if part != _COMPILED_ATTRIBUTE)
            self._names.setdefault(id(module), (weakref.ref(module), []))[1].append(dotted)
        self._members = [reference for reference, _ in self._names.values()]
        self._outline = _outline_of(self._members)

    def __len__(self) -> int:
        return len(self._names)

    def names_of(self, module: Module) -> list[str]:
        """List a module's names in this tree. A shared module has several, and one from elsewhere has none."""
        known = self._names.get(id(module))
        return known[1] if known is not None and known[0]() is module else []

    @property
    def is_up_to_date(self) -> bool:
        """Whether every module still has the same children. This takes a small part of the time of naming them."""
        return self._outline is not None and self._outline == _outline_of(self._members)


def _outline_of(members: Iterable[weakref.ref[Module]]) -> tuple[list[int], list[str], list[int]] | None:
    """List how many children each module has, their names and their ids. None if that cannot be done."""
    try:
        children = list(map(_children_of, [member() for member in members]))
        filled = list(filter(None, children))
        ids = map(id, chain.from_iterable(map(dict.values, filled)))
        return list(map(len, children)), list(chain.from_iterable(filled)), list(ids)
    except (AttributeError, TypeError):
        # A module is gone, or keeps its children in something other than a dict, as TorchScript's do.
        return None


_trees: dict[int, ModuleTree] = {}
"""By the `id` of a live root."""


def tree_of(root: Module) -> ModuleTree:
    """Return the tree of `root` as it is now."""
    tree = _trees.get(id(root))
    if tree is None:
        weakref.finalize(root, _trees.pop, id(root), None).atexit = False
    if tree is None or not tree.is_up_to_date:
        tree = _trees[id(root)] = ModuleTree(root)
    return tree
