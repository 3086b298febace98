"""A CUDA driver and a CUPTI in Python, with the behaviour that the same tests see on a real GPU.

They read and write real memory through the pointers that they are given. A handle that the real driver would crash
on raises here.
"""

import ctypes
import importlib
import itertools
import pkgutil
import struct
import threading
import time
from ctypes import CFUNCTYPE, POINTER, c_size_t, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass, field, replace
from types import SimpleNamespace

from kernelmark.cuda import driver
from kernelmark.model.topology import parents_first
from kernelmark.record import cupti, layouts, locate
from tests.support import fake_probes

KERNEL, MEMCPY, MEMSET, CHILD, MEMCPY_BATCH = 0, 1, 2, 4, 14
INVALID_VALUE, MULTIPLE_SUBSCRIBERS, NOT_READY, INVALIDATED = 1, 39, 600, 901
FULL_EDGE, PROGRAMMATIC_EDGE = (0, 0, 0), (1, 0, 1)


def put(address, form, *values):
    if address:
        data = struct.pack("=" + form, *values)
        ctypes.memmove(address, data, len(data))


def get(address, form):
    return struct.unpack("=" + form, ctypes.string_at(address, struct.calcsize("=" + form)))


class Halt(Exception):
    """Raised by a kernel, so that nothing later in its launch runs. With a status it is a fault, and else a hang."""

    def __init__(self, status=0):
        self.status = status


_PROBE_KERNELS = {}


def kernel(probe_kernel):
    """Register what a probe kernel does, as a function of the driver, the kernel's event and its arguments."""

    def register(run):
        _PROBE_KERNELS[probe_kernel.name] = probe_kernel.parameters, run
        return run

    return register


def driver_call(method):
    """Add a call to the fake driver, or replace one."""
    setattr(FakeDriver, method.__name__, method)
    return method


def _as_c(argument):
    if isinstance(argument, int):
        assert -(1 << 31) <= argument < 1 << 31, "ctypes would cut this to 32 bits"
        return argument
    if isinstance(argument, ctypes.Array):
        return ctypes.addressof(argument)
    if isinstance(argument, ctypes._CFuncPtr):
        return ctypes.cast(argument, c_void_p).value
    if hasattr(argument, "_obj"):
        return ctypes.addressof(argument._obj)
    return getattr(argument, "value", argument) or 0


class Library:
    """Exports the methods of `owner` whose names start with "cu"."""

    def __init__(self, owner, without=()):
        self.lock = threading.RLock()
        for name in dir(owner):
            if name.startswith("cu") and name not in without:
                setattr(self, name, self._exported(getattr(owner, name)))

    def _exported(self, method):
        def call(*arguments):
            with self.lock:
                return method(*map(_as_c, arguments)) or 0

        return call


@dataclass(eq=False)
class Node:
    type: int
    function: int = 0
    grid: int = 0
    bytes: int = 0
    child: "Graph | None" = None
    arguments: tuple = ()
    """Of a probe kernel."""
    priority: int = 0
    edge_data: dict = field(default_factory=dict)
    """By parent, the ports and the type of an edge that is not a full one."""
    parents: list = field(default_factory=list)
    children: list = field(default_factory=list)
    id: int = 0
    handle: int = 0


@dataclass(eq=False)
class Graph:
    nodes: list = field(default_factory=list)
    made: int = 0
    twins: dict = field(default_factory=dict)
    """Of a clone, its node for each of the original's."""
    handle: int = 0


class FakeDriver:
    def __init__(self, version=13000):
        for module in pkgutil.iter_modules(fake_probes.__path__):
            importlib.import_module(f"{fake_probes.__name__}.{module.name}")
        self.version = version
        self._objects, self._handles = {}, itertools.count(1 << 40, 64)
        self._ids, self._correlations = itertools.count(2), itertools.count(1)
        self._arrays = {}
        self._busy_until = 0
        self.counted_nodes = 0
        """What the calls that take linear time have cost."""
        self.kernel_ns = {}
        """By name, how long a kernel takes, where that matters."""
        self.on_kernel = {}
        """By name, a function of the driver and the event that is called when such a kernel runs."""
        self.sticky_error = 0
        """The status of a fault, which every later launch and wait returns."""
        self.contexts = [self._new(SimpleNamespace()).handle]
        """The last is the current one."""
        self.taps = []
        """Each gets every call and its GPU events."""
        self.on_call = lambda name, correlation: None
        newer = ("cuGraphExecGetId", "cuGraphNodeGetLocalId")
        self.library = Library(self, without=newer if version < 13010 else ())

    def _new(self, thing, out=0):
        thing.handle = next(self._handles)
        self._objects[thing.handle] = thing
        put(out, "Q", thing.handle)
        return thing

    def function(self, name):
        return self._new(SimpleNamespace(name=ctypes.create_string_buffer(name))).handle

    def _nothing(self, *arguments):
        pass

    cuInit = cuCtxSetCurrent = cuGetErrorName = _nothing
    cuThreadExchangeStreamCaptureMode = cuGraphExecGetFlags = cuGraphUpload = _nothing

    def _anything(self, out, *arguments):
        self._new(SimpleNamespace(capture=None, tips=[]), out)

    cuDevicePrimaryCtxRetain = cuModuleLoadData = cuMemAlloc_v2 = _anything
    cuStreamCreate = cuEventCreate = _anything

    def cuCtxGetCurrent(self, out):
        put(out, "Q", self.contexts[-1])

    def cuCtxPushCurrent_v2(self, context):
        self.contexts.append(context)

    def cuCtxPopCurrent_v2(self, out):
        put(out, "Q", self.contexts.pop())

    def cuMemHostAlloc(self, out, size, flags):
        put(out, "Q", ctypes.addressof(self._new(SimpleNamespace(data=ctypes.create_string_buffer(size))).data))

    def cuDriverGetVersion(self, out):
        put(out, "i", self.version)

    def cuDeviceGetCount(self, out):
        put(out, "i", 1)

    def cuDevicePrimaryCtxGetState(self, device, flags, active):
        put(active, "i", 1)

    def cuDeviceGetName(self, out, room, device):
        put(out, f"{room}s", b"Fake GPU")

    def keep_busy(self, seconds):
        """Later work starts only after this long."""
        self._busy_until = time.time_ns() + int(seconds * 1e9)

    def cuCtxSynchronize(self):
        for stream in self._objects.values():
            if capture := getattr(stream, "capture", None):
                capture.valid = False
        time.sleep(max(0, self._busy_until - time.time_ns()) / 1e9)
        return self.sticky_error

    def cuModuleGetFunction(self, out, module, name):
        put(out, "Q", self.function(name))

    def cuFuncGetName(self, out, function):
        put(out, "Q", ctypes.addressof(self._objects[function].name))

    # Capture

    def cuStreamBeginCapture_v2(self, stream, mode):
        capture = SimpleNamespace(id=next(self._ids), graph=self._new(Graph()), valid=True, streams=[])
        self._join(self._objects[stream], capture)

    def _join(self, stream, capture):
        if stream.capture is None:
            stream.capture, stream.tips = capture, []
            capture.streams.append(stream)

    def cuStreamEndCapture(self, stream, out):
        capture = self._objects[stream].capture
        for member in capture.streams:
            member.capture = None
        if not capture.valid:
            self.cuGraphDestroy(capture.graph.handle)
            return INVALIDATED
        return put(out, "Q", capture.graph.handle)

    def cuStreamSynchronize(self, stream):
        if capture := self._objects[stream].capture:
            capture.valid = False
            return INVALIDATED
        return self.sticky_error

    def cuStreamGetCaptureInfo_v3(self, handle, status, capture_id, graph, tips, edge_data, count):
        stream = self._objects[handle]
        put(status, "i", 0 if stream.capture is None else 1 if stream.capture.valid else 2)
        if stream.capture is not None and stream.capture.valid:
            array = self._arrays[handle] = (c_uint64 * len(stream.tips))(*(node.handle for node in stream.tips))
            values = stream.capture.id, stream.capture.graph.handle, ctypes.addressof(array), len(array)
            for out, value in zip((capture_id, graph, tips, count), values, strict=True):
                put(out, "Q", value)

    def cuEventRecord(self, event, stream):
        event, stream = self._objects[event], self._objects[stream]
        event.capture, event.tips = stream.capture, list(stream.tips)
        event.reached_ns = max(time.time_ns(), self._busy_until)

    def cuEventQuery(self, event):
        return NOT_READY * (time.time_ns() < self._objects[event].reached_ns)

    def cuEventElapsedTime(self, out, start, end):
        put(out, "f", (self._objects[end].reached_ns - self._objects[start].reached_ns) / 1e6)

    def cuStreamWaitEvent(self, stream, event, flags):
        stream, event = self._objects[stream], self._objects[event]
        if event.capture is not None:
            self._join(stream, event.capture)
            stream.tips = list(dict.fromkeys([*stream.tips, *event.tips]))

    def cuStreamUpdateCaptureDependencies(self, stream, nodes, count, flags):
        self._objects[stream].tips = [self._objects[node] for node in get(nodes, f"{count}Q")]

    def _add(self, graph, node, parents, out=0):
        node.parents, node.id = list(parents), graph.made
        graph.made += 1
        graph.nodes.append(self._new(node, out))
        for parent in parents:
            parent.children.append(node)
        return node

    def _submit(self, call, handle, node):
        stream = self._objects[handle]
        if stream.capture is None:
            return self._run(call, [(node, 0, [])], 0)
        stream.tips = [self._add(stream.capture.graph, node, stream.tips)]
        return None

    def cuLaunchKernel(self, function, grid, *rest):
        return self._submit("cuLaunchKernel", rest[6], self._kernel(function, grid, rest[7]))

    def _kernel(self, function, grid, arguments):
        letters, _ = _PROBE_KERNELS.get(self._objects[function].name.value, ("", None))
        pointers = get(arguments, f"{len(letters)}Q") if letters else ()
        values = tuple(get(pointer, letter)[0] for pointer, letter in zip(pointers, letters, strict=True))
        return Node(KERNEL, function, grid, arguments=values)

    def cuMemcpyDtoDAsync_v2(self, target, source, size, stream):
        self._submit("cuMemcpyDtoDAsync_v2", stream, Node(MEMCPY, bytes=size))

    def copy_batch(self, stream, size):
        self._submit("cuMemcpyDtoDAsync_v2", stream, Node(MEMCPY_BATCH, bytes=size))

    def cuMemsetD8Async(self, target, value, size, stream):
        self._submit("cuMemsetD8Async", stream, Node(MEMSET, bytes=size))

    # Graphs

    def _clone(self, graph):
        clone, twins = self._new(Graph()), {}
        for node in graph.nodes:
            twin = replace(node, child=node.child and self._clone(node.child), children=[])
            twin.edge_data = {twins[parent]: data for parent, data in node.edge_data.items()}
            twins[node] = self._add(clone, twin, [twins[parent] for parent in node.parents])
        clone.twins = twins
        return clone

    def cuGraphClone(self, out, graph):
        put(out, "Q", self._clone(self._objects[graph]).handle)

    def cuGraphAddKernelNode_v2(self, out, graph, parents, count, params):
        function, grid, arguments = get(params, "QI28xQ")
        parents = [self._objects[node] for node in get(parents, f"{count}Q")]
        self._add(self._objects[graph], self._kernel(function, grid, arguments), parents, out)

    def _edges(self, sources, targets, count):
        ends = ([self._objects[node] for node in get(end, f"{count}Q")] for end in (sources, targets))
        return zip(*ends, strict=True)

    def cuGraphAddDependencies_v2(self, graph, sources, targets, data, count):
        for at, (source, target) in enumerate(self._edges(sources, targets, count)):
            source.children.append(target)
            target.parents.append(source)
            if data and any(ports_and_type := get(data + 8 * at, "3B")):
                target.edge_data[source] = ports_and_type

    def cuGraphRemoveDependencies_v2(self, graph, sources, targets, data, count):
        for at, (source, target) in enumerate(self._edges(sources, targets, count)):
            assert target.edge_data.pop(source, FULL_EDGE) == (get(data + 8 * at, "3B") if data else FULL_EDGE)
            source.children.remove(target)
            target.parents.remove(source)

    def cuGraphAddChildGraphNode(self, out, graph, parents, count, child):
        parents = [self._objects[node] for node in get(parents, f"{count}Q")]
        self._add(self._objects[graph], Node(CHILD, child=self._clone(self._objects[child])), parents, out)

    def cuGraphChildGraphNodeGetGraph(self, node, out):
        put(out, "Q", self._objects[node].child.handle)

    def cuGraphNodeFindInClone(self, out, node, clone):
        twin = self._objects[clone].twins.get(self._objects[node])
        return put(out, "Q", twin.handle) if twin else INVALID_VALUE

    def cuGraphDestroyNode(self, handle):
        node = self._objects.pop(handle)
        next(g for g in self._objects.values() if isinstance(g, Graph) and node in g.nodes).nodes.remove(node)
        for parent in node.parents:
            parent.children.remove(node)
        for child in node.children:
            child.parents.remove(node)

    def cuGraphDestroy(self, graph):
        for node in self._objects.pop(graph).nodes:
            del self._objects[node.handle]

    def cuGraphExecDestroy(self, executable):
        del self._objects[executable]

    def cuGraphGetNodes(self, graph, out, count):
        nodes = self._objects[graph].nodes
        self.counted_nodes += len(nodes)
        if out:
            put(out, f"{len(nodes)}Q", *(node.handle for node in nodes))
        put(count, "Q", len(nodes))

    def cuGraphGetEdges_v2(self, graph, sources, targets, data, count):
        edges = [(parent.handle, node.handle) for node in self._objects[graph].nodes for parent in node.parents]
        for end, out in enumerate((sources, targets)):
            put(out, f"{len(edges)}Q", *(edge[end] for edge in edges))
        put(count, "Q", len(edges))

    def cuGraphNodeGetDependencies_v2(self, node, out, data, count):
        node = self._objects[node]
        parents = node.parents[: get(count, "Q")[0]]
        put(out, f"{len(parents)}Q", *(parent.handle for parent in parents))
        put(data, "3B5x" * len(parents), *(n for parent in parents for n in node.edge_data.get(parent, FULL_EDGE)))
        put(count, "Q", len(parents))

    def cuGraphNodeGetDependentNodes_v2(self, node, out, data, count):
        put(count, "Q", len(self._objects[node].children))

    def cuGraphNodeGetType(self, node, out):
        put(out, "i", self._objects[node].type)

    def cuGraphNodeGetLocalId(self, node, out):
        put(out, "I", self._objects[node].id)

    def cuGraphKernelNodeGetParams_v2(self, node, out):
        put(out, "Q6I40x", self._objects[node].function, self._objects[node].grid, 1, 1, 32, 1, 1)

    def cuGraphKernelNodeGetAttribute(self, node, attribute, out):
        put(out, "i", self._objects[node].priority)

    def cuGraphKernelNodeSetAttribute(self, node, attribute, value):
        (self._objects[node].priority,) = get(value, "i")

    def cuGraphMemcpyNodeGetParams(self, node, out):
        if self._objects[node].type != MEMCPY:
            return INVALID_VALUE
        return put(out, "176x3Q", self._objects[node].bytes, 1, 1)

    def cuGraphMemsetNodeGetParams(self, node, out):
        put(out, "20xI2Q", 1, self._objects[node].bytes, 1)

    # Replay

    def cuGraphInstantiateWithFlags(self, out, graph, flags):
        plan = []
        self._plan(self._objects[graph], plan, [], itertools.count())
        self._new(SimpleNamespace(id=next(self._ids), plan=plan), out)

    def _plan(self, graph, plan, before, numbers):
        """Child graphs are numbered after their parent's own nodes, depth first. Returns what comes last."""
        ids, last = [next(numbers) for _ in range(graph.made)], {}
        position = {node: at for at, node in enumerate(graph.nodes)}
        edges = [(position[parent], position[node]) for node in graph.nodes for parent in node.parents]
        for node in (graph.nodes[at] for at in parents_first(len(position), edges)):
            after = [step for parent in node.parents for step in last[parent]] or before
            if node.type == CHILD:
                last[node] = self._plan(node.child, plan, after, numbers)
            else:
                plan.append((node, ids[node.id], after))
                last[node] = [len(plan) - 1]
        return [step for node in graph.nodes if not node.children for step in last[node]] or before

    def cuGraphExecGetId(self, executable, out):
        put(out, "I", self._objects[executable].id)

    def cuGraphLaunch(self, executable, stream):
        return self._run("cuGraphLaunch", self._objects[executable].plan, self._objects[executable].id)

    def _run(self, name, plan, graph_id):
        if self.sticky_error:
            return self.sticky_error
        self.on_call(name, correlation := next(self._correlations))
        now = time.time_ns()
        call = SimpleNamespace(name=name, start=now, end=now + 500, correlation=correlation)
        events, streams = [], []
        for node, node_id, after in plan:
            start = max([now + 2000, self._busy_until, *(events[step].end + 100 for step in after)])
            stream = next((at for at, end in enumerate(streams) if end <= start), len(streams))
            event = SimpleNamespace(node=node, id=node_id, graph=graph_id, stream=7 + stream, start=start)
            event.end = start + 1000 + 37 * (node_id % 11)
            event.name = self._objects[node.function].name if node.type == KERNEL else None
            try:
                if event.name:
                    self._run_kernel(event)
            except Halt as halt:
                self.sticky_error = halt.status
                break
            streams[stream : stream + 1] = [event.end]
            events.append(event)
        self._busy_until = max([self._busy_until, *streams])
        # In a graph that branches, records arrive neither in node order nor by time, but always in the same order.
        for tap in self.taps:
            tap(call, sorted(events, key=lambda event: event.stream))
        return None

    def _run_kernel(self, event):
        name = event.name.value
        if name in _PROBE_KERNELS:
            event.end = event.start + 1000
            _PROBE_KERNELS[name][1](self, event, *event.node.arguments)
        elif name in self.kernel_ns:
            event.end = event.start + self.kernel_ns[name]
        if name in self.on_kernel:
            self.on_kernel[name](self, event)


_CALLS = ("invalid", "cuLaunchKernel", "cuGraphLaunch", "cuMemcpyDtoDAsync_v2", "cuMemsetD8Async", "cuCtxGetCurrent")
_Lend = CFUNCTYPE(None, POINTER(c_void_p), POINTER(c_size_t), POINTER(c_size_t))
_Take = CFUNCTYPE(None, c_void_p, c_uint32, c_void_p, c_size_t, c_size_t)
_Subscriber = CFUNCTYPE(None, c_void_p, c_uint32, c_uint32, c_void_p)
_CALLED_NATIVELY = {
    "cuptiGetVersion": [c_void_p],
    "cuptiSubscribe": [c_void_p] * 3,
    "cuptiUnsubscribe": [c_void_p],
    "cuptiEnableCallback": [c_uint32, c_void_p, c_uint32, c_uint32],
    "cuptiGetCallbackName": [c_uint32, c_uint32, c_void_p],
    "cuptiGetTimestamp": [c_void_p],
    "cuptiActivityRegisterTimestampCallback": [c_void_p],
    "cuptiActivitySetAttribute": [c_uint32, c_void_p, c_void_p],
    "cuptiActivityRegisterCallbacks": [c_void_p] * 2,
    "cuptiActivityEnable": [c_uint32],
    "cuptiActivityDisable": [c_uint32],
    "cuptiActivityFlushAll": [c_uint32],
    "cuptiActivityGetNumDroppedRecords": [c_void_p, c_uint32, c_void_p],
    "cuptiActivityGetNextRecord": [c_void_p, c_size_t, c_void_p],
}
_FORMS = {"u1": "B", "u2": "H", "u4": "I", "u8": "Q", "i8": "q"}
_UNREAD_KIND, _UNREAD_BYTES = 17, 48


class FakeCupti:
    def __init__(self, cuda, version=130001):
        self._cuda, self.version = cuda, version
        sizes = layouts.record_sizes(version) or layouts.record_sizes(130001)
        self.sizes = {kind: max(size) for kind, size in sizes.items()} | {_UNREAD_KIND: _UNREAD_BYTES}
        self._done_at = 0
        self.enabled, self.dropped, self.opened = set(), 0, False
        self._buffer, self._size, self._used = c_void_p(), c_size_t(), 0
        self._names = [ctypes.create_string_buffer(name.encode()) for name in _CALLS]
        cuda.taps.append(self._record_under_lock)
        self.library = Library(self)
        for name, arguments in _CALLED_NATIVELY.items():
            setattr(self.library, name, CFUNCTYPE(ctypes.c_int, *arguments)(self._as_c_function(getattr(self, name))))
        self.subscriber, self._followed = None, set()
        self.is_subscribed_elsewhere = False
        """As once torch.profiler has run."""
        self.counts_cycles, self.clocks_set, self.ever_enabled = False, 0, set()
        self.refuses_attributes = False
        cuda.on_call = self._call_back

    def _as_c_function(self, method):
        def call(*arguments):
            with self.library.lock:
                return method(*arguments) or 0

        return call

    def open(self):
        self.opened = True
        return self.library, "fake libcupti"

    def cuptiGetVersion(self, out):
        put(out, "I", self.version)

    def cuptiGetResultString(self, *arguments):
        pass

    cuptiGetThreadIdType = cuptiGetResultString

    def cuptiGetTimestamp(self, out):
        put(out, "Q", time.perf_counter_ns() if self.counts_cycles else time.time_ns())

    def cuptiActivityRegisterTimestampCallback(self, clock):
        self.counts_cycles, self.clocks_set = False, self.clocks_set + 1

    def cuptiSubscribe(self, out, callback, user):
        if self.subscriber or self.is_subscribed_elsewhere:
            return MULTIPLE_SUBSCRIBERS
        self.subscriber = _Subscriber(callback)
        return put(out, "Q", 1)

    def cuptiUnsubscribe(self, subscription):
        self.subscriber, self._followed = None, set()

    def cuptiEnableCallback(self, on, subscription, domain, callback):
        self._followed.add(callback)

    def _call_back(self, name, correlation):
        subscriber = self.subscriber
        for site in (0, 1) if subscriber and _CALLS.index(name) in self._followed else ():
            subscriber(None, 1, _CALLS.index(name), struct.pack("=I60xI4x", site, correlation))

    def cuptiGetGraphExecId(self, executable, out):
        self._cuda.cuGraphExecGetId(executable, out)

    def cuptiGetCallbackName(self, domain, callback, out):
        if domain != 1 or callback >= len(_CALLS):
            return INVALID_VALUE
        return put(out, "Q", ctypes.addressof(self._names[callback]))

    def cuptiActivitySetAttribute(self, attribute, size, value):
        assert (attribute, ctypes.c_size_t.from_address(size).value, self.enabled) == (9, 1, set())
        if self.refuses_attributes:
            return INVALID_VALUE
        self.has_buffers_per_thread = bool(ctypes.c_uint8.from_address(value).value)
        return 0

    def cuptiActivityRegisterCallbacks(self, lend, take):
        self._lend, self._take = _Lend(lend), _Take(take)

    def cuptiActivityEnable(self, kind):
        assert kind not in (3, layouts.PEER_MEMCPY), "on a real GPU, a graph in a later profile would fail to launch"
        self.enabled.add(kind)
        self.ever_enabled.add(kind)

    def cuptiActivityDisable(self, kind):
        self.enabled.discard(kind)

    def cuptiActivityFlushAll(self, flags):
        if flags or time.time_ns() >= self._done_at:
            self._hand_back()

    def _hand_back(self):
        if self._buffer:
            self._take(None, 0, self._buffer, self._size, self._used)
        self._buffer.value, self._used = None, 0

    def cuptiActivityGetNumDroppedRecords(self, context, stream, out):
        put(out, "Q", self.dropped)
        self.dropped = 0

    def cuptiActivityGetNextRecord(self, buffer, valid_bytes, record):
        (at,) = get(record, "Q")
        at = at + self.sizes[get(at, "I")[0]] if at else buffer
        put(record, "Q", at)
        return 0 if at < buffer + valid_bytes else 12

    def _record_under_lock(self, call, events):
        with self.library.lock:
            self._record(call, events)

    def _record(self, call, events):
        if layouts.KERNEL not in self.enabled:
            return
        shared = {"correlationId": call.correlation, "threadId": threading.get_ident() & 0xFFFFFFFF}
        self._write(_UNREAD_KIND)
        if layouts.DRIVER in self.enabled:
            self._write(layouts.DRIVER, cbid=len(_CALLS) - 1, start=call.start, end=call.start)
        for event in events:
            node, self._done_at = event.node, max(self._done_at, event.end)
            self._write(
                {KERNEL: layouts.KERNEL, MEMSET: layouts.MEMSET}.get(node.type, layouts.MEMCPY),
                **shared,
                start=event.start,
                end=event.end,
                streamId=event.stream,
                bytes=node.bytes,
                graphId=event.graph,
                graphNodeId=event.graph << 32 | event.id,
                gridX=node.grid,
                gridY=1,
                gridZ=1,
                blockX=32,
                blockY=1,
                blockZ=1,
                copyKind=8,
                srcKind=3,
                dstKind=3,
                memoryKind=3,
                name=ctypes.addressof(event.name) if event.name else 0,
            )
        if layouts.DRIVER in self.enabled:
            self._write(layouts.DRIVER, **shared, cbid=_CALLS.index(call.name), start=call.start, end=call.end)

    def _write(self, kind, **values):
        if not self._buffer or self._used + self.sizes[kind] > self._size.value:
            self._hand_back()
            self._lend(self._buffer, self._size, c_size_t())
            assert self._buffer, "CUPTI before 12.9 crashes on a null buffer"
        if self.sizes[kind] > self._size.value:
            self.dropped += 1
            return
        record = bytearray(self.sizes[kind])
        struct.pack_into("=I", record, 0, kind)
        for name, (offset, form) in layouts.FIELDS.get(kind, {}).items():
            struct.pack_into("=" + _FORMS[form], record, offset, values.get(name, 0))
        ctypes.memmove(self._buffer.value + self._used, bytes(record), len(record))
        self._used += len(record)


def install(monkeypatch, driver_version=13000, cupti_version=130001):
    cuda = FakeDriver(driver_version)
    cuda.profiler = FakeCupti(cuda, cupti_version)
    monkeypatch.setattr(driver, "open_library", lambda: cuda.library)
    monkeypatch.setattr(locate, "open_library", cuda.profiler.open)
    forget()
    return cuda


def forget():
    driver.load.cache_clear()
    cupti.load.cache_clear()
