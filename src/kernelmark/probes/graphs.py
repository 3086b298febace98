"""The graphs that have probes: their further executables, and which of those each launch uses."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from ctypes import c_void_p
from typing import Any, NamedTuple, Protocol

from kernelmark.capture.registry import Captured
from kernelmark.cuda import calls
from kernelmark.cuda import driver as cuda
from kernelmark.model.errors import KernelmarkError, warn_of_failure, without_frames
from kernelmark.model.labels import Labels
from kernelmark.probes import copies
from kernelmark.probes.copies import GraphCopy
from kernelmark.probes.kernels import LoadedKernels, Probe
from kernelmark.probes.kinds import NEVER, CapturedGraph, GraphProbes, ProbeKind

_NOT_COPIED = "the driver cannot copy a graph that has memory or conditional nodes"


class Variable(Protocol):
    """An integer in memory that can be read and written, such as a `ctypes.c_uint64`."""

    value: int


class Launcher(NamedTuple):
    """How a framework launches one graph."""

    current_stream: Callable[[], int]
    executable: Variable | None
    """The framework's own variable for the executable that it launches. We write another into it for one launch."""
    why_not: str | None
    """Why the graph can have no probes. It must be given if `executable` is not."""


class ProbedGraph:
    """One graph, with up to two executables beside its own: one for most launches, and one for sampled launches."""

    def __init__(self, owner: ProbedGraphs, variable: Variable | None, attached: dict[ProbeKind, GraphProbes]) -> None:
        self._owner, self._variable, self._attached = owner, variable, attached
        self._own = variable.value if variable else 0
        self._in_place: list[GraphProbes] = []
        self._usual: int | None = None
        """The executable with the probes that every launch has."""
        self._sampled: int | None = None
        """The one with the sampled probes as well."""
        self._retired: list[int] = []
        """Executables that are to be destroyed once no thread is launching."""
        self._launching: list[None] = []
        """It has an entry for each thread that is inside `launch`. A list needs no lock."""
        counters = (probes.counter for probes in attached.values() if probes.counter is not None)
        self.launches = next(counters, _new_counter())
        """It holds the number of launches so far. The framework's hook counts each before it is made."""
        self.due = _new_counter()
        """It holds the number of the next launch that must go through `launch`."""

    def start(self, kernels: LoadedKernels, copy: GraphCopy | None, why_not: str | None) -> None:
        """Make the executables, and tell each kind how that went."""
        if copy is not None and why_not is None:
            try:
                self._instantiate(kernels, copy)
            except KernelmarkError as error:
                self._retire(usual=True)
                why_not = f"it could not be given probes ({error})"
        self._in_place = [probes for probes in self._attached.values() if probes.probes and why_not is None]
        for kind, probes in list(self._attached.items()):
            with self._owner.guarding(kind):
                probes.start(why_not)
        self.update_due()

    def _instantiate(self, kernels: LoadedKernels, copy: GraphCopy) -> None:
        """Make the executables that the probes need. Each is made from a copy of its own, since that edits the copy."""
        usual: list[Probe] = []
        sampled: list[Probe] = []
        for probes in self._attached.values():
            (sampled if probes.is_sampled else usual).extend(probes.probes)
        if usual and sampled:
            if (second := copies.copy_graph(kernels.driver, copy.handle, copy.nodes)) is None:
                raise KernelmarkError("the driver did not copy it a second time")
            try:
                self._usual = copies.instantiate(kernels, second, usual, self._own)
            finally:
                second.destroy(kernels.driver)
        if sampled:
            self._sampled = copies.instantiate(kernels, copy, [*usual, *sampled], self._own)
        elif usual:
            self._usual = copies.instantiate(kernels, copy, usual, self._own)

    def update_due(self) -> None:
        """Work out `due` again. With probes that every launch has, every launch is due."""
        self.due[0] = 0 if self._usual else min([probes.due for probes in self._attached.values()], default=NEVER)

    def launch(self, replay: Callable[[Any], object], graph: object, is_paused: bool) -> object:
        """Call the framework's `replay(graph)` while its variable holds the right executable.

        Python raises KeyboardInterrupt at calls and in loops. So all that must be undone is done inside the `try`, and
        the `finally` undoes it before it calls anything else.
        """
        variable, executable = self._variable, None
        waiting: list[ProbeKind] = []
        try:
            self._launching.append(None)
            executable = self._before_launch(is_paused, waiting)
            if not executable or variable is None:
                return replay(graph)
            variable.value = executable
            try:
                return replay(graph)
            except Exception as error:
                failure = without_frames(error)
            # If the fault is the program's, its own executable raises it again. Otherwise it was ours.
            variable.value = self._own
            result = replay(graph)
            self._owner.fail(None, failure)
            return result
        finally:
            if executable and variable is not None:
                variable.value = self._own
            self._launching.pop()
            self._after_launch(waiting)

    def _before_launch(self, is_paused: bool, waiting: list[ProbeKind]) -> int | None:
        """Return which of our executables to launch, if any. `waiting` gets the kinds that await the launch's end."""
        number, is_sample = self.launches[0], False
        for kind, probes in list(self._attached.items()):
            try:
                if number >= probes.due and probes.before_launch(number, is_paused):
                    waiting.append(kind)
                    is_sample |= probes.is_sampled
            except Exception as error:
                self._owner.fail(kind, error)
        return None if is_paused else (is_sample and self._sampled) or self._usual

    def _after_launch(self, waiting: list[ProbeKind]) -> None:
        for kind in waiting:
            try:
                if (probes := self._attached.get(kind)) is not None:
                    probes.after_launch()
            except Exception as error:
                self._owner.fail(kind, error)
        self.update_due()
        self._destroy_retired()

    def lose_probes(self, why: str) -> None:
        """Launch the graph's own executable from now on."""
        self._retire(usual=True)
        lost, self._in_place = self._in_place, []
        for kind, probes in list(self._attached.items()):
            if probes in lost:
                with self._owner.guarding(kind):
                    probes.lose(why)
        self.update_due()

    def detach(self, kind: ProbeKind) -> None:
        """Take one kind's probes out of this graph."""
        if (probes := self._attached.pop(kind, None)) is None:
            return
        if probes in self._in_place:
            self._in_place.remove(probes)
            if probes.is_sampled:
                self._retire(usual=False)
            else:
                self.lose_probes("other probes, which shared its executable, were taken out")
        self.update_due()
        with self._owner.guarding(kind):
            probes.close()

    def close(self) -> None:
        """Destroy our executables, and detach every kind.

        They must go with the program's own, since NCCL's teardown waits for every graph that holds a communicator
        (https://github.com/pytorch/pytorch/issues/115388)."""
        self._retire(usual=True)
        self._in_place = []
        for kind in list(self._attached):
            self.detach(kind)

    def _retire(self, *, usual: bool) -> None:
        """Stop using the executable with the sampled probes, and with `usual` the other one too."""
        self._retired += filter(None, [self._sampled, self._usual if usual else None])
        self._sampled, self._usual = None, None if usual else self._usual
        self._destroy_retired()

    def _destroy_retired(self) -> None:
        # Another thread may be launching one of them.
        while self._retired and not self._launching:
            cuda.load().library.cuGraphExecDestroy(c_void_p(self._retired.pop()))


class ProbedGraphs:
    """All the kinds of probe that a process uses, and all the graphs that have any."""

    def __init__(self, labels: Callable[[], Labels]) -> None:
        self.kinds: list[ProbeKind] = []
        self.live: dict[int, ProbedGraph] = {}
        """By the key that the framework's adapter gives each."""
        self.launches = _new_counter()
        """It holds the number of launches of all these graphs."""
        self.captures = 0
        """How many captures have begun."""
        self._labels = labels
        self._kernels: dict[tuple[cuda.Driver, int], LoadedKernels] = {}
        """By driver and context."""

    def add(self, key: int, captured: Captured, copy: GraphCopy | None, launcher: Launcher) -> None:
        """Give a graph its probes, just after its capture. This edits `copy`, which the caller still owns."""
        driver = cuda.load()
        with calls.beside_captures(driver):
            if (context := (driver, calls.current_context(driver))) not in self._kernels:
                self._kernels[context] = LoadedKernels(driver)
            kernels, why_not = self._kernels[context], launcher.why_not or (None if copy else _NOT_COPIED)
            nodes, edges = (copy.nodes, copy.edges(driver)) if copy else ([], [])
            graph = CapturedGraph(captured, self._labels(), kernels, launcher.current_stream, nodes, edges, why_not)
            attached = {}
            for kind in self.kinds[:]:
                with self.guarding(kind):
                    if (probes := kind.attach(graph)) is not None:
                        attached[kind] = probes
            if attached:
                self.live[key] = ProbedGraph(self, launcher.executable, attached)
                self.live[key].start(kernels, copy, why_not)

    def remove(self, key: int) -> None:
        """Forget a graph that the program has dropped or reset."""
        if (graph := self.live.pop(key, None)) is not None:
            graph.close()

    def remove_kind(self, kind: ProbeKind) -> None:
        """Take one kind's probes out of every graph, and give later graphs none."""
        if kind in self.kinds:
            self.kinds.remove(kind)
            for key, graph in list(self.live.items()):
                if self.kinds:
                    graph.detach(kind)
                else:
                    self.remove(key)

    @contextlib.contextmanager
    def guarding(self, kind: ProbeKind | None = None) -> Iterator[None]:
        """Keep an error from the program, and remove the kind that caused it. Without a kind, remove them all."""
        try:
            yield
        except Exception as error:
            self.fail(kind, error)

    def fail(self, culprit: ProbeKind | None, error: Exception) -> None:
        """Warn of an error, and remove the kind that caused it, or every kind if that is not known."""
        for kind in [culprit] if culprit else self.kinds[:]:
            if kind in self.kinds:
                with contextlib.suppress(Exception):
                    kind.on_failure(error)
            warn_of_failure(kind.activity, error)
            self.remove_kind(kind)


def _new_counter() -> memoryview:
    """Make a 64-bit counter at a fixed address, which native code can use too."""
    return memoryview(bytearray(8)).cast("q")
