"""What a host call or a host range is. Readers and the recorder say so, and no analysis looks at a producer's names."""

from __future__ import annotations

import enum
import functools
import re
from collections.abc import Iterable

import numpy as np

from kernelmark.model.arrays import Bools, Ints
from kernelmark.model.labels import REPLAY_MARKER
from kernelmark.model.text import scope_name

STEP_PREFIX = "ProfilerStep#"
"""torch.profiler's name for a step, which kernelmark's own steps share."""
MODULE_PREFIX = "nn.Module: "
"""A module's range may have this before its name, which timelines show and paths leave out."""


class CallKind(enum.IntEnum):
    """What a call into the runtime or the driver does."""

    OTHER = 0
    UNKNOWN = 1
    """The profiler did not know the call's name. Graph launches were among those, in old profilers."""
    KERNEL_LAUNCH = 2
    GRAPH_LAUNCH = 3
    HOST_LAUNCH = 4
    """Puts a host function in a stream."""
    MEMCPY = 5
    MEMSET = 6
    SYNCHRONIZE = 7
    BEGIN_CAPTURE = 8
    END_CAPTURE = 9
    EVENT_RECORD = 10
    EVENT_WAIT = 11
    """Makes a stream wait for an event. The host goes on."""
    GRAPH_EDIT = 12
    """Adds a node, an edge or a condition to a graph by hand."""


class RangeKind(enum.IntEnum):
    """What a range on a host thread stands for."""

    OP = 0
    """An operator that the dispatcher reports. The ops that it calls are part of it."""
    ANNOTATION = 1
    """The user's own: a mark, a `record_function` or an NVTX range."""
    MODULE = 2
    COMPOSITE_OP = 3
    """An operator that only calls others, which say more."""
    FUNCTION = 4
    """A compiled kernel or an autograd function. It stands in for an op until one turns up inside it."""
    BACKWARD = 5
    """All that autograd does for one node."""
    BACKWARD_NODE = 6
    """The node's own function. Old traces have no `BACKWARD` around it."""
    OPTIMIZER = 7
    """The optimizer's step."""
    DATA_LOADER = 8
    STEP = 9
    REPLAY_MARKER = 10
    """See `labels.REPLAY_MARKER`."""
    INTERNAL = 11
    """The producer's own bookkeeping."""
    PYTHON = 12
    """A function that samples found on the stack."""
    GC = 13
    """Garbage collection."""
    ASSIGNED = 14
    """A scope that work is put in, though the program has no such range open: its function, or its forward scope."""


SCOPE_KINDS = frozenset(
    {RangeKind.ANNOTATION, RangeKind.MODULE, RangeKind.OPTIMIZER, RangeKind.DATA_LOADER, RangeKind.ASSIGNED}
)
"""These add their name to the path, and their fields, for all that is launched inside them."""
OP_KINDS = frozenset({RangeKind.OP, RangeKind.COMPOSITE_OP, RangeKind.FUNCTION, RangeKind.BACKWARD_NODE})
"""One of these gives its name as the op, and its fields, to what is launched inside it."""
OVERLAY_KINDS = frozenset({RangeKind.PYTHON, RangeKind.GC})
"""These may partly overlap other ranges, so nothing lies in them and they lie in nothing."""

# The first that fits wins. CUDA's runtime, its driver and HIP differ only in prefixes and suffixes.
_CALL_WORDS = {
    CallKind.UNKNOWN: "^INVALID$",
    CallKind.BEGIN_CAPTURE: "BeginCapture|BeginRecapture",
    CallKind.END_CAPTURE: "EndCapture",
    CallKind.GRAPH_LAUNCH: "GraphLaunch",
    CallKind.GRAPH_EDIT: "GraphAdd|GraphConditional",
    CallKind.OTHER: "Graph",
    CallKind.EVENT_RECORD: "EventRecord",
    CallKind.EVENT_WAIT: "StreamWaitEvent",
    CallKind.HOST_LAUNCH: "LaunchHostFunc",
    CallKind.KERNEL_LAUNCH: "Launch",
    CallKind.MEMCPY: "Memcpy",
    CallKind.MEMSET: "Memset",
    CallKind.SYNCHRONIZE: "Synchronize",
}
_ANNOTATION_STARTS = {
    RangeKind.STEP: rf"{re.escape(STEP_PREFIX)}|execute_new_\d+_cached_\d+$",
    RangeKind.REPLAY_MARKER: re.escape(REPLAY_MARKER),
    RangeKind.INTERNAL: r"ProfilerStep\*|## Call CompiledFxGraph |PyTorch Profiler \(|\[param\|",
    RangeKind.OPTIMIZER: r"Optimizer\.step#",
    RangeKind.DATA_LOADER: r"enumerate\(DataLoader\)#",
}
_SERVER_STEPS = (
    r"execute_(\d+_)?context_(?P<prefill>\d+).*_generation_(?P<decode>\d+)",  # vLLM
    r"step\[(?P<mode>[A-Z][A-Z_0-9]*)[] ]",  # SGLang
    r"\[Executor\] _forward_step[^:]*: (?P<prefill>\d+) ctx reqs,.* (?P<decode>\d+) gen reqs",  # TensorRT-LLM
)
"""Each has the numbers of requests in the two phases, or a word for the kind of step."""
PREFILL_STEP = "prefill"
DECODE_STEP = "decode"
VERIFY_STEP = "target_verify"
"""In speculative decoding, the main model checks the tokens that the draft model proposed."""
DRAFT_UPDATE_STEP = "draft_extend"
"""Then the draft model takes in the tokens that were accepted. The name may go on with a version."""


@functools.lru_cache(4096)
def call_kind(name: str) -> CallKind:
    """Tell what a call of CUDA's runtime, its driver or HIP does, from its name."""
    return next((kind for kind, words in _CALL_WORDS.items() if re.search(words, name)), CallKind.OTHER)


def allocates(call: str) -> bool:
    """Tell whether a call takes GPU memory from the driver, and not from a pool."""
    return re.fullmatch(r"(cuda|hip)Malloc|(cu|hip)Mem(Alloc|Create|Map|SetAccess)(_v2)?", call) is not None


def frees(call: str) -> bool:
    """Tell whether a call gives GPU memory back to the driver."""
    return re.fullmatch(r"(cuda|hip)Free|(cu|hip)Mem(Free|Release|Unmap)(_v2)?", call) is not None


def call_kinds(names: Iterable[str]) -> Ints:
    """Make a table of the kind of each name. Indexed with `Calls.name`, it gives `Calls.kind`."""
    return np.array([call_kind(name) for name in names], np.int8)


@functools.lru_cache(4096)
def annotation_kind(name: str) -> RangeKind:
    """Tell the kind of a range that a program opened by name. Frameworks open such ranges too, whoever records them."""
    if step_kind(name):
        return RangeKind.STEP
    return next((kind for kind, start in _ANNOTATION_STARTS.items() if re.match(start, name)), RangeKind.ANNOTATION)


def step_kind(name: str) -> str | None:
    """Return the kind of an inference server's step, such as "decode", from its range's name. None for other names."""
    match = next(filter(None, (re.match(pattern, name) for pattern in _SERVER_STEPS)), None)
    if match is None:
        return None
    if mode := match.groupdict().get("mode"):
        return PREFILL_STEP if mode == "EXTEND" else mode.lower()
    phases = [phase for phase in (PREFILL_STEP, DECODE_STEP) if match[phase] != "0"]
    return "mixed" if len(phases) > 1 else phases[0] if phases else "idle"


def may_follow_an_empty_queue(name: str) -> bool:
    """Tell whether this is the name of a server's step that continues no request, so the server may have had none."""
    return step_kind(name) in (PREFILL_STEP, "idle") or re.fullmatch(r"execute_new_\d+_cached_0", name) is not None


def is_optimizers_scope(name: str) -> bool:
    """Tell whether a step of a path is one of an optimizer's methods, such as `step` or `zero_grad`."""
    return name.startswith("Optimizer.")


def updating_optimizer(name: str) -> str | None:
    """Return the optimizer's class, such as "AdamW", if a step of a path is an optimizer's update."""
    match = re.fullmatch(r"Optimizer\.step#(.+)\.step", name)
    return match[1] if match else None


def path_step(kind: int, name: str) -> str | None:
    """Return the name that a range adds to the path, or None if it adds none."""
    if kind == RangeKind.MODULE:
        name = name.removeprefix(MODULE_PREFIX)
    return scope_name(name) if kind in SCOPE_KINDS and name else None


def among(column: Ints, kinds: Iterable[int]) -> Bools:
    """Tell which rows of a column of kinds are one of `kinds`."""
    wanted = np.zeros(max(len(CallKind), len(RangeKind)), np.bool_)
    wanted[list(kinds)] = True
    return wanted[column]
