"""Names and writes the files of a run, and tells of the collector's failures."""

from __future__ import annotations

import contextlib
import itertools
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from kernelmark.formats.suffixes import split_name
from kernelmark.model.errors import KernelmarkError, log_failure, say
from kernelmark.record.settings import Settings

if TYPE_CHECKING:
    from kernelmark.api.result import Result

_TRACE_SUFFIX = ".json.gz"

_already_told: set[str] = set()


@contextlib.contextmanager
def telling_of_failure(doing: str) -> Iterator[None]:
    """Say once what failed and why, and let the collector go on with the rest."""
    try:
        yield
    except Exception as error:
        log_failure(doing)
        cause = str(error) if isinstance(error, KernelmarkError) else f"{type(error).__name__}: {error}"
        if (message := f"warning: {doing} failed. {cause}") not in _already_told:
            _already_told.add(message)
            say(message)


class Outputs:
    """Writes each process's result under a name of its own. `program` is the process that the command started.

    A page or a `.pftrace` cannot be read again, and the run may have cost hours. So beside either goes a labelled
    trace of the same name.
    """

    def __init__(self, settings: Settings, program: int) -> None:
        self._settings = settings
        self.program = program
        self.has_written = False
        self._trace_beside: dict[Path, Path] = {}

    def write_new(self, rank: int | None, process: int, result: Result) -> Path:
        """Write a process's file under the first name that is free, and return that.

        By the time there is a result it is too late to refuse, so a name that is taken gets a number. Another run in
        the same folder may be choosing its name at the same moment."""
        stem, suffix, form, _ = split_name(self._settings.output)
        if rank is not None:
            stem += f".rank{rank}"
        elif process != self.program:
            stem += f".pid{process}"
        # The user did not name the trace, so --force is no leave to replace a file of its name.
        trace = None if form == "json" else self._write_numbered(stem, _TRACE_SUFFIX, result, is_named=False)
        path = Path(stem + suffix)
        if not self.has_written and (is_stream(path) or (path.is_symlink() and self._may_replace(path))):
            self._export(result, path)
        else:
            path = self._write_numbered(stem, suffix, result, is_named=True)
        if trace is not None:
            self._trace_beside[path] = trace
        self.has_written = True
        return path

    def write_again(self, path: Path, result: Result) -> None:
        """Replace what `write_new` wrote with a later result."""
        if path in self._trace_beside:
            self._export(result, self._trace_beside[path])
        self._export(result, path)

    def _export(self, result: Result, path: Path) -> None:
        if split_name(path).is_page:
            result.report(self._settings.by).save(path)
        else:
            result.export(path)

    def tell_of_trace(self, path: Path) -> None:
        """Name the trace that was written beside a file, if there is one."""
        if path in self._trace_beside:
            say(f"wrote {self._trace_beside[path]} too, for `kernelmark report` and `diff`.")

    def _write_numbered(self, stem: str, suffix: str, result: Result, *, is_named: bool) -> Path:
        """Write a draft, and move it to the first of STEM.SUFFIX, STEM.2.SUFFIX and so on that may be used."""
        names = (Path(f"{stem}.{number}{suffix}" if number > 1 else stem + suffix) for number in itertools.count(1))
        first = Path(stem + suffix)
        draft = first.with_name(f".kernelmark-{secrets.token_hex(6)}{suffix}")
        try:
            self._export(result, draft)
            path = next(name for name in names if _claim(name, draft) or (is_named and self._may_replace(name)))
            os.replace(draft, path)
        except OSError as error:
            raise KernelmarkError(f"{first} could not be written: {error.strerror}.") from error
        except KernelmarkError as error:
            raise KernelmarkError(str(error).replace(str(draft), str(first))) from error
        finally:
            draft.unlink(missing_ok=True)
        return path

    def _may_replace(self, path: Path) -> bool:
        """Whether a name may be written over: it leads to nothing, or --force is on and the file is older than this
        run."""
        if not path.exists():
            return True
        return self._settings.overwrite and path.is_file() and path.stat().st_ctime_ns < self._settings.started_ns


def _claim(path: Path, draft: Path) -> bool:
    """Take a name atomically, and return whether it was free.

    A hard link to the draft does that with no moment at which a reader finds the file empty."""
    try:
        try:
            os.link(draft, path)
        except OSError:
            # The name is taken, or this file system has no hard links, as mounted buckets do not.
            os.close(os.open(path, os.O_CREAT | os.O_EXCL))
    except FileExistsError:
        return False
    return True


def is_stream(path: Path) -> bool:
    """Whether a path is a pipe or a device, which can be written only once."""
    return path.exists() and not path.is_file() and not path.is_dir()
