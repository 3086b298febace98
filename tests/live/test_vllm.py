"""vLLM's own compile cache, piecewise capture and breakable capture, on the fake driver."""

import json
import os

import pytest

from tests.support.environment import ROOT, missing, need_module
from tests.support.live import python

VLLM = ROOT / ".peers" / "vllm"
LABELS = [f"ForCausalLM/model/layers.{layer}/{name}" for layer in range(4) for name in ("qkv", "o")]


@pytest.fixture
def serve(tmp_path):
    need_module("torch")
    if not VLLM.exists():
        missing("vLLM is not installed; run `make vllm`")
    paths = os.pathsep.join([os.environ["PYTHONPATH"], str(VLLM)])
    environment = os.environ | {"PYTHONPATH": paths, "VLLM_CACHE_ROOT": str(tmp_path), "VLLM_NO_USAGE_STATS": "1"}

    def run(*args):
        child = python("-m", "tests.support.vllm_server", *args, cwd=tmp_path, env=environment)
        return json.loads(child.stdout.splitlines()[-1])

    return run


def test_layers_that_share_compiled_code_keep_their_names_with_a_cold_or_a_warm_cache(serve):
    assert serve("piecewise", "unwatched") == {"labels": None, "compiled": 3, "from_cache": False}
    assert serve("piecewise", "watched") == {"labels": LABELS, "compiled": 3, "from_cache": False}
    assert serve("piecewise", "watched") == {"labels": LABELS, "compiled": 0, "from_cache": True}


def test_a_capture_that_breaks_inside_a_custom_op(serve):
    assert serve("breakable", "watched")["labels"] == LABELS
