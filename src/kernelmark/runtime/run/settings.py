"""What the command tells the processes of the program, through their environment."""

from __future__ import annotations

import json
import os
import signal
from pathlib import Path
from typing import NamedTuple, NoReturn

from kernelmark.model.errors import KernelmarkError

VARIABLE = "KERNELMARK_RUN"
DEFAULT_COUNT = 20
"""Of steps or replays to record."""
WARM_UP_REPLAYS = 10


class Settings(NamedTuple):
    output: str
    overwrite: bool
    recorder: str
    skip: int | None
    """This and the next three are None where the user gave none."""
    replays: int | None
    steps: int | None
    seconds: float | None
    signal: str | None
    modules: bool
    ops: bool
    by: str
    root_process: int
    started_ns: int
    monitor: tuple[str, int] | None = None
    """The host and the first port."""
    fold: bool = False
    counters: bool = False


def from_environment() -> Settings:
    return Settings(**json.loads(os.environ[VARIABLE]))


def become(command: list[str], settings: Settings) -> NoReturn:
    """Replace this process, so that the program's arguments, signals, tracebacks and exit status are its own."""
    boot = str(Path(__file__).with_name("boot"))
    search_path = os.pathsep.join(filter(None, (boot, os.environ.get("PYTHONPATH"))))
    environment = os.environ | {VARIABLE: json.dumps(settings._asdict()), "PYTHONPATH": search_path}
    # Python ignores these two, and the program would inherit that.
    for number in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execve(command[0], command, environment)
    except OSError as error:
        raise KernelmarkError(f"{command[0]} could not be started: {error.strerror}.") from error
