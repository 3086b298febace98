"""Finds what `kernelmark run PROGRAM` starts: what a shell would, or else a Python script."""

from __future__ import annotations

import os
import re
import shutil
import sys
from collections.abc import Sequence
from typing import NamedTuple

from kernelmark.model.errors import KernelmarkError

_RUNS_A_SCRIPT = re.compile(r"python[\d.]*t?|torchrun")


class Program(NamedTuple):
    """What to execute, and the start of its argument list."""

    executable: str
    arguments: list[str]
    """Those before the user's, from the program's own name on."""


def find_program(name: str, *, is_module: bool) -> Program:
    """Decide how to start `name`: as a module, as a command on PATH, as an executable file, or else with Python."""
    if is_module:
        return Program(sys.executable, [sys.executable, "-m", name])
    is_script_here = name.endswith(".py") and os.path.isfile(name)
    if os.sep not in name and not is_script_here and (on_path := shutil.which(name)):
        return _executable_file(on_path, name)
    if os.path.isfile(name) and os.access(name, os.X_OK):
        return _executable_file(name if os.sep in name else os.path.join(os.curdir, name), name)
    if os.path.exists(name):
        # Python also runs a folder or a zip file that has a __main__.py.
        return Program(sys.executable, [sys.executable, name])
    raise KernelmarkError(
        f"{name} does not exist, here or on PATH. Give a Python script, a command, or -m and a module's name."
    )


def program_name(name: str, arguments: Sequence[str]) -> str:
    """Name a program for its reports: by the script or module that Python or torchrun is given, or else as typed."""
    if _RUNS_A_SCRIPT.fullmatch(os.path.basename(name)):
        for before, argument in zip([name, *arguments], arguments, strict=False):
            if before == "-c":
                break
            if before == "-m" or argument.endswith(".py"):
                return os.path.basename(argument)
    return os.path.basename(os.path.abspath(name))


def _executable_file(path: str, name: str) -> Program:
    """Decide from its first bytes how to start a file that has the execute permission.

    The system starts a binary, or a script with a shebang. Python starts a .py file or a zip file, which begins with
    "PK". Any other file is a shell script, as it would be for a shell."""
    try:
        with open(path, "rb") as file:
            start = file.read(256)
    except OSError:
        # It may be run and not read.
        return Program(path, [name])
    if start.startswith(b"#!") or (b"\0" in start.partition(b"\n")[0] and not start.startswith(b"PK")):
        return Program(path, [name])
    if path.endswith(".py") or start.startswith(b"PK"):
        return Program(sys.executable, [sys.executable, name if os.path.exists(name) else path])
    return Program("/bin/sh", ["sh", path])
