"""What a file is, told from its content. A new input format is one reader and one row of `KINDS`."""

from __future__ import annotations

import contextlib
import importlib
import os
import re
import shutil
import stat
import tempfile
import weakref
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from kernelmark.formats.output import StrPath
from kernelmark.formats.stream import open_stream, unreadable
from kernelmark.model.errors import KernelmarkError
from kernelmark.model.progress import Progress, silent

if TYPE_CHECKING:
    from kernelmark.model.trace import Trace

HEAD_BYTES = 1 << 16
GIVE_A_TRACE = "Give the JSON trace that torch.profiler or kernelmark wrote."
_UNPACK = "Unpack it, and give the file inside."


class FileKind(NamedTuple):
    title: str
    """Completes "The file is ..."."""
    pattern: bytes
    """Matches the start of the content, of which it sees `HEAD_BYTES`."""
    advice: str = GIVE_A_TRACE
    """For one who gave such a file as a trace, if it has no reader."""
    reader: str | None = None
    """The module under `formats` whose `read_trace(path, progress=...)` reads it. It is imported when needed."""


LABEL_FILE = FileKind(
    "a label file",
    rb'\s*\{\s*"(?:graphs|scopes)"\s*:\s*\[|\s*\{(?:(?!"traceEvents"|"kernelmark").)*"kernelmark"\s*:\s*["\d]',
    "Give the trace first, and this after -a.",
)
PICKLE = FileKind("a pickle", rb"\x80[\x02-\x05]|\(dp?\d*\n|\}q|c\w+\n\w+\n", "PyTorch's annotations go after -a.")
MERGED_TIMELINE = FileKind("a merged timeline", rb'\s*\{.*"kernelmarkMerged"', reader="chrome.reader")
CHROME_TRACE = FileKind(
    "a trace",
    rb'\s*\{.*"(?:traceEvents"\s*:\s*\[|(?:schemaVersion|deviceProperties)"\s*:|kernelmark"\s*:\s*\{)'
    rb'|\s*\[\s*\{.*"ph"\s*:',
    reader="chrome.reader",
)
OTHER_JSON = FileKind("JSON", rb"\s*[{\[]", reader="chrome.reader")
"""Only reading it to the end can tell whether it is a trace, a label file or neither."""
UNKNOWN = FileKind("not JSON", b"")

KINDS = (
    FileKind("empty", rb"\s*\Z", "The program that wrote it may have been stopped: write it again."),
    FileKind("a Perfetto trace", rb"\n(?:[\x80-\xff]{1,4}[\x00-\x7f]|[\x00-\x7f].{0,62}[\x00-\x08\x0e-\x1f])"),
    FileKind("a tar archive", rb"[^\0]{1,100}\0.{156,255}(?<=^.{257})ustar", _UNPACK),
    LABEL_FILE,
    MERGED_TIMELINE,
    CHROME_TRACE,
    OTHER_JSON,
    PICKLE,
    FileKind("an SQLite database", rb"SQLite format 3", "Give the JSON file that the profiler or kernelmark wrote."),
    FileKind("an Nsight Systems report", rb"NVIDIA Tegra Profiler"),
    FileKind("a Git LFS pointer", rb"\s*version https://git-lfs", "Fetch the file itself with `git lfs pull`."),
    FileKind("a git-annex pointer", rb"\s*/annex/objects/", "Fetch the file itself with `git annex get`."),
    FileKind("an HTML or XML page", rb"\s*<", "A download of a link often is: download the raw file instead."),
    FileKind("a zip archive", rb"PK\x03\x04", _UNPACK),
    FileKind("compressed with bzip2", rb"BZh", "Only gzip and zstd are read: unpack it first."),
    FileKind("compressed with xz", rb"\xfd7zXZ", "Only gzip and zstd are read: unpack it first."),
    FileKind("compressed twice", rb"\x1f\x8b|\x28\xb5\x2f\xfd", "Unpack it once."),
    UNKNOWN,
)
"""The first that matches counts."""


@dataclass(eq=False)
class Input:
    """Serves as a path: opening it gives the content, any number of times, and printing it gives the user's name."""

    name: str
    location: str
    kind: FileKind = UNKNOWN
    head: bytes = b""

    def __fspath__(self) -> str:
        return self.location

    def __str__(self) -> str:
        return self.name

    def refusal(self) -> KernelmarkError:
        title = self.kind.title
        if self.kind is UNKNOWN:
            title += f": it begins with {self.head.lstrip()[:20].decode(errors='replace')!a}"
        return KernelmarkError(f"{self} is {title}. {self.kind.advice}")


def identify(path: StrPath) -> Input:
    """A pipe is copied to a temporary file, which lasts as long as the result."""
    if isinstance(path, Input):
        return path
    found = Input(os.fspath(path), os.path.abspath(path))
    try:
        if stat.S_ISFIFO(os.stat(path).st_mode):
            with open(path, "rb") as pipe, tempfile.NamedTemporaryFile(prefix="kernelmark-", delete=False) as copy:
                found.location = copy.name
                weakref.finalize(found, _remove, copy.name, os.getpid())
                shutil.copyfileobj(pipe, copy)
    except OSError as error:
        raise unreadable(path, error) from error
    with open_stream(found, HEAD_BYTES) as stream:
        found.head = next(iter(stream), b"")
    found.kind = next(kind for kind in KINDS if re.match(kind.pattern, found.head, re.DOTALL))
    if found.kind.reader is None:
        stream.check()
    return found


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:
        with contextlib.suppress(OSError):
            os.remove(path)


def read_trace(path: StrPath, *, progress: Progress = silent) -> Trace:
    file = identify(path)
    if file.kind.reader is None:
        raise file.refusal()
    trace: Trace = importlib.import_module(f"{__package__}.{file.kind.reader}").read_trace(file, progress=progress)
    return trace
