"""Real hardware counters. They count the whole device, so these tests need the GPU to themselves."""

import subprocess
import sys
import warnings

import pytest

import kernelmark as km
from kernelmark.analyse.counters import measured

pytestmark = pytest.mark.gpu


def skip_if_disturbed(said):
    if "overflowed their buffer" in said or "Another profiler has them" in said:
        pytest.skip("other processes kept the counters from being sampled")


def test_known_work_gets_its_counts_and_torchs_profiler_still_works(tmp_path):
    import torch

    data, square = torch.ones(64 << 20, device="cuda"), torch.ones(4096, 4096, device="cuda", dtype=torch.bfloat16)
    out = square @ square
    torch.neg(data, out=data)
    with km.graph(graph := torch.cuda.CUDAGraph()):
        with km.mark("negate"):
            torch.neg(data, out=data)
        with km.mark("gemm"):
            torch.mm(square, square, out=out)
    with warnings.catch_warnings(record=True) as said, km.profile(counters=True) as profile:
        for _ in range(10):
            graph.replay()
    skip_if_disturbed(str([each.message for each in said]))
    profile.export(tmp_path / "trace.json.gz")
    labelled = km.load(tmp_path / "trace.json.gz")._labelled
    found, duration = measured(labelled), labelled.trace.gpu.duration
    is_gemm = [labelled.attribution.table[label].text == "gemm" for label in labelled.attribution.label]
    is_negate = [not each for each in is_gemm]
    assert found.dram_read_bytes[is_negate].mean() == pytest.approx(256 << 20, rel=0.05)
    assert found.tensor_active_ns[is_gemm].sum() > 0.6 * duration[is_gemm].sum()
    assert found.tensor_active_ns[is_negate].sum() < 0.05 * duration[is_negate].sum()
    with torch.profiler.profile() as theirs:
        graph.replay()
        torch.cuda.synchronize()
    assert any(event.device_type.name == "CUDA" for event in theirs.events())


LOOP = """
import torch
layer, x = torch.nn.Linear(4096, 4096, device="cuda"), torch.ones(64, 4096, device="cuda")
with torch.no_grad():
    for _ in range(200):
        layer(x).sum().item()
"""
CPP_LOOP = """
#include <chrono>
#include <nvtx3/nvToolsExt.h>
__global__ void negate(float* x) { x[blockIdx.x * 256 + threadIdx.x] *= -1; }
int main() {
  float* x;
  cudaMalloc(&x, 256 << 20);
  for (auto end = std::chrono::steady_clock::now() + std::chrono::seconds(4); std::chrono::steady_clock::now() < end;) {
    nvtxRangePushA("step");
    negate<<<1 << 18, 256>>>(x);
    cudaDeviceSynchronize();
    nvtxRangePop();
  }
}
"""


@pytest.mark.parametrize(
    ("name", "source", "mebibytes"), [("loop.py", LOOP, 64), ("loop.cu", CPP_LOOP, 256)], ids=["python", "c++"]
)
def test_run_samples_the_steps_that_it_keeps(tmp_path, name, source, mebibytes):
    (program := tmp_path / name).write_text(source)
    if name.endswith(".cu"):
        subprocess.run(["nvcc", "-arch=native", program, "-o", program := tmp_path / "loop"], check=True)
    command = [sys.executable, "-m", "kernelmark", "run", "--counters", "-o", tmp_path / "out.json", program]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    skip_if_disturbed(done.stderr)
    assert "no counters" not in done.stderr
    found = measured(km.load(tmp_path / "out.json")._labelled)
    assert found is not None, done.stderr
    assert found.known.all()
    assert found.dram_read_bytes.max() > mebibytes << 19
