"""What the compiler knows of each kernel that it generates: the modules, ops, sizes and source line behind it."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from kernelmark.adapters.torch import private
from kernelmark.adapters.torch.compiled_sizes import SizeWriter
from kernelmark.model import fields
from kernelmark.model.labels import Fields

FxNode = Any
"""A node of an FX graph."""
RawChain = tuple[tuple[str, str], ...]
"""From the outside in: the expression by which the traced code reached each module, and its class."""

_INHERITED = "kernelmark_origin"
_COMPUTES_NOTHING = re.compile(
    r"aten\.(_unsafe_view|reshape|full|full_like|scalar_tensor|empty\w*|sym_\w+)\..*|<built-in function .*"
)
_HEAVY = re.compile(r"aten\.(\w*mm\w*|_?convolution\w*|\w*attention\w*)\..*|(flex_attention|invoke_subgraph)\w*")
"""Matches the ops that outweigh any fused with them: products, convolutions, attention and nested regions."""
_REDUCES = re.compile(r"(aten|prims)\.(sum|mean|var\w*|a?max|a?min|arg\w+|prod|any|cum\w+|prepare_softmax\w*)\..*")
_COPIES = re.compile(r"(aten|prims)\.(convert_element_type|_to_copy|clone|copy_?)\..*")
_FRAME = re.compile(r'File "(.+)", line (\d+)(?:, in (\S+))?')
_TORCH_FOLDER = torch.__path__[0] + os.sep


class Origin(NamedTuple):
    """Where in the model a node was traced."""

    modules: RawChain = ()
    function: str | None = None
    """The `torch.nn.functional` function, such as `cross_entropy`."""
    source: str | None = None


def origin_of(node: FxNode) -> Origin:
    """Read from a node's metadata where it was traced. A backward node gives the modules of its forward node."""
    meta = node.meta
    if _INHERITED in meta:
        return Origin(*meta[_INHERITED])
    entries = meta.get("nn_module_stack") or meta.get("fwd_nn_module_stack") or {}
    modules = tuple((path, getattr(kind, "__name__", str(kind).rpartition(".")[2])) for path, kind in entries.values())
    _, called = (meta.get("source_fn_stack") or meta.get("fwd_source_fn_stack") or [(None, None)])[-1]
    function = called.__name__ if getattr(called, "__module__", None) == "torch.nn.functional" else None
    frames = _FRAME.findall(meta.get("stack_trace") or "")
    # A tensor subclass, such as vLLM's weights, passes every call through one method. Its caller's line says more.
    lines = [
        f"{file}:{line}"
        for file, line, name in frames
        if not file.startswith(_TORCH_FOLDER) and name != "__torch_function__"
    ]
    return Origin(modules, function, lines[-1] if lines else None)


def calls_in(graph_module: Any) -> list[FxNode]:
    """List the nodes that call something, in a graph and in the graphs inside it."""
    graphs = [part.graph for part in graph_module.modules() if hasattr(part, "graph")]
    return [node for graph in graphs for node in graph.nodes if node.op.startswith("call_")]


def modules_at_work(graph_module: Any) -> list[RawChain]:
    """List the modules of a graph's nodes that compute something."""
    return list(dict.fromkeys(origin_of(node).modules for node in _working(calls_in(graph_module))))


def hand_down(replaced: Sequence[FxNode], made: Iterable[FxNode]) -> None:
    """Give the nodes that a rewrite made the origin of those that it replaced, or else the modules that those share.

    A rewrite, such as padding a GEMM, drops the modules of backward nodes and of patterns with several nodes."""
    origins = {origin_of(node) for node in _matching(_HEAVY, replaced) or _working(replaced)}
    chains = [origin.modules for origin in origins]
    shared = next((at for at, entries in enumerate(zip(*chains, strict=False)) if len(set(entries)) > 1), None)
    origin = origins.pop() if len(origins) == 1 else Origin(min(chains, key=len, default=())[:shared])
    for node in made:
        node.meta[_INHERITED] = tuple(origin)


def describe(scheduled: Any, sizes: SizeWriter) -> dict[str, Any]:
    """Describe one kernel or library call of Inductor's schedule, as values for JSON.

    "main" has the modules of its main op, and "others" those of the ops fused into it. The main op is a heavy one (see
    `_HEAVY`), or else a reduction, or else the one with the largest result."""
    members = [member for member in scheduled.get_nodes() if member.node is not None]
    nodes, heavy = _work_of(members)
    # Summing two gradients belongs to no module, so it must not pull a kernel up to the root.
    owning = [node for node in nodes if not node.meta.get("is_gradient_acc")] or nodes
    reductions = _matching(_REDUCES, owning) if any(member.is_reduction() for member in members) else []
    main = [origin_of(node) for node in heavy or reductions or _largest(owning)]
    chains = list(dict.fromkeys(origin.modules for origin in main))
    others = dict.fromkeys(chain for node in owning if (chain := origin_of(node).modules) not in chains)
    if _origins_are_unreliable():
        main, chains, others = [], [], {}
    return {
        "main": chains,
        "others": list(others),
        "function": _only(origin.function for origin in main),
        fields.OP: str(heavy[0].target) if len(heavy) == len(nodes) == 1 else _op(nodes),
        fields.SOURCE: _only(origin.source for origin in main),
        "sizes": _sizes(scheduled, members, heavy, owning, sizes),
    }


def _work_of(members: list[Any]) -> tuple[list[FxNode], list[FxNode]]:
    """List the FX nodes whose work one kernel does, and the heavy ones among them."""
    nodes = _working([node for member in members for node in _nodes_behind(member)])
    heavy = _matching(_HEAVY, nodes)
    if any(member.is_extern() or member.is_template() for member in members):
        return nodes, heavy
    # A kernel that prepares a GEMM's input counts the GEMM among its origins, and does none of its work.
    return [node for node in nodes if node not in heavy] or nodes, []


def _origins_are_unreliable() -> bool:
    """Whether the graph being compiled is the backward of a nested region, on a PyTorch before 2.11.

    PyTorch 2.10 gives all of its nodes the origin of one forward node, and earlier releases give them none.
    """
    graph = private.CODEGEN_STATE.get().graph
    return private.is_before((2, 11)) and hasattr(graph, "parent") and bool(graph.is_backward)


def _sizes(scheduled: Any, members: list[Any], heavy: list[FxNode], nodes: list[FxNode], writer: SizeWriter) -> Fields:
    """Write a kernel's sizes: those of its one heavy op, or those of a generated kernel. Other calls get none."""
    if len(heavy) == 1 and hasattr(heavy[0].target, "_schema"):
        return writer.of_call(heavy[0])
    if heavy or not nodes or any(member.is_extern() for member in members):
        return {}
    return writer.of_generated(scheduled, members, _largest(nodes)[0])


def _nodes_behind(member: Any) -> list[FxNode]:
    """List the FX nodes whose work one node of the schedule does."""
    origins = [node for node in member.node.get_origins() if node.op == "call_function"]
    if not member.is_extern():
        return origins
    # A library call's origins also hold what made its inputs, in other modules and other kernels.
    exact, op = member.node.get_origin_node(), getattr(member.node, "op_overload", None)
    if exact is not None and _working([exact], or_all=False):
        return [exact]
    return [node for node in origins if node.target == op] or _matching(_HEAVY, origins) or origins


def _working(nodes: Sequence[FxNode], *, or_all: bool = True) -> list[FxNode]:
    """Keep the distinct nodes that compute something, unlike a view. If none does, `or_all` keeps them all."""
    working = [
        node
        for node in dict.fromkeys(nodes)
        if not getattr(node.target, "is_view", False) and not _COMPUTES_NOTHING.fullmatch(str(node.target))
    ]
    return list(nodes) if or_all and not working else working


def _matching(pattern: re.Pattern[str], nodes: Sequence[FxNode]) -> list[FxNode]:
    return [node for node in nodes if pattern.fullmatch(str(node.target))]


def _largest(nodes: list[FxNode]) -> list[FxNode]:
    """Pick the nodes with the largest results, and casts or copies only if there are no others.

    Casts, and the small operands that get broadcast, are not what an elementwise kernel is for."""
    nodes = [node for node in nodes if not _COPIES.fullmatch(str(node.target))] or nodes
    sizes = list(map(_elements, nodes))
    return [node for node, size in zip(nodes, sizes, strict=True) if size == max(sizes)]


def _elements(node: FxNode) -> int:
    """Count the elements of a node's result. A dynamic size counts as the example that it was compiled for."""
    # Turning a symbolic size into a number would make the compiler specialise on it. Its hint does not.
    shape = getattr(node.meta.get("val"), "shape", ())
    return math.prod(size if isinstance(size, int) else size.node.hint or 1 for size in shape)


def _op(nodes: list[FxNode]) -> str | None:
    """Name the op behind some nodes, or list several as "fused(add, mul)"."""
    ops = list(dict.fromkeys(str(node.meta.get("original_aten") or node.target) for node in nodes))
    if len(ops) <= 1:
        return _only(ops)
    return f"fused({', '.join(dict.fromkeys(fields.op_name(op).removeprefix('aten.') for op in ops))})"


def _only(values: Iterable[str | None]) -> str | None:
    """Return the value if all are the same, and otherwise None."""
    distinct = set(values)
    return distinct.pop() if len(distinct) == 1 else None


def users_of_inputs(graph: Any) -> dict[str, RawChain]:
    """Map each input of an FX graph that one module alone uses to that module."""
    users = {}
    for node in graph.find_nodes(op="placeholder"):
        chains = {origin_of(user).modules for user in node.users if user.op == "call_function"} - {()}
        if len(chains) == 1:
            users[node.name] = chains.pop()
    return users
