"""Choosing which captures get labels, and saving the labels."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from kernelmark.adapters import cupy as cupy_graphs
from kernelmark.adapters.imports import when_imported
from kernelmark.adapters.options import Options
from kernelmark.adapters.streams import Watch
from kernelmark.capture import registry
from kernelmark.capture.values import plain_text
from kernelmark.formats.output import StrPath
from kernelmark.model.errors import KernelmarkError


@contextlib.contextmanager
def graph(
    cuda_graph: Any,
    *args: Any,
    name: str | None = None,
    modules: bool | None = None,
    ops: bool | None = None,
    collectives: bool | None = None,
    backward: bool | None = None,
    **kwargs: Any,
) -> Iterator[None]:
    """`torch.cuda.graph`, with labels. It takes the same arguments, a `name` for reports, and `enable`'s options.

    An option that is left out is as `enable` set it.
    """
    if not hasattr(cuda_graph, "capture_begin"):
        raise KernelmarkError(
            f"km.graph takes a torch.cuda.CUDAGraph, not a {type(cuda_graph).__name__}. "
            "For another framework, begin the capture yourself and use km.watch(stream)."
        )
    from kernelmark.adapters.torch import graphs as torch_graphs

    given = {"modules": modules, "ops": ops, "collectives": collectives, "backward": backward}
    options = (_enabled[-1].options if _enabled else Options())._asdict()
    options |= {key: value for key, value in given.items() if value is not None}
    with torch_graphs.capture(cuda_graph, args, kwargs, torch_graphs.Request(Options(**options), _title(name))):
        yield


def watch(stream: object, *, name: str | None = None) -> Watch:
    """Label a capture that has begun on `stream`: any object with `__cuda_stream__`, or a raw handle.

    Put all the captured work inside the block, and end the capture after it.
    """
    return Watch(stream, _title(name))


def _title(name: object) -> str | None:
    return None if name is None else plain_text(str(name))


class Enabled:
    """What `enable` returns. As a context manager, it undoes that call at the end of the block."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self._undo = contextlib.ExitStack()
        self._undo.callback(when_imported("torch", self._hook_torch))
        self._undo.callback(when_imported("cupy", lambda: self._undo.callback(cupy_graphs.hooks.hold())))
        _enabled.append(self)
        self._undo.callback(_enabled.remove, self)

    def _hook_torch(self) -> None:
        from kernelmark.adapters.torch import graphs as torch_graphs

        self._undo.enter_context(torch_graphs.watch_all(self.options))

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        self._undo.close()


_enabled: list[Enabled] = []


def enable(*, modules: bool = False, ops: bool = False, collectives: bool = True, backward: bool = True) -> Enabled:
    """Label every capture that PyTorch or CuPy begins from now on, whoever asks for it.

    modules: a scope for each `nn.Module`, `record_function` and NVTX range, in compiled code too.
    ops: each kernel's op, shapes, dtypes, FLOPs, bytes and source line.
    collectives: the fields of collectives, and a lane per process group.
    backward: backward kernels get the scope of their forward op.
    """
    return Enabled(Options(modules, ops, collectives, backward))


def is_enabled() -> bool:
    return bool(_enabled)


def disable() -> None:
    """Undo every `enable`. Graphs that were labelled stay labelled."""
    while _enabled:
        _enabled[-1].__exit__()


def save_labels(path: StrPath) -> None:
    """Write the labels of every graph captured so far, to join with a trace later on any machine."""
    registry.save(path)


def clear_labels() -> None:
    """Forget every graph captured so far. Labels are otherwise kept for good, even once their graph is destroyed."""
    registry.clear()
