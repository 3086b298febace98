"""The two recorders, behind one interface. Each starts when it is created."""

from __future__ import annotations

import contextlib
import importlib.util
import sys
import threading
from collections.abc import Callable
from typing import Protocol

from kernelmark.adapters import host
from kernelmark.capture import watcher
from kernelmark.capture.launches import Launch
from kernelmark.model.errors import KernelmarkError, warn_once
from kernelmark.model.labelled import Labelled
from kernelmark.record.other_profilers import BusyError
from kernelmark.record.recorder import Recorder
from kernelmark.runtime import torch_traces
from kernelmark.runtime.joining import join

RECORDERS = ("cupti", "torch")
_TORCH_IS_ACTIVE = "torch.profiler is active. Stop it first, or label its trace with km.export_chrome_trace."


class Recording(Protocol):
    def can_stop_here(self) -> bool: ...

    def note(self, launch: Launch) -> None: ...

    def stop(self) -> Labelled: ...


class CuptiRecording:
    def __init__(self, max_events: int, make_way: Callable[[], None]) -> None:
        """`make_way` must stop this recording. It is called if torch.profiler is about to start."""
        if host.torch_holds_cupti():
            raise BusyError(_TORCH_IS_ACTIVE)
        self._recorder = Recorder(max_events)
        self._launches: list[Launch] = []
        self._max_events = max_events
        self._distributed = host.distributed_info()
        self._held = contextlib.ExitStack()
        host.range_recorders.append(self._recorder.add_range)
        self._held.callback(host.range_recorders.remove, self._recorder.add_range)
        if "torch" in sys.modules:
            from kernelmark.adapters.torch import profiler as torch_profiler

            self._held.enter_context(torch_profiler.before_any_start(make_way))

    def can_stop_here(self) -> bool:
        return True

    def note(self, launch: Launch) -> None:
        if len(self._launches) < self._max_events:
            self._launches.append(launch)

    def stop(self) -> Labelled:
        self._held.close()
        self._recorder.stop(wait=not watcher.watching and not host.is_capturing())
        trace = self._recorder.finish()
        if distributed := host.distributed_info() or self._distributed:
            trace.header["distributedInfo"] = distributed
        return join(trace, self._launches, same_clock=True)


class TorchRecording:
    def __init__(self) -> None:
        if "torch" not in sys.modules and importlib.util.find_spec("torch") is None:
            raise KernelmarkError("Recording with torch.profiler needs PyTorch. Install it, or use the CUPTI recorder.")
        if host.torch_holds_cupti():
            raise BusyError(_TORCH_IS_ACTIVE)
        Recorder.refuse_if_busy()
        from kernelmark.adapters.torch import profiler as torch_profiler

        self._profiler = torch_profiler.start()
        self._thread = threading.current_thread()

    def can_stop_here(self) -> bool:
        """torch.profiler belongs to its thread, and backward graphs are replayed on another."""
        return threading.current_thread() is self._thread

    def note(self, launch: Launch) -> None:
        """Launches under torch.profiler are logged whoever started it."""

    def stop(self) -> Labelled:
        self._profiler.stop()
        return torch_traces.label_profiler(self._profiler)


def start(recorder: str, max_events: int, make_way: Callable[[], None]) -> Recording:
    if recorder == "torch":
        return TorchRecording()
    try:
        return CuptiRecording(max_events, make_way)
    except BusyError:
        raise
    except KernelmarkError as error:
        if "torch" not in sys.modules:
            raise
        warn_once(f"{error} Recording with torch.profiler instead.")
        return TorchRecording()
