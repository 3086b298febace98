"""Writes the compiler's provenance into the code that Inductor generates.

Before each kernel goes a line that names the modules and ops behind it, and does nothing while nobody watches. Since
the generated code is what Inductor caches, a warm cache has the lines too. Kernels themselves are not touched.
"""

from __future__ import annotations

import hashlib
import json
import re
import sys
from typing import Any

from kernelmark.adapters.imports import when_imported
from kernelmark.adapters.patches import Function, Patches
from kernelmark.adapters.torch import private, provenance
from kernelmark.model.errors import warn_on_failure

RECEIVER = "kernelmark.adapters.torch.compiled"
_PROTOCOL = 3
"""Part of the cache keys and of `ENTRY`. Change it with the lines below, or cached code calls the old way."""
ENTRY = f"begin_call_{_PROTOCOL}"

_BEGIN = (
    f"_kernelmark = getattr(__import__('sys').modules.get({RECEIVER!r}), {ENTRY!r}, None); "
    "_kernelmark = _kernelmark and _kernelmark({arguments})"
)
_KERNEL = "_kernelmark and _kernelmark.kernel({described!r})"
_END = "_kernelmark and _kernelmark.end()"
_FIRST_INDEX = re.compile(r"(?<=[.\['])\d+(?=$|[.\]'])")


def _layers_share_code() -> bool:
    """vLLM splits a model into pieces, and compiles one for all the pieces that have the same cache key."""
    return private.VLLM_BACKEND in sys.modules


def _python_graph() -> Any:
    """The graph being compiled, if its wrapper is Python source."""
    graph = private.CODEGEN_STATE.get().graph
    return graph if not graph.cpp_wrapper and not getattr(graph, "fx_wrapper", False) else None


def _arguments(graph: Any) -> str:
    """Code that serves several modules passes its inputs, since their weights tell which module it runs for now."""
    is_region = hasattr(graph, "parent")
    makes_node = not (graph.is_inference or graph.is_backward or is_region)
    if not is_region and not _layers_share_code():
        return str(makes_node)
    users = {}
    with warn_on_failure("Reading the compiler's provenance"):
        in_scope = set(graph.wrapper_code.get_graph_input_names())
        inputs = provenance.users_of_inputs(graph.module.graph)
        users = {known: user for name, user in inputs.items() if (known := graph.qualify_name(name)) in in_scope}
    return f"{makes_node}, {is_region}, {json.dumps(list(users.values()))!r}, [{', '.join(users)}]"


def _around_graph(generate: Function) -> Function:
    def generate_with_provenance(*args: object, **kwargs: object) -> object:
        graph = _python_graph()
        if graph is None:
            return generate(*args, **kwargs)
        graph.wrapper_code.writeline(_BEGIN.format(arguments=_arguments(graph)))
        result = generate(*args, **kwargs)
        graph.wrapper_code.writeline(_END)
        return result

    return generate_with_provenance


def _before_node(enter: Function) -> Function:
    def enter_with_provenance(scheduler: object, scheduled: Any) -> None:
        enter(scheduler, scheduled)
        if (graph := _python_graph()) is None:
            return
        described = {}
        with warn_on_failure("Reading the compiler's provenance"):
            described = {key: value for key, value in provenance.describe(scheduled).items() if value}
        graph.wrapper_code.writeline(_KERNEL.format(described=json.dumps(described, separators=(",", ":"))))

    return enter_with_provenance


def _handing_down(apply: Function) -> Function:
    def apply_and_hand_down(entry: object, match: Any, graph: Any, node: object) -> None:
        made: list[object] = []
        # Pattern matching also runs on graphs that no module owns.
        hooks = getattr(graph.owning_module, "_create_node_hooks", [])
        hooks.append(made.append)
        try:
            apply(entry, match, graph, node)
        finally:
            hooks.remove(made.append)
        with warn_on_failure("Reading the compiler's provenance"):
            provenance.hand_down(match.nodes, made)

    return apply_and_hand_down


def _keying(initialise: Function) -> Function:
    """Inductor's key ignores module names and source lines, so two models with the same ops would share labels."""

    def initialise_with_origins(details: Any, graph_module: Any, *args: object, **kwargs: object) -> None:
        initialise(details, graph_module, *args, **kwargs)
        parts = graph_module.modules() if graph_module is not None else ()
        nodes = [node for part in parts if hasattr(part, "graph") for node in part.graph.nodes]
        origins = [provenance.origin_of(node) for node in nodes if node.op.startswith("call_")]
        if shared := _layers_share_code():
            origins = _without_layer_numbers(origins)
        details.kernelmark = _PROTOCOL, shared, hashlib.sha256(str(origins).encode()).hexdigest()

    return initialise_with_origins


def _without_layer_numbers(origins: list[provenance.Origin]) -> list[provenance.Origin]:
    """Layers are counted from the first that the piece has, so that identical pieces still have one key."""
    order: dict[str, int] = {}

    def renumbered(expression: str) -> str:
        return _FIRST_INDEX.sub(lambda index: str(order.setdefault(index[0], len(order))), expression, count=1)

    return [each._replace(modules=tuple((renumbered(path), kind) for path, kind in each.modules)) for each in origins]


def _keying_vllm(compile_factors: Function) -> Function:
    """vLLM looks in its own cache before Inductor is asked, and would find code that was compiled without us."""

    def compile_factors_and_ours() -> dict[str, object]:
        return {**compile_factors(), "kernelmark": _PROTOCOL}

    return compile_factors_and_ours


def install(patches: Patches) -> None:
    def generate() -> None:
        # Without our key, the lines would end up in the cache entries of runs that are not watched.
        needed = private.CACHE_KEY, private.CODEGEN_STATE, private.CODEGEN_GRAPH, private.CODEGEN_NODE
        if all(api.get() for api in needed):
            private.CODEGEN_GRAPH.wrap(patches, _around_graph)
            private.CODEGEN_NODE.wrap(patches, _before_node)

    def rewrite() -> None:
        for api in private.APPLY_REPLACEMENT, private.APPLY_GRAPH_PATTERN:
            api.wrap(patches, _handing_down)

    patches.callback(when_imported(private.CACHE_KEY.module, lambda: private.CACHE_KEY.wrap(patches, _keying)))
    patches.callback(when_imported(private.CODEGEN_GRAPH.module, generate))
    patches.callback(when_imported(private.APPLY_REPLACEMENT.module, rewrite))
    patches.callback(when_imported(private.VLLM_KEY.module, lambda: private.VLLM_KEY.wrap(patches, _keying_vllm)))
