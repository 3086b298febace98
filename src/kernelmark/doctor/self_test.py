"""Try one feature on a tiny graph, in a process of its own, and print the result as one line of JSON.

The result has "passed", "skipped" or "error", with a sentence for the user. Each test writes into a dict that it is
given, so that the facts it gathered before a failure are printed too.
"""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import json
import warnings
from collections.abc import Callable
from ctypes import byref, c_size_t, c_uint64, c_void_p
from functools import partial
from typing import Any

from kernelmark.cuda import driver, libraries, native
from kernelmark.model.errors import KernelmarkError
from kernelmark.model.labelled import Match
from kernelmark.model.text import counted
from kernelmark.record import cupti, locate, other_profilers
from kernelmark.runtime.capturing import graph, watch
from kernelmark.runtime.marks import mark
from kernelmark.runtime.monitor import monitor
from kernelmark.runtime.profiling import profile

_SCOPES = ("first", "second/inner", "third")
_REPLAYS, _SAMPLED_REPLAYS = 2, 10
_MULTIPLE_SUBSCRIBERS = 39
"""CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED."""


def _torch_with_gpu() -> Any:
    """Return the torch module if it is installed and sees a GPU, and otherwise None."""
    with contextlib.suppress(ImportError):
        torch = importlib.import_module("torch")
        return torch if torch.cuda.is_available() else None
    return None


def _capture_with_torch(torch: Any) -> Callable[[], object]:
    """Capture one kernel in each of `_SCOPES`, and return a function that replays the graph."""
    values, captured = torch.zeros(1024, device="cuda"), torch.cuda.CUDAGraph()
    with graph(captured):
        for name in _SCOPES:
            with mark(name):
                values.add_(1)
    # The function holds on to `values`, since the graph writes to that memory.
    return lambda: (captured.replay(), values)


def _capture_with_driver() -> Callable[[], object]:
    """Capture one memset in each of `_SCOPES`, without PyTorch, and return a function that replays the graph."""
    cuda = driver.load()
    context, stream, captured, executable, memory = c_void_p(), c_void_p(), c_void_p(), c_void_p(), c_uint64()
    cuda.call("cuInit", 0)
    cuda.call("cuDevicePrimaryCtxRetain", byref(context), 0)
    cuda.call("cuCtxSetCurrent", context)
    cuda.call("cuStreamCreate", byref(stream), 1)
    cuda.call("cuMemAlloc_v2", byref(memory), c_size_t(4096))
    cuda.call("cuStreamBeginCapture_v2", stream, 0)
    with watch(stream.value) as watched:
        for name in _SCOPES:
            with mark(name):
                cuda.call("cuMemsetD8Async", memory, 0, c_size_t(4096), stream)
    cuda.call("cuStreamEndCapture", stream, byref(captured))
    cuda.call("cuGraphInstantiateWithFlags", byref(executable), captured, c_uint64(0))

    def replay() -> None:
        with watched.replaying():
            cuda.call("cuGraphLaunch", executable, stream)

    return replay


def _end_to_end(recorder: str, outcome: dict[str, Any]) -> None:
    """Profile a few replays with the recorder "cupti" or "torch", and check that each event has its label."""
    torch = _torch_with_gpu()
    if recorder == "torch" and torch is None:
        outcome["skipped"] = "this build of torch sees no GPU"
        return
    outcome["runtime_major"] = locate.runtime_major()
    replay = _capture_with_torch(torch) if torch else _capture_with_driver()
    if recorder == "cupti":
        outcome["cupti_version"] = cupti.load().version
        # Raises here what `profile` would answer with a quiet change of recorder.
        cupti.load().check_version()
        native.load()
    with profile(recorder) as result:
        for _replay in range(_REPLAYS):
            replay()
    labelled = result._labelled
    events, attribution = labelled.replay >= 0, labelled.attribution
    labels = [attribution.table[row].text if row >= 0 else None for row in attribution.label[events].tolist()]
    if labels != [*_SCOPES] * _REPLAYS:
        raise KernelmarkError(f"Expected the labels {[*_SCOPES] * _REPLAYS}, got {labels}. {' '.join(result.warnings)}")
    matched_by = Match(attribution.match[events][0]).name.lower().replace("_", " ")
    outcome["passed"] = f"captured, replayed and labelled {len(labels)} events by {matched_by}"


def _counters(outcome: dict[str, Any]) -> None:
    """Check that hardware counters can be sampled. They need permission, so no samples means "skipped"."""
    replay = _capture_with_driver()
    with warnings.catch_warnings(record=True) as caught, profile(counters=True) as result:
        for _replay in range(_SAMPLED_REPLAYS):
            replay()
    if samples := sum(len(series.start) for series in result._labelled.trace.counters):
        outcome["passed"] = f"took {counted(samples, 'sample')} of DRAM bytes and of SM and tensor-core activity"
    else:
        outcome["skipped"] = " ".join(str(warning.message) for warning in caught) or "no sample was taken"


def _monitor(outcome: dict[str, Any]) -> None:
    """Check that the monitor times each scope inside a graph."""
    if (torch := _torch_with_gpu()) is None:
        outcome["skipped"] = "it times PyTorch's graphs, and this build of torch sees no GPU"
        return
    if not hasattr(torch.cuda.CUDAGraph, "raw_cuda_graph_exec"):
        outcome["skipped"] = "before PyTorch 2.9, it times each graph as a whole"
        return
    with monitor(every=1) as timers:
        replay = _capture_with_torch(torch)
        for _replay in range(_SAMPLED_REPLAYS):
            replay()
            torch.cuda.synchronize()
    timed = {row["label"] for row in timers.report().to_dict()["rows"]}
    if timers.warnings or not timed.issuperset(_SCOPES):
        raise KernelmarkError(f"Expected times for {list(_SCOPES)}, got {sorted(timed)}. {' '.join(timers.warnings)}")
    outcome["passed"] = f"timed {len(_SCOPES)} scopes inside a graph"


def _subscriber(outcome: dict[str, Any]) -> None:
    """Find out whether another tool holds CUPTI, which allows one subscriber.

    The only way to tell is to try to subscribe. That can keep torch.profiler from recording afterwards, so it is safe
    only in a process that does nothing else."""
    driver.load().call("cuInit", 0)
    if tool := other_profilers.injected_tool():
        outcome["subscriber"] = f"{tool} is attached"
        return
    library, handle = cupti.load().library, c_void_p()
    ignore = ctypes.CFUNCTYPE(None)(lambda: None)
    status = library.cuptiSubscribe(byref(handle), ignore, None)
    if status == _MULTIPLE_SUBSCRIBERS:
        outcome["subscriber"] = "a tool that is loaded into every process has subscribed to CUPTI"
    elif not status:
        library.cuptiUnsubscribe(handle)


_TESTS: dict[str, Callable[[dict[str, Any]], None]] = {
    "cupti": partial(_end_to_end, "cupti"),
    "torch": partial(_end_to_end, "torch"),
    "subscriber": _subscriber,
    "counters": _counters,
    "monitor": _monitor,
}


def main(test: str) -> None:
    """Run the test of this name, and print its result with the paths of the libcupti that it loaded."""
    outcome: dict[str, Any] = {}
    try:
        _TESTS[test](outcome)
    except Exception as error:
        outcome["error"] = str(error) or type(error).__name__
    print(json.dumps(outcome | {"libcupti": libraries.loaded("libcupti")}))
