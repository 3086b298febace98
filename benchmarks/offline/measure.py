"""The time and memory of a command and all the processes that it starts. Linux only."""

import os
import re
import subprocess
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple

POLL_SECONDS = 0.02


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_bytes: int
    """The sum of each process's own peak, which is never less than the peak of their sum."""
    output: str


def measure(command, repeat=1):
    """The fastest of some runs."""
    return min(_once([str(word) for word in command]) for _ in range(repeat))


def _once(command):
    peaks, finished = {}, threading.Event()

    def watch():
        while not finished.wait(POLL_SECONDS):
            _note_peaks(process.pid, peaks)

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
    if process.returncode:
        raise SystemExit(f"{' '.join(command)} failed:\n{text[-2000:]}")
    return Cost(seconds, usage.ru_utime + usage.ru_stime, sum(peaks.values()), text)


def _note_peaks(pid, peaks):
    try:
        found = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())
        children = [word for path in Path(f"/proc/{pid}/task").glob("*/children") for word in path.read_text().split()]
    except OSError:
        return
    if found:
        # Not the largest reading: between fork and exec, a child shows its parent's memory.
        peaks[pid] = int(found[1]) * 1024
    for child in children:
        _note_peaks(int(child), peaks)
