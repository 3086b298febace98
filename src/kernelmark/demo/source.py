"""Gets the demo's files: from a run of its program, or else from the recording of one."""

from __future__ import annotations

import gzip
import importlib
import subprocess
import sys
import tempfile
from collections.abc import Callable
from importlib import resources
from pathlib import Path

from kernelmark.cuda import driver
from kernelmark.formats.output import atomic_output
from kernelmark.model.errors import KernelmarkError

PROGRAM, RAW, LABELS, LABELLED = "train.py", "raw.json.gz", "labels.json", "labelled.json.gz"
_SHIPPED = resources.files("kernelmark.demo")
_LINES_OF_A_FAILURE = 8
"""The program's own error is not the last line, since `kernelmark run` speaks after it."""


def _why_not_live() -> str | None:
    """Say why the demo's program cannot run on this machine, or return None if it can."""
    try:
        driver.load()
        torch = importlib.import_module("torch")
    except KernelmarkError:
        return "There is no NVIDIA GPU here"
    except ImportError:
        return "PyTorch is not installed in this environment"
    return None if torch.cuda.is_available() else "PyTorch sees no GPU here"


def write_files(folder: Path, say: Callable[[str], None]) -> None:
    """Write the demo's program, traces and labels into `folder`. `say` is first told where they come from."""
    _write(folder / PROGRAM, _SHIPPED.joinpath(PROGRAM).read_bytes())
    if reason := _why_not_live():
        say(f"{reason}, so this is a real recording of `kernelmark run {PROGRAM}` that ships with kernelmark.")
        for name in RAW, LABELS, LABELLED:
            _write(folder / name, gzip.decompress(_SHIPPED.joinpath(f"{name.removesuffix('.gz')}.gz").read_bytes()))
    else:
        say(f"This is `kernelmark run {PROGRAM}`, live on this machine's GPU.")
        _record(folder)


def _record(folder: Path) -> None:
    """Profile the demo's program. An earlier demo's files are replaced only if that succeeds."""
    with tempfile.TemporaryDirectory() as scratch:
        raw, labels, labelled = (Path(scratch, name.removesuffix(".gz")) for name in (RAW, LABELS, LABELLED))
        arguments = "run", "--steps", "10", "-o", labelled, folder / PROGRAM, "--raw", raw, labels
        command = [sys.executable, "-m", "kernelmark", *map(str, arguments)]
        child = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if child.returncode or not labelled.exists():
            raise KernelmarkError(
                "The demo's program was not profiled. Run `kernelmark doctor`. Its output ended with:\n"
                + "\n".join(child.stderr.strip().splitlines()[-_LINES_OF_A_FAILURE:])
            )
        for name, path in (RAW, raw), (LABELS, labels), (LABELLED, labelled):
            _write(folder / name, path.read_bytes())


def _write(path: Path, text: bytes) -> None:
    with atomic_output(path) as file:
        file.write(text)
