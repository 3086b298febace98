"""Makes what users pass as fields fit for JSON, keeping each type that JSON has."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

_DEEPEST = 16
"""Containers are cut off at this depth, which is what ends one that contains itself."""
_INTEGERS = range(-(1 << 63), 1 << 63)
"""Larger ones become text, since many readers of JSON have only 64 bits."""


def plain_text(text: str) -> str:
    """Escape the lone surrogates that undecodable file names carry, which UTF-8 cannot hold."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def plain_fields(fields: Mapping[Any, Any], depth: int = 0) -> dict[str, Any]:
    """Convert fields to JSON's types. The result is a deep copy, so changing the original later relabels nothing."""
    return {plain_text(str(key)): _plain(value, depth) for key, value in fields.items()}


def _plain(value: Any, depth: int) -> object:
    if value is None or value is True or value is False:
        return value
    if isinstance(value, int):
        return int(value) if int(value) in _INTEGERS else hex(value)
    if isinstance(value, str):
        return plain_text(str.__str__(value))
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(float(value))
    if isinstance(value, Mapping | list | tuple):
        if depth >= _DEEPEST:
            return "..."
        if isinstance(value, Mapping):
            return plain_fields(value, depth + 1)
        return [_plain(item, depth + 1) for item in value]
    return _plain_object(value, depth)


def _plain_object(value: Any, depth: int) -> object:
    """Convert a value of a type that JSON lacks: a numpy scalar to its number, and all else to text."""
    if isinstance(value, type):
        return plain_text(value.__name__)
    if type(value).__module__ == "numpy" and hasattr(value, "item") and value.shape == ():
        # Python has no type for a long double, so its `item` is the value again.
        item = value.item()
        return str(value) if type(item) is type(value) else _plain(item, depth)
    # Reading or printing a GPU array waits for the GPU, which would break a capture.
    try:
        if hasattr(value, "shape") and hasattr(value, "dtype"):
            return f"{type(value).__name__}({list(value.shape)}, {value.dtype})"
    except Exception:
        # An array may refuse to give its shape, as PyTorch's nested tensors do.
        return type(value).__name__
    return plain_text(str(value))
