"""Builds graphs through the bare driver API, on a real libcuda or on the fake one."""

import contextlib
import ctypes
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p

from kernelmark.cuda import driver

PTX = b"""
.version 7.0
.target sm_70
.address_size 64
.visible .entry _Z4worki(.param .u32 cycles) {
  .reg .u64 %start, %now, %limit;
  .reg .pred %again;
  ld.param.u32 %limit, [cycles];
  mov.u64 %start, %clock64;
spin:
  mov.u64 %now, %clock64;
  sub.u64 %now, %now, %start;
  setp.lt.u64 %again, %now, %limit;
  @%again bra spin;
  ret;
}
"""
KERNEL_NAME = "work(int)"
THREAD_LOCAL, RELAXED = 1, 2


class Cuda:
    """A kernel's grid size is its identity: `launch(stream, 7)` shows up with the grid [7, 1, 1]."""

    def __init__(self):
        self.driver = driver.load()
        self.call("cuInit", 0)
        self.context = self.made("cuDevicePrimaryCtxRetain", 0)
        self.bind_thread()
        self.function = self.made(
            "cuModuleGetFunction", c_void_p(self.made("cuModuleLoadData", PTX)), c_char_p(b"_Z4worki")
        )
        self.memory = self.made("cuMemAlloc_v2", c_size_t(1 << 22))

    def call(self, name, *args):
        self.driver.call(name, *args)

    def made(self, name, *args):
        handle = c_uint64()
        self.call(name, byref(handle), *args)
        return handle.value

    def bind_thread(self):
        self.call("cuCtxSetCurrent", c_void_p(self.context))

    def stream(self):
        return self.made("cuStreamCreate", 1)

    def launch(self, stream, grid, cycles=0):
        argument = c_uint(cycles)
        arguments = (c_void_p * 1)(ctypes.addressof(argument))
        self.call("cuLaunchKernel", c_void_p(self.function), grid, 1, 1, 32, 1, 1, 0, c_void_p(stream), arguments, None)

    def copy(self, stream, size):
        target, source = c_uint64(self.memory), c_uint64(self.memory + (1 << 21))
        self.call("cuMemcpyDtoDAsync_v2", target, source, c_size_t(size), c_void_p(stream))

    def fill(self, stream, size):
        self.call("cuMemsetD8Async", c_uint64(self.memory), 0, c_size_t(size), c_void_p(stream))

    def wait(self, waiter, stream):
        event = c_void_p(self.made("cuEventCreate", 2))
        self.call("cuEventRecord", event, c_void_p(stream))
        self.call("cuStreamWaitEvent", c_void_p(waiter), event, 0)

    def begin(self, stream, mode=RELAXED):
        self.call("cuStreamBeginCapture_v2", c_void_p(stream), mode)

    def end(self, stream):
        graph = c_uint64()
        self.call("cuStreamEndCapture", c_void_p(stream), byref(graph))
        return graph.value

    def spoil(self, stream):
        """Make the capture fail, as waiting for a capturing stream does."""
        assert self.driver.library.cuStreamSynchronize(c_void_p(stream))

    def add_child(self, stream, child):
        reader = driver.StreamReader(self.driver)
        capture, graph = reader.capture_of(stream)
        tips = reader.tips(stream, capture)
        after = (c_uint64 * len(tips))(*tips)
        node = self.made("cuGraphAddChildGraphNode", c_void_p(graph), after, c_size_t(len(tips)), c_void_p(child))
        self.call("cuStreamUpdateCaptureDependencies", c_void_p(stream), byref(c_uint64(node)), c_size_t(1), c_int(1))

    @contextlib.contextmanager
    def conditional(self, stream):
        """An IF node that is always taken. Yields a stream that captures its body."""
        reader = driver.StreamReader(self.driver)
        capture, graph = reader.capture_of(stream)
        tips = reader.tips(stream, capture)
        handle = self.made("cuGraphConditionalHandleCreate", c_void_p(graph), c_void_p(self.context), 1, 1)
        params = (c_uint64 * 32)(driver.NODE_TYPES.index("conditional"), 0, handle, 1 << 32, 0, self.context)
        node = self.made("cuGraphAddNode", c_void_p(graph), (c_uint64 * len(tips))(*tips), c_size_t(len(tips)), params)
        body, inner = c_void_p.from_address(params[4]), self.stream()
        self.call("cuStreamBeginCaptureToGraph", c_void_p(inner), body, None, None, c_size_t(0), RELAXED)
        yield inner
        self.end(inner)
        self.call("cuStreamUpdateCaptureDependencies", c_void_p(stream), byref(c_uint64(node)), c_size_t(1), c_int(1))

    def instantiate(self, graph):
        return self.made("cuGraphInstantiateWithFlags", c_void_p(graph), c_uint64(0))

    def replay(self, executable, stream):
        self.call("cuGraphLaunch", c_void_p(executable), c_void_p(stream))

    def destroy(self, graph, executable):
        self.call("cuCtxSynchronize")
        self.call("cuGraphExecDestroy", c_void_p(executable))
        self.call("cuGraphDestroy", c_void_p(graph))

    @contextlib.contextmanager
    def unwatched(self, stream):
        """Yields a list that holds the graph afterwards."""
        self.begin(stream)
        made = []
        yield made
        made.append(self.end(stream))
