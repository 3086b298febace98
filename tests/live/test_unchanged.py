"""The same kernels and the same bits with and without our hooks: a seeded slice of PyTorch's own samples."""

import collections
import random

import pytest

from tests.support.environment import need_module


@pytest.fixture
def unchanged():
    need_module("torch")
    need_module("expecttest")
    from tests.support import unchanged

    return unchanged


ONCE_CHANGED = {"nn.functional.linear", "matmul", "gather", "topk", "prod", "Linear", "TransformerEncoderLayer"}
"""A dispatch mode sends these down other paths, and so does a hook on the last."""


@pytest.mark.parametrize(("kind", "count"), [("ops", 12), ("modules", 4)])
def test_samples(unchanged, kind, count):
    make_cases, infos = unchanged.subjects(kind)
    chosen = random.Random(0).sample(list(infos), count)
    chosen += [info for info in infos if info.name.removeprefix("nn.") in ONCE_CHANGED or info.name in ONCE_CHANGED]
    counts = collections.Counter()
    assert unchanged.compare([case for info in chosen for case in make_cases(info, "cpu", 1)], "cpu", counts) == []
    assert counts["runs"] - counts["runs that raise either way"] >= 8 * count


def test_the_comparison_catches_a_dispatch_mode(unchanged):
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    class PassesOn(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            return op(*args, **kwargs or {})

    def run(prepare):
        values = prepare(torch.ones(3, 4))
        return values.sin, []

    watchers = {"mode": PassesOn, "other bits": lambda: torch.autocast("cpu", torch.bfloat16)}
    product = "product", lambda prepare: (lambda: prepare(torch.ones(3, 3)).mm(torch.ones(3, 3)), [])
    changes = unchanged.compare([("sin", run), product], "cpu", collections.Counter(), watchers)
    assert ("sin", "inference_mode", True, "kernels", ["mode"]) in changes
    assert ("product", "no_grad", False, "bits", ["other bits"]) in changes
