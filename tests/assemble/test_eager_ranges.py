from types import SimpleNamespace

import numpy as np
import pytest

from kernelmark.assemble.eager_ranges import Row, eager_ranges
from kernelmark.record import notes


@pytest.mark.parametrize("backward_end_ns", [100, 90], ids=["stands still", "is set back"])
def test_labels_survive_a_clock_that_does_not_advance_during_backward(backward_end_ns):
    scope = notes.Scope(parent=-1, names=("loss",), fields={}, lane=None, is_function=False, handed_down=[])
    enters_scope = Row(
        1, 1, start_ns=200, end_ns=200, kind=2, position=0, first_number=0, end_number=0, autograd_thread=1
    )
    journal = SimpleNamespace(
        notes=[notes.EagerLabelling(True, True, True), scope, notes.BackwardCall(100, backward_end_ns, 1, -1)],
        ops=np.array(enters_scope, np.int64).tobytes(),
    )
    (only,) = eager_ranges(journal, 300, np.array([250]))
    assert (only.name, only.start_ns, only.end_ns) == ("loss", 200, 300)
