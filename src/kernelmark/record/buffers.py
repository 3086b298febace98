"""Lends CUPTI its buffers and takes them back, without Python.

CUPTI calls for a buffer from inside a launch, holding a lock. A Python callback would wait there for the GIL, and
deadlock with any thread that makes a CUDA call while holding it. So each callback is a few instructions of machine
code around one system call: one reads a free buffer's address from a pipe, the other writes a filled one's to another.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import os
import platform
import struct
from collections import deque
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from kernelmark.model.errors import KernelmarkError

BUFFER_BYTES = 4 << 20
BUFFER_COUNT = 256
"""When all are in use, CUPTI gets none and counts what it drops. A buffer takes memory only while it holds records."""

BACKLOG = 16
"""This many full buffers wait for the end. Decoding holds the GIL, which would hold up the program's launches."""

# lend(uint8_t **buffer, size_t *size, size_t *most_records), followed by the pipe and the size as 64-bit numbers.
# take(context, stream, uint8_t *buffer, size_t size, size_t valid_bytes), followed by the pipe.
MACHINE_CODE = {
    "x86_64": (
        (
            "f30f1efa"  # endbr64
            "48832200"  # and qword [rdx], 0
            "48832700"  # and qword [rdi], 0
            "488b051f000000"  # mov rax, [size]
            "488906"  # mov [rsi], rax
            "4889fe"  # mov rsi, rdi
            "488b3d0a000000"  # mov rdi, [pipe]
            "ba08000000"  # mov edx, 8
            "31c0"  # xor eax, eax: read
            "0f05"  # syscall
            "c3"  # ret
        ),
        (
            "f30f1efa"  # endbr64
            "4150"  # push r8
            "52"  # push rdx
            "4889e6"  # mov rsi, rsp
            "488b3d11000000"  # mov rdi, [pipe]
            "ba10000000"  # mov edx, 16
            "b801000000"  # mov eax, 1: write
            "0f05"  # syscall
            "4883c410"  # add rsp, 16
            "c3"  # ret
        ),
    ),
    "aarch64": (
        (
            "5f0000f9"  # str xzr, [x2]
            "1f0000f9"  # str xzr, [x0]
            "43010058"  # ldr x3, size
            "230000f9"  # str x3, [x1]
            "e10300aa"  # mov x1, x0
            "a0000058"  # ldr x0, pipe
            "020180d2"  # mov x2, 8
            "e80780d2"  # mov x8, 63: read
            "010000d4"  # svc 0
            "c0035fd6"  # ret
        ),
        (
            "e213bfa9"  # stp x2, x4, [sp, -16]!
            "e1030091"  # mov x1, sp
            "c0000058"  # ldr x0, pipe
            "020280d2"  # mov x2, 16
            "080880d2"  # mov x8, 64: write
            "010000d4"  # svc 0
            "ff430091"  # add sp, sp, 16
            "c0035fd6"  # ret
        ),
    ),
}
_TAKE_OFFSET = 128
_ADDRESS = struct.Struct("=Q")
_FILLED = struct.Struct("=QQ")


class UnsupportedError(KernelmarkError):
    """Our recorder cannot run here, though torch.profiler may."""


class BufferPool:
    def __init__(self) -> None:
        if platform.machine() not in MACHINE_CODE:
            raise UnsupportedError(f"kernelmark's recorder runs on x86-64 and 64-bit Arm, not {platform.machine()}.")
        free_reader, self._free_writer = os.pipe()
        self._filled_reader, self._filled_writer = os.pipe()
        os.set_blocking(free_reader, False)
        lend, take = map(bytes.fromhex, MACHINE_CODE[platform.machine()])
        lend += struct.pack("=qq", free_reader, BUFFER_BYTES)
        code = lend.ljust(_TAKE_OFFSET, b"\0") + take + struct.pack("=q", self._filled_writer)
        private = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        self._code = mmap.mmap(-1, mmap.PAGESIZE, private)
        self._code.write(code)
        entry = _address_of(self._code)
        # On Arm the kernel also synchronises the instruction cache when a page becomes executable.
        if ctypes.CDLL(None).mprotect(ctypes.c_void_p(entry), mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_EXEC):
            raise UnsupportedError("This system forbids executable memory, which kernelmark's recorder needs.")
        self.callbacks = ctypes.c_void_p(entry), ctypes.c_void_p(entry + _TAKE_OFFSET)
        self._size = BUFFER_BYTES
        self._memory = mmap.mmap(-1, BUFFER_BYTES * BUFFER_COUNT, private)
        with contextlib.suppress(OSError):
            # CUPTI writes records inside the launch call, where each page fault would count.
            self._memory.madvise(mmap.MADV_HUGEPAGE)
        self._base = _address_of(self._memory)
        self._addresses = range(self._base, self._base + len(self._memory), BUFFER_BYTES)
        os.write(self._free_writer, b"".join(map(_ADDRESS.pack, self._addresses)))
        # CUPTI keeps the callbacks and perhaps a buffer until the process ends, which is after Python has cleaned up.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def filled(self) -> Iterator[NDArray[np.uint8]]:
        """The valid bytes of each buffer that CUPTI hands back, until `end`. A buffer is lent again after its turn."""
        waiting: deque[tuple[int, int]] = deque()
        while True:
            address, valid_bytes = _FILLED.unpack(os.read(self._filled_reader, _FILLED.size))
            if address in self._addresses:
                waiting.append((address - self._base, valid_bytes))
            while len(waiting) > (BACKLOG if address else 0):
                offset, valid_bytes = waiting.popleft()
                yield np.frombuffer(self._memory, np.uint8, valid_bytes, offset)
                with contextlib.suppress(OSError):
                    self._memory.madvise(mmap.MADV_DONTNEED, offset, self._size)
                os.write(self._free_writer, _ADDRESS.pack(self._base + offset))
            if not address:
                return

    def end(self) -> None:
        os.write(self._filled_writer, _FILLED.pack(0, 0))


def _address_of(memory: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


@functools.cache
def pool() -> BufferPool:
    return BufferPool()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=pool.cache_clear)
