"""Reads a job's records of memory, for its windows and for a failed allocation."""

from __future__ import annotations

from pathlib import Path

from kernelmark.analyse.memory_peak import memory_of
from kernelmark.assemble.trimming import launched_between
from kernelmark.collect.cutting import LabelTrace
from kernelmark.collect.output import telling_of_failure
from kernelmark.model.allocations import CaptureRecord, MemoryRecord
from kernelmark.model.errors import say, write_to_stderr
from kernelmark.model.labelled import Labelled
from kernelmark.model.memory import Memory
from kernelmark.model.trace import Trace
from kernelmark.record import memory_files
from kernelmark.record.memory_files import read_record
from kernelmark.render.tables.memory import memory_text

_READING = "Reading the record of memory"


def memory_of_window(window: Path, trace: Trace, label: LabelTrace, shown: Labelled) -> Memory | None:
    """Describe the memory of the window with the given journal. `trace` is its whole recording, and `shown` its cut."""
    journal = window.parent

    def find_capture(marker: str) -> CaptureRecord | None:
        return read_record(journal / memory_files.capture_file(marker), CaptureRecord)

    with telling_of_failure(_READING):
        if (record := read_record(window / memory_files.WINDOW, MemoryRecord)) is not None:
            # Labelling takes a while, and the memory is usually of the first step alone.
            recorded = launched_between(trace, -(1 << 62), record.ended_ns - trace.epoch_ns)
            memory = memory_of(record, label(recorded) if len(recorded.gpu) else None, find_capture, shown)
            raise_to_peak_of_run(memory, journal)
            return memory
    return None


def raise_to_peak_of_run(memory: Memory | None, journal: Path) -> None:
    """The peak may have come before the recorded step, or since."""
    if memory is not None and (peaks := read_record(journal / memory_files.PEAKS, list[int])):
        memory.peak_bytes = max(memory.peak_bytes, peaks[memory.device])


def tell_of_failed_allocation(journal: Path, process: int, rank: int | None) -> bool:
    """If a process that has ended ran out of memory, print who held it and return True."""
    with telling_of_failure(_READING):
        if (record := read_record(journal / memory_files.OUT_OF_MEMORY, MemoryRecord)) is not None:
            say(f"{f'process {process}' if rank is None else f'rank {rank}'} ran out of GPU memory.")
            if (memory := memory_of(record, None)) is not None:
                write_to_stderr(memory_text(memory))
            return True
    return False
