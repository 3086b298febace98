"""`kernelmark run`."""

from __future__ import annotations

import math
import os
import shutil
import sys
import time

import click

from kernelmark.formats.output import check_output
from kernelmark.model.errors import KernelmarkError

_DEFAULT_OUTPUT = "kernelmark-run.json.gz"


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("-m", "is_module", is_flag=True, help="PROGRAM is a module, as with python -m.")
@click.option(
    "-o", "--output", metavar="OUT", help=f"The timeline. Each rank adds its number. [default: {_DEFAULT_OUTPUT}]"
)
@click.option("--steps", type=click.IntRange(1), help="Whole steps to record. [default: about 20]")
@click.option("--seconds", type=click.FloatRange(0, 1e6, min_open=True), help="Record for this long.")
@click.option("--replays", type=click.IntRange(1), help="Record this many graph replays, in place of steps.")
@click.option(
    "--skip",
    type=click.IntRange(0),
    help="Warm-up: replays if the program has graphs, unless --steps or --seconds is given; otherwise steps.",
)
@click.option(
    "--signal",
    type=click.Choice(["USR1", "USR2"]),
    help="Profile each time this signal arrives. Launches stay slower after the first time.",
)
@click.option(
    "--recorder", type=click.Choice(["cupti", "torch"]), default="cupti", help="torch adds CPU ops, and is slower."
)
@click.option(
    "--monitor",
    metavar="[HOST:]PORT",
    help="Time the graphs' scopes for the whole run, with no profiler, and serve Prometheus metrics.",
)
@click.option("--fold", is_flag=True, help="With --monitor, sum repeated layers in the metrics.")
@click.option("--counters", is_flag=True, help="Also sample DRAM bytes and the activity of SMs and tensor cores.")
@click.option("--modules/--no-modules", default=True, help="Label modules and ranges.")
@click.option("--ops/--no-ops", default=True, help="Label ops, shapes and source lines.")
@click.option("--by", default="path", metavar="GROUPING", help="The table's rows, as in report.")
@click.option("--force", is_flag=True, help="Replace the output if it exists.")
@click.argument("program")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def command(
    is_module: bool,
    output: str | None,
    steps: int | None,
    seconds: float | None,
    replays: int | None,
    skip: int | None,
    signal: str | None,
    recorder: str,
    monitor: str | None,
    fold: bool,
    counters: bool,
    modules: bool,
    ops: bool,
    by: str,
    force: bool,
    program: str,
    args: tuple[str, ...],
) -> None:
    """Run an unedited program and say where each step's time goes.

    PROGRAM is a Python script, a module after -m, a command such as torchrun, or any executable. The table goes to
    stderr. The program's own output and exit status are as without kernelmark.
    """
    from kernelmark.formats.suffixes import check_timeline_name
    from kernelmark.runtime.run import injection
    from kernelmark.runtime.run.settings import Settings, become

    if replays is not None and (steps is not None or seconds is not None):
        raise KernelmarkError("--replays does not go with --steps or --seconds. Leave one out.")
    if counters and (recorder != "cupti" or monitor is not None):
        raise KernelmarkError("--counters does not go with --recorder torch or --monitor. Leave one out.")
    if seconds is not None and math.isnan(seconds):
        raise KernelmarkError("--seconds is not a number. Give one above 0.")
    if monitor is not None and not signal and (skip, replays, steps, seconds) != (None,) * 4:
        raise KernelmarkError(
            "--monitor opens no profile window by itself. Add --signal, or leave the window's size out."
        )
    if fold and monitor is None:
        raise KernelmarkError("--fold is for the metrics. Add --monitor, or leave it out.")
    address = None if monitor is None else _free_address(monitor)
    start = [sys.executable, "-m", program] if is_module else _command(program)
    # The default name gets a number if it is taken, so only its folder matters.
    check_output(output or _DEFAULT_OUTPUT, [program], overwrite=force or output is None)
    check_timeline_name(output or _DEFAULT_OUTPUT, or_page=True)
    path = os.path.abspath(output or _DEFAULT_OUTPUT)
    window = skip, replays, steps, seconds, signal
    settings = Settings(
        path, force, recorder, *window, modules, ops, by, os.getpid(), time.time_ns(), address, fold, counters
    )
    # The injected library would load CUPTI.
    if address is None:
        injection.prepare(settings)
    become([*start, *args], settings)


def _free_address(text: str) -> tuple[str, int]:
    from kernelmark.monitoring.metrics import LAST_PORT, LOOPBACK, MetricsServer, client

    host, _, port = text.rpartition(":")
    if not port.isdecimal() or len(port) > 5 or int(port) > LAST_PORT:
        raise KernelmarkError(f"--monitor is {text!r}. Give a port such as 9400, or a host and port: 0.0.0.0:9400.")
    host = host.strip("[]") or LOOPBACK
    client()
    MetricsServer(host, int(port), bytes).server_close()
    return host, int(port)


def _command(program: str) -> list[str]:
    """A file is a Python script unless it is an executable of another kind. Any other name is looked for on PATH."""
    if os.path.exists(program):
        return [sys.executable, program] if _is_python(program) else [os.path.abspath(program)]
    if found := shutil.which(program):
        return [found]
    raise KernelmarkError(
        f"{program} does not exist, here or on PATH. Give a Python script, a command, or -m and a module's name."
    )


def _is_python(path: str) -> bool:
    if path.endswith(".py") or not os.path.isfile(path) or not os.access(path, os.X_OK | os.R_OK):
        return True
    with open(path, "rb") as file:
        first_line = file.readline(256)
    return not first_line.startswith((b"#!", b"\x7fELF")) or (first_line.startswith(b"#!") and b"python" in first_line)
