"""Opening a file by its content: gzip and zstd are unpacked, and UTF-16 or a byte order mark becomes plain UTF-8."""

from __future__ import annotations

import codecs
import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator
from typing import IO, cast

from kernelmark.formats.output import StrPath
from kernelmark.model.errors import KernelmarkError

BLOCK_BYTES = 1 << 20
MAX_WHOLE_FILE_BYTES = 512 << 20
"""The most that `read_bytes` unpacks."""

_GZIP = b"\x1f\x8b"
_ZSTD = b"\x28\xb5\x2f\xfd"
_ZSTD_SKIPPABLE = b"\x2a\x4d\x18"
"""After one free byte. Parallel compressors begin with such a frame."""
_MAX_WRAPPINGS = 3
_SNIFF_BYTES = 4
# UTF-32 comes first, because its little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_OTHER_FORMATS = (
    (b"version https://git-lfs", "is a Git LFS pointer, not the file itself. Fetch it with `git lfs pull`."),
    (b"/annex/objects/", "is a git-annex pointer, not the file itself. Fetch it with `git annex get`."),
    (b"<", "is an HTML or XML page, as a download of a link often is. Download the raw file instead."),
    (b"PK\x03\x04", "is a zip archive. Unpack it, and give the file inside."),
    (b"BZh", "is compressed with bzip2, and only gzip and zstd are read. Unpack it first."),
    (b"\xfd7zXZ", "is compressed with xz, and only gzip and zstd are read. Unpack it first."),
    (b"SQLite format 3", "is an SQLite database. Give the JSON file that the profiler or kernelmark wrote."),
    (b"NVIDIA Tegra Profiler", "is an Nsight Systems report. Give a JSON trace from torch.profiler or kernelmark."),
)
_TAR_MAGIC = slice(257, 262)


class Stream:
    """A file's content, block by block. Iterate once."""

    def __init__(self, path: StrPath, file: IO[bytes], block_bytes: int) -> None:
        self.path = path
        self.size = os.fstat(file.fileno()).st_size
        self.position = 0
        """How much of the file on disk has been read, to go with `size`."""
        self.fault: str | None = None
        """Why unpacking stopped early, once the blocks have run out."""
        self._file = file
        self._block_bytes = block_bytes

    def __iter__(self) -> Iterator[bytes]:
        head, blocks = peek(self._stored(), _SNIFF_BYTES)
        for _ in range(_MAX_WRAPPINGS):
            if head.startswith(_GZIP):
                head, blocks = peek(self._gunzipped(blocks), _SNIFF_BYTES)
            elif head.startswith(_ZSTD) or head[1:4] == _ZSTD_SKIPPABLE:
                head, blocks = peek(self._unzstded(blocks), _SNIFF_BYTES)
        if head.startswith(codecs.BOM_UTF8):
            return itertools.chain([next(blocks)[len(codecs.BOM_UTF8) :]], blocks)
        encoding = _wide_encoding(head)
        return (text.encode() for text in codecs.iterdecode(blocks, encoding, "replace")) if encoding else blocks

    def _stored(self) -> Iterator[bytes]:
        try:
            while block := self._file.read(self._block_bytes):
                self.position += len(block)
                yield block
        except OSError as error:
            raise _unreadable(self.path, error) from error

    def _gunzipped(self, blocks: Iterator[bytes]) -> Iterator[bytes]:
        from isal import igzip_lib

        member = igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_GZIP)
        try:
            for block in blocks:
                # Not `needs_input`, which older releases set while they still hold output.
                unpacked = b""
                while block or (unpacked and not member.eof):
                    if member.eof:
                        if not (block := block.lstrip(b"\0")):
                            break
                        if not _GZIP.startswith(block[:2]):
                            return
                        member = igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_GZIP)
                    yield (unpacked := member.decompress(block, self._block_bytes))
                    block = member.unused_data if member.eof else b""
        except igzip_lib.IsalError:  # type: ignore[misc]  # Its stub makes it an instance.
            self.fault = "its gzip data is corrupt"
        else:
            if not member.eof:
                self.fault = self.fault or "its gzip data is cut short"

    def _unzstded(self, blocks: Iterator[bytes]) -> Iterator[bytes]:
        import zstandard

        source = cast("IO[bytes]", _BlockReader(blocks))
        unpacker = zstandard.ZstdDecompressor(max_window_size=1 << 31)
        reader = unpacker.stream_reader(source, read_across_frames=True, closefd=False)
        try:
            while block := reader.read(self._block_bytes):
                yield block
        except zstandard.ZstdError:
            self.fault = "its zstd data is corrupt"


class _BlockReader:
    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks = filter(None, blocks)

    def read(self, size: int) -> bytes:
        return next(self._blocks, b"")


@contextlib.contextmanager
def open_stream(path: StrPath, block_bytes: int = BLOCK_BYTES) -> Iterator[Stream]:
    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(open(path, "rb"))
        except OSError as error:
            raise _unreadable(path, error) from error
        yield Stream(path, file, block_bytes)


def read_bytes(path: StrPath, limit: int = MAX_WHOLE_FILE_BYTES) -> bytes:
    """The whole content: UTF-8 if it is text, else the bytes as they are."""
    blocks, size = [], 0
    with open_stream(path) as stream:
        for block in stream:
            blocks.append(block)
            size += len(block)
            if size > limit:
                raise KernelmarkError(f"{path} holds more than the limit of {limit >> 20} MiB. Is it the right file?")
    if stream.fault:
        raise KernelmarkError(f"{path} is damaged: {stream.fault}. Copy or save it again.")
    return b"".join(blocks)


def refuse_other_formats(path: StrPath, head: bytes) -> None:
    """Refuse, with the fix, a file whose first bytes show it to be empty or of a well-known other kind."""
    text = head.lstrip()
    if not text:
        raise KernelmarkError(f"{path} is empty. The program that wrote it may have been stopped: write it again.")
    for magic, cause in _OTHER_FORMATS:
        if text.startswith(magic):
            raise KernelmarkError(f"{path} {cause}")
    if head[_TAR_MAGIC] == b"ustar" and b"\0" in head[: _TAR_MAGIC.start]:
        raise KernelmarkError(f"{path} is a tar archive. Unpack it, and give the file inside.")


def peek(blocks: Iterable[bytes], size: int) -> tuple[bytes, Iterator[bytes]]:
    """At least the first `size` bytes, if there are that many, and all the blocks, of which those are the first."""
    rest = iter(blocks)
    head = b""
    for block in rest:
        head += block
        if len(head) >= size:
            break
    return head, itertools.chain([head], rest)


def _wide_encoding(head: bytes) -> str | None:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    if len(head) >= _SNIFF_BYTES:
        if head[0] in b"{[ \r\n" and head[1] == head[3] == 0 != head[2]:
            return "utf-16-le"
        if head[1] in b"{[ \r\n" and head[0] == head[2] == 0 != head[3]:
            return "utf-16-be"
    return None


def _unreadable(path: StrPath, error: OSError) -> KernelmarkError:
    if isinstance(error, FileNotFoundError):
        return KernelmarkError(f"{path} does not exist. Check the path.")
    if os.path.isdir(path):
        return KernelmarkError(f"{path} is a folder. Give the name of a file in it.")
    return KernelmarkError(f"{path} could not be read: {error.strerror or error}. Check the path and its permissions.")
