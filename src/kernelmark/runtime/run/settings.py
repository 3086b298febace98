"""What the command tells the processes of the program, through their environment."""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path
from typing import NamedTuple, NoReturn

VARIABLE = "KERNELMARK_RUN"


class Settings(NamedTuple):
    output: str
    overwrite: bool
    recorder: str
    skip: int
    replays: int
    signal: str | None
    modules: bool
    ops: bool
    by: str
    root_process: int
    started_ns: int


def from_environment() -> Settings:
    return Settings(**json.loads(os.environ[VARIABLE]))


def become(python_arguments: list[str], settings: Settings) -> NoReturn:
    """Replace this process, so that the program's arguments, signals, tracebacks and exit status are its own."""
    boot = str(Path(__file__).with_name("boot"))
    search_path = os.pathsep.join(filter(None, (boot, os.environ.get("PYTHONPATH"))))
    environment = os.environ | {VARIABLE: json.dumps(settings._asdict()), "PYTHONPATH": search_path}
    os.execve(sys.executable, [sys.executable, *python_arguments], environment)
