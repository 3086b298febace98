"""Loads the CUDA driver, and reads graphs and captures through it. No method here changes a graph or launches
anything."""

from __future__ import annotations

import ctypes
import functools
import struct
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

from kernelmark.cuda.demangle import demangle
from kernelmark.model.errors import KernelmarkError
from kernelmark.model.labels import Dim3

CAPTURE_ACTIVE = 1
OLDEST_VERSION = 12000

NODE_TYPES = (
    *("kernel", "memcpy", "memset", "host", "graph", "empty", "wait_event", "event_record"),
    *("semaphore_signal", "semaphore_wait", "mem_alloc", "mem_free", "batch_mem_op", "conditional"),
)
"""CUgraphNodeType."""
BATCH_COPY_TYPES = (14, 18)
"""From driver 13.5. Such a node leaves copy records, so it counts as a copy of unknown size."""

# The tests check these against cuda.h.
KERNEL_PARAMS = struct.Struct("=Q6I24xQ8x")
"""CUDA_KERNEL_NODE_PARAMS_v2: func, grid, block, kern."""
MEMCPY_PARAMS = struct.Struct("=176x3Q")
"""CUDA_MEMCPY3D: WidthInBytes, Height, Depth."""
MEMSET_PARAMS = struct.Struct("=20xI2Q")
"""CUDA_MEMSET_NODE_PARAMS: elementSize, width, height."""
_EDGE_DATA_BYTES = 8
_LONGEST_DEVICE_NAME = 256
NODES_FOR_ONE_EDGE_CALL = 8000
"""cuGraphGetEdges takes quadratic time, 360 ms at 50,000 nodes. Above this, asking each node is quicker."""


class Driver:
    """The driver's library, libcuda. Handles are plain integers."""

    def __init__(self, library: Any) -> None:
        self.library = library
        self.queries = ctypes.PyDLL(library._name) if isinstance(library, ctypes.CDLL) else library
        """The same library for calls that never wait, and are over sooner than releasing the GIL would be."""
        version = c_int()
        self.call("cuDriverGetVersion", byref(version))
        self.version = version.value
        if self.version < OLDEST_VERSION:
            raise KernelmarkError(f"The CUDA driver is {version_text(self.version)}. Update it to 12.0 or newer.")

    def has(self, name: str) -> bool:
        return hasattr(self.library, name)

    def call(self, name: str, *args: object) -> None:
        """Call a function of the driver, and raise `KernelmarkError` if it fails."""
        if status := getattr(self.library, name)(*args):
            raise self.failure(name, status)

    def failure(self, name: str, status: int) -> KernelmarkError:
        """Make the error for a call that returned `status`."""
        text = c_char_p()
        self.library.cuGetErrorName(status, byref(text))
        return KernelmarkError(f"{name} failed with {text.value.decode() if text.value else status}")

    def node_count(self, graph: int) -> int:
        """Count a graph's nodes, which takes time linear in the count."""
        count = c_size_t()
        self.call("cuGraphGetNodes", c_void_p(graph), None, byref(count))
        return count.value

    def nodes(self, graph: int) -> list[int]:
        """List the handles of a graph's nodes in the order of their creation, across streams."""
        count = c_size_t(self.node_count(graph))
        handles = (c_uint64 * count.value)()
        if handles:
            self.call("cuGraphGetNodes", c_void_p(graph), handles, byref(count))
        return list(handles[: count.value])

    def edges(self, graph: int, nodes: list[int]) -> tuple[list[int], list[int]]:
        """Return the handles of the edges' sources, and those of their targets. `nodes` are all the graph's nodes."""
        if len(nodes) > NODES_FOR_ONE_EDGE_CALL:
            return self._edges_into(nodes)
        count = c_size_t()
        name, no_data = self.edge_call("cuGraphGetEdges", None)
        self.call(name, c_void_p(graph), None, None, *no_data, byref(count))
        sources, targets = (c_uint64 * count.value)(), (c_uint64 * count.value)()
        if count.value:
            name, data = self.edge_call("cuGraphGetEdges", ctypes.create_string_buffer(_EDGE_DATA_BYTES * count.value))
            self.call(name, c_void_p(graph), sources, targets, *data, byref(count))
        return list(sources[: count.value]), list(targets[: count.value])

    def edge_call(self, name: str, edge_data: object) -> tuple[str, tuple[object, ...]]:
        """Return this driver's version of a call about edges, and the edge-data argument if that version takes one.

        The older versions refuse a graph with programmatic dependencies, which cuBLAS and NCCL create."""
        return (f"{name}_v2", (edge_data,)) if self.has(f"{name}_v2") else (name, ())

    def _edges_into(self, nodes: list[int]) -> tuple[list[int], list[int]]:
        """Do the work of `edges` by asking each node for its parents."""
        handle, count = c_void_p(), c_size_t()
        # The driver clears all the room that it is offered, so each node is offered little until it fills that.
        rooms = 4, 256, 256 + len(nodes)
        parents, edge_data = (c_uint64 * rooms[-1])(), ctypes.create_string_buffer(_EDGE_DATA_BYTES * rooms[-1])
        name, data = self.edge_call("cuGraphNodeGetDependencies", edge_data)
        ask = functools.partial(getattr(self.queries, name), handle, parents, *data, byref(count))
        sources: list[int] = []
        targets: list[int] = []
        for node in nodes:
            handle.value = node
            for room in rooms:
                count.value = room
                if status := ask():
                    raise self.failure(name, status)
                if count.value < room:
                    break
            sources += parents[: count.value]
            targets += [node] * count.value
        return sources, targets

    def child_graph(self, node: int) -> int:
        graph = c_uint64()
        self.call("cuGraphChildGraphNodeGetGraph", c_void_p(node), byref(graph))
        return graph.value

    def is_copy(self, graph: int, original_node: int) -> bool:
        """Whether `graph` was cloned from the graph that holds `original_node`, as a child graph is."""
        return not self.library.cuGraphNodeFindInClone(byref(c_uint64()), c_void_p(original_node), c_void_p(graph))

    def local_id(self, node: int) -> int | None:
        """Return a node's id within its graph, or None on drivers before 13.1."""
        return self._id_of("cuGraphNodeGetLocalId", node)

    def kernel_name(self, function: int, kernel: int) -> str | None:
        """Return a kernel's demangled name, or None on drivers before 12.3.

        Depending on how its module was loaded, either handle may be the valid one."""
        name = c_char_p()
        for call, handle in ("cuFuncGetName", function), ("cuKernelGetName", kernel or function):
            if handle and self.has(call) and not getattr(self.library, call)(byref(name), c_void_p(handle)):
                return demangle(name.value or b"")
        return None

    @property
    def has_ids(self) -> bool:
        """Whether the driver gives the ids that CUPTI's records have, as it does from 13.1 on."""
        return self.has("cuGraphExecGetId")

    def exec_id(self, executable: int) -> int | None:
        """Return an executable's id, or None on drivers before 13.1."""
        return self._id_of("cuGraphExecGetId", executable)

    def _id_of(self, call: str, handle: int) -> int | None:
        number = c_uint()
        if not self.has(call) or getattr(self.library, call)(c_void_p(handle), byref(number)):
            return None
        return number.value

    def device_names(self) -> list[str]:
        """List the GPUs' names by device number. The list is empty before the program has initialised CUDA."""
        count, name = c_int(), ctypes.create_string_buffer(_LONGEST_DEVICE_NAME)
        self.library.cuDeviceGetCount(byref(count))
        names = []
        for device in range(count.value):
            self.call("cuDeviceGetName", name, len(name), device)
            names.append(name.value.decode(errors="replace"))
        return names

    def devices_in_use(self) -> list[int]:
        """List the devices on which the program has a primary context. There are none before it has initialised
        CUDA."""
        flags, active, in_use = ctypes.c_uint(), c_int(), []
        for device in range(len(self.device_names())):
            self.call("cuDevicePrimaryCtxGetState", device, byref(flags), byref(active))
            if active.value:
                in_use.append(device)
        return in_use


class NodeReader:
    """Reads node after node through one set of buffers. For one thread, and one pass over a graph."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._library = driver.queries
        self._node = c_void_p()
        self._type = c_int()
        self._type_ref = byref(self._type)
        self._params = ctypes.create_string_buffer(MEMCPY_PARAMS.size)
        # Not kept beyond the pass: a function's handle can be reused once its module is unloaded.
        self._signatures: dict[tuple[int, ...], tuple[str | None, Dim3, Dim3]] = {}
        self._names: dict[tuple[int, int], str | None] = {}

    def select(self, node: int) -> str:
        """Make `node` the one that the other methods read, and return its type."""
        self._node.value = node
        if status := self._library.cuGraphNodeGetType(self._node, self._type_ref):
            raise self._driver.failure("cuGraphNodeGetType", status)
        return node_type(self._type.value)

    def kernel(self) -> tuple[str | None, Dim3 | None, Dim3 | None]:
        """Return the selected kernel's name, grid and block, with None for what the driver does not tell."""
        if self._library.cuGraphKernelNodeGetParams_v2(self._node, self._params):
            return None, None, None
        params = KERNEL_PARAMS.unpack_from(self._params)
        if params not in self._signatures:
            handles = params[0], params[7]
            if handles not in self._names:
                self._names[handles] = self._driver.kernel_name(*handles)
            self._signatures[params] = self._names[handles], params[1:4], params[4:7]
        return self._signatures[params]

    def copied_bytes(self) -> int | None:
        return self._volume(self._library.cuGraphMemcpyNodeGetParams, MEMCPY_PARAMS)

    def set_bytes(self) -> int | None:
        return self._volume(self._library.cuGraphMemsetNodeGetParams, MEMSET_PARAMS)

    def _volume(self, get_params: Any, layout: struct.Struct) -> int | None:
        if get_params(self._node, self._params):
            return None
        first, second, third = layout.unpack_from(self._params)
        return int(first * max(second, 1) * max(third, 1))


class StreamReader:
    """Asks streams about their capture in constant time, through one set of buffers. For one thread at a time."""

    def __init__(self, driver: Driver) -> None:
        library = driver.queries
        self._handle, self._status, self._count = c_void_p(), c_int(), c_size_t()
        self._id, self._graph, self._tips = c_uint64(), c_uint64(), POINTER(c_uint64)()
        outputs: list[Any] = [self._status, self._id, self._graph, self._tips]
        if driver.has("cuStreamGetCaptureInfo_v3"):
            self._info = library.cuStreamGetCaptureInfo_v3
            outputs.append(c_void_p())  # The edge data.
        else:
            self._info = library.cuStreamGetCaptureInfo_v2
        self._info_args = self._handle, *map(byref, outputs), byref(self._count)
        self._brief_info = functools.partial(self._info, *self._info_args[:2], None, None, *self._info_args[4:])
        name, no_data = driver.edge_call("cuGraphNodeGetDependentNodes", None)
        self._count_dependents = functools.partial(
            getattr(library, name), self._handle, None, *no_data, byref(self._count)
        )

    def capture_of(self, stream: int) -> tuple[int, int] | None:
        """Return the id and the graph of the capture that `stream` is in, or None if it is in none."""
        self._handle.value = stream
        if not stream or self._info(*self._info_args) or self._status.value != CAPTURE_ACTIVE:
            return None
        return self._id.value, self._graph.value

    def tips(self, stream: int, capture: int) -> list[int] | None:
        """List the nodes on which the stream's next node will depend. None if it is not in that capture."""
        self._handle.value = stream
        if not stream or self._info(*self._info_args):
            return None
        if self._status.value != CAPTURE_ACTIVE or self._id.value != capture:
            return None
        tips: list[int] = self._tips[: self._count.value]
        return tips

    def lone_tip(self, stream: int) -> int:
        """Return a capturing stream's tip if it has exactly one and nothing depends on that yet, and otherwise 0."""
        handle, count = self._handle, self._count
        handle.value = stream
        if self._brief_info() or self._status.value != CAPTURE_ACTIVE or count.value != 1:
            return 0
        tip: int = self._tips[0]
        handle.value = tip
        return 0 if self._count_dependents() or count.value else tip


def node_type(number: int) -> str:
    if number < len(NODE_TYPES):
        return NODE_TYPES[number]
    return "memcpy" if number in BATCH_COPY_TYPES else "unknown"


def version_text(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


def open_library() -> Any:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise KernelmarkError(
            "No NVIDIA driver (libcuda.so.1) was found. Capturing and recording need Linux and an NVIDIA GPU; "
            "reading traces does not."
        ) from error


@functools.cache
def load() -> Driver:
    return Driver(open_library())


def is_in_use() -> bool:
    """Whether the program has a context on some GPU. Asking initialises nothing."""
    try:
        return bool(load().devices_in_use())
    except KernelmarkError:
        return False
