"""Markers: tiny kernels that note in shared words how far a replay has come. `GraphWord` says what the words hold."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from kernelmark.checking.placement import place_markers
from kernelmark.model.errors import KernelmarkError, warn_once
from kernelmark.probes.kernels import Place, Probe, ProbeKernel
from kernelmark.probes.kinds import CapturedGraph, GraphProbes, ProbeKind
from kernelmark.record import messages
from kernelmark.record.check_messages import GraphMarked, GraphWord, Marker, MarkersFailed
from kernelmark.record.shared_words import WORD_BYTES, SharedWords, Words

_Write = Callable[[messages.Message], None]

_LAUNCHED, _UNMARKED, _UNMARKED_EARLIER = map(int, (GraphWord.LAUNCHED, GraphWord.UNMARKED, GraphWord.UNMARKED_EARLIER))
_CLEARING_THREADS = 128
"""The first marker's threads share out the words to clear, so that a graph with thousands of markers waits little."""
_LAST = 1_000
"""An `order` above any other kind's. At one place, markers follow all other probes, which belong to the work before
them."""


def _kernel(name: str, parameters: str, body: str, *, is_overlapping: bool = False) -> ProbeKernel:
    """Make a kernel whose `body` finds its first argument, an address, in %words."""
    version, target = ("7.8", "sm_90") if is_overlapping else ("7.0", "sm_60")
    declared = ", ".join(f".param .u64 argument{at}" for at in range(len(parameters)))
    ptx = f"""
.version {version}
.target {target}
.address_size 64
.visible .entry {name}({declared}) {{
  .reg .u64 %words, %value, %count, %at;
  .reg .u32 %thread;
  .reg .pred %is_done;
  ld.param.u64 %words, [argument0];
  {body}
  ret;
}}
"""
    return ProbeKernel(name.encode(), ptx.encode(), parameters)


_STORE_ONE = "mov.u64 %value, 1; st.volatile.u64 [%words], %value;"
MARKER = _kernel("kernelmark_marker", "Q", _STORE_ONE)._replace(
    # The next kernel must not start before the marker is stored, or its fault would be blamed on the scope before.
    overlapping=_kernel(
        "kernelmark_marker",
        "Q",
        f"griddepcontrol.wait; {_STORE_ONE} griddepcontrol.launch_dependents;",
        is_overlapping=True,
    )
)
"""Its argument is the address of its own word."""

FIRST_MARKER = _kernel(
    "kernelmark_first_marker",
    "QQ",
    f"""
  ld.param.u64 %count, [argument1];
  mov.u32 %thread, %tid.x;
  cvt.u64.u32 %at, %thread;
CLEAR:
  setp.ge.u64 %is_done, %at, %count;
  @%is_done bra BEGIN;
  mad.lo.u64 %value, %at, {WORD_BYTES}, %words;
  st.volatile.u64 [%value+{WORD_BYTES * GraphWord.FIRST_MARKER}], 0;
  add.u64 %at, %at, {_CLEARING_THREADS};
  bra CLEAR;
BEGIN:
  setp.ne.u32 %is_done, %thread, 0;
  @%is_done ret;
  ld.volatile.u64 %value, [%words+{WORD_BYTES * GraphWord.BEGUN}];
  add.u64 %value, %value, 1;
  st.volatile.u64 [%words+{WORD_BYTES * GraphWord.FINISHED_AT}], 0;
  st.volatile.u64 [%words+{WORD_BYTES * GraphWord.BEGUN}], %value;
""",
)
"""Counts a replay and clears the markers. Its arguments are the address of the graph's words and the markers' count."""

LAST_MARKER = _kernel(
    "kernelmark_last_marker",
    "Q",
    f"mov.u64 %value, %globaltimer; st.volatile.u64 [%words+{WORD_BYTES * GraphWord.FINISHED_AT}], %value;",
)
"""Its argument is the address of the graph's words."""


class MarkedGraph(GraphProbes):
    """The markers of one graph, and the count of its launches.

    A graph that can have no probes still gets the first and the last marker, launched before and after it."""

    due = 0

    def __init__(self, graph: CapturedGraph, markers: list[Marker], words: Words, address: int, write: _Write) -> None:
        self._number, self._name = graph.captured.number, graph.captured.graph.name
        self._kernels, self._current_stream = graph.kernels, graph.current_stream
        self._markers, self._words, self._address, self._write = markers, words, address, write
        self._is_whole = False
        for kernel in FIRST_MARKER, LAST_MARKER:
            graph.kernels.function(kernel)
        self.probes = self._probes(graph) if graph.why_not is None else ()

    def _probes(self, graph: CapturedGraph) -> list[Probe]:
        """List the first marker, which precedes all roots, the inner ones, and the last, which follows all leaves."""
        nodes = set(range(len(graph.nodes)))
        roots = tuple(sorted(nodes - {child for _, child in graph.edges}))
        leaves = tuple(sorted(nodes - {parent for parent, _ in graph.edges}))
        first = Probe(
            FIRST_MARKER, Place((), roots), (self._address, len(self._markers)), threads=_CLEARING_THREADS, order=-_LAST
        )
        inner = [
            Probe(
                MARKER,
                graph.after(marker.node) if marker.is_after else graph.before(marker.node),
                (self._address + WORD_BYTES * (GraphWord.FIRST_MARKER + at),),
                order=_LAST,
            )
            for at, marker in enumerate(self._markers)
        ]
        return [first, *inner, Probe(LAST_MARKER, Place(leaves, ()), (self._address,), order=_LAST)]

    def start(self, why_not: str | None) -> None:
        if why_not is None:
            self._write(GraphMarked(self._number, self._words.index, self._markers))
        else:
            self.lose(why_not)

    def lose(self, why: str) -> None:
        self._is_whole = True
        self._write(GraphMarked(self._number, self._words.index, [], why))
        message = f"if {self._name} fails, --check can tell in which replay but not in which layer, because {why}."
        warn_once(message, key=f"check {why}")

    def before_launch(self, number: int, is_paused: bool) -> bool:
        words = self._words.view
        if is_paused:
            words[_UNMARKED] += 1
            return False
        words[_UNMARKED_EARLIER] = words[_UNMARKED]
        words[_LAUNCHED] += 1
        if self._is_whole:
            self._launch(FIRST_MARKER, self._address, 0)
        return self._is_whole

    def after_launch(self) -> None:
        self._launch(LAST_MARKER, self._address)

    def _launch(self, kernel: ProbeKernel, *arguments: int) -> None:
        # Every launch fails after a fault. That error is the program's, and its own launch raises it.
        with contextlib.suppress(KernelmarkError):
            self._kernels.launch(kernel, self._current_stream(), arguments)


class Markers(ProbeKind):
    """The kind of probe that finds where a replay faults or hangs."""

    activity = "Checking"

    def __init__(self, words: SharedWords, write: _Write, *, every_kernel: bool) -> None:
        self._words, self._write, self._every_kernel = words, write, every_kernel

    def attach(self, graph: CapturedGraph) -> MarkedGraph:
        markers = []
        if graph.why_not is None:
            size, described = len(graph.nodes), graph.captured.graph
            markers = place_markers(graph.labels, described, size, graph.edges, every_kernel=self._every_kernel)
        words = self._words.take(GraphWord.FIRST_MARKER + len(markers))
        return MarkedGraph(graph, markers, words, self._words.address(words), self._write)

    def on_failure(self, error: Exception) -> None:
        self._write(MarkersFailed())
