"""Fixtures that run one scenario on the fake driver and, with `-m gpu`, on a real GPU."""

import gc
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest

import kernelmark as km
from kernelmark.model.labelled import Match
from kernelmark.runtime.session import session
from tests.support import fake_cuda
from tests.support.environment import need_module
from tests.support.raw_cuda import Cuda

REAL = pytest.param("real", marks=pytest.mark.gpu)


def _machine(kind, monkeypatch):
    """Yields the fake driver or None, and checks afterwards that nothing was left open."""
    km.clear_labels()
    yield None if kind == "real" else fake_cuda.install(monkeypatch, int(kind))
    km.disable()
    gc.collect()
    fake_cuda.forget()
    assert (session.stack.current(), session.stack.listeners, session.stack.lent) == (None, (), {})
    assert (session.captures.watching, session.profilers.observers, session.recording) == ({}, [], None)


@pytest.fixture(params=["13000", "13020", REAL])
def cuda(request, monkeypatch):
    for fake in _machine(request.param, monkeypatch):
        rig = Cuda()
        rig.fake = fake
        yield rig


@pytest.fixture
def fake(monkeypatch):
    yield from _machine("13000", monkeypatch)


@pytest.fixture(params=["13000", REAL])
def torch(request, monkeypatch):
    """`torch`, with `torch.test_device` naming where tensors go."""
    module = need_module("torch")
    for fake in _machine(request.param, monkeypatch):
        monkeypatch.setattr(module, "test_device", "cpu" if fake else "cuda", raising=False)
        if fake:
            from tests.support import fake_torch

            fake_torch.install(monkeypatch, fake)
        yield module


def events_of(result, *, eager=False):
    """The graph events of a result, by replay and then in node order where that is known."""
    labelled = result._labelled
    trace, attribution = labelled.trace, labelled.attribution
    found = []
    for at in range(len(trace.gpu)):
        if (labelled.replay[at] < 0) == eager:
            signature, row = trace.signatures[trace.gpu.signature[at]], attribution.label[at]
            label = attribution.table[row] if row >= 0 else SimpleNamespace(text="", fields={}, lane=None, stream=None)
            found.append(
                SimpleNamespace(
                    name=signature.name,
                    type=signature.type,
                    size=signature.grid[0] if signature.grid else signature.bytes,
                    label=label.text,
                    fields=label.fields,
                    lane=label.lane,
                    stream=label.stream,
                    match=Match(attribution.match[at]),
                    ns=int(trace.gpu.duration[at]),
                    order=(int(labelled.replay[at]), int(attribution.node[at]), int(trace.gpu.correlation[at])),
                )
            )
    return sorted(found, key=lambda event: event.order)


def replayed(*graphs):
    """The events of one replay of each torch graph."""
    with km.profile() as profile:
        for graph in graphs:
            graph.replay()
    return events_of(profile)


def named(events):
    """Pairs of a pointwise op's name and its label."""
    return [(re.search(r"(sin|cos|tanh|exp)_kernel", event.name)[1], event.label) for event in events]


def signatures_of_last_graph():
    graph = session.captures.registry.captured()[-1].graph
    return [(node.type, node.name, node.grid, node.block, node.bytes) for node in graph.nodes], graph.edges


def check_demo(folder):
    """The findings name the program's faults and their lines, and the raw trace gives the same scopes."""
    result, lines = km.load(folder / "labelled.json.gz"), (folder / "train.py").read_text().splitlines()
    found = {each["kind"]: each["source"] for each in result.report().to_dict()["findings"]}
    for kind, code in ("misaligned_gemm", "self.head("), ("unfused_optimizer", "optimizer.step()"):
        assert code in lines[int(found[kind].rpartition(":")[2]) - 1]
    scopes = {event.label for event in events_of(result)}
    assert scopes >= {"GPT/head", "GPT/blocks.1/attention/qkv"}
    assert scopes == {event.label for event in events_of(km.load(folder / "raw.json.gz", folder / "labels.json"))}


def python(*args, cwd, status=0, env=None):
    child = subprocess.run(
        [sys.executable, *map(str, args)], cwd=cwd, env=env, capture_output=True, text=True, timeout=280
    )
    assert child.returncode == status, child.stdout[-3000:] + child.stderr[-6000:]
    return child
