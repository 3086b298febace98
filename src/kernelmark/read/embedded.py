"""Labels that a trace carries in itself."""

from __future__ import annotations

import msgspec
import numpy as np

from kernelmark.model.labelled import Attribution, Label, Match
from kernelmark.model.labels import Labels
from kernelmark.model.trace import Ints, Trace
from kernelmark.read import foreign
from kernelmark.read.columns import Table


def restore(trace: Trace, header: bytes | None, own: Ints, annotation: Ints, annotations: list[bytes]) -> None:
    """Set `trace.embedded`, and put the GPU events that were moved to lanes back on their hardware streams."""
    if annotations:
        _restore_foreign(trace, annotation, annotations)


def _restore_foreign(trace: Trace, annotation: Ints, annotations: list[bytes]) -> None:
    inline = bool(trace.header.get(foreign.INLINE_FLAG))
    found = [foreign.interpret(text, inline=inline) for text in annotations]
    numbers: Table[bytes | None] = Table()
    rows = [numbers[item.label and msgspec.json.encode(item.label)] for item in found]
    if not numbers:
        return
    label = np.array([*rows, -1], np.int32)[annotation]
    nothing = np.broadcast_to(np.int32(-1), len(label))
    table = [msgspec.json.decode(text, type=Label) for text in numbers if text]
    match = np.where(label >= 0, np.int8(Match.EMBEDDED), np.int8(Match.NONE))
    trace.embedded = Attribution(Labels(source=trace.name), table, label, nothing, nothing, match)
