"""Kernel names, spelled exactly as torch.profiler spells them, so that labels fit either recorder's events."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable

_KINETO_SYMBOL_LIMIT = 1024
"""Kineto leaves a longer symbol mangled."""


@functools.cache
def _demangler() -> Callable[[bytes], bytes | None]:
    try:
        cxa_demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
        free = ctypes.CDLL(None).free
    except (OSError, AttributeError):
        return lambda symbol: None
    cxa_demangle.restype = ctypes.c_void_p
    free.argtypes = [ctypes.c_void_p]

    def run(symbol: bytes) -> bytes | None:
        address = cxa_demangle(symbol, None, None, ctypes.byref(ctypes.c_int()))
        if not address:
            return None
        text = ctypes.string_at(address)
        free(address)
        return text

    return run


@functools.lru_cache(maxsize=1 << 14)
def demangle(symbol: bytes) -> str:
    readable = _demangler()(symbol) if len(symbol) <= _KINETO_SYMBOL_LIMIT else None
    return (readable or symbol).decode(errors="replace")
