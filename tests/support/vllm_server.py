"""A small model through vLLM's own compile and capture code, on the fake driver. Prints what was seen as JSON.

`python -m tests.support.vllm_server piecewise|full|breakable watched|unwatched`
"""

# vLLM must be imported after the hooks and the platform are in place.
# ruff: noqa: E402

import json
import sys
import warnings

import pytest
import torch

import kernelmark as km
from tests.support import fake_cuda, fake_torch
from tests.support.live import events_of
from tests.support.toy_models import AttentionLayer

LAYERS, WIDTH = 4, 64
mode, watched = sys.argv[1], sys.argv[2] == "watched"
warnings.simplefilter("error", km.KernelmarkWarning)
patch = pytest.MonkeyPatch()
fake_torch.install(patch, fake_cuda.install(patch, 13000))
if watched:
    km.enable(modules=True, ops=True)

import vllm.platforms.interface


class Platform(vllm.platforms.interface.UnspecifiedPlatform):
    """What vLLM's CUDA platform answers, without its compiled extensions."""

    device_type = "cpu"
    support_static_graph_mode = classmethod(lambda _: True)
    get_static_graph_wrapper_cls = classmethod(lambda _: "vllm.compilation.cuda_graph.CUDAGraphWrapper")
    graph_pool_handle = staticmethod(lambda: None)
    current_stream = staticmethod(torch.cuda.Stream)


vllm.platforms._current_platform = Platform()

from vllm import config
from vllm.compilation import breakable_cudagraph, cuda_graph
from vllm.compilation.counter import compilation_counter
from vllm.compilation.decorators import support_torch_compile
from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
from vllm.forward_context import BatchDescriptor, set_forward_context

# These need vLLM's compiled extensions.
FixFunctionalizationPass.__call__ = lambda *_: None
cuda_graph.weak_ref_tensors = breakable_cudagraph.weak_ref_tensor = lambda tensors: tensors


@breakable_cudagraph.eager_break_during_capture
def _attend(query: torch.Tensor, out: torch.Tensor) -> None:
    out.copy_(query.tanh())


attention = torch.library.custom_op("toy::attention", _attend, mutates_args=["out"])


class Attention(torch.nn.Module):
    def forward(self, query):
        out = torch.empty_like(query)
        torch.ops.toy.attention(query, out)
        return out


@support_torch_compile
class Model(torch.nn.Module):
    def __init__(self, *, vllm_config, prefix=""):
        super().__init__()
        self.layers = torch.nn.ModuleList(AttentionLayer(WIDTH, Attention()) for _ in range(LAYERS))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for layer in self.layers:
            x = layer(x)
        return x


class ForCausalLM(torch.nn.Module):
    def __init__(self, vllm_config):
        super().__init__()
        self.model = Model(vllm_config=vllm_config)

    def forward(self, x):
        return self.model(x)


compiled = config.CompilationMode.VLLM_COMPILE if mode != "breakable" else config.CompilationMode.NONE
settings = config.VllmConfig(
    device_config=config.DeviceConfig("cpu"),
    compilation_config=config.CompilationConfig(
        mode=compiled, splitting_ops=["toy::attention"], pass_config=config.PassConfig(fuse_rope_kvcache_cat_mla=False)
    ),
)
settings.compilation_config.cudagraph_mode = config.CUDAGraphMode.PIECEWISE
runs_as = config.CUDAGraphMode.FULL if mode == "full" else config.CUDAGraphMode.PIECEWISE
with config.set_current_vllm_config(settings), torch.inference_mode():
    model, x = ForCausalLM(settings), torch.ones(4, WIDTH)
    with set_forward_context(None, settings):
        model(x)
    graphed = {"cudagraph_runtime_mode": runs_as, "batch_descriptor": BatchDescriptor(4)}
    with set_forward_context(None, settings, **graphed):
        if mode != "breakable":
            model = cuda_graph.CUDAGraphWrapper(model, settings, runs_as) if mode == "full" else model
            model(x)
            replay = lambda: model(x)  # noqa: E731
        else:
            with torch.cuda.stream(torch.cuda.Stream()), breakable_cudagraph.BreakableCUDAGraphCapture() as capture:
                model(x)
            replay = capture.replay
        with km.profile() if watched else warnings.catch_warnings() as profile:
            replay()

seen = {
    "labels": [event.label for event in events_of(profile)] if watched else None,
    "sources": [event.fields.get("source") for event in events_of(profile)] if watched else None,
    "compiled": compilation_counter.num_compiled_artifacts_saved,
    "from_cache": getattr(model.model, "was_aot_compile_fn_loaded_from_disk", False),
}
print(json.dumps(seen))
