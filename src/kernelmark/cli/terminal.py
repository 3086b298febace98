"""Progress, warnings and closing lines. All go to stderr, which leaves stdout to results."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterable, Iterator

import click

from kernelmark.model.progress import Progress, silent
from kernelmark.model.text import printable


def say(message: str) -> None:
    click.echo(printable(message), err=True)


def show_warnings(messages: Iterable[str]) -> None:
    for message in messages:
        click.echo(click.style("warning: ", fg="yellow") + printable(message), err=True)


@contextlib.contextmanager
def progress_bar() -> Iterator[Progress]:
    """A bar per stage on a terminal, erased at the end; nothing elsewhere."""
    if not sys.stderr.isatty():
        yield silent
        return
    from rich import progress as bars
    from rich.console import Console

    columns = bars.TextColumn("{task.description}", markup=False), bars.BarColumn(), bars.TaskProgressColumn()
    with bars.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as display:
        tasks: dict[str, bars.TaskID] = {}

        def advance(stage: str, done: int, total: int) -> None:
            if stage not in tasks:
                tasks[stage] = display.add_task(printable(stage))
            display.update(tasks[stage], completed=done, total=total)

        yield advance
