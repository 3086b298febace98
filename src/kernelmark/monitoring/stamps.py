"""The host memory in which timers store their stamps, and the spacing of samples."""

from __future__ import annotations

import ctypes
import random
from collections import deque

import numpy as np

from kernelmark.cuda import calls, driver
from kernelmark.model.arrays import Ints
from kernelmark.monitoring.segments import MOST_SEGMENTS
from kernelmark.probes.timers import STAMP_BYTES

_COST_SHARE = 0.001
"""Unless the user says how often, samples are spaced to cost this much of the time that they are samples of."""
_HOST_COST_NS, _TIMER_COST_NS = 100_000, 1_500
"""What a sample costs, and what each of its timers adds."""
_LEAST_EVERY, _MOST_EVERY = 20, 2000
"""The bounds on that spacing. A long graph is sampled no more than it needs, and a tiny one still gets samples."""
_SLOTS = MOST_SEGMENTS + 2
_BLOCKS_PER_ALLOCATION = 256
"""Half a megabyte of pinned memory, so that a server's hundreds of graphs need only a few allocations."""


class Blocks:
    """Blocks of slots for stamps. One is used again only when the GPU has written all that it was to write there."""

    def __init__(self) -> None:
        self._free: deque[tuple[Ints, Ints]] = deque()
        """Each block with the stamps that are still awaited in it."""

    def take(self) -> Ints:
        """Return a block that the GPU will not write to any more, from a new allocation if there is none."""
        for _ in range(len(self._free)):
            block, awaited = self._free.popleft()
            if awaited.all():
                return block
            self._free.append((block, awaited))
        size = _SLOTS * _BLOCKS_PER_ALLOCATION
        memory = (ctypes.c_int64 * size).from_address(calls.host_memory(driver.load(), STAMP_BYTES * size))
        self._free.extend((block, block[:0]) for block in np.ctypeslib.as_array(memory).reshape(-1, _SLOTS))
        return self._free.pop()[0]

    def give_back(self, block: Ints, awaited: Ints) -> None:
        """Free a block. `awaited` is the part of it that is still zero because its stamps have yet to arrive."""
        self._free.append((block, awaited))


class Stamps:
    """The slots of one sample at a time: one before each segment, and two after the last, with nothing between them."""

    def __init__(self, blocks: Blocks, segments: int) -> None:
        self._blocks, self._block = blocks, blocks.take()
        self._values = self._block[: segments + 2].view(np.uint8).data.cast("q")
        self.addresses = [self._block.ctypes.data + STAMP_BYTES * at for at in range(segments + 2)]
        self.is_under_way = False

    def begin(self) -> None:
        """Start a sample, by clearing the slot whose stamp comes last."""
        self._values[-1] = 0
        self.is_under_way = True

    def take(self) -> memoryview | None:
        """End the sample that is under way and return its stamps, if its last one has arrived. This never waits."""
        if not self.is_under_way or not self._values[-1]:
            return None
        self.is_under_way = False
        return self._values

    def release(self) -> None:
        """Give the slots back. Do not use this object afterwards."""
        last = len(self._values) - 1
        self._blocks.give_back(self._block, self._block[last : last + self.is_under_way])
        self.is_under_way = False


class Spacing:
    """Says how many launches lie between one sample and the next."""

    _jitter = random.Random(0).randint
    """A generator of our own, because the program's random numbers must stay as they are."""

    def __init__(self, every: int | None) -> None:
        self._adapts, self._every = every is None, every or _LEAST_EVERY

    def distance(self) -> int:
        """Return the number of launches until the next sample. It varies, or a program with a period would show one
        phase."""
        return self._every + self._jitter(-(self._every // 2), self._every // 2)

    def adapt_to(self, stamps: memoryview) -> None:
        """Set the spacing from how long a sample took, unless the user has fixed it."""
        if self._adapts:
            cost = _HOST_COST_NS + _TIMER_COST_NS * len(stamps)
            wanted = cost / (_COST_SHARE * max(stamps[-1] - stamps[0], 1))
            self._every = int(min(max(wanted, _LEAST_EVERY), _MOST_EVERY))
