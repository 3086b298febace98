"""What a framework's compiler says of its own work: why it compiled again, and what it left out."""

from __future__ import annotations

from typing import Literal

import msgspec

CompilerEventKind = Literal["recompilation", "graph_break", "not_compiled", "skipped_graphs"]
"""With "not_compiled" the compiler gave up on a whole function. With "skipped_graphs" it made no CUDA graph of code
for which it was asked to."""


class CompilerEvent(msgspec.Struct, omit_defaults=True, frozen=True):
    """One recompilation, graph break or piece of code that the compiler left out.

    It is stored in a labelled trace as it is, so a new field needs a default."""

    kind: CompilerEventKind
    reason: str
    """In the compiler's words, on one line."""
    source: str | None = None
    function: str | None = None
    wall_ns: int = 0
    """What a recompilation took, with its backward pass."""
    is_mid_run: bool = False
    """A recompilation came after the steps had warmed up."""

    @property
    def is_about_shapes(self) -> bool:
        return any(words in self.reason for words in ("size mismatch", "stride mismatch", ".size()["))


class CompilerSaid(msgspec.Struct, array_like=True):
    """An event as the job hears of it. A recompilation comes in pieces, each with the same `number`."""

    event: CompilerEvent
    at_ns: int
    number: str | None = None
    wall_ns: int = 0
