"""The examples in docs/formats.md."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from kernelmark.api.loading import load
from kernelmark.formats.labels.reader import parse_labels
from tests.formats.traces import document, event, launch, saved
from tests.support.environment import ROOT, missing

HEADERS = Path(os.environ.get("KERNELMARK_HEADERS", ROOT / ".peers" / "headers"))
# A driver whose graph is a chain of kernels, and a program that captures three.
PROGRAM = """
#include <iostream>
size_t made = 0;
const char* symbols[] = {"_Z4gemmPf", "relu", "sum"};
CUresult cuGraphGetNodes(CUgraph, CUgraphNode* nodes, size_t* count) {
  for (size_t i = 0; nodes && i < made; i++) nodes[i] = (CUgraphNode)(symbols + i);
  return *count = made, CUDA_SUCCESS;
}
CUresult cuGraphGetEdges_v2(CUgraph, CUgraphNode* from, CUgraphNode* to, CUgraphEdgeData*, size_t* count) {
  for (size_t i = 1; from && i < made; i++)
    *from++ = (CUgraphNode)(symbols + i - 1), *to++ = (CUgraphNode)(symbols + i);
  return *count = made - 1, CUDA_SUCCESS;
}
CUresult cuGraphNodeGetType(CUgraphNode, CUgraphNodeType* t) { return *t = CU_GRAPH_NODE_TYPE_KERNEL, CUDA_SUCCESS; }
CUresult cuGraphKernelNodeGetParams(CUgraphNode node, CUDA_KERNEL_NODE_PARAMS* p) {
  return *p = {(CUfunction)node, 1, 2, 3, 32, 1, 1}, CUDA_SUCCESS;
}
CUresult cuFuncGetName(const char** name, CUfunction f) { return *name = *(const char**)f, CUDA_SUCCESS; }
CUresult cuKernelGetName(const char**, CUkernel) { return CUDA_ERROR_INVALID_VALUE; }
int main() {
  Labels labels;
  labels.open(nullptr, "block"), labels.open(nullptr, "mlp");
  made++, labels.close(nullptr);
  made++, labels.close(nullptr);
  made++, labels.write(nullptr, std::cout);
}
"""


def example(language):
    text = (ROOT / "docs" / "formats.md").read_text(encoding="utf-8")
    return re.search(rf"```{language}\n(.*?)```", text, re.DOTALL)[1]


def test_the_label_file():
    labels = parse_labels(example("json").encode(), "formats.md")
    assert [labels.scopes[node.scope].name for node in labels.graphs[0].nodes] == ["mlp", "block"]


@pytest.mark.parametrize("release", ["12.3", "13.0"])
def test_the_cpp_program_writes_labels_that_fit(tmp_path, release):
    header = next(HEADERS.glob(f"{release}.*/cuda.h"), None)
    if header is None or shutil.which("g++") is None:
        missing("the C++ example needs g++ and CUDA's headers")
    source = saved(tmp_path, (example("cpp") + PROGRAM).encode(), "labels.cpp")
    subprocess.run(["g++", "-Wall", "-Werror", "-isystem", header.parent, source, "-o", tmp_path / "run"], check=True)
    labels = saved(tmp_path, subprocess.check_output(tmp_path / "run"), "labels.json")
    kernels = [event(name, at) for at, name in enumerate([b"gemm(float*)", b"relu", b"sum"])]
    labelled = load(saved(tmp_path, document([launch(), *kernels])), labels)
    found = labelled.attribution
    assert [found.table[index].text if index >= 0 else "" for index in found.label] == ["block/mlp", "block", ""]
    assert (labelled.warnings, labelled.replays.whole.tolist()) == ([], [True])
