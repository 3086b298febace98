"""The same kernels and the same bits with and without our hooks: all of PyTorch's own samples, and whole models."""

import collections
import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.environment import ROOT, need_module
from tests.support.live import python

pytestmark = pytest.mark.gpu
SHARDS, SECONDS = min(os.cpu_count(), 16), 200


@pytest.mark.parametrize(("kind", "least"), [("ops", 600), ("modules", 100), ("models", 16)])
def test_samples(kind, least):
    need_module("expecttest")

    def shard(number):
        child = python("-m", "tests.support.unchanged", kind, number, SHARDS, SECONDS, cwd=ROOT)
        return json.loads(child.stdout.splitlines()[-1])

    with ThreadPoolExecutor(SHARDS) as pool:
        found = list(pool.map(shard, range(SHARDS)))
    counts = sum((collections.Counter(each["counts"]) for each in found), collections.Counter())
    print(dict(counts))
    assert [change for each in found for change in each["changes"]] == []
    assert counts[kind] >= least
