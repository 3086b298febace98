"""Gives each graph the probes that find its first NaN.

Some NaNs are meant, and three rules leave those out. One counts only if it reaches a result of the graph, in a row that
cannot be padding. Under a loss scaler, one in the gradients must also last for longer than an overflow does.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Collection
from ctypes import c_size_t, c_uint64, c_void_p

import msgspec

from kernelmark.checking import dataflow, nan_kernels, nan_plan
from kernelmark.checking.accesses import Framework
from kernelmark.checking.nan_kernels import WORD
from kernelmark.checking.nan_plan import Check
from kernelmark.cuda import calls
from kernelmark.model.errors import log_debug, warn_once
from kernelmark.probes.kernels import LoadedKernels, Place
from kernelmark.probes.kinds import CapturedGraph, GraphProbes, ProbeKind
from kernelmark.record import nan_words
from kernelmark.record.check_messages import Message, Watched
from kernelmark.record.nan_words import CheckWord, Header
from kernelmark.record.shared_words import SharedWords

OVERFLOW_REPLAYS = 1000
"""A loss scaler halves its scale after each step that overflows. This allows for 16 halvings of 64 replays a step."""
_ALLOCATION_BYTES = 1 << 21
"""The driver takes this much for any smaller allocation."""

_Shape = tuple[int, ...]


def real_share(shape: _Shape, family: Collection[_Shape]) -> float:
    """Return how much of a result, from its start, cannot be padding. `family` has its shapes in a model's graphs.

    A program pads a batch only up to the next size that it has a graph for."""
    axes = [axis for axis in range(len(shape)) if any(other[axis] != shape[axis] for other in family)]
    if not axes:
        return 1
    axis = axes[-1]
    smaller = max((other[axis] for other in family if other[axis] < shape[axis]), default=0)
    return (smaller + 1) / math.prod(shape[: axis + 1])


def _first_row_share(shape: _Shape) -> float:
    """Return the share of a tensor that its first row takes. A batch has at least one real row."""
    return 1 / next((size for size in shape[:-1] if size > 1), 1)


class _StateMemory:
    """Hands out zeroed GPU memory in one context. It is never freed, since that would synchronise."""

    def __init__(self, kernels: LoadedKernels) -> None:
        self._kernels = kernels
        self._next = self._end = 0

    def take(self, size: int) -> int:
        if self._next + size > self._end:
            driver, stream = self._kernels.driver, c_void_p(self._kernels.upload_stream)
            total = max(size, _ALLOCATION_BYTES)
            self._next = calls.made(driver, "cuMemAlloc_v2", c_size_t(total))
            self._end = self._next + total
            driver.call("cuMemsetD8Async", c_uint64(self._next), 0, c_size_t(total), stream)
            driver.call("cuStreamSynchronize", stream)
        self._next += size
        return self._next - size


class _ScannedGraph(GraphProbes):
    """The scans of one graph. They run in every launch, so this only has to warn when they cannot."""

    def __init__(self, name: str) -> None:
        self._name = name

    def start(self, why_not: str | None) -> None:
        if why_not is not None:
            self.lose(why_not)

    def lose(self, why: str) -> None:
        warn_once(f"--check looks for no NaNs in {self._name}, because {why}.", key=f"no NaNs: {why}")


class NanChecks(ProbeKind):
    """The kind of probe that finds the first NaN in a replay."""

    activity = "Checking for NaNs"

    def __init__(
        self, framework: Framework, words: SharedWords, write: Callable[[Message], None], *, every_kernel: bool
    ) -> None:
        self._framework, self._words, self._write, self._every_kernel = framework, words, write, every_kernel
        self._lock = threading.Lock()
        self._memory: dict[LoadedKernels, _StateMemory] = {}
        self._families: dict[object, dict[_Shape, list[tuple[int, memoryview]]]] = {}
        """The same result in the graphs of one model. For each shape, the size and the words of those that have it."""

    def attach(self, graph: CapturedGraph) -> GraphProbes | None:
        if (accesses := self._framework.accesses_of(graph)) is None:
            return None
        probes = _ScannedGraph(graph.captured.graph.name)
        if graph.why_not is not None:
            return probes
        checks, scans = nan_plan.plan(graph, dataflow.outputs_of(accesses), every_kernel=self._every_kernel)
        log_debug(f"{graph.captured.graph.name}: {len(graph.nodes)} nodes, {len(scans)} scans, {len(checks)} outputs.")
        if not any(check.is_result for check in checks):
            return None
        words = self._words.take(len(Header) + len(CheckWord) * len(checks))
        with self._lock:
            memory = self._memory.setdefault(graph.kernels, _StateMemory(graph.kernels))
            state = memory.take(WORD * (nan_kernels.STATE_WORDS + nan_kernels.STATE_WORDS_PER_CHECK * len(checks)))
            self._write_rules(checks, words.view[len(Header) :])
        details = msgspec.Raw(msgspec.json.encode([check.described for check in checks]))
        self._write(Watched(nan_words.TOPIC, graph.captured.number, words.index, details))

        tensors = [(check.tensor, nan_kernels.code_address(state, at)) for at, check in enumerate(checks)]
        leaves = tuple(node for node in range(len(graph.nodes)) if not graph.after(node).children)
        probes.probes = [
            *(nan_kernels.scan(graph.after(node), [tensors[at] for at in taken]) for node, taken in scans),
            nan_kernels.verdict(Place(leaves, ()), state, self._words.address(words), len(checks)),
        ]
        return probes

    def _write_rules(self, checks: list[Check], words: memoryview) -> None:
        """Tell the verdict kernel which checks are entries and which are results, and for how long a NaN may last."""
        # Megatron, DeepSpeed and Apex have scalers of their own, which show only in the type of the gradients.
        is_scaled = self._framework.scales_losses or any(
            check.spot.is_backward and check.tensor.dtype == "float16" for check in checks
        )
        for at, check in enumerate(checks):
            own = words[len(CheckWord) * at : len(CheckWord) * (at + 1)]
            if check.is_result:
                may_overflow = is_scaled and (check.spot.is_backward or _follows_backward(checks, at))
                own[CheckWord.PATIENCE] = OVERFLOW_REPLAYS if may_overflow else 1
                self._join_family((checks[0].spot, check.spot, len(check.tensor.shape)), check, own)
            elif check.is_entry:
                own[CheckWord.PATIENCE] = nan_words.ENTRY

    def _join_family(self, key: object, result: Check, words: memoryview) -> None:
        """Add a result to its family, and write for the family's members how many of their bytes cannot be padding.

        The GPU reads these words at each NaN, so a later graph's size still counts for the earlier graphs."""
        family = self._families.setdefault(key, {})
        is_new = result.tensor.shape not in family
        family.setdefault(result.tensor.shape, []).append((result.described.bytes, words))
        for shape in family if is_new else [result.tensor.shape]:
            share = real_share(shape, family)
            # With one graph, the only sign of padding is a NaN that was in the later rows of the input already.
            share_if_nan_input = share if len(family) > 1 else _first_row_share(shape)
            for size, own in family[shape] if is_new else family[shape][-1:]:
                own[CheckWord.REAL_BYTES] = round(size * share)
                own[CheckWord.REAL_BYTES_IF_NAN_INPUT] = round(size * share_if_nan_input)


def _follows_backward(checks: list[Check], at: int) -> bool:
    """Whether a result may be computed from gradients, as their norm is. An optimizer may have a graph to itself."""
    return any(check.spot.is_backward for check in checks[:at]) or not any(check.spot.in_module for check in checks)
