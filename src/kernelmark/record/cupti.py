"""The CUPTI calls that the recorder makes.

Two are missing on purpose. While anyone holds a subscription (`cuptiSubscribe`), torch.profiler records nothing, for
good. After `cuptiFinalize`, the next replay of a live graph fails.
"""

from __future__ import annotations

import functools
import re
import threading
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint32, c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernelmark.model.errors import KernelmarkError
from kernelmark.model.trace import HostThread, Ints
from kernelmark.record import layouts, locate

_FLUSH_FORCED = 1
_DOMAIN = {layouts.DRIVER: 1, layouts.RUNTIME: 2}
_KINDS = (layouts.KERNEL, layouts.MEMCPY, layouts.MEMSET, *layouts.CALL_KINDS)
"""No kind that torch.profiler leaves off. With serial kernels or peer copies enabled even for a moment, CUPTI 13.0 made
the first launch of a graph in a later profile end in a launch failure."""
_MOST_CALLBACK_IDS = 2000
_WORTH_RECORDING = re.compile("Launch|Memcpy|Memset|Synchronize|BeginCapture|EndCapture")


class Cupti:
    def __init__(self, library: Any, path: str) -> None:
        self.library = library
        self.path = path
        version = c_uint32()
        self.call("cuptiGetVersion", byref(version))
        self.version = version.value

    def call(self, name: str, *args: object) -> None:
        if status := getattr(self.library, name)(*args):
            text = c_char_p()
            self.library.cuptiGetResultString(status, byref(text))
            cause = text.value.decode() if text.value else status
            raise KernelmarkError(f"{name} failed with {cause}. Run `kernelmark doctor` to see why.")

    def check_version(self) -> None:
        if not layouts.record_sizes(self.version):
            raise KernelmarkError(
                f"kernelmark does not know the record layout of CUPTI {self.version} ({self.path}). Update kernelmark."
            )

    def check_record_sizes(self, buffer: NDArray[np.uint8], offsets: Ints) -> None:
        """A record of another size would have its fields elsewhere, and one of them is a pointer."""
        kinds, room = buffer.view(np.uint32)[offsets >> 2], np.diff(offsets, append=len(buffer))
        for kind, expected in layouts.record_sizes(self.version).items():
            # CUPTI steps over records that it has withdrawn, so only the least room is a record's size.
            if len(found := room[kinds == kind]) and found.min() not in expected:
                raise KernelmarkError(
                    f"CUPTI {self.version} wrote a record of kind {kind} in {found.min()} bytes, "
                    f"not {max(expected)}. Pass recorder='torch', or update kernelmark."
                )

    def exec_id(self, executable: int) -> int | None:
        """This makes every later graph launch in the process slower, as does any other use of CUPTI."""
        found = c_uint32()
        get_id = getattr(self.library, "cuptiGetGraphExecId", None)
        return None if get_id is None or get_id(c_void_p(executable), byref(found)) else found.value

    @functools.cached_property
    def call_names(self) -> dict[tuple[int, int], str]:
        """The calls that launch work, wait for it or capture it, by record kind and callback id."""
        names, text = {}, c_char_p()
        for kind, domain in _DOMAIN.items():
            for callback in range(1, _MOST_CALLBACK_IDS):
                if self.library.cuptiGetCallbackName(domain, callback, byref(text)):
                    break
                if _WORTH_RECORDING.search(name := (text.value or b"").decode()):
                    names[kind, callback] = call_name(name)
        return names

    def set_recording(self, on: bool) -> None:
        # Enabling only the calls that we keep (cuptiActivityEnableRuntimeApi) gave no records at all on CUPTI 13.0.
        for kind in _KINDS:
            self.call("cuptiActivityEnable" if on else "cuptiActivityDisable", kind)

    def flush(self, *, forced: bool) -> None:
        """Never waits for the GPU. Unless forced, CUPTI keeps each buffer that holds a record of unfinished work."""
        self.call("cuptiActivityFlushAll", _FLUSH_FORCED if forced else 0)

    def take_dropped(self) -> int:
        dropped = c_size_t()
        self.library.cuptiActivityGetNumDroppedRecords(None, 0, byref(dropped))
        return dropped.value

    def thread_id(self, thread: threading.Thread | HostThread) -> int:
        """As this CUPTI writes it into call records."""
        uses_system_ids = c_int()
        self.library.cuptiGetThreadIdType(byref(uses_system_ids))
        return ((thread.native_id if uses_system_ids.value else thread.ident) or 0) & 0xFFFFFFFF


def call_name(callback_name: str) -> str:
    """As the program spells the call, without CUPTI's suffixes for versions and per-thread streams."""
    return re.sub(r"(_v\d+|_pt[sd][sz])+$", "", callback_name)


@functools.cache
def load() -> Cupti:
    return Cupti(*locate.open_library())
