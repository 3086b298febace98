"""A small model through SGLang's own capture code, under the monitor and on the fake driver. Prints the series as JSON.

`python -m tests.support.sglang_server full|breakable`
"""

# SGLang must be imported after the fakes are in place.
# ruff: noqa: E402

import functools
import json
import sys
import warnings
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

# So that it does not take the stand-ins below for the real packages.
import transformers.image_processing_utils  # noqa: F401

import kernelmark as km
from tests.support import fake_cuda, fake_torch
from tests.support.toy_models import AttentionLayer

LAYERS, WIDTH, SIZES = 3, 64, (8, 4)
warnings.simplefilter("error", km.KernelmarkWarning)
patch = pytest.MonkeyPatch()
fake_torch.install(patch, fake_cuda.install(patch))
# SGLang imports these for other models, and torchvision would bring a PyTorch of its own.
for name in "torchvision", "torchvision.transforms", "torchvision.transforms.functional", "sentencepiece":
    sys.modules[name] = mock.MagicMock()

from sglang.srt.model_executor.runner_backend import breakable_cuda_graph_backend, full_cuda_graph_backend
from sglang.srt.model_executor.runner_backend_utils.breakable_cuda_graph import breakable_cuda_graph, eager_on_graph

uploads = []
full_cuda_graph_backend.cuda_rt = SimpleNamespace(cudaGraphUpload=lambda executable, stream: uploads.append(executable))
full_cuda_graph_backend.checkCudaErrors = lambda result: result
breakable_cuda_graph.get_device_module = lambda: torch.cuda
for module in full_cuda_graph_backend, breakable_cuda_graph_backend:
    module.get_parallel = mock.Mock()


class Attention(torch.nn.Module):
    @eager_on_graph
    def attend(self, query, out):
        out.copy_(query.tanh())

    def forward(self, query):
        self.attend(query, out := torch.empty_like(query))
        return out


class ForCausalLM(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(AttentionLayer(WIDTH, Attention()) for _ in range(LAYERS))

    @torch.no_grad()
    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


backends = {
    "full": full_cuda_graph_backend.FullCudaGraphBackend,
    "breakable": breakable_cuda_graph_backend.BreakableCudaGraphBackend,
}
runner = SimpleNamespace(device_module=torch.cuda, model_runner=None)
runner.cuda_graph_output_rows = runner.cuda_graph_output_capacity_rows = lambda output: None
with km.monitor(every=1) as monitor:
    backend, model = backends[sys.argv[1]](runner), ForCausalLM()
    keys = [mock.Mock(size=size) for size in SIZES]
    with backend.capture_session(torch.cuda.Stream()):
        for key in keys:
            # SGLang calls `forward` itself, and not the module.
            backend.capture_one(key, functools.partial(model.forward, torch.ones(key.size, WIDTH)))
    for _ in range(5):
        backend.replay(keys[-1], None)
    samples = [sample for family in monitor.collect() for sample in family.samples]

timed = [sample.labels for sample in samples if sample.name == "kernelmark_scope_seconds_count" and sample.value]
print(json.dumps({"uploads": len(uploads), "series": sorted([each["graph"], each["scope"]] for each in timed)}))
