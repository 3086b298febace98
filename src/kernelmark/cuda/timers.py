"""Timers: one-thread kernels that store the GPU's clock in host memory. Only copies of a graph ever get them."""

from __future__ import annotations

import contextlib
import ctypes
import struct
from collections.abc import Iterator, Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import NamedTuple

from kernelmark.cuda.driver import Driver

TIMER_NAME = b"kernelmark_timer"
STAMP_BYTES = 8

# The driver itself compiles PTX.
_PTX = b"""
.version 7.0
.target sm_60
.address_size 64
.visible .entry %s(.param .u64 slot) {
  .reg .u64 %%address, %%now;
  ld.param.u64 %%address, [slot];
  mov.u64 %%now, %%globaltimer;
  st.u64 [%%address], %%now;
  ret;
}
""" % (TIMER_NAME,)
_NODE_PARAMS = struct.Struct("=Q7I4xQ24x")
"""CUDA_KERNEL_NODE_PARAMS_v2: func, grid, block, shared bytes, kernelParams."""
_EDGE_DATA_BYTES = 8
_PORTABLE_AND_MAPPED, _NON_BLOCKING, _RELAXED = 3, 1, 2


class Cut(NamedTuple):
    """A place for a timer, as positions of nodes. Each node of `after` depends on each node of `before`."""

    before: tuple[int, ...]
    after: tuple[int, ...]


class GraphCopy(NamedTuple):
    handle: int
    nodes: list[int]
    """In the order of the original's."""


def _made(driver: Driver, name: str, *args: object) -> int:
    handle = c_uint64()
    driver.call(name, byref(handle), *args)
    return handle.value


def _array(handles: Sequence[int]) -> ctypes.Array[c_uint64]:
    return (c_uint64 * len(handles))(*handles)


def current_context(driver: Driver) -> int:
    return _made(driver, "cuCtxGetCurrent")


@contextlib.contextmanager
def beside_captures(driver: Driver) -> Iterator[None]:
    """Without this, allocating or asking about an event on this thread would break a capture on another."""
    mode = c_int(_RELAXED)
    driver.call("cuThreadExchangeStreamCaptureMode", byref(mode))
    try:
        yield
    finally:
        driver.call("cuThreadExchangeStreamCaptureMode", byref(mode))


def copy_graph(driver: Driver, graph: int) -> GraphCopy | None:
    """None where the driver refuses, as it does for memory nodes and conditional nodes."""
    copy = c_uint64()
    if driver.library.cuGraphClone(byref(copy), c_void_p(graph)):
        return None
    nodes = [
        _made(driver, "cuGraphNodeFindInClone", c_void_p(node), c_void_p(copy.value)) for node in driver.nodes(graph)
    ]
    return GraphCopy(copy.value, nodes)


def host_memory(driver: Driver, size: int) -> int:
    """Memory that every GPU can write. It is never freed, since that would synchronise."""
    return _made(driver, "cuMemHostAlloc", c_size_t(size), c_uint(_PORTABLE_AND_MAPPED))


class TimerKernel:
    """The timer, loaded into the current context."""

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.context = current_context(driver)
        module = _made(driver, "cuModuleLoadData", c_char_p(_PTX))
        self._function = _made(driver, "cuModuleGetFunction", c_void_p(module), c_char_p(TIMER_NAME))
        self._upload_stream = _made(driver, "cuStreamCreate", _NON_BLOCKING)

    def launch(self, stream: int, slot: int) -> None:
        address = c_uint64(slot)
        arguments = _array([ctypes.addressof(address)])
        self.driver.call("cuLaunchKernel", c_void_p(self._function), *[1] * 6, 0, c_void_p(stream), arguments, None)

    def instantiate(self, copy: GraphCopy, cuts: Sequence[Cut], slots: int, like: int) -> int:
        """An executable like another, with a timer in each cut and one more after the last. Each fills one slot."""
        driver, graph = self.driver, c_void_p(copy.handle)
        self._remove_edges(
            copy, {(copy.nodes[a], copy.nodes[b]) for cut in cuts for a in cut.before for b in cut.after}
        )
        add_edges, no_data = driver.edge_call("cuGraphAddDependencies", None)
        timer = 0
        for number, cut in enumerate(cuts):
            timer = self._add_timer(copy, [copy.nodes[at] for at in cut.before], slots + STAMP_BYTES * number)
            if after := [copy.nodes[at] for at in cut.after]:
                driver.call(
                    add_edges, graph, _array([timer] * len(after)), _array(after), *no_data, c_size_t(len(after))
                )
        self._add_timer(copy, [timer], slots + STAMP_BYTES * len(cuts))
        flags = c_uint64()
        driver.call("cuGraphExecGetFlags", c_void_p(like), byref(flags))
        executable = _made(driver, "cuGraphInstantiateWithFlags", graph, flags)
        # Or the first launch would do this, on the program's time.
        driver.call("cuGraphUpload", c_void_p(executable), c_void_p(self._upload_stream))
        return executable

    def _add_timer(self, copy: GraphCopy, parents: list[int], slot: int) -> int:
        address = c_uint64(slot)
        arguments = _array([ctypes.addressof(address)])
        packed = _NODE_PARAMS.pack(self._function, *[1] * 6, 0, ctypes.addressof(arguments))
        params = ctypes.create_string_buffer(packed)
        listed = _array(parents) if parents else None
        return _made(
            self.driver, "cuGraphAddKernelNode_v2", c_void_p(copy.handle), listed, c_size_t(len(parents)), params
        )

    def _remove_edges(self, copy: GraphCopy, edges: set[tuple[int, int]]) -> None:
        """An edge is removed by its data too, which says whether its target may start early."""
        driver, data = self.driver, ctypes.create_string_buffer(_EDGE_DATA_BYTES * len(copy.nodes))
        list_parents, all_data = driver.edge_call("cuGraphNodeGetDependencies", data)
        parents = (c_uint64 * len(copy.nodes))()
        for target in {target for _, target in edges}:
            count = c_size_t(len(parents))
            driver.call(list_parents, c_void_p(target), parents, *all_data, byref(count))
            for at, source in enumerate(parents[: count.value]):
                if (source, target) in edges:
                    own = (ctypes.c_char * _EDGE_DATA_BYTES).from_buffer(data, _EDGE_DATA_BYTES * at)
                    name, given = driver.edge_call("cuGraphRemoveDependencies", own)
                    driver.call(name, c_void_p(copy.handle), _array([source]), _array([target]), *given, c_size_t(1))
