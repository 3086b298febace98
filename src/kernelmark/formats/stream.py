"""A file's content in blocks: unpacked if it is gzip or zstd, and as UTF-8 if it is text."""

from __future__ import annotations

import codecs
import contextlib
import gzip
import io
import itertools
import json
import os
import re
import zlib
from collections.abc import Iterator
from typing import cast

import zstandard
from isal import igzip, igzip_lib

from kernelmark.formats.output import StrPath
from kernelmark.model.errors import KernelmarkError

BLOCK_BYTES = 1 << 20
"""Thousands of events, so that the fixed costs of a block are small, and few enough to keep the memory low."""
MAX_WHOLE_FILE_BYTES = 512 << 20
"""The most that `read_bytes` unpacks."""

_GZIP = re.compile(rb"\x1f\x8b")
_ZSTD = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")
"""The second is a skippable frame, with which parallel compressors begin."""
_MAGIC_BYTES = 4
_LARGE_GZIP_BYTES = 4 << 20
"""A smaller file is unpacked in a moment by `gzip`, which saves more of one that is cut short."""
_READ_BYTES = 1 << 15
"""Compressed data is read in small parts, since the part in which damage is met is lost."""


class Stream:
    """The blocks of one open file. It can be iterated once, and damaged compressed data ends it early: see `check`."""

    def __init__(self, path: StrPath, file: io.BufferedReader, block_bytes: int) -> None:
        self.path = path
        self.size = os.fstat(file.fileno()).st_size
        self.fault: str | None = None
        """Why unpacking stopped early, once the blocks have run out."""
        self.compression: str | None = None
        self._file = file
        self._content: io.BufferedIOBase = file
        self._block_bytes = max(block_bytes, _MAGIC_BYTES)
        magic = file.peek(_MAGIC_BYTES)
        if _GZIP.match(magic):
            # isal is four times as fast, but drops what it has unpacked in the read that finds a file cut short.
            unpacker = igzip.IGzipFile if self.size > _LARGE_GZIP_BYTES else gzip.GzipFile
            self.compression, self._content = "gzip", unpacker(fileobj=file)
        elif _ZSTD.match(magic):
            reader = zstandard.ZstdDecompressor(max_window_size=1 << 31).stream_reader(file, read_across_frames=True)
            self.compression, self._content = "zstd", cast("io.BufferedIOBase", reader)

    @property
    def position(self) -> int:
        """How much of the file on disk has been read, to go with `size`."""
        return self._file.tell()

    def __iter__(self) -> Iterator[bytes]:
        first = self._block()
        blocks = itertools.chain([first], iter(self._block, b""))
        encoding = json.detect_encoding(first)
        return blocks if encoding == "utf-8" else map(str.encode, codecs.iterdecode(blocks, encoding, "replace"))

    def _block(self) -> bytes:
        """Read the next block, which is short or empty at the end. Damage is noted in `fault`."""
        parts, wanted = [], self._block_bytes
        try:
            while (
                wanted
                and not self.fault
                and (part := self._content.read1(min(wanted, _READ_BYTES) if self.compression else wanted))
            ):
                parts.append(part)
                wanted -= len(part)
        except EOFError:
            self.fault = f"its {self.compression} data is cut short"
        except (gzip.BadGzipFile, zlib.error, igzip_lib.IsalError, zstandard.ZstdError):  # type: ignore[misc]
            self.fault = f"its {self.compression} data is corrupt"
        except OSError as error:
            raise unreadable(self.path, error) from error
        return b"".join(parts)

    def check(self) -> None:
        """Raise `KernelmarkError` if unpacking stopped early."""
        if self.fault:
            raise KernelmarkError(f"{self.path} is damaged: {self.fault}. Copy it again.")


@contextlib.contextmanager
def open_stream(path: StrPath, block_bytes: int = BLOCK_BYTES) -> Iterator[Stream]:
    """Open a file as a `Stream`, for a `with` block."""
    with contextlib.ExitStack() as stack:
        try:
            stream = Stream(path, stack.enter_context(open(path, "rb")), block_bytes)
        except OSError as error:
            raise unreadable(path, error) from error
        yield stream


def read_bytes(path: StrPath, limit: int = MAX_WHOLE_FILE_BYTES) -> bytes:
    """Read a file's whole content, unpacked. Raises `KernelmarkError` if it is damaged, or larger than `limit`."""
    blocks, size = [], 0
    with open_stream(path) as stream:
        for block in stream:
            blocks.append(block)
            size += len(block)
            if size > limit:
                raise KernelmarkError(f"{path} holds more than the limit of {limit >> 20} MiB. Is it the right file?")
    stream.check()
    return b"".join(blocks)


def unreadable(path: StrPath, error: OSError) -> KernelmarkError:
    """Word the refusal of a file that could not be opened or read."""
    if isinstance(error, FileNotFoundError):
        return KernelmarkError(f"{path} does not exist. Check the path.")
    if os.path.isdir(path):
        return KernelmarkError(f"{path} is a folder. Give the name of a file in it.")
    return KernelmarkError(f"{path} could not be read: {error.strerror or error}. Check the path and its permissions.")
