"""Gives each activation its scope when memory has run out, which is usually before anything has been recorded.

Autograd's graph holds the activations, and its nodes are numbered in the order of the forward pass. A node that uses a
weight ran in that weight's module. Any other ran between two such nodes, and gets the scope that holds them both.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from kernelmark.adapters.torch import private
from kernelmark.adapters.torch.owners import addresses_of, instances_of, own_tensors, plain_tensors
from kernelmark.model.text import scope_name

Path = tuple[str, ...]
Node = Any

_COMPILED_WRAPPER = "OptimizedModule"


def activations(modules: list[Any]) -> list[tuple[int, Path]]:
    """List the address and the scope of each tensor that autograd has saved or that has a place in its graph."""
    of_weights, outputs = _scopes_of_weights(modules), list(_outputs())
    saved = {node: addresses_of(_saved_by(node)) for node in _nodes_behind(node for _, node in outputs)}
    nodes = sorted((node for node in saved if not hasattr(node, "variable")), key=private.sequence_number_of)
    scopes = dict(zip(nodes, _filled_in(_own_scopes(nodes, saved, of_weights)), strict=True))
    in_graph = [(address, scopes.get(node, ())) for tensor, node in outputs for address in addresses_of([tensor])]
    # Of the nodes that share a tensor, the first is the nearest to the one that made it.
    return in_graph + [(address, scopes[node]) for node in nodes for address in saved[node]]


def _outputs() -> Iterator[tuple[Any, Node]]:
    """Yield each live tensor that has a node in autograd's graph, with that node."""
    for tensor in instances_of(torch.Tensor):
        # A view whose base has changed in place may refuse to tell.
        with contextlib.suppress(RuntimeError):
            if any(True for _ in plain_tensors(tensor)) and tensor.grad_fn is not None:
                yield tensor, tensor.grad_fn


def _inputs_of(node: Node) -> list[Node]:
    return [earlier for earlier, _ in node.next_functions if earlier is not None]


def _nodes_behind(last: Iterable[Node]) -> set[Node]:
    """Collect some nodes and all that they lead back to."""
    nodes, waiting = set(), list(last)
    while waiting:
        if (node := waiting.pop()) not in nodes:
            nodes.add(node)
            waiting += _inputs_of(node)
    return nodes


@functools.cache
def _saving_attributes(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def _saved_by(node: Node) -> Iterator[object]:
    """Yield the raw values that a node has saved.

    Unpacking one would run the program's hooks, and so repeat a checkpointed forward pass."""
    for name in _saving_attributes(node.__class__):
        # The backward pass may have released them.
        with contextlib.suppress(RuntimeError):
            saved = getattr(node, name)
            yield from (getattr(value, "data", None) for value in (saved if isinstance(saved, tuple) else [saved]))


def _own_scopes(nodes: list[Node], saved: dict[Node, list[int]], of_weights: dict[int, Path]) -> list[Path | None]:
    """Give the scope of the weights that each node uses, or None if it uses none."""
    # A weight may reach its op through a cast and a transposition, which are then weights too.
    like_weights = {
        node: of_weights.get(next(iter(addresses_of([node.variable])), 0))
        for node in saved
        if hasattr(node, "variable")
    }
    scopes = []
    for node in nodes:
        inputs = [like_weights.get(earlier) for earlier in _inputs_of(node)]
        used = [path for path in (*inputs, *map(of_weights.get, saved[node])) if path is not None]
        scopes.append(_shared(used) if used else None)
        if len(node.next_functions) == 1 and inputs and not saved[node]:
            like_weights[node] = inputs[0]
    return scopes


def _filled_in(scopes: list[Path | None]) -> list[Path]:
    """Give each node with no scope of its own the common scope of the nearest ones before and after it."""

    def latest(known: Path | None, scope: Path | None) -> Path | None:
        return known if scope is None else scope

    before, after = itertools.accumulate(scopes, latest), list(itertools.accumulate(scopes[::-1], latest))[::-1]
    # Before a model's first weight and after its last, the op may lie outside the model.
    return [
        () if None in pair else _shared([path for path in pair if path]) for pair in zip(before, after, strict=True)
    ]


def _shared(paths: list[Path]) -> Path:
    """Return the longest common prefix of some paths."""
    same = itertools.takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))
    return tuple(names[0] for names in same)


def _children(module: Any) -> list[tuple[str, Any]]:
    children = vars(module).get("_modules")
    return [pair for pair in list(children.items()) if pair[1] is not None] if isinstance(children, dict) else []


def _scopes_of_weights(modules: list[Any]) -> dict[int, Path]:
    """Map each weight's address to its scope, as automatic labels spell it. A shared one gets the scope around its
    users."""
    modules = [module for module in modules if type(module).__name__ != _COMPILED_WRAPPER]
    inner = {id(child) for module in modules for _, child in _children(module)}
    trees = [_tree(root) for root in modules if id(root) not in inner]
    return {address: path for tree in sorted(trees, key=len) for address, path in tree.items()}


def _tree(root: Any) -> dict[int, Path]:
    """Map the addresses of one model's weights to their scopes. A module that holds its own ancestor is not
    followed."""
    scopes: dict[int, Path] = {}
    waiting: list[tuple[Any, Path, tuple[int, ...]]] = [(root, (scope_name(type(root).__name__),), ())]
    while waiting:
        module, path, around = waiting.pop()
        for address in filter(None, addresses_of(own_tensors(module))):
            scopes[address] = _shared([path, scopes.get(address, path)])
        for name, child in _children(module):
            if type(module).__name__ == _COMPILED_WRAPPER:
                below = path
            elif name.isdigit() and around:
                below = *path[:-1], f"{path[-1]}.{name}"
            else:
                below = *path, scope_name(name)
            if id(child) not in around:
                waiting.append((child, below, (*around, id(module))))
    return scopes
