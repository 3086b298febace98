"""Bounds on what a trace may hold, so that a wrong or broken file is refused before it fills the memory."""

from __future__ import annotations

import re

import numpy as np

MAX_EVENT_BYTES = 32 << 20
MAX_HEADER_BYTES = 32 << 20
"""For all the top-level keys together, besides "traceEvents" and "kernelmark"."""
MAX_EMBEDDED_BYTES = 512 << 20
"""For the top-level key "kernelmark"."""
MAX_DEPTH = 128
MAX_MENDED_VALUES = 250_000
"""For one damaged event. Mending is a hundred times slower than parsing."""

_ESCAPE = re.compile(rb"\\.", re.DOTALL)
_CASE_BIT = 0x20
"""All that tells a square bracket from a curly one."""
_STEP_BYTES = 1 << 20


class LimitError(Exception):
    """The message completes a sentence that begins with the file's name."""


def too_deep() -> LimitError:
    return LimitError(f"nests lists and objects more than {MAX_DEPTH} deep")


def too_large(what: str, limit: int) -> LimitError:
    return LimitError(f"has {what} of more than {limit >> 20} MiB")


def check_depth(text: bytes, outer: int = 0) -> None:
    """For valid JSON, of which `outer` levels are free. Brackets in strings seldom matter, so a first pass has them."""
    limit = MAX_DEPTH + outer
    if _exceeds(text, limit, skip_strings=False) and _exceeds(_ESCAPE.sub(b"", text), limit, skip_strings=True):
        raise too_deep()


def _exceeds(text: bytes, limit: int, *, skip_strings: bool) -> bool:
    depth = quotes_before = 0
    for offset in range(0, len(text), _STEP_BYTES):
        block = np.frombuffer(text, np.uint8, min(_STEP_BYTES, len(text) - offset), offset)
        folded = block | _CASE_BIT
        brackets = np.flatnonzero((folded == ord("{")) | (folded == ord("}")))
        if skip_strings:
            quotes = np.flatnonzero(block == ord('"'))
            brackets = brackets[(np.searchsorted(quotes, brackets) + quotes_before) % 2 == 0]
            quotes_before += len(quotes)
        if len(brackets):
            depths = depth + np.cumsum(np.where(folded[brackets] == ord("{"), 1, -1))
            if depths.max() > limit or (depths.min() < 0 and not skip_strings):
                return True
            depth = int(depths[-1])
    return False
