"""What a probe is: a PTX kernel, a place in a graph, and arguments."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Sequence
from ctypes import c_char_p, c_uint64, c_void_p
from typing import NamedTuple

from kernelmark.cuda import calls
from kernelmark.cuda.driver import Driver

_NON_BLOCKING = 1
"""CU_STREAM_NON_BLOCKING, so that uploads do not wait for the program's default stream."""


class ProbeKernel(NamedTuple):
    """A kernel as PTX, which the driver itself compiles."""

    name: bytes
    ptx: bytes
    parameters: str
    """One of `struct`'s letters for each parameter, such as "QI" for an address and a 32-bit number."""
    overlapping: ProbeKernel | None = None
    """A variant for a programmatic edge, on which a kernel may start before its parent ends. It must do
    `griddepcontrol.wait` before it reads or writes memory. Without one, such an edge becomes a full one."""


class Place(NamedTuple):
    """A probe here runs after all of `parents` and before all of `children`. Both hold positions of nodes."""

    parents: tuple[int, ...]
    children: tuple[int, ...]


class Probe(NamedTuple):
    """One kernel to add to a graph."""

    kernel: ProbeKernel
    place: Place
    arguments: tuple[int | float, ...]
    blocks: int = 1
    threads: int = 1
    order: int = 0
    """Probes at one place run in a row, by this number, and otherwise in the order given."""


class Arguments:
    """A kernel's arguments as the driver takes them. Keep this object until the driver has read `pointers`."""

    def __init__(self, kernel: ProbeKernel, values: Sequence[int | float]) -> None:
        packed = (struct.pack(f"={letter}", value) for letter, value in zip(kernel.parameters, values, strict=True))
        self._values = [ctypes.create_string_buffer(value) for value in packed]
        self.pointers: ctypes.Array[c_uint64] = calls.handle_array([ctypes.addressof(value) for value in self._values])


class LoadedKernels:
    """The probe kernels in the context that is current when this is made. Each is loaded at its first use."""

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.context = calls.current_context(driver)
        self.upload_stream = calls.made(driver, "cuStreamCreate", _NON_BLOCKING)
        self._functions: dict[ProbeKernel, int] = {}

    def function(self, kernel: ProbeKernel) -> int:
        """Return a kernel's handle. Loading may wait for the GPU, so ask for it before the first launch."""
        if kernel not in self._functions:
            module = calls.made(self.driver, "cuModuleLoadData", c_char_p(kernel.ptx))
            self._functions[kernel] = calls.made(
                self.driver, "cuModuleGetFunction", c_void_p(module), c_char_p(kernel.name)
            )
        return self._functions[kernel]

    def launch(self, kernel: ProbeKernel, stream: int, arguments: Sequence[int | float]) -> None:
        """Launch one thread of a kernel outside any graph, whichever device is current."""
        packed = Arguments(kernel, arguments)
        with calls.in_context(self.driver, self.context):
            function = c_void_p(self.function(kernel))
            self.driver.call("cuLaunchKernel", function, *[1] * 6, 0, c_void_p(stream), packed.pointers, None)
