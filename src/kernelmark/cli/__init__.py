"""The `kernelmark` command. Each subcommand is the module of its name, with a click command called `command`.

Those modules import the heavy packages inside their functions, so that `--help` answers at once.
"""

from __future__ import annotations

import importlib
import os
import sys

import click

from kernelmark._version import __version__
from kernelmark.model.errors import KernelmarkError
from kernelmark.model.text import printable

COMMANDS = ("demo", "run", "annotate", "report", "diff", "doctor")
REFUSED = 2
INTERRUPTED = 130


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"kernelmark.cli.{cmd_name}").command
        return command


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, prog_name="kernelmark")
def group() -> None:
    """Give the kernels of CUDA graph replays their names back, and see where the time went."""


def main(args: list[str] | None = None) -> None:
    """Run a command and exit: 0 done, 1 a regression found by `diff`, 2 refused."""
    try:
        status = group.main(args, prog_name="kernelmark", standalone_mode=False)
        sys.stdout.flush()
    except KernelmarkError as error:
        click.echo("error: " + "\n".join(map(printable, str(error).split("\n"))), err=True)
        status = REFUSED
    except click.ClickException as error:
        error.show()
        status = REFUSED
    except click.Abort:
        status = INTERRUPTED
    except BrokenPipeError:
        # The reader, such as `head`, has what it wanted. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 0
    sys.exit(status or 0)
