"""Reads the addresses that a graph's nodes were given, from the arguments that the driver keeps for them."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Iterator, Sequence
from ctypes import byref, c_size_t, c_void_p
from itertools import count
from typing import NamedTuple

import numpy as np

from kernelmark.cuda.driver import MEMCPY_PARAMS, Driver, NodeReader
from kernelmark.model.arrays import Ints

LISTS_PARAMETERS = "cuFuncGetParamInfo"
"""The call without which a kernel's arguments cannot be read. Drivers have it from 12.4 on."""

_WORD = 8
KERNEL_ARGUMENTS = struct.Struct("=Q32x3Q8x")
"""CUDA_KERNEL_NODE_PARAMS_v2: func, kernelParams, extra, kern."""
MEMCPY_ADDRESSES = struct.Struct("=48xQ80xQ")
"""CUDA_MEMCPY3D: srcDevice, dstDevice."""
_END, _BUFFER_POINTER, _BUFFER_SIZE = 0, 1, 2
"""The keys in a launch's `extra`."""


class Words(NamedTuple):
    """The aligned 64-bit words in the arguments of some nodes. Any of them may be an address."""

    node: Ints
    value: Ints
    is_whole: np.ndarray
    """Whether the word is a whole argument. One inside a struct may be a member that was never set."""


class _Parameters(NamedTuple):
    """Where a kernel's parameters lie in its buffer of arguments."""

    spans: list[tuple[int, int]]
    """The offset and the size of each."""
    is_whole: bytes
    """One flag for each word."""


def read_words(driver: Driver, nodes: Sequence[int]) -> Words:
    """Read the words of each node. Those of a child graph count for the node that holds it."""
    reader = _ArgumentReader(driver)
    read = [(at, *arguments) for at, node in enumerate(nodes) for arguments in reader.of_node(node)]
    return Words(
        np.repeat(np.array([at for at, _, _ in read], np.int64), [len(flags) for _, _, flags in read]),
        np.frombuffer(b"".join(values for _, values, _ in read), np.int64),
        np.frombuffer(b"".join(flags for _, _, flags in read), np.bool_),
    )


class _ArgumentReader:
    """Reads nodes' arguments. Use it for one pass over a graph, since a handle can be reused once its module is
    unloaded."""

    def __init__(self, driver: Driver) -> None:
        self._driver, self._library, self._types = driver, driver.queries, NodeReader(driver)
        self._params = ctypes.create_string_buffer(MEMCPY_PARAMS.size)
        self._parameters: dict[tuple[int, int], _Parameters] = {}

    def of_node(self, node: int) -> Iterator[tuple[bytes, bytes]]:
        """Give a node's words, with a flag for each that is a whole argument."""
        kind, handle = self._types.select(node), c_void_p(node)
        if kind == "kernel" and not self._library.cuGraphKernelNodeGetParams_v2(handle, self._params):
            yield self._of_kernel(*KERNEL_ARGUMENTS.unpack_from(self._params))
        elif kind == "memcpy" and not self._library.cuGraphMemcpyNodeGetParams(handle, self._params):
            yield struct.pack("=2Q", *MEMCPY_ADDRESSES.unpack_from(self._params)), b"\1\1"
        elif kind == "memset" and not self._library.cuGraphMemsetNodeGetParams(handle, self._params):
            yield self._params.raw[:_WORD], b"\1"
        elif kind == "graph":
            for inner in self._driver.nodes(self._driver.child_graph(node)):
                yield from self.of_node(inner)

    def _of_kernel(self, function: int, pointers: int, extra: int, kernel: int) -> tuple[bytes, bytes]:
        """Lay a kernel's arguments out in one buffer. Those shorter than a word hold no address, and stay zero."""
        if (function, kernel) not in self._parameters:
            self._parameters[function, kernel] = self._list_parameters(function, kernel)
        spans, is_whole = self._parameters[function, kernel]
        size = _WORD * len(is_whole)
        if not pointers:
            return _packed_arguments(extra).ljust(size, b"\0")[:size], is_whole
        values, addresses = bytearray(size), (ctypes.c_uint64 * len(spans)).from_address(pointers)
        for (offset, length), address in zip(spans, addresses, strict=True):
            if length >= _WORD:
                values[offset : offset + length] = ctypes.string_at(address, length)
        return bytes(values), is_whole

    def _list_parameters(self, function: int, kernel: int) -> _Parameters:
        """Ask the driver for a kernel's parameters. Depending on how its module was loaded, either handle may be
        valid."""
        offset, size = c_size_t(), c_size_t()
        spans: list[tuple[int, int]] = []
        for call, handle in (LISTS_PARAMETERS, function), ("cuKernelGetParamInfo", kernel or function):
            for index in count() if handle and not spans else ():
                if getattr(self._library, call)(c_void_p(handle), c_size_t(index), byref(offset), byref(size)):
                    break
                spans.append((offset.value, size.value))
        words = range(0, max(map(sum, spans), default=0), _WORD)
        whole = {start for start, length in spans if length == _WORD}
        return _Parameters(spans, bytes(start in whole for start in words))


def _packed_arguments(extra: int) -> bytes:
    """Read the arguments of a kernel that was launched with all of them in one buffer, as cuBLAS does."""
    given = {}
    while extra and (key := c_size_t.from_address(extra).value) != _END:
        given[key], extra = c_size_t.from_address(extra + _WORD).value, extra + 2 * _WORD
    if _BUFFER_POINTER not in given or _BUFFER_SIZE not in given:
        return b""
    return ctypes.string_at(given[_BUFFER_POINTER], c_size_t.from_address(given[_BUFFER_SIZE]).value)
