"""`kernelmark run`."""

from __future__ import annotations

import os
import time

import click

from kernelmark.formats.output import check_output
from kernelmark.model.errors import KernelmarkError

_DEFAULT_OUTPUT = "kernelmark-run.json.gz"
_WARM_UP_REPLAYS = 10


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("-m", "is_module", is_flag=True, help="PROGRAM is a module, as with python -m.")
@click.option(
    "-o", "--output", metavar="OUT", help=f"The timeline. Each rank adds its number. [default: {_DEFAULT_OUTPUT}]"
)
@click.option("--skip", type=click.IntRange(0), help=f"Warm-up replays. [default: {_WARM_UP_REPLAYS}; 0 with --signal]")
@click.option("--replays", type=click.IntRange(1), default=20, show_default=True, help="Replays to profile.")
@click.option(
    "--signal",
    type=click.Choice(["USR1", "USR2"]),
    help="Profile each time this signal arrives. Graph launches stay slower after the first time.",
)
@click.option(
    "--recorder", type=click.Choice(["cupti", "torch"]), default="cupti", help="torch adds CPU ops, and is slower."
)
@click.option("--modules/--no-modules", default=True, help="Label modules and ranges.")
@click.option("--ops/--no-ops", default=True, help="Label ops, shapes and source lines.")
@click.option("--by", default="path", metavar="GROUPING", help="The table's rows, as in report.")
@click.option("--force", is_flag=True, help="Replace the output if it exists.")
@click.argument("program")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def command(
    is_module: bool,
    output: str | None,
    skip: int | None,
    replays: int,
    signal: str | None,
    recorder: str,
    modules: bool,
    ops: bool,
    by: str,
    force: bool,
    program: str,
    args: tuple[str, ...],
) -> None:
    """Run an unedited program and profile its graph replays.

    The table goes to stderr. The program's own output and exit status are as without kernelmark.
    """
    from kernelmark.formats.suffixes import check_timeline_name
    from kernelmark.runtime.run.settings import Settings, become

    if not is_module and not os.path.exists(program):
        raise KernelmarkError(f"{program} does not exist. Give the path of a Python script, or -m and a module's name.")
    if output is not None:
        check_output(output, [program], overwrite=force)
        check_timeline_name(output, or_page=True)
    if skip is None:
        skip = 0 if signal else _WARM_UP_REPLAYS
    path = os.path.abspath(output or _DEFAULT_OUTPUT)
    settings = Settings(path, force, recorder, skip, replays, signal, modules, ops, by, os.getpid(), time.time_ns())
    become([*["-m"] * is_module, program, *args], settings)
