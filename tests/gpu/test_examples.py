"""Each example and command, as a user runs it."""

import json
import re

import pytest

import kernelmark as km
from tests.support.environment import ROOT
from tests.support.live import check_demo, events_of, python

pytestmark = pytest.mark.gpu
EXAMPLES = ROOT / "examples"


def labels_in(path):
    return [event.label for event in events_of(km.load(path))]


def check_block(path):
    events = events_of(km.load(path))
    scopes = [event.label.removeprefix("block/").partition("/")[0] for event in events]
    one_replay = scopes[: len(scopes) // 5]
    assert scopes == one_replay * 5
    assert one_replay == sorted(one_replay, key=["qkv_proj", "attention", "out_proj", "mlp"].index)

    def holding(*words):
        return {
            scope for scope, event in zip(scopes, events, strict=True) if any(w in event.name.lower() for w in words)
        }

    assert holding("flash", "sdpa", "fmha") == {"attention"}
    assert holding("gelu") == {"mlp"}
    assert holding("layer_norm") == {"qkv_proj", "mlp"}
    assert holding("functor_add") == {"out_proj", "mlp"}


def test_the_demo(tmp_path):
    assert "live" in python("-m", "kernelmark", "demo", cwd=tmp_path).stderr
    check_demo(tmp_path / "kernelmark-demo")


def test_the_transformer_block(tmp_path):
    python(EXAMPLES / "transformer_block.py", cwd=tmp_path)
    check_block(tmp_path / "block.labelled.json.gz")
    assert set(labels_in(tmp_path / "block.raw.json")) == {""}


def test_forked_streams(tmp_path):
    python(EXAMPLES / "forked_streams.py", cwd=tmp_path)
    found = [(event.label, event.stream) for event in events_of(km.load(tmp_path / "forked.json.gz"))]
    size = len(found) // 20
    assert found == ([("proj_a", 1)] * size + [("proj_b", 2)] * size + [("combine", 0)]) * 10


def test_cupy(tmp_path):
    python(EXAMPLES / "cupy_graph.py", cwd=tmp_path)
    found = [(event.name.split("__")[0], event.label) for event in events_of(km.load(tmp_path / "cupy.json.gz"))]
    assert found == [("cupy_add", "smooth"), ("cupy_multiply", "damp")] * 10


def test_cuda_core(tmp_path):
    python(EXAMPLES / "cuda_core_graph.py", cwd=tmp_path)
    assert labels_in(tmp_path / "cuda_core.json.gz") == ["up", "down"] * 10


def test_all_reduce(tmp_path, two_ranks):
    assert "exposed" in python(*two_ranks, EXAMPLES / "all_reduce.py", cwd=tmp_path).stdout
    for rank in 0, 1:
        events = events_of(km.load(tmp_path / "all_reduce" / f"rank{rank}.json.gz"))
        assert {event.label for event in events} == {"reduce_gradients", "compute", "update"}
        found = [(event.label, event.lane, event.fields["In msg nelems"]) for event in events if "nccl" in event.name]
        assert found == [("reduce_gradients", "process group 0 (default_pg)", 1 << 20)] * 10
    assert "2 ranks" in python("-m", "kernelmark", "report", "all_reduce", cwd=tmp_path).stdout


def test_why_graphs(tmp_path):
    _, *rows = python(EXAMPLES / "why_graphs.py", cwd=tmp_path).stdout.splitlines()
    assert [row.split()[0] for row in rows] == ["unobserved", "km.profile", "torch.profiler", "afterwards"]


@pytest.mark.parametrize("arguments", [("llama-decode",), ("llama-train", "--compile")], ids=" ".join)
@pytest.mark.parametrize("recorder", ["cupti", "torch"])
def test_run_on_an_unedited_program(tmp_path, arguments, recorder):
    child = python(
        "-m", "kernelmark", "run", "--recorder", recorder, EXAMPLES / "unedited.py", *arguments, cwd=tmp_path
    )
    assert child.stdout == "done\n"
    assert not re.search("KernelmarkWarning|Traceback", child.stderr), child.stderr
    events = events_of(km.load(tmp_path / "kernelmark-run.json.gz"))
    phases = {
        e.fields.get("autograd_phase") for e in events if e.label == "LlamaForCausalLM/model/layers.3/mlp/up_proj"
    }
    assert phases == ({None, "backward"} if "llama-train" in arguments else {None})


def test_doctor(tmp_path):
    checks = json.loads(python("-m", "kernelmark", "doctor", "--format", "json", cwd=tmp_path).stdout)["checks"]
    assert [check for check in checks if check["status"] == "problem"] == []
    assert [check["name"] for check in checks if "labelled 6 events" in check["detail"]] == [
        "CUPTI recorder",
        "torch.profiler",
    ]
