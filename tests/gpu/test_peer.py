"""`kernelmark.compat` beside PyTorch 2.14's own annotations."""

import contextlib

import pytest

from kernelmark import compat
from kernelmark.cuda import driver
from kernelmark.runtime.session import session

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("torch", ["real"], indirect=True)]


@pytest.fixture
def peer(torch):
    if not driver.load().has_ids:
        pytest.skip("PyTorch's annotations need driver 13.1")
    from benchmarks.gpu import peer

    peer.load().clear_kernel_annotations()
    return peer


def test_one_capture_gives_both_the_same_mapping(torch, peer):
    @contextlib.contextmanager
    def both(annotation):
        with compat.mark_kernels(annotation, backward=False), peer.load().mark_kernels(annotation, backward=False):
            yield

    graphs, x = [torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()], torch.ones(512, 512, device="cuda")
    x @ x
    for graph in graphs:
        with compat.graph(graph, enable_annotations=True), peer.annotating(graph):
            with both("first"):
                x.sin()
            x.cos()
            with both({"name": "outer", "layer": 1}):
                (x @ x).sum()
                with both({"layer": 2, "stream": 61}), both("inner"):
                    x.clone().zero_()
                with both("empty"):
                    pass
        peer.load().remap_to_exec_graph(graph)
    theirs = dict(peer.load().get_kernel_annotations())
    assert len(theirs) >= 10
    assert compat.get_kernel_annotations() == theirs


def test_streams_get_the_same_lanes(torch, peer, monkeypatch):
    monkeypatch.setattr(session, "lanes", {})
    x, sides = torch.ones(512, device="cuda"), [torch.cuda.Stream(), torch.cuda.Stream()]

    def program(api):
        main = torch.cuda.current_stream()
        x.exp()
        for number, side in enumerate(sides):
            side.wait_stream(main)
            with api.mark_stream(side, {"name": "side", "number": number}):
                x.sin().cos()
        for side in sides:
            main.wait_stream(side)
        with api.mark_stream(main, "join"), api.mark_kernels({"stream": api.get_stream_for_pg("tp")}):
            x.tanh()

    # PyTorch 2.11 lacks the hook through which the peer follows ops into backward.
    monkeypatch.setattr(
        torch.autograd.graph, "node_creation_hook", lambda hook: contextlib.nullcontext(), raising=False
    )
    ours, theirs = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with compat.graph(ours, enable_annotations=True):
        program(compat)
    with torch.cuda.graph(theirs), peer.annotating(theirs):
        program(peer.load())
    mappings = [
        {key & 0xFFFFFFFF: v for key, v in api.get_kernel_annotations().items()} for api in (compat, peer.load())
    ]
    assert len(mappings[0]) == 5
    assert mappings[0] == mappings[1]
