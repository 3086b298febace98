"""The time and memory of a command and all the processes that it starts. Linux only."""

import os
import re
import subprocess
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple

POLL_SECONDS = 0.05
"""Watching takes time from a command that uses every core."""
ENOUGH_SECONDS = 20


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_bytes: int
    """The most that the processes alive at one time have held, each counted at its own peak so far."""
    output: str


def measure(command, repeat=1, output=None, status=0):
    """Run a command some times, and return the median run with the most memory that any took.

    A long run evens out its own noise, so it is repeated less. `output` is a file to delete after each run."""
    return in_turns([command], repeat, output, status)[0]


def in_turns(commands, repeat=1, output=None, status=0):
    """Measure several commands, which take turns so that a drift in speed favours none."""
    runs = [[] for _ in commands]
    while len(runs[0]) < repeat and sum(run.seconds for run in runs[0]) < ENOUGH_SECONDS:
        for command, own in zip(commands, runs, strict=True):
            own.append(_once([str(word) for word in command], status))
            if output is not None:
                output.unlink()
    return [sorted(own)[len(own) // 2]._replace(peak_bytes=max(run.peak_bytes for run in own)) for own in runs]


def _once(command, expected):
    peaks, finished = [0], threading.Event()

    def watch():
        while not finished.wait(POLL_SECONDS):
            peaks.append(_peak_bytes(process.pid))

    os.sync()  # Or this command would pay for writing back the files of the one before.
    with tempfile.TemporaryFile("w+") as output:
        began = time.perf_counter()
        process = subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT)
        watcher = threading.Thread(target=watch)
        watcher.start()
        try:
            _, status, usage = os.wait4(process.pid, 0)
            seconds = time.perf_counter() - began
        finally:
            finished.set()
            watcher.join()
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        text = output.read()
    if process.returncode != expected:
        raise SystemExit(f"{' '.join(command)} failed:\n{text[-2000:]}")
    return Cost(seconds, usage.ru_utime + usage.ru_stime, max(peaks), text)


def _peak_bytes(pid, parent_command=None):
    try:
        # A child that runs no program of its own shows its parent's memory again.
        if (command := Path(f"/proc/{pid}/cmdline").read_bytes()) == parent_command:
            return 0
        found = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())
        children = [word for path in Path(f"/proc/{pid}/task").glob("*/children") for word in path.read_text().split()]
    except OSError:
        return 0
    return (int(found[1]) * 1024 if found else 0) + sum(_peak_bytes(child, command) for child in children)
