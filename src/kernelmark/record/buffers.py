"""The buffers that CUPTI has filled, which the native library lends it and queues."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from ctypes import POINTER, c_bool, c_size_t, c_uint8, c_uint64, c_void_p

import numpy as np
from numpy.typing import NDArray

from kernelmark.cuda import native
from kernelmark.model.trace import Ints
from kernelmark.record.cupti import Cupti

BUFFER_BYTES = 4 << 20
MOST_QUEUED = 256
"""While this many wait for the decoder, the records of any further buffer are dropped and counted."""

BACKLOG = 16
"""This many full buffers wait for the end. Decoding holds the GIL, which would hold up the program's launches."""

_SMALLEST_RECORD = 8


class _FilledBuffer(ctypes.Structure):
    """The start of KmBuffer in native/buffers.h."""

    _fields_ = (("data", POINTER(c_uint8)), ("valid_bytes", c_size_t))


class BufferQueue:
    """Takes over CUPTI's buffer callbacks and its clock, of which a process has one set."""

    def __init__(self, cupti: Cupti) -> None:
        self._library = library = native.load()
        library.km_queue_take.restype = POINTER(_FilledBuffer)
        library.km_record_offsets.restype = c_size_t
        library.km_queue_close.restype = c_uint64
        library.km_buffers_lent.restype = c_bool
        # torch.profiler leaves CUPTI counting CPU cycles, and sets that clock again whenever it starts.
        cupti.call("cuptiActivityRegisterTimestampCallback", library.km_now)
        cupti.call("cuptiActivityRegisterCallbacks", library.km_buffer_requested, library.km_buffer_completed)
        if self.any_lent:
            # To a launch that was under way as the last recording ended. The queue is closed, so this discards it.
            cupti.flush(forced=True)
        library.km_queue_open(cupti.library.cuptiActivityGetNextRecord, c_size_t(BUFFER_BYTES), c_size_t(MOST_QUEUED))

    @property
    def any_lent(self) -> bool:
        """CUPTI keeps a buffer until the GPU has finished all the work that is recorded in it."""
        return bool(self._library.km_buffers_lent())

    def filled(self) -> Iterator[tuple[NDArray[np.uint8], Ints]]:
        """Each buffer's valid bytes and where its records begin, until `close`. A buffer is freed after its turn."""
        while buffer := self._library.km_queue_take(c_size_t(BACKLOG)):
            if size := buffer.contents.valid_bytes:
                offsets = np.empty(size // _SMALLEST_RECORD, np.int64)
                count = self._library.km_record_offsets(buffer, c_void_p(offsets.ctypes.data), c_size_t(len(offsets)))
                yield np.ctypeslib.as_array(buffer.contents.data, (size,)), offsets[:count]
            self._library.km_buffer_free(buffer)

    def close(self) -> int:
        """Returns the number of records that found no room."""
        return int(self._library.km_queue_close())
