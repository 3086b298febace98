"""PyTorch 2.14's annotation module, made to run on the installed PyTorch. It needs driver 13.1."""

import contextlib
import functools
import importlib.util

import torch

from benchmarks.torch_wheel import torch_file


def _checked(result):
    status, *values = result
    if status.value:
        raise RuntimeError(f"a CUDA call of the peer failed with {status}")
    return values[0] if len(values) == 1 else tuple(values)


@functools.cache
def load():
    stand_ins = {"_check_cuda_bindings": _checked, "_check_cuda_bindings_driver": _checked, "_HAS_CUDA_BINDINGS": True}
    for name, stand_in in stand_ins.items():
        vars(importlib.import_module("torch.cuda._utils")).setdefault(name, stand_in)
    spec = importlib.util.spec_from_file_location("peer_annotations", torch_file("torch/cuda/_graph_annotations.py"))
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    if not hasattr(torch._C, "_remove_obj_from_tls"):
        # These two serve only backward, and on such a PyTorch the storage under them corrupts the annotations.
        module._enter_region = module._exit_region = lambda region: None
    return module


@contextlib.contextmanager
def annotating(graph):
    """Inside a capture, the steps that 2.14's `torch.cuda.graph(..., enable_annotations=True)` adds."""
    peer = load()
    peer._set_annotations_enabled(True)
    try:
        peer.maybe_stamp_capture_root(torch.cuda.current_stream())
        graph._capture_graph_id, graph._remapped_exec_id = peer._capture_root_graph_id, None
        yield
        peer.resolve_pending_annotations()
    finally:
        peer._set_annotations_enabled(False)
