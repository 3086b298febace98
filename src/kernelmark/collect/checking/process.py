"""Checks one process of the run: follows its markers, and says and saves its failures."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import replace
from pathlib import Path

from kernelmark.api.result import Result
from kernelmark.collect.checking.finder import Finder, Findings
from kernelmark.collect.checking.graphs import CheckedGraph, GraphNames, failure_in
from kernelmark.collect.checking.nans import NanFinder
from kernelmark.collect.output import Outputs, is_stream, telling_of_failure
from kernelmark.match.join import label_trace
from kernelmark.model.errors import say, write_to_stderr
from kernelmark.model.failure import Check, Failure, FailureKind, as_header
from kernelmark.model.labelled import Labelled
from kernelmark.model.labels import Graph, Labels
from kernelmark.model.text import counted
from kernelmark.model.trace import Trace
from kernelmark.record import check_messages, messages
from kernelmark.record.check_messages import GraphWord
from kernelmark.record.faults import FAULTS
from kernelmark.record.settings import Settings
from kernelmark.record.shared_words import WordReader
from kernelmark.render.failure import failure_text, summary_of_check

_FINDERS: tuple[Callable[[Findings], Finder], ...] = (NanFinder,)

_MOST_OF_A_KIND = 3
"""A NaN spreads, and a freed tensor is read by each size's graph. The first few say all that there is to say."""
_EVERY_KERNEL = "To get the one kernel, run again with --every-kernel."
_USUAL_WAYS = {
    "fault": "To find a fault in eager code, set CUDA_LAUNCH_BLOCKING=1: the traceback then points at it.",
    "hang": "To find a hang in eager code, set CUDA_LAUNCH_BLOCKING=1, and read the stack with `py-spy dump`.",
}


class CheckedProcess:
    def __init__(self, process: int, journals: Path, settings: Settings, outputs: Outputs) -> None:
        self.process, self._settings, self._outputs = process, settings, outputs
        self.rank: int | None = None
        self.graphs: dict[int, CheckedGraph] = {}
        self.failures: list[Failure] = []
        self.notes: list[str] = []
        self.has_ended = self.has_faulted = self._have_markers_failed = False
        self.stands_since: float | None = None
        """If the GPU has a replay to do, since when the markers have not moved. It is on the monotonic clock."""
        self._first_seen: dict[Hashable, float] = {}
        """For each place in which a replay stands now, when it was first seen there."""
        self._moving: set[CheckedGraph] = set()
        self._reader = WordReader(journals, process)
        self._labels = Labels()
        self._fault: memoryview | None = None
        self._finders = [make(self) for make in _FINDERS]
        self._path: Path | None = None
        self._is_saved_whole = False

    def take(self, message: messages.Message) -> None:
        if isinstance(message, messages.Process):
            self.rank = message.rank
        elif isinstance(message, messages.GraphCaptured):
            self._labels.scopes += message.new_scopes
            self._labels.graphs.append(message.graph)
            self.graphs[message.number] = CheckedGraph(self._labels, len(self._labels.graphs) - 1)
        elif isinstance(message, messages.LabelsCleared):
            # The earlier graphs keep their labels, since they may still be replayed.
            self._labels = Labels()
        elif isinstance(message, check_messages.FaultsWatched):
            self._fault = self.words(message.word, 1)
        elif isinstance(message, check_messages.GraphMarked):
            graph = self.graphs[message.graph]
            graph.marked = message
            graph.words = self.words(message.first_word, GraphWord.FIRST_MARKER + len(message.markers))
        elif isinstance(message, check_messages.MarkersFailed):
            self._have_markers_failed = True
        elif isinstance(message, check_messages.Found):
            self.tell(message)
        for finder in self._finders:
            finder.take(message)

    def words(self, index: int, count: int) -> memoryview:
        return self._reader.view(index, count)

    def labels_of(self, graph: int) -> tuple[Labels, Graph]:
        return self.graphs[graph].labels, self.graphs[graph].graph

    def replay_number(self, graph: int, begun: int) -> int:
        return self.graphs[graph].replay_number(begun)

    def tell(self, found: check_messages.Found) -> None:
        earlier = [failure for failure in self.failures if failure.kind == found.kind]
        if len(earlier) >= _MOST_OF_A_KIND:
            return
        places = [(self.graphs[found.graph], found.nodes)]
        failure = failure_in(found.kind, found.what, places, self.names(), found.depth)
        failure.replay, failure.freed_at, failure.notes = found.replay, found.freed_at, list(found.notes)
        if not any(each.label == failure.label for each in earlier):
            self.add(failure)

    def add(self, failure: Failure, *, is_said: bool = True) -> None:
        """Save a failure at once, since whatever ends the job may end the collector too."""
        failure.rank = self.rank
        self.failures.append(failure)
        if is_said:
            write_to_stderr(failure_text(failure))
        self.save_so_far()

    def poll(self) -> None:
        for finder in self._finders:
            with telling_of_failure("Checking"):
                finder.poll()
        if self._fault is not None and (status := self._fault[0]) and not self.has_faulted:
            self.has_faulted = True
            # The driver can take seconds over a fault, which until then looks like a hang.
            self.failures = [failure for failure in self.failures if failure.kind != "hang"]
            self.add(self.stopped_at("fault", f"CUDA reported {FAULTS[status]}."))
        self._note_progress()

    def _note_progress(self) -> None:
        """Each replay under way has a clock of its own, since another stream's may go on while it hangs."""
        now, graphs = time.monotonic(), self.graphs.values()
        running = {graph: (graph, graph.progress()) for graph in graphs if graph.is_running}
        places: list[Hashable] = list(running.values())
        if not places and any(graph.is_queued for graph in graphs):
            places = [sum(graph.begun for graph in graphs)]
        self._moving = {graph for graph, place in running.items() if place not in self._first_seen}
        self._first_seen = {place: self._first_seen.get(place, now) for place in places}
        may_hang = not (self.has_faulted or self._have_markers_failed)
        self.stands_since = min(self._first_seen.values(), default=None) if may_hang else None

    def names(self) -> GraphNames:
        return GraphNames(self.graphs.values())

    def running(self) -> list[tuple[CheckedGraph, list[int]]]:
        """List the graphs that the GPU is in, each with the nodes that it may be in."""
        return [(graph, graph.running_nodes()) for graph in self.graphs.values() if graph.is_running]

    def last_finished(self) -> CheckedGraph | None:
        finished = [graph for graph in self.graphs.values() if graph.words[GraphWord.FINISHED_AT]]
        return max(finished, key=lambda graph: graph.words[GraphWord.FINISHED_AT], default=None)

    def stopped_at(self, kind: FailureKind, description: str) -> Failure:
        """Describe a failure that has stopped the GPU where it stands now."""
        places = [place for place in self.running() if kind == "fault" or place[0] not in self._moving]
        if not places:
            return Failure(kind, description, notes=[*self._outside_notes(), _USUAL_WAYS[kind]])
        failure = failure_in(kind, description, places, self.names())
        if whys := [graph.marked.why_whole for graph, _ in places if graph.marked and graph.marked.why_whole]:
            failure.notes = [f"The graph has no markers inside, because {whys[0]}."]
        elif len(failure.candidates) > 1 and not self._settings.every_kernel:
            failure.notes = [_EVERY_KERNEL]
        return failure

    def _outside_notes(self) -> list[str]:
        """Between the pieces of a model, the piece before tells the layer."""
        notes = []
        if (graph := self.last_finished()) is not None:
            ending = f", whose last scope is {scope}" if (scope := graph.last_scope()) else ""
            notes.append(
                f'The last replay to finish was replay {graph.replay:,} of "{self.names().name(graph)}"{ending}.'
            )
        if any(graph.marked and graph.marked.why_whole for graph in self.graphs.values()):
            notes.append("A graph that is checked only as a whole is not seen if the program launches it itself.")
        return [*notes, *self._unchecked_notes()]

    def _unchecked_notes(self) -> list[str]:
        notes = ["Not checked: the replays after kernelmark's own failure."] if self._have_markers_failed else []
        if graphs := sum(graph.marked is None for graph in self.graphs.values()):
            notes.append(f"Not checked: {counted(graphs, 'graph')}, which could not be given markers.")
        if replays := sum(graph.words[GraphWord.UNMARKED] for graph in self.graphs.values()):
            notes.append(f"Not checked: {counted(replays, 'replay')} during a profile or a capture.")
        return notes

    def _check(self) -> Check:
        marked = [graph for graph in self.graphs.values() if graph.marked is not None]
        whys = Counter(graph.marked.why_whole for graph in marked if graph.marked and graph.marked.why_whole)
        whole = [f"Checked only as a whole: {counted(count, 'graph')}, because {why}." for why, count in whys.items()]
        notes = [*whole, *self._unchecked_notes(), *self.notes]
        return Check(len(marked), sum(graph.begun for graph in marked), self.failures, notes)

    def save_so_far(self) -> None:
        if not self.has_ended and not is_stream(Path(self._settings.output)):
            with telling_of_failure("Saving the failure"):
                self._write(None)

    def save_with(self, samples: Labelled) -> Path:
        """Write the file for the last time, with the monitor's samples in it."""
        self._is_saved_whole = True
        return self._write(samples)

    def _write(self, samples: Labelled | None) -> Path:
        labelled = samples or label_trace(Trace(f"process {self.process}"), None)
        rank = {} if self.rank is None else {"distributedInfo": {"rank": self.rank}}
        header = rank | labelled.trace.header | as_header(self._check())
        result = Result(replace(labelled, trace=replace(labelled.trace, header=header)))
        if self._path is None:
            self._path = self._outputs.write_new(self.rank, self.process, result)
        else:
            self._outputs.write_again(self._path, result)
        return self._path

    def finish(self) -> None:
        """Write the file of a process that has ended, if it had a graph or a failure."""
        if self.graphs or self.failures:
            path = self._path if self._is_saved_whole and self._path else self._write(None)
            say(f"wrote {path}: {summary_of_check(self._check())}")
            self._outputs.tell_of_trace(path)
