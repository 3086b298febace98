"""Finds out which processes of a run still live, from /proc."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

from kernelmark.record.settings import JOURNALS


class ProcessStatus(NamedTuple):
    """What a `stat` file under /proc says of a process or a thread."""

    name: bytes
    state: bytes
    processor_ns: int
    threads: int


def read_status(stat_file: Path) -> ProcessStatus | None:
    """Read a `stat` file. A process that has ended has none."""
    try:
        # The name is in brackets, and may hold spaces and brackets itself.
        start, _, rest = stat_file.read_bytes().rpartition(b")")
        # In proc(5), the state is field 3, utime and stime are 14 and 15, and num_threads is 20.
        field = dict(enumerate(rest.split(), 3))
        processor_ns = (int(field[14]) + int(field[15])) * 1_000_000_000 // os.sysconf("SC_CLK_TCK")
        return ProcessStatus(start.partition(b"(")[2], field[3], processor_ns, int(field[20]))
    except (OSError, KeyError):
        return None


def is_running(process: int) -> bool:
    """Whether a process exists and has not ended. One that only waits to be reaped has ended."""
    status = read_status(Path(f"/proc/{process}/stat"))
    # A process whose first thread has ended is a zombie too, but has other threads.
    return status is not None and (status.state not in (b"Z", b"X") or status.threads > 1)


def members_of_run(journals: Path) -> list[int]:
    """List the processes that have inherited the run's environment, however they have left their parents."""
    wanted, members = os.fsencode(f"{JOURNALS}={journals}"), []
    for name in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            if wanted in Path(f"/proc/{name}/environ").read_bytes().split(b"\0"):
                members.append(int(name))
    return members


def shares_our_stderr(process: int) -> bool:
    """Whether a process's stdout or stderr is the same file, pipe or terminal as our stderr."""

    def identity(path: str) -> tuple[int, int] | None:
        try:
            status = os.stat(path)
        except OSError:
            return None
        return status.st_dev, status.st_ino

    ours = identity("/proc/self/fd/2")
    return ours is not None and ours in (identity(f"/proc/{process}/fd/{descriptor}") for descriptor in (1, 2))
