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
from pathlib import Path
from typing import NamedTuple

from kernelmark.formats.health import explain_no_events
from kernelmark.formats.output import StrPath
from kernelmark.formats.stream import open_stream, unreadable
from kernelmark.model.errors import KernelmarkError
from kernelmark.model.progress import Progress, silent
from kernelmark.model.trace import Trace

HEAD_BYTES = 1 << 16
"""A file's kind is told from so many bytes. They reach past a usual header, to the first events."""
GIVE_A_TRACE = "Give a trace from kernelmark, torch.profiler, Nsight Systems or JAX."
_ON_ROCM = "On ROCm, give a trace from torch.profiler or JAX."
_JAX_ON_A_GPU = "Check that jax.devices() lists a GPU, and that JAX printed no error about CUPTI."
_TRACE_CUDA = "Profile with `nsys profile --trace=cuda,nvtx --cuda-graph-trace=node`."
_UNPACK = "Unpack it, and give the file inside."


class FileKind(NamedTuple):
    """A kind of file that a user might give, with how to recognise it and what to do with it."""

    title: str
    """Completes "The file is ..."."""
    pattern: bytes
    """Matches the start of the content, of which it sees `HEAD_BYTES`."""
    advice: str = GIVE_A_TRACE
    """What to do about a file of this kind that has no reader, or that shows the host and no GPU."""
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
    "Give torch.profiler the activity ProfilerActivity.CUDA, on a machine with a GPU.",
    "chrome.reader",
)
XLA_PROFILE = FileKind(
    "an XLA profile",
    rb"\n[\x80-\xff]{0,4}[\x00-\x7f](?:\x08[\x80-\xff]{0,9}[\x00-\x7f])?\x12.(?:/host:|/device:|Task Environment)",
    _JAX_ON_A_GPU,
    "xplane.reader",
)
NSIGHT_REPORT = FileKind("an Nsight Systems report", rb"NVIDIA Tegra Profiler Report", _TRACE_CUDA, "nsys.report")
OTHER_JSON = FileKind("JSON", rb"\s*[{\[]", reader="chrome.reader")
"""Only reading it to the end can tell whether it is a trace, a label file or neither."""
UNKNOWN = FileKind("not JSON", b"")

KINDS = (
    FileKind("empty", rb"\s*\Z", "The program that wrote it may have been stopped: write it again."),
    XLA_PROFILE,
    FileKind(
        "a Perfetto trace",
        rb"\n(?:[\x80-\xff]{1,4}[\x00-\x7f]|[\x00-\x7f].{0,62}[\x00-\x08\x0e-\x1f])",
        f"That format is for viewing only. {GIVE_A_TRACE}",
    ),
    FileKind("a tar archive", rb"[^\0]{1,100}\0.{156,255}(?<=^.{257})ustar", _UNPACK),
    LABEL_FILE,
    MERGED_TIMELINE,
    FileKind(
        "one of kernelmark's reports", rb'\s*\{\s*"kernelmark_(?:report|diff)"', "Give the trace that it was made from."
    ),
    FileKind(
        "JAX's trace", rb'\s*\{.*"(?:highres-ticks|/device:GPU:\d+|/host:CPU)"', _JAX_ON_A_GPU, "xplane.viewer_json"
    ),
    FileKind("the output of rocprofv3", rb'\s*\{\s*"rocprofiler-sdk-tool"|SQLite format 3.*rocpd_|"Kind","', _ON_ROCM),
    FileKind(
        "an execution trace of PyTorch, which has no times",
        rb'\s*\{\s*"schema"\s*:.{0,1000}"nodes"\s*:',
        "Give the file that the profiler's export_chrome_trace() wrote.",
    ),
    CHROME_TRACE,
    FileKind("a summary from Triton's Proton", rb'\s*\[\s*\{.*"frame"\s*:\s*\{', "Open it with proton-viewer."),
    OTHER_JSON,
    PICKLE,
    FileKind("an SQLite database", rb"SQLite format 3", _TRACE_CUDA, "nsys.reader"),
    NSIGHT_REPORT,
    FileKind(
        "the raw stream of Nsight Systems",
        rb".{0,16}NVIDIA Nsight Systems Stream",
        "Make a .nsys-rep of it with `QdstrmImporter -i FILE`, which comes with Nsight Systems.",
    ),
    FileKind("an Nsight Compute report, which has no timeline", rb"NVR\0"),
    FileKind(
        "a table, as Nsight Systems can export",
        rb'PAR1|ARROW1|\x89HDF|"?(?:Time|Start) \((?:%|ns)\)',
        "Give the .nsys-rep, or export it with `nsys export --type sqlite`.",
    ),
    FileKind("a Git LFS pointer", rb"\s*version https://git-lfs", "Fetch the file itself with `git lfs pull`."),
    FileKind("a git-annex pointer", rb"\s*/annex/objects/", "Fetch the file itself with `git annex get`."),
    FileKind(
        "an HTML or XML page",
        rb"\s*<",
        "If kernelmark wrote it, give the trace that it was made from. If you downloaded it, get the raw file instead.",
    ),
    FileKind("a zip archive", rb"PK\x03\x04", _UNPACK),
    FileKind("compressed with bzip2", rb"BZh", "Only gzip and zstd are read: unpack it first."),
    FileKind("compressed with xz", rb"\xfd7zXZ", "Only gzip and zstd are read: unpack it first."),
    FileKind("compressed twice", rb"\x1f\x8b|\x28\xb5\x2f\xfd", "Unpack it once."),
    UNKNOWN,
)
"""The first that matches counts."""


@dataclass(eq=False)
class Input:
    """A file that has been identified. It is a path that can be opened again, and prints as the user named it."""

    name: str
    location: str
    kind: FileKind = UNKNOWN
    head: bytes = b""

    def __fspath__(self) -> str:
        return self.location

    def __str__(self) -> str:
        return self.name

    def refusal(self) -> KernelmarkError:
        """Word the refusal of a file that has no reader: what it is, and what to give instead."""
        title = self.kind.title
        if self.kind == UNKNOWN:
            title += f": it begins with {self.head.lstrip()[:20].decode(errors='replace')!a}"
        return KernelmarkError(f"{self} is {title}. {self.kind.advice}")


def identify(path: StrPath) -> Input:
    """Tell what kind of file a path holds, from its first bytes.

    JAX's log folder stands for the profile in it. A pipe is copied to a file that lasts as long as the result."""
    if isinstance(path, Input):
        return path
    if os.path.isdir(path) and (profiles := xla_profiles(path)):
        if len(profiles) > 1:
            raise KernelmarkError(
                f"{path} holds the profiles of {len(profiles)} hosts. Give one, such as {profiles[0]}."
            )
        path = profiles[0]
    file = Input(os.fspath(path), os.path.abspath(path))
    try:
        if is_pipe(path):
            with open(path, "rb") as pipe, tempfile.NamedTemporaryFile(prefix="kernelmark-", delete=False) as copy:
                file.location = copy.name
                weakref.finalize(file, _remove, copy.name, os.getpid())
                shutil.copyfileobj(pipe, copy)
    except OSError as error:
        raise unreadable(path, error) from error
    with open_stream(file, HEAD_BYTES) as stream:
        file.head = next(iter(stream), b"")
    file.kind = next(kind for kind in KINDS if re.match(kind.pattern, file.head, re.DOTALL))
    if file.kind.reader is None:
        stream.check()
    return file


def is_pipe(path: StrPath) -> bool:
    """Tell whether a path is a pipe, which can be read only once."""
    try:
        return stat.S_ISFIFO(os.stat(path).st_mode)
    except OSError:
        return False


def xla_profiles(folder: StrPath) -> list[str]:
    """List the profiles, one for each host, if this is JAX's log folder or a folder on the way down from that."""
    for below in "", "[0-9]*/", "profile/*/", "plugins/profile/*/":
        profiles = sorted(path for end in ("", ".gz", ".zst") for path in Path(folder).glob(f"{below}*.xplane.pb{end}"))
        if len(runs := sorted({path.parent for path in profiles})) > 1:
            raise KernelmarkError(f"{folder} holds {len(runs)} profiles. Give the folder of one, such as {runs[-1]}.")
        if profiles:
            return list(map(str, profiles))
    return []


def _remove(path: str, owner: int) -> None:
    """Delete a temporary file, unless this is a forked child of the process that made it."""
    if os.getpid() == owner:
        with contextlib.suppress(OSError):
            os.remove(path)


def read_trace(path: StrPath, *, progress: Progress = silent) -> Trace:
    """Read a trace in any supported format. Raises `KernelmarkError` for any other file."""
    file = identify(path)
    if file.kind.reader is None:
        raise file.refusal()
    trace: Trace = importlib.import_module(f"{__package__}.{file.kind.reader}").read_trace(file, progress=progress)
    trace.warnings += explain_no_events(trace, file.kind.advice)
    return trace
