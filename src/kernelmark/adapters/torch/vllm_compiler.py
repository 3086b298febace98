"""Keeps the modules' names through vLLM's own compiler, which splits a model into pieces and caches them itself.

Like the hooks on Inductor, these run inside the program's compile. Each does its own work under `guarded`.
"""

from __future__ import annotations

import itertools
import json
import re
from typing import Any

import torch

from kernelmark.adapters.imports import when_imported
from kernelmark.adapters.patches import Function, Patches
from kernelmark.adapters.torch import inductor_codegen, private, provenance
from kernelmark.adapters.torch.inductor_codegen import KEYING, WRITING, guarded
from kernelmark.model import fields
from kernelmark.model.user_code import is_user_code

_CACHE_FACTORS = private.Api("vllm.envs", "compile_factors", None)
_WRITE_STITCHING = private.Api(private.VLLM_BACKEND, "generate_execution_code", None)
_SAVE = private.Api("vllm.compilation.caching", "VllmSerializableFunction.serialize_compile_artifacts", None)
_LOAD = private.Api("vllm.compilation.caching", "VllmSerializableFunction.deserialize_graph_module", None)

_FRAME = re.compile(r'File "(.+)", line (\d+)')
_SAVED_ORIGIN = "kernelmark_saved_origin"
_UNCOMPILED_PIECE = "__vllm_inlined_submods__{number}"
"""The function that vLLM writes for a piece that it does not compile, such as a layer's attention."""
_LABELLER = f"""
def _kernelmark_labelled(piece, described):
    piece.__code__ = piece.__code__.replace(co_filename="<eval_with_key>." + piece.__name__)
    def run_labelled(*args, **kwargs):
        {inductor_codegen.BEGIN.format(arguments=False)}
        _kernelmark and _kernelmark.kernel(described)
        try:
            return piece(*args, **kwargs)
        finally:
            {inductor_codegen.END}
    return run_labelled
"""
"""The piece gets the file name that FX gives its own code, so that its ops take their source from `described`."""


def _keying(compile_factors: Function) -> Function:
    """Wrap the making of vLLM's cache key, to add our part to it.

    vLLM looks in its own cache before Inductor is asked, and would find code that was compiled without us."""

    def compile_factors_and_ours(*args: object, **kwargs: object) -> object:
        factors = compile_factors(*args, **kwargs)
        if KEYING not in inductor_codegen.failures:
            with guarded(KEYING):
                return {**factors, "kernelmark": _LABELLER}
        return factors

    return compile_factors_and_ours


def _labelling_pieces(write: Function) -> Function:
    """Wrap the writing of the plain code between the compiled pieces, so that attention gets the module that called
    it."""

    def write_with_labels(*args: Any, **kwargs: Any) -> object:
        written = write(*args, **kwargs)
        # Without our part of its key, the code would end up in the cache of runs that are not watched.
        if KEYING not in inductor_codegen.failures:
            with guarded(WRITING):
                (model, *_), (code, piece_names, *others) = (*args, *kwargs.values()), written
                return code + _labelling_lines(model, code, piece_names), piece_names, *others
        return written

    return write_with_labels


def _labelling_lines(model: Any, code: str, piece_names: list[str]) -> str:
    """Write the code that wraps each uncompiled piece in its labels."""
    lines = [_LABELLER]
    for number, name in enumerate(piece_names):
        if f"def {(function := _UNCOMPILED_PIECE.format(number=number))}(" in code:
            piece = getattr(model, name)
            described = json.dumps({"main": provenance.modules_at_work(piece), **_shared_source(piece)})
            lines.append(f"{function} = _kernelmark_labelled({function}, {described!r})\n")
    return "".join(lines)


def _shared_source(piece: Any) -> dict[str, str]:
    """Find the innermost line under which all of a piece was traced, such as the model's call of its attention."""
    stacks = [_FRAME.findall(node.meta.get("stack_trace") or "") for node in provenance.calls_in(piece)]
    shared = itertools.takewhile(lambda frames: len(set(frames)) == 1, zip(*filter(None, stacks), strict=False))
    lines = [f"{file}:{line}" for (file, line), *_ in shared if is_user_code(file)]
    return {fields.SOURCE: lines[-1]} if lines else {}


def _saving(save: Function) -> Function:
    """Wrap the saving of a compiled model, so that its nodes keep their modules under a key of ours.

    vLLM drops the modules from the graph that it saves, and on PyTorch 2.11 it splits that graph again at a later
    start. Pieces without their modules would miss our cache key, and be compiled again with no names."""

    def save_with_origins(*args: Any, **kwargs: Any) -> object:
        with guarded(WRITING):
            function, *_ = *args, *kwargs.values()
            for node in provenance.calls_in(function.graph_module):
                # A graph that is saved twice has lost its modules the first time.
                node.meta.setdefault(_SAVED_ORIGIN, provenance.origin_of(node)[:2])
        return save(*args, **kwargs)

    return save_with_origins


def _loading(load: Function) -> Function:
    """Wrap the loading of a saved model, so that its nodes get back the modules that `_saving` kept."""

    def load_with_origins(*args: object, **kwargs: object) -> object:
        model = load(*args, **kwargs)
        with guarded(WRITING):
            for node in provenance.calls_in(model):
                modules, function = node.meta.get(_SAVED_ORIGIN, ((), None))
                if modules:
                    node.meta["nn_module_stack"] = {path: (path, class_name) for path, class_name in modules}
                if function is not None and hasattr(torch.nn.functional, function):
                    node.meta["source_fn_stack"] = [(node.name, getattr(torch.nn.functional, function))]
        return model

    return load_with_origins


def install(patches: Patches) -> None:
    """Hook each part of vLLM's compiler as it is imported, until `patches` is closed."""

    def hook(api: private.Api, make_wrapper: Function) -> None:
        patches.callback(when_imported(api.module, lambda: api.wrap(patches, make_wrapper)))

    if not private.is_before(private.OLDEST_RELEASE):
        hook(_CACHE_FACTORS, _keying)
        hook(_WRITE_STITCHING, _labelling_pieces)
        hook(_SAVE, _saving)
        hook(_LOAD, _loading)
