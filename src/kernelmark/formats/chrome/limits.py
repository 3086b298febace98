"""Bounds on what a trace may hold, so that a wrong or broken file is refused before it fills the memory."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from kernelmark.model.errors import KernelmarkError

MAX_EVENT_BYTES = 32 << 20
"""An event is held whole while it is parsed or repaired, so this bounds the memory."""
MAX_HEADER_BYTES = 32 << 20
"""For the top-level keys on one side of "traceEvents", besides "kernelmark"."""
MAX_EMBEDDED_BYTES = 512 << 20
"""For the top-level key "kernelmark"."""
MAX_DEPTH = 128
"""For a value that is decoded or repaired. What is only copied may nest as deep as the parser can follow."""
MAX_REPAIRED_VALUES = 250_000
"""For one damaged event. Repairing is a hundred times slower than parsing."""


class LimitError(Exception):
    """A file is past one of the limits. The message completes a sentence that begins with the file's name."""


def too_deep() -> LimitError:
    return LimitError(f"nests lists and objects more than {MAX_DEPTH} deep")


def too_large(what: str, limit: int) -> LimitError:
    return LimitError(f"has {what} of more than {limit >> 20} MiB")


@contextlib.contextmanager
def enforced(name: object) -> Iterator[None]:
    """Refuse the file of this name if the work on it runs into a limit."""
    try:
        yield
    except (LimitError, RecursionError) as error:
        cause = error if isinstance(error, LimitError) else too_deep()
        raise KernelmarkError(
            f"{name} {cause}, which is past the limit and far beyond any profiler's output. Export it again."
        ) from None
