"""What a profiler saw, as columns. Every recorder and every reader yields these.

Times are integer nanoseconds after `Trace.origin_ns`. A column that indexes a table holds -1 for none.
Integer columns may be of any width that fits their values, and may be read-only.
"""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kernelmark.model.arrays import Bools as Bools
from kernelmark.model.arrays import Ints as Ints
from kernelmark.model.attribution import Attribution, Label, Verdict
from kernelmark.model.counters import CounterSamples
from kernelmark.model.facts import Facts, facts_in, framework_shown_by
from kernelmark.model.kinds import CallKind as CallKind
from kernelmark.model.kinds import RangeKind as RangeKind
from kernelmark.model.labels import Dim3, Fields
from kernelmark.model.memory import Memory
from kernelmark.model.run import Loop, Run
from kernelmark.model.server import Serving
from kernelmark.model.steps import Steps

UNTIMED = -1
"""The duration of an event that has no valid time. Its start means nothing."""


def no_ints() -> Ints:
    return np.empty(0, np.int64)


class Signature(NamedTuple):
    """What a GPU event shows of the node that made it. None is "the trace does not say"."""

    type: str
    """"kernel", "memcpy" or "memset"."""
    name: str
    grid: Dim3 | None = None
    block: Dim3 | None = None
    bytes: int | None = None


class Track(NamedTuple):
    """A row of the timeline, spelled as the trace spells it. Host threads have no device or stream."""

    pid: int | str
    tid: int | str
    device: int | None = None
    stream: int | None = None
    process: int = 0
    """Numbers the processes of one trace from 0. Correlation ids and graph ids hold only within one."""


@dataclass
class GpuEvents:
    """Kernels, copies and memsets, in file order."""

    start: Ints = field(default_factory=no_ints)
    duration: Ints = field(default_factory=no_ints)
    signature: Ints = field(default_factory=no_ints)
    track: Ints = field(default_factory=no_ints)
    correlation: Ints = field(default_factory=no_ints)
    graph_id: Ints = field(default_factory=no_ints)
    """The executable graph's id; 0 for work known to be eager; -1 where the trace does not say."""
    node_id: Ints = field(default_factory=no_ints)
    """The node's id within its graph; -1 where there is none."""
    fields: Ints = field(default_factory=no_ints)
    """Indexes `Trace.field_sets`: the collective fields that the profiler put on an eager kernel."""

    def __len__(self) -> int:
        return len(self.start)

    @property
    def timed(self) -> Bools:
        return self.duration >= 0


@dataclass
class Calls:
    """Calls into the runtime or the driver, of any name, in file order."""

    start: Ints = field(default_factory=no_ints)
    duration: Ints = field(default_factory=no_ints)
    name: Ints = field(default_factory=no_ints)
    track: Ints = field(default_factory=no_ints)
    correlation: Ints = field(default_factory=no_ints)
    signature: Ints = field(default_factory=no_ints)
    """The kernel that the call names in its own args, as ROCm's launches do."""
    kind: Ints = field(default_factory=no_ints)
    """A `CallKind`."""

    def __len__(self) -> int:
        return len(self.start)


@dataclass
class Ranges:
    """What host threads were doing, in file order."""

    start: Ints = field(default_factory=no_ints)
    duration: Ints = field(default_factory=no_ints)
    name: Ints = field(default_factory=no_ints)
    track: Ints = field(default_factory=no_ints)
    kind: Ints = field(default_factory=no_ints)
    """A `RangeKind`."""
    sequence: Ints = field(default_factory=no_ints)
    """Autograd's sequence number, which ties a backward op to its forward op."""
    fields: Ints = field(default_factory=no_ints)
    """Indexes `Trace.field_sets`: the user's own fields, and those that `fields` names."""

    def __len__(self) -> int:
        return len(self.start)


@dataclass
class NodeOrigins:
    """What a file says of where its graphs' nodes came from. One value per GPU event, and -1 where it says nothing."""

    graph: Ints
    """Indexes `graph_names`. Events with the same graph and node id have the same origin."""
    graph_names: list[str]
    call: Ints
    """Indexes `Trace.calls`: the call that made the node. The ranges around that are the node's scopes."""
    fields: Ints
    """Indexes `Trace.field_sets`: the node's own, where `SCOPES` gives further scopes."""
    in_body: Bools
    """The node lies in the body of a conditional node."""


@dataclass
class SourceFile:
    """The file that a trace was read from. A reader may extend this with what its format's writer needs."""

    path: str | os.PathLike[str]


class HostThread(NamedTuple):
    """A thread by its two ids. Autograd's threads have no `threading.Thread`."""

    ident: int
    native_id: int


class HostRange(NamedTuple):
    """A row for `Ranges`, as this process logs it. The times are on the clock of `time.time_ns`."""

    start_ns: int
    end_ns: int
    thread: HostThread
    kind: RangeKind
    name: str
    fields: Fields


@dataclass
class Trace:
    """One recording or file: its events as columns, the tables that they index, and what else it says."""

    name: str
    """The path or a description, for messages."""
    gpu: GpuEvents = field(default_factory=GpuEvents)
    calls: Calls = field(default_factory=Calls)
    ranges: Ranges = field(default_factory=Ranges)
    signatures: list[Signature] = field(default_factory=list)
    tracks: list[Track] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    """The names of calls and ranges."""
    field_sets: list[Fields] = field(default_factory=list)
    origin_ns: int = 0
    """What to add to a start to get the file's `ts`, in nanoseconds. See `epoch_ns` for the wall time."""
    header: dict[str, Any] = field(default_factory=dict)
    """The top-level keys besides "traceEvents", for readers and writers. All others ask `facts`."""
    partial: bool = False
    """The file was cut short, or the recorder dropped records."""
    arrival_order: bool | None = None
    """Whether `gpu` is in the order in which the profiler got the records. None where the source cannot tell."""
    embedded: Attribution | None = None
    """Labels that the file already carries, from kernelmark or from PyTorch."""
    verdict: Verdict | None = None
    """Goes with `embedded`, where kernelmark wrote the file and it still has all its GPU events."""
    origins: NodeOrigins | None = None
    """From other profilers, whose files need no label file."""
    source: SourceFile | None = None
    warnings: list[str] = field(default_factory=list)
    eager_labels: dict[int, Label] = field(default_factory=dict)
    """By correlation, for events that have no ranges to tell them. They come from other steps of a live recording."""
    counters: list[CounterSamples] = field(default_factory=list)
    """For each device that has any."""
    unwatched_step_ns: int | None = None
    """The median step before recording began."""
    run: Run | None = None
    """The whole run by the program's own clock, where `kernelmark run` followed its loops."""
    loops: list[Loop] = field(default_factory=list)
    """The program's loops that made steps in the window. The first is the one whose steps are the program's."""
    serving: Serving | None = None
    """The batches of an inference server whose engine `kernelmark run` knows."""
    memory: Memory | None = None
    """The peak of GPU memory and its holders, where kernelmark followed the allocator."""
    allocations: NDArray[Any] | None = None
    """Rows of `allocations.TRACED` in order of time, where torch.profiler ran with `profile_memory=True`."""
    stored_steps: Steps | None = None
    """The steps that were found when kernelmark wrote the file."""

    @property
    def facts(self) -> Facts:
        """The rank, the world size, the GPUs and so on. They are read anew each time, as a recorder adds to them."""
        return facts_in(self.header)

    def is_kernel(self) -> Bools:
        """Tell for each GPU event whether it is a kernel, and no copy or memset."""
        is_kernel: Bools = np.array([signature.type == "kernel" for signature in self.signatures], np.bool_)[
            self.gpu.signature
        ]
        return is_kernel

    @property
    def epoch_ns(self) -> int:
        """What to add to a start to get the host's wall time. It is cut to 62 bits, so that such sums fit a column."""
        return (self.facts.base_time_ns + self.origin_ns) % 2**62

    @property
    def framework(self) -> str | None:
        """The framework that ran, such as `facts.PYTORCH`. `Labelled.framework` also looks at the labels."""
        return self.facts.framework or framework_shown_by(self.names, self.field_sets)

    @property
    def sampled_from(self) -> int | None:
        """For a monitor's samples, how many launches they are from. They say nothing of kernels, steps or idle time."""
        return self.facts.sampled_launches
