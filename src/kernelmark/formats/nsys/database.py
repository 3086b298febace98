"""Opening an export, read-only, and getting its tables as columns."""

from __future__ import annotations

import contextlib
import os
import sqlite3
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from kernelmark.formats.inputs import Input
from kernelmark.formats.stream import open_stream
from kernelmark.formats.workers import cores
from kernelmark.model.arrays import Ints
from kernelmark.model.errors import KernelmarkError

_CHUNK_ROWS = 1 << 16
_MAX_THREADS = 4


class Database:
    """A table or a column that the export lacks is empty or NULL: they come and go with versions and options."""

    def __init__(self, path: str) -> None:
        self._address = f"{Path(path).absolute().as_uri()}?mode=ro&immutable=1"
        listed = self._query(
            "SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c WHERE t.type='table'"
        )
        self.tables: dict[str, set[str]] = {}
        for table, column in listed:
            self.tables.setdefault(table, set()).add(column)

    def _query(self, query: str, *parameters: int) -> Iterator[Any]:
        with contextlib.closing(sqlite3.connect(self._address, uri=True)) as connection:
            connection.text_factory = lambda data: data.decode(errors="replace")
            yield from connection.execute(query, parameters)

    def _quoted(self, table: str, columns: str) -> list[str]:
        return [f'"{name}"' if name in self.tables[table] else "NULL" for name in columns.split()]

    def rows(self, table: str, columns: str) -> Iterator[Any]:
        if table in self.tables:
            yield from self._query(f"SELECT {', '.join(self._quoted(table, columns))} FROM {table}")

    def numbers(self, table: str, columns: str) -> Iterator[list[Ints]]:
        """Some rows at a time, with -1 for NULL."""
        if table not in self.tables:
            return
        # Numbers joined into text come out twice as fast as rows do, and SQLite joins them without the GIL.
        joined = ", ".join(f"group_concat(ifnull({name} | 0, -1))" for name in self._quoted(table, columns))
        query = f"SELECT {joined} FROM {table} WHERE rowid BETWEEN ? AND ?"

        def chunk(first: int) -> list[Ints]:
            [texts] = self._query(query, first, min(first + _CHUNK_ROWS, 1 << 63) - 1)
            return [np.fromstring(text, np.int64, sep=",") for text in texts if text is not None]

        with ThreadPoolExecutor(min(cores(), _MAX_THREADS)) as pool:
            yield from filter(None, pool.map(chunk, self._chunk_starts(table)))

    def _chunk_starts(self, table: str) -> Iterator[int]:
        query, last = f"SELECT min(rowid) FROM {table} WHERE rowid > ?", -1
        while last < 1 << 62 and isinstance(first := next(self._query(query, last))[0], int) and first > last:
            yield first
            last = first + _CHUNK_ROWS - 1


@contextlib.contextmanager
def open_database(file: Input) -> Iterator[Database]:
    try:
        with plain_file(file, "report.sqlite") as path:
            yield Database(path)
    except (sqlite3.Error, UnicodeDecodeError) as error:  # The latter comes of SQLite's message itself.
        raise KernelmarkError(f"{file} is a damaged SQLite database: {error}. Copy or export it again.") from None


@contextlib.contextmanager
def plain_file(file: Input, name: str) -> Iterator[str]:
    """The path of the content: the file itself, or an unpacked copy of this name."""
    with open_stream(file) as stream, contextlib.ExitStack() as stack:
        if stream.compression is None:
            yield os.fspath(file)
            return
        path = os.path.join(stack.enter_context(tempfile.TemporaryDirectory(prefix="kernelmark-")), name)
        try:
            with open(path, "wb") as copy:
                copy.writelines(stream)
        except OSError as error:
            raise KernelmarkError(
                f"{file} could not be unpacked: {error.strerror}. Set TMPDIR to a place with room."
            ) from None
        stream.check()
        yield path
