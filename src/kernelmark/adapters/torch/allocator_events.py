"""Each block that PyTorch's caching allocator frees, with the line that freed it (native/allocator_events.cpp)."""

from __future__ import annotations

import ctypes
import os
import threading
from ctypes import byref, c_bool, c_char_p, c_size_t, c_uint64, c_void_p
from pathlib import Path

import numpy as np
import torch

from kernelmark.checking.accesses import BLOCK, Freed
from kernelmark.cuda import native
from kernelmark.record import interpreter


def allocator_library() -> Path:
    return Path(torch.__file__).with_name("lib") / "libc10_cuda.so"


class AllocatorEvents:
    """The log of freed blocks. Make it before the first allocation, since it knows no older block. It makes no CUDA
    call."""

    def __init__(self) -> None:
        self._log: list[Freed] = []
        self._lock = threading.Lock()
        library, path = native.load(), allocator_library()
        self._watch = ctypes.PYFUNCTYPE(c_void_p, c_void_p)(("km_blocks_watch", library))
        self._freed = ctypes.PYFUNCTYPE(c_char_p, c_size_t, c_void_p)(("km_blocks_freed", library))
        count = ctypes.PYFUNCTYPE(c_void_p)(("km_blocks_freed_count", library))()
        self.free_count = memoryview((ctypes.c_char * 8).from_address(count)).cast("B").cast("q")
        follow = ctypes.PYFUNCTYPE(c_bool, c_void_p)(("km_blocks_follow", library))
        self.is_following = path.exists() and bool(follow(ctypes.CDLL(str(path))._handle))

    def watch_live_blocks(self) -> np.ndarray:
        """Have the freeing of each present block logged, and return those blocks in the order of their addresses."""
        interpreter.can_read_stacks()
        count = c_size_t()
        start = self._watch(byref(count))
        blocks = np.frombuffer(ctypes.string_at(start, count.value * BLOCK.itemsize) if count else b"", BLOCK)
        return blocks[np.argsort(blocks["address"])]

    def freed_since(self, start: int) -> list[Freed]:
        """Return the log from an entry on. A server's hundreds of graphs all ask for the same ones, so they are
        cached."""
        with self._lock:
            number = c_uint64()
            while len(self._log) < self.free_count[0]:
                line = os.fsdecode(self._freed(len(self._log), byref(number)))
                self._log.append(Freed(number.value, line or None))
            return self._log[start:]
