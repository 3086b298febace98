"""Follows the events of PyTorch's caching allocator, through the one history that it keeps for the whole process.

    follower = history.follow()     # None where the allocator keeps no history
    reading = follower.read()       # the blocks that are allocated now, and the events since the last read
    follower.close()

The program may use that history too, at any time. It then has it as it asked for it, and we only read along. While
the history is on for us alone, the program sees it as off and empty.
"""

from __future__ import annotations

import contextlib
import threading
import time
from typing import Any

import torch

from kernelmark.adapters.patches import Function, Patches
from kernelmark.model.allocations import (
    ALLOCATED,
    DEFAULT_POOL,
    Block,
    Event,
    Pool,
    Reading,
    Rounding,
    Segment,
)
from kernelmark.model.errors import warn_on_failure

MOST_EVENTS = 100_000
"""How many are kept between two reads. That is a forward and a backward pass of a large model, and 0.1 s to read."""

_SWITCHES = "_cuda_record_memory_history", "_cuda_record_memory_history_legacy"


def _has_started_cuda() -> bool:
    """Whether PyTorch has initialised CUDA, or is doing so. The calls that were queued for the first use run in
    between."""
    return bool(torch.cuda._initialized or getattr(torch.cuda._tls, "is_initializing", False))


def keeps_history() -> bool:
    """Whether PyTorch uses a GPU with its own allocator. cudaMallocAsync and plugged-in ones keep no history."""
    if not _has_started_cuda() or not hasattr(torch._C, "_cuda_isHistoryEnabled"):
        return False
    return bool(torch._C._cuda_getAllocatorBackend() == "native")


def statistics() -> list[dict[str, Any]]:
    """Return each device's counters, as in `torch.cuda.memory_stats_as_nested_dict`. This makes no CUDA context."""
    return [torch._C._cuda_memoryStats(device) for device in range(torch._C._cuda_getDeviceCount())]


def allocations_so_far() -> int:
    return sum(device["allocation"]["all"]["allocated"] for device in statistics())


class Follower:
    """One user of the history. Each gets every event, whoever else reads."""

    def __init__(self, history: History) -> None:
        self._history = history
        self.unread: list[Event] = []
        self._allocations = allocations_so_far()

    def read(self, pool: Pool | None = None) -> Reading:
        """Return the allocated blocks, and the events since the last read. Naming a private pool reads only that,
        sooner."""
        with self._history.lock:
            allocations = allocations_so_far()
            reading = self._history.take(pool)
            reading.events, self.unread = self.unread, []
            expected, self._allocations = allocations - self._allocations, allocations
        reading.is_complete = sum(event.action == ALLOCATED for event in reading.events) >= expected
        return reading

    def close(self) -> None:
        self._history.release(self)


class History:
    """Shares PyTorch's history among our followers and the program, and keeps it on while anyone follows."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._followers: list[Follower] = []
        self._patches = Patches()
        self._is_ours = False
        """It is on because we turned it on."""
        self._is_our_call = False
        """Only the thread that holds the lock can see this set."""
        self._taken_until_ns = 0

    def follow(self) -> Follower | None:
        """Start to follow the events. This never initialises CUDA."""
        if not keeps_history():
            return None
        with self.lock:
            if self._followers:
                self.take(None)
            else:
                self._taken_until_ns = time.time_ns()
                self._turn_on_unless_it_is()
                self._hook()
            self._followers.append(follower := Follower(self))
            return follower

    def release(self, follower: Follower) -> None:
        with self.lock:
            if follower in self._followers:
                self._followers.remove(follower)
                if not self._followers:
                    self._patches.close()
                    self._turn_off_if_ours()

    def take(self, pool: Pool | None) -> Reading:
        """Hand the new events to every follower, and return the state without them."""
        with self.lock:
            snapshot = self._call(_snapshot, pool)
            events = [
                Event(entry["action"], device, entry.get("addr", 0), entry["size"], 1000 * entry["time_us"])
                for device, entries in enumerate(snapshot["device_traces"])
                for entry in entries
            ]
            if self._is_ours:
                # Switching it off empties it.
                self._turn_off_if_ours()
                self._turn_on_unless_it_is()
            else:
                events = [event for event in events if event.time_ns > self._taken_until_ns]
            self._taken_until_ns = time.time_ns()
            for follower in self._followers:
                follower.unread += events
                del follower.unread[:-MOST_EVENTS]
        return _state_in(snapshot, pool)

    def state(self) -> Reading:
        """Read the blocks that are allocated now, without following."""
        with self.lock:
            return _state_in(self._call(_snapshot, None), None)

    def _call(self, function: Function, *args: object, **kwargs: object) -> Any:
        """Call PyTorch past our own hooks."""
        self._is_our_call = True
        try:
            return function(*args, **kwargs)
        finally:
            self._is_our_call = False

    def _turn_on_unless_it_is(self) -> None:
        if not self._call(torch._C._cuda_isHistoryEnabled):
            record = torch.cuda.memory._record_memory_history
            self._call(record, "all", context=None, stacks="python", max_entries=MOST_EVENTS)
            self._is_ours = True

    def _turn_off_if_ours(self) -> None:
        if self._is_ours:
            self._is_ours = False
            self._call(torch.cuda.memory._record_memory_history, None, context=None, stacks="python")

    def _hook(self) -> None:
        for name in _SWITCHES:
            self._patches.wrap(torch._C, name, self._yielding_to_program)
        self._patches.wrap(torch._C, "_cuda_isHistoryEnabled", self._hiding_our_use)
        self._patches.wrap(torch._C, "_cuda_memorySnapshot", self._without_our_events)

    def _yielding_to_program(self, switch: Function) -> Function:
        """Wrap a function that turns the history on or off, so that we read our events and step aside first."""

        def switch_for_program(*args: object, **kwargs: object) -> object:
            with self.lock, contextlib.ExitStack() as afterwards:
                if self._followers and not self._is_our_call:
                    with warn_on_failure("Reading the allocator's history"):
                        self.take(None)
                        self._turn_off_if_ours()
                        afterwards.callback(self._turn_on_unless_it_is)
                return switch(*args, **kwargs)

        return switch_for_program

    def _hiding_our_use(self, is_enabled: Function) -> Function:
        """Wrap the question whether the history is on, so that the program hears no while it is on for us alone."""

        def is_enabled_for_program() -> bool:
            with self.lock:
                return bool(is_enabled()) and (self._is_our_call or not self._is_ours)

        return is_enabled_for_program

    def _without_our_events(self, take_snapshot: Function) -> Function:
        """Wrap the taking of a snapshot, so that the program gets no events that it did not ask for."""

        def snapshot_for_program(*args: object, **kwargs: object) -> object:
            with self.lock:
                snapshot = take_snapshot(*args, **kwargs)
                if self._is_ours and not self._is_our_call:
                    snapshot["device_traces"] = [[] for _ in snapshot["device_traces"]]
                    snapshot["external_annotations"] = []
                return snapshot

        return snapshot_for_program


def _snapshot(pool: Pool | None) -> Any:
    if pool is not None:
        # PyTorch 2.7 cannot pick a pool.
        with contextlib.suppress(TypeError):
            return torch._C._cuda_memorySnapshot(pool)
    return torch.cuda.memory._snapshot()


def _state_in(snapshot: dict[str, Any], pool: Pool | None) -> Reading:
    segments = [segment for segment in map(_segment, snapshot["segments"]) if pool in (None, segment.pool)]
    return Reading(segments, [], rounding=_rounding(snapshot.get("allocator_settings", {})))


def _segment(segment: dict[str, Any]) -> Segment:
    blocks = [
        Block(block["address"], block["size"], block["requested_size"])
        for block in segment["blocks"]
        if block["state"] == "active_allocated"
    ]
    first, second = segment.get("segment_pool_id", DEFAULT_POOL)
    is_expandable = segment.get("is_expandable", False)
    return Segment(segment["device"], segment["address"], segment["total_size"], (first, second), is_expandable, blocks)


def _rounding(settings: dict[str, Any]) -> Rounding:
    """Read, from the allocator's settings, how it rounds the size of a request."""
    largest = settings.get("max_split_size", -1)
    divisions = {int(mib): count for mib, count in settings.get("roundup_power2_divisions", {}).items() if count > 1}
    return Rounding(largest if 0 < largest < 2**62 else None, divisions)


history = History()
"""PyTorch has one history, so the process has one owner of it."""
