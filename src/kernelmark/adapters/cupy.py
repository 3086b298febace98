"""Hooks on CuPy's streams, for `km.enable`."""

from __future__ import annotations

import sys
from typing import Any

from kernelmark.adapters import host, streams
from kernelmark.adapters.patches import Function, Patches, SharedPatches
from kernelmark.cuda import driver

_watches: dict[int, tuple[streams.Watch, Any]] = {}


class _LabelledGraph:
    """Stands in for `cupy.cuda.Graph`, a C type whose `launch` cannot be hooked."""

    def __init__(self, graph: Any, watch: streams.Watch) -> None:
        self._graph = graph
        self._watch = watch

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self._graph)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._graph, name)

    def launch(self, stream: object = None) -> object:
        if not host.replays_are_observed():
            return self._graph.launch(stream)
        with self._watch.replaying():
            return self._graph.launch(stream)


def _beginning(begin: Function) -> Function:
    def begin_capture(stream: Any, *args: object, **kwargs: object) -> None:
        begin(stream, *args, **kwargs)
        _watches[stream.ptr] = watch, _ = streams.Watch(stream, None), hooks.hold()
        streams.begin(watch)

    return begin_capture


def _ending(end: Function) -> Function:
    def end_capture(stream: Any) -> object:
        if stream.ptr not in _watches:
            return end(stream)
        watch, let_go = _watches.pop(stream.ptr)
        let_go()
        draft = streams.finish(watch)
        graph = end(stream)
        if captured := streams.register(watch, draft):
            captured.add_executable(driver.load().exec_id(graph.graphExec))
        return _LabelledGraph(graph, watch)

    return end_capture


def _install(patches: Patches) -> None:
    cuda = sys.modules["cupy"].cuda
    for stream_class in cuda.Stream, cuda.ExternalStream:
        patches.wrap(stream_class, "begin_capture", _beginning)
        patches.wrap(stream_class, "end_capture", _ending)


hooks = SharedPatches(_install)
