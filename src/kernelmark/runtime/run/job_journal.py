"""Writes the journal of this process: its labels, its loops and steps, and the monitor's samples."""

from __future__ import annotations

import os
from pathlib import Path

from kernelmark.adapters import host
from kernelmark.capture.registry import Captured
from kernelmark.model.labels import Scope
from kernelmark.model.run import StepState
from kernelmark.record import messages
from kernelmark.record.journal_folders import new_job_journal
from kernelmark.runtime.loops.tracker import Step
from kernelmark.runtime.loops.tree import Loop
from kernelmark.runtime.timing import local_rank

_SHORTEST_MESSAGE_NS = 250_000
"""Steps that are shorter share a message, or the collector could not keep up with a loop of bare replays."""


class JobJournal(messages.MessageWriter):
    def __init__(self, journals: Path, started_ns: int) -> None:
        super().__init__(new_job_journal(journals, os.getpid(), started_ns))
        self._started_ns = started_ns
        self.signals = self.new_counter()[1]
        """It changes whenever the signal of `--signal` comes. It must be the first counter."""
        self._short_steps: messages.Steps | None = None
        self.describe_process()

    def describe_process(self) -> None:
        self.write(messages.Process(self._started_ns, host.distributed_info().get("rank"), local_rank()))

    def graph_added(self, captured: Captured, new_scopes: list[Scope]) -> None:
        self.describe_process()
        self.write(messages.GraphCaptured(captured.number, captured.graph, new_scopes))

    def labels_cleared(self) -> None:
        self.write(messages.LabelsCleared())

    def loop_found(self, loop: Loop) -> None:
        self.write(messages.LoopFound(loop.source, loop.last_line, loop.parent.number if loop.parent else None))

    def write_step(self, step: Step, state: StepState, thread: int) -> None:
        loop, start_ns, end_ns, turns, signature, trains, is_whole = step
        held = self._short_steps
        may_share = is_whole and state != "watched" and end_ns - start_ns < _SHORTEST_MESSAGE_NS
        if (
            may_share
            and held
            and (held.loop, held.end_ns, held.state, held.trains) == (loop.number, start_ns, state, trains)
        ):
            held.end_ns, held.count, held.turns = end_ns, held.count + 1, held.turns + turns
            held.signature = signature if signature == held.signature else messages.MIXED_STEPS
        else:
            self.flush_steps()
            held = messages.Steps(loop.number, start_ns, end_ns, 1, turns, signature, state, thread, trains, is_whole)
            self._short_steps = held
        if not may_share or held.end_ns - held.start_ns >= _SHORTEST_MESSAGE_NS:
            self.flush_steps()

    def flush_steps(self) -> None:
        held, self._short_steps = self._short_steps, None
        if held is not None:
            self.write(held)
