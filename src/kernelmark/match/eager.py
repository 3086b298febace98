"""Labels for work outside graphs, from the host ranges around its launch."""

from __future__ import annotations

import numpy as np

from kernelmark.match.arrays import distinct, find
from kernelmark.match.host import HostView
from kernelmark.match.table import LabelTable
from kernelmark.model.labelled import Attribution, Label, Match
from kernelmark.model.trace import Ints, Trace


def label_eager(trace: Trace, replay: Ints, table: LabelTable, into: Attribution) -> None:
    """Label the eager events that have no label yet."""
    events = np.flatnonzero((replay < 0) & (into.label < 0) & (trace.gpu.graph_id <= 0)).astype(np.int32)
    if not len(events):
        return
    host = HostView(trace)
    correlation = trace.gpu.correlation[events]
    calls = find(trace.calls.correlation, np.where(correlation > 0, correlation, -1))
    contexts, context = host.contexts(host.around(calls))
    pairs, which = distinct(context, trace.gpu.fields[events])
    numbers = []
    for index, own_fields in pairs:
        path = contexts[index].path
        fields = host.fields_of(contexts[index]) | host.collective_fields(own_fields)
        numbers.append(table.add(Label(path, fields, scopes=(-1,) * len(path))))
    label = np.array(numbers, np.int32)[which]
    into.label[events] = label
    into.match[events] = np.where(label >= 0, np.int8(Match.HOST_RANGE), np.int8(Match.NONE))
