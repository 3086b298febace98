"""Opening an export, read-only, and getting its tables as columns."""

from __future__ import annotations

import contextlib
import os
import sqlite3
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kernelmark.formats.inputs import Input
from kernelmark.formats.nsys.columns import Column
from kernelmark.formats.stream import open_stream
from kernelmark.formats.workers import cores, map_on_threads
from kernelmark.model.arrays import Ints
from kernelmark.model.errors import KernelmarkError
from kernelmark.model.text import counted

_CHUNK_ROWS = 1 << 16
"""How many rows one query reads, which bounds the text that SQLite builds for it."""
_MAX_THREADS = 4
"""One thread turns all the chunks into events, and more readers than this would wait for it."""
_NULL, _NO_NUMBER = -(1 << 63) + 1, -(1 << 63) + 2
"""What a query gives in place of these. Both lie below every column's range."""
_MOST_WARNINGS = 5
"""One damaged table can have a fault in every column, and the report should still fit a screen."""


class Database:
    """Reads an export's tables, and notes the damage that it meets. A table that the export lacks is empty."""

    def __init__(self, path: str) -> None:
        self._address = f"{Path(path).absolute().as_uri()}?mode=ro&immutable=1"
        self._damage: Counter[tuple[str, str, str]] = Counter()
        """How many rows of a table have a fault, with what is lost by it."""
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

    def _quoted(self, table: str, name: str) -> str:
        return f'"{name}"' if name in self.tables[table] else "NULL"

    def note(self, table: str, rows: int, fault: str, loss: str) -> None:
        """Note that some rows have a fault, such as "no `start` column". `loss` follows "Those rows"."""
        if rows:
            self._damage[table, fault, loss] += rows

    def warnings(self, file: Input) -> list[str]:
        """Word the damage that was noted, with the faults of the most rows first."""
        messages = [
            f"{file} has {counted(rows, 'row')} in {table} with {fault}. Those rows {loss}."
            for (table, fault, loss), rows in self._damage.most_common()
        ]
        if len(messages) > _MOST_WARNINGS:
            messages[_MOST_WARNINGS - 1 :] = [
                f"{file} has {len(messages) - _MOST_WARNINGS + 1} more faults like these."
            ]
        if messages:
            messages[-1] += " Export it again with `nsys export --type sqlite`, and leave its tables as they are."
        return messages

    def has_rows(self, table: str) -> bool:
        return table in self.tables and next(self._chunk_starts(table), None) is not None

    def values(self, table: str, names: str) -> Iterator[Any]:
        """Return some columns' values as they are, in the rows and the order of `numbers`. A missing column is NULL."""
        if table in self.tables:
            columns = ", ".join(self._quoted(table, name) for name in names.split())
            yield from self._query(f"SELECT {columns} FROM {table} WHERE rowid >= 0 ORDER BY rowid")

    def numbers(self, table: str, columns: Sequence[Column]) -> Iterator[list[Ints]]:
        """Return some columns, a chunk of rows at a time. Each value is in its column's range, or is its stand-in."""
        if table not in self.tables:
            return
        # Numbers joined into text come out twice as fast as rows do, and SQLite joins them without the GIL.
        joined = ", ".join(f"group_concat({_as_integer(self._quoted(table, column.name))})" for column in columns)
        query = f"SELECT {joined} FROM {table} WHERE rowid BETWEEN ? AND ?"

        def chunk(first: int) -> list[Ints]:
            [texts] = self._query(query, first, min(first + _CHUNK_ROWS, 1 << 63) - 1)
            return [np.fromstring(text, np.int64, sep=",") for text in texts if text is not None]

        threads = min(cores(), _MAX_THREADS)
        with contextlib.closing(map_on_threads(chunk, self._chunk_starts(table), threads)) as chunks:
            for values in filter(None, chunks):
                yield [self._checked(table, column, read) for column, read in zip(columns, values, strict=True)]

    def _checked(self, table: str, column: Column, values: Ints) -> Ints:
        """Replace the NULLs and the invalid values of a column with their stand-ins, in place, and note the damage."""
        invalid = (values < column.least) | (values > column.most)
        if not invalid.any():
            return values
        is_there = column.name in self.tables[table]
        if is_there and column.if_null is not None:
            null = values == _NULL
            values[null], invalid = column.if_null, invalid & ~null
        values[invalid] = column.if_invalid
        if is_there:
            self.note(table, int(invalid.sum()), f"no valid number in `{column.name}`", column.loss)
        elif not column.optional:
            self.note(table, len(values), f"no `{column.name}` column", column.loss)
        return values

    def _chunk_starts(self, table: str) -> Iterator[int]:
        """Yield the first rowid of each chunk. Each is looked up, so a gap in the rowids costs nothing."""
        query, last = f"SELECT min(rowid) FROM {table} WHERE rowid > ?", -1
        while last < 1 << 62 and isinstance(first := next(self._query(query, last))[0], int) and first > last:
            yield first
            last = first + _CHUNK_ROWS - 1


def _as_integer(column: str) -> str:
    """Write the SQL for a column's value as an integer. Another program may have saved it as a float or as text."""
    number = f"CAST({column} AS NUMERIC)"
    return (
        f"CASE typeof({column}) WHEN 'integer' THEN {column} WHEN 'null' THEN {_NULL} ELSE CASE "
        f"WHEN {column} = '' THEN {_NULL} WHEN {number} = {column} THEN CAST({number} AS INTEGER) "
        f"ELSE {_NO_NUMBER} END END"
    )


@contextlib.contextmanager
def open_database(file: Input) -> Iterator[Database]:
    """Open an export for a `with` block, in which any error of SQLite's becomes a `KernelmarkError`."""
    try:
        with plain_file(file, "report.sqlite") as path:
            yield Database(path)
    except (sqlite3.Error, UnicodeDecodeError) as error:  # The latter comes of SQLite's message itself.
        raise KernelmarkError(f"{file} is a damaged SQLite database: {error}. Copy or export it again.") from None


@contextlib.contextmanager
def plain_file(file: Input, name: str) -> Iterator[str]:
    """Give a path to the file's uncompressed content: the file itself, or a temporary copy of this name."""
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
