"""The folder that the processes of a run share with their collector. This imports nothing heavy.

PID.job/       the journal of a Python process, for as long as it lives
PID.NS.job/    the same, for a program that the process started with `exec` at that time
PID-XXXXXX/    the journal of one recording by injection
PID.job/N/     the journal of one window of a Python process
words/PID.N    the shared words of a process under --check. The folder is a link into memory, if there is room
imported.NAME  some process has imported this framework
no-failure     deleted by a process whose recording fails
"""

from __future__ import annotations

import contextlib
import struct
import time
from pathlib import Path

from kernelmark.record.logs import HEADER_BYTES

POLL_SECONDS = 0.02
STOP_SECONDS = 10.0
"""How long a process gets to finish a recording."""

NO_FAILURE = "no-failure"
SHARED_WORDS = "words"
COUNTERS_STARTED = "counters-started"
"""The collector's answer to `messages.CountersWanted`, in the process's journal."""
TORCH_TRACE = "torch.json"
"""All that the journal of a window holds, if torch.profiler recorded it."""


def injected_journals(folder: Path, process: int | None = None) -> list[Path]:
    return sorted(folder.glob(f"{process or '[0-9]*'}-*"))


def job_journals(folder: Path, process: int | None = None) -> list[Path]:
    """List the journals of Python processes. Those of one process come in the order in which it began them."""
    return sorted(folder.glob(f"{process}.*job" if process else "*.job"), key=exec_time_ns)


def new_job_journal(folder: Path, process: int, started_ns: int) -> Path:
    """Make the folder of a journal. A process has one already if it used the GPU before it called `exec`."""
    journal = folder / (f"{process}.{started_ns}.job" if job_journals(folder, process) else f"{process}.job")
    journal.mkdir()
    return journal


def exec_time_ns(journal: Path) -> int:
    """Return when a journal's program took the place of an earlier one, or 0 for the first journal of a process."""
    return int(journal.stem.partition(".")[2] or 0)


def process_of(journal: Path) -> int:
    return int(journal.name.replace(".", "-").partition("-")[0])


def has_finished(journal: Path) -> bool:
    return (journal / "finished").exists()


def request_stop(journal: Path) -> None:
    (journal / "stop").touch()


def note_failure(folder: Path) -> None:
    """Let the collector know why it gets nothing more. This needs no room on the disk."""
    with contextlib.suppress(OSError):
        (folder / NO_FAILURE).unlink()


def note_framework(folder: Path, module: str) -> None:
    """Let the collector know that a process has imported a framework, in case it never gets to a step."""
    with contextlib.suppress(OSError):
        (folder / f"imported.{module}").touch()


def has_imported(folder: Path, module: str) -> bool:
    return (folder / f"imported.{module}").exists()


def pass_signal_on(folder: Path) -> None:
    """Tell every Python process of the run that the signal of `--signal` has come, by changing its first counter."""
    for journal in job_journals(folder):
        with contextlib.suppress(OSError), open(journal / "counters", "r+b", buffering=0) as counters:
            counters.seek(HEADER_BYTES)
            counters.write(struct.pack("=q", time.time_ns()))
