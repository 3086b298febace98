"""The stack sampler, which reads other threads' frames while those threads run."""

import pytest

from tests.support.live import python

COLLECTING_ALL_THE_TIME = """
import gc, sys, time
from kernelmark.runtime import sampler

sampler._PERIOD_NS = 10_000
sampler.is_program = lambda file, module: samples.append(None)
samples = []

def descend(depth):
    return descend(depth - 1) if depth else time.sleep(0)

gc.callbacks.append(lambda *_: time.sleep(0))
gc.set_threshold(5)
if sys.argv[1] == "False":
    gc.disable()
running, states, depth = sampler.StackSampler(), set(), 0
while len(samples) < 200_000:
    descend(depth := (depth + 37) % 400)
    states.add(gc.isenabled())
running.stop()
list(running.ranges())
print(*states)
"""


@pytest.mark.parametrize("collects", [True, False])
def test_a_collection_during_a_sample_crashes_nothing_and_the_collector_stays_as_it_was(tmp_path, collects):
    assert python("-c", COLLECTING_ALL_THE_TIME, collects, cwd=tmp_path).stdout == f"{collects}\n"
