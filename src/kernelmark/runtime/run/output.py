"""Where each process's timeline goes, and what it prints. All text goes to stderr: stdout is the program's."""

from __future__ import annotations

import glob
import itertools
import os
from pathlib import Path
from typing import TYPE_CHECKING

from kernelmark.formats.suffixes import how_to_open, split_name
from kernelmark.model.errors import write_to_stderr
from kernelmark.model.text import counted, printable
from kernelmark.runtime.run.settings import Settings

if TYPE_CHECKING:
    from kernelmark.model.labelled import Labelled


def say(message: str) -> None:
    write_to_stderr(f"kernelmark: {printable(message)}")


def path_for(settings: Settings, rank: int | None, written: list[Path], process: int) -> Path:
    """By the time there is a result it is too late to refuse, so a name that is taken gets a number."""
    stem, suffix, _, _ = split_name(settings.output)
    if rank is not None:
        stem += f".rank{rank}"
    elif process != settings.root_process:
        stem += f".pid{process}"
    names = (Path(f"{stem}.{number}{suffix}" if number > 1 else stem + suffix) for number in itertools.count(1))
    return next(path for path in names if path not in written and (settings.overwrite or not path.exists()))


def any_written(settings: Settings) -> bool:
    """Whether some process of this run has written its file."""
    stem, suffix, _, _ = split_name(settings.output)
    files = glob.glob(f"{glob.escape(stem)}*{suffix}")
    return any(os.stat(file).st_mtime_ns >= settings.started_ns for file in files)


def deliver(settings: Settings, rank: int | None, path: Path, labelled: Labelled) -> None:
    from kernelmark.api.result import Result

    result = Result(labelled)
    try:
        if not rank:
            write_to_stderr(str(result.report(settings.by)))
    finally:
        result.export(path)
    for warning in result.warnings:
        say(f"warning: {warning}")
    counts = [counted(len(labelled.replays), "replay"), counted(len(labelled.trace.gpu), "GPU event")]
    if not len(labelled.replays):
        counts[0] = counted(int(labelled.steps.whole.sum()), "step")
    say(f"wrote {path} ({', '.join(counts)}). {how_to_open(path)}")
