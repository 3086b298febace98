"""Helpers for the driver calls that make something: memory, modules, graphs and events of kernelmark's own."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterator, Sequence
from ctypes import byref, c_int, c_size_t, c_uint, c_uint64, c_void_p

from kernelmark.cuda.driver import Driver

_PORTABLE_AND_MAPPED = 3
"""CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP."""
_RELAXED = 2
"""CU_STREAM_CAPTURE_MODE_RELAXED."""


def made(driver: Driver, name: str, *args: object) -> int:
    """Make a call whose first argument receives a handle or an address, and return that."""
    handle = c_uint64()
    driver.call(name, byref(handle), *args)
    return handle.value


def handle_array(handles: Sequence[int]) -> ctypes.Array[c_uint64]:
    return (c_uint64 * len(handles))(*handles)


def current_context(driver: Driver) -> int:
    return made(driver, "cuCtxGetCurrent")


@contextlib.contextmanager
def in_context(driver: Driver, context: int) -> Iterator[None]:
    """Make a context current on this thread for a while. The program may have another device current, or none."""
    if current_context(driver) == context:
        yield
        return
    driver.call("cuCtxPushCurrent_v2", c_void_p(context))
    try:
        yield
    finally:
        made(driver, "cuCtxPopCurrent_v2")


@contextlib.contextmanager
def beside_captures(driver: Driver) -> Iterator[None]:
    """Put this thread in the relaxed capture mode for a while.

    Without that, allocating or asking about an event on this thread would break a capture on another."""
    mode = c_int(_RELAXED)
    driver.call("cuThreadExchangeStreamCaptureMode", byref(mode))
    try:
        yield
    finally:
        driver.call("cuThreadExchangeStreamCaptureMode", byref(mode))


def host_memory(driver: Driver, size: int) -> int:
    """Allocate memory that every GPU can write. It is never freed, since that would synchronise."""
    return made(driver, "cuMemHostAlloc", c_size_t(size), c_uint(_PORTABLE_AND_MAPPED))
