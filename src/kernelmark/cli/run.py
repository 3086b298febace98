"""`kernelmark run`: its flags, and the checks of them that must pass before the program starts."""

from __future__ import annotations

import math
import os
import time
from typing import TYPE_CHECKING, Any

import click

from kernelmark.cli import outputs
from kernelmark.formats.output import check_output
from kernelmark.model.errors import KernelmarkError

if TYPE_CHECKING:
    from kernelmark.record.settings import Settings

_DEFAULT_OUTPUT = "kernelmark-run.json.gz"


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("-m", "is_module", is_flag=True, help="PROGRAM is a module, as with python -m.")
@outputs.timeline_option(
    "Ends in .json, .json.gz or .json.zst for the trace. A .pftrace or an .html page gets the trace beside it. "
    f"Each rank adds its number. [default: {_DEFAULT_OUTPUT}]"
)
@click.option("--steps", type=click.IntRange(1), help="Whole steps to record. [default: about 20]")
@click.option("--seconds", type=click.FloatRange(0, 1e6, min_open=True), help="Record for this long.")
@click.option("--replays", type=click.IntRange(1), help="Record this many graph replays, in place of steps.")
@click.option(
    "--skip",
    type=click.IntRange(0),
    help="Warm-up: replays if the program has graphs, unless --steps or --seconds is given; otherwise steps.",
)
@click.option("--step", metavar="WHERE", help="FILE:LINE of the loop whose turns are the steps, or a range's name.")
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
@click.option(
    "--check",
    is_flag=True,
    help="Name the layer when a PyTorch graph faults, hangs, makes a NaN or reads freed memory. No profiler is loaded.",
)
@click.option("--every-kernel", is_flag=True, help="With --check, name the one kernel or op. Replays are slower.")
@click.option("--counters", is_flag=True, help="Also sample DRAM bytes and the activity of SMs and tensor cores.")
@click.option("--modules/--no-modules", default=True, help="Label modules and ranges.")
@click.option("--ops/--no-ops", default=True, help="Label ops, shapes and source lines.")
@click.option("--by", default="path", metavar="GROUPING", help="The table's rows, as in report.")
@click.option("--force", is_flag=True, help="Replace the output if it exists.")
@click.argument("program")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def command(
    program: str,
    args: tuple[str, ...],
    is_module: bool,
    output: str | None,
    force: bool,
    monitor: str | None,
    **flags: Any,
) -> None:
    """Run an unedited program and say where each step's time goes.

    PROGRAM is a Python script, a module after -m, a command such as torchrun, or any executable. The report goes to
    stderr. The program's own output and exit status are as without kernelmark.
    """
    from kernelmark.collect.program import find_program, program_name
    from kernelmark.collect.supervisor import run_and_exit
    from kernelmark.formats.suffixes import check_timeline_name
    from kernelmark.record.settings import Settings

    path = output or _DEFAULT_OUTPUT
    # Each of the other flags is the field of `Settings` that has its name.
    settings = Settings(
        output=os.path.abspath(path),
        overwrite=force,
        monitor=None if monitor is None else _address(monitor),
        command_process=os.getpid(),
        program_name=program_name(program, args),
        **flags,
    )
    _check_window_flags(settings)
    _check_probe_flags(settings)
    if settings.monitor is not None:
        _check_metrics_server(*settings.monitor)
    start = find_program(program, is_module=is_module)
    # The default name gets a number if it is taken, so only its folder matters.
    check_output(path, [program], overwrite=force or output is None)
    check_timeline_name(path, or_page=True)
    run_and_exit(start, list(args), settings._replace(started_ns=time.time_ns()))


def _check_window_flags(settings: Settings) -> None:
    """Refuse flags for the window and its recorder that contradict each other."""
    if settings.replays is not None and (settings.steps is not None or settings.seconds is not None):
        raise KernelmarkError("--replays does not go with --steps or --seconds. Leave one out.")
    if settings.counters and (settings.recorder != "cupti" or settings.monitor is not None):
        raise KernelmarkError("--counters does not go with --recorder torch or --monitor. Leave one out.")
    if settings.seconds is not None and math.isnan(settings.seconds):
        raise KernelmarkError("--seconds is not a number. Give one above 0.")


def _check_probe_flags(settings: Settings) -> None:
    """Refuse flags that would do nothing without --check or --monitor, or with them, since neither opens a window."""
    window = settings.skip, settings.replays, settings.steps, settings.seconds, settings.step
    shapes_a_window = any(value is not None for value in window)
    if settings.every_kernel and not settings.check:
        raise KernelmarkError("--every-kernel is for --check. Add that, or leave it out.")
    if settings.fold and settings.monitor is None:
        raise KernelmarkError("--fold is for the metrics. Add --monitor, or leave it out.")
    if settings.check and (shapes_a_window or settings.signal or settings.counters or settings.recorder != "cupti"):
        raise KernelmarkError(
            "--check records no profile, since a profiler would see its markers. Leave out --signal, --counters, "
            "--recorder, --step and the window's size, or profile in a run of its own."
        )
    if settings.monitor is not None and shapes_a_window and not settings.signal:
        raise KernelmarkError(
            "--monitor opens no profile window by itself. Add --signal, or leave out --step and the window's size."
        )


def _address(text: str) -> tuple[str, int]:
    """Parse the value of --monitor into a host and a port."""
    from kernelmark.monitoring.server import LAST_PORT, LOOPBACK

    host, _, port = text.rpartition(":")
    if not port.isdecimal() or len(port) > len(str(LAST_PORT)) or int(port) > LAST_PORT:
        raise KernelmarkError(f"--monitor is {text!r}. Give a port such as 9400, or a host and port: 0.0.0.0:9400.")
    return host.strip("[]") or LOOPBACK, int(port)


def _check_metrics_server(host: str, port: int) -> None:
    """Refuse now if prometheus-client is missing or the port is taken. The real server starts at the first capture."""
    from kernelmark.monitoring.metrics import client
    from kernelmark.monitoring.server import MetricsServer

    client()
    MetricsServer(host, port, bytes).server_close()
