"""Writes the compiler's provenance into the code that Inductor generates.

Before each kernel goes a line that names the modules and ops behind it, and does nothing outside a capture. Since the
generated code is what Inductor caches, a warm cache has the lines too. Kernels themselves are not touched.
"""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterator
from typing import Any

from kernelmark.adapters.imports import when_imported
from kernelmark.adapters.patches import Function, Patches
from kernelmark.adapters.torch import private
from kernelmark.model.errors import warn_on_failure

RECEIVER = "kernelmark.adapters.torch.compiled"
_PROTOCOL = 1
"""Part of the cache key. Change it with the lines below, or old cached code will call the receiver the old way."""

_BEGIN = (
    f"_kernelmark = getattr(__import__('sys').modules.get({RECEIVER!r}), 'begin_call', None); "
    "_kernelmark = _kernelmark and _kernelmark({makes_node})"
)
_KERNEL = "_kernelmark and _kernelmark.kernel({provenance!r})"
_END = "_kernelmark and _kernelmark.end()"

_COMPUTES_NOTHING = re.compile(
    r"aten\.(_unsafe_view|reshape|full|full_like|scalar_tensor|empty\w*|sym_\w+)\..*|<built-in function .*"
)
_keyed = False

ModuleChain = list[tuple[str, str]]
"""From the outside in: the expression by which the traced code reached each module, and its class."""


def _chain(node: Any) -> ModuleChain:
    entries = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    return [(path, getattr(kind, "__name__", str(kind).rpartition(".")[2])) for path, kind in entries.values()]


def _origins(scheduled: Any) -> Iterator[Any]:
    for member in scheduled.get_nodes():
        if member.node is None:
            continue
        # A library call's origins also hold the views of its inputs, which other modules may have made.
        exact = member.node.get_origin_node() if member.is_extern() else None
        yield from [exact] if exact is not None else member.node.get_origins()


def _provenance(scheduled: Any) -> str:
    nodes = [node for node in _origins(scheduled) if node.op == "call_function"]
    working = [
        node
        for node in nodes
        if not getattr(node.target, "is_view", False) and not _COMPUTES_NOTHING.fullmatch(str(node.target))
    ]
    # Summing two gradients belongs to no module, so it must not pull a kernel up to the root.
    owning = [node for node in working if not node.meta.get("is_gradient_acc")] or working or nodes
    chains = list({str(chain): chain for chain in map(_chain, owning)}.values())
    ops = list(dict.fromkeys(str(node.meta.get("original_aten") or node.target) for node in working or nodes))
    return json.dumps([chains, ops], separators=(",", ":"))


def _python_graph() -> Any:
    """The graph being compiled, if its wrapper is Python source and goes under our cache key."""
    graph = private.CODEGEN_STATE.get().graph
    return graph if _keyed and not graph.cpp_wrapper and not getattr(graph, "fx_wrapper", False) else None


def _around_graph(generate: Function) -> Function:
    def generate_with_provenance(*args: object, **kwargs: object) -> object:
        graph = _python_graph()
        if graph is None:
            return generate(*args, **kwargs)
        graph.wrapper_code.writeline(_BEGIN.format(makes_node=not graph.is_inference and not graph.is_backward))
        result = generate(*args, **kwargs)
        graph.wrapper_code.writeline(_END)
        return result

    return generate_with_provenance


def _before_node(enter: Function) -> Function:
    def enter_with_provenance(scheduler: object, scheduled: Any) -> None:
        enter(scheduler, scheduled)
        if (graph := _python_graph()) is None:
            return
        provenance = "[[],[]]"
        with warn_on_failure("Reading the compiler's provenance"):
            provenance = _provenance(scheduled)
        graph.wrapper_code.writeline(_KERNEL.format(provenance=provenance))

    return enter_with_provenance


def _keying(initialise: Function) -> Function:
    """Inductor's key ignores module names, so two models with the same ops would get each other's labels."""

    def initialise_with_modules(details: Any, graph_module: Any, *args: object, **kwargs: object) -> None:
        initialise(details, graph_module, *args, **kwargs)
        parts = graph_module.modules() if graph_module is not None else ()
        chains = [_chain(node) for part in parts if hasattr(part, "graph") for node in part.graph.nodes]
        details.kernelmark = _PROTOCOL, hashlib.sha256(str(chains).encode()).hexdigest()

    return initialise_with_modules


def install(patches: Patches) -> None:
    def key() -> None:
        global _keyed
        _keyed = private.CACHE_KEY.wrap(patches, _keying)

    def generate() -> None:
        if all(api.get() for api in (private.CODEGEN_STATE, private.CODEGEN_GRAPH, private.CODEGEN_NODE)):
            private.CODEGEN_GRAPH.wrap(patches, _around_graph)
            private.CODEGEN_NODE.wrap(patches, _before_node)

    patches.callback(when_imported(private.CACHE_KEY.module, key))
    patches.callback(when_imported(private.CODEGEN_GRAPH.module, generate))
