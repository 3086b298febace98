"""What every report and comparison can do: print itself, and become data or a file."""

from __future__ import annotations

import abc
import contextlib
import csv
import io
import json
import os
import shutil
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from kernelmark.formats.output import StrPath, atomic_output, check_output
from kernelmark.formats.suffixes import REPORT_FORMATS, report_format
from kernelmark.model.errors import KernelmarkError
from kernelmark.model.text import printable
from kernelmark.render.blocks import Block
from kernelmark.render.markdown import as_markdown
from kernelmark.render.schema import Record
from kernelmark.render.text import as_text

if TYPE_CHECKING:
    import pandas

WIDTH_OF_FILES = 120
"""The width of a table in characters, where there is no terminal to ask."""
_LEAST_WIDTH = 40
_STDERR = 2


class Document(abc.ABC):
    """The base of `Report`, `RanksReport` and `Diff`. A subclass gives the content, and this class the formats."""

    @abc.abstractmethod
    def _blocks(self) -> list[Block]:
        """Make the headings, sentences and tables of the terminal's report and of the Markdown."""

    @abc.abstractmethod
    def _page(self) -> str:
        """Make the HTML page."""

    @abc.abstractmethod
    def _sections(self) -> dict[str, Callable[[], list[Record]]]:
        """Return, by name, a function for each table that a data frame can hold. "rows" is also the CSV."""

    @abc.abstractmethod
    def _inputs(self) -> Sequence[str]:
        """List the files that the document was made from, which `save` refuses to replace."""

    @abc.abstractmethod
    def to_dict(self) -> Record:
        """Return everything, as the JSON has it. docs/json.md describes the keys."""

    def to_frame(self, section: str = "rows") -> pandas.DataFrame:
        """Return one table as a pandas data frame."""
        sections = self._sections()
        if section not in sections:
            raise KernelmarkError(f"There is no section {section!r}. Choose one of: {', '.join(sections)}.")
        try:
            import pandas
        except ImportError as error:
            raise KernelmarkError("A data frame needs pandas. Run `pip install pandas`, or use to_dict().") from error
        records = sections[section]()
        return pandas.DataFrame(records, columns=None if records else ["label"])

    def render(self, format: str = "table", *, width: int = WIDTH_OF_FILES) -> str:
        """Return the text of one format: "table", "json", "csv", "md" or "html". `width` is for the table."""
        if format == "table":
            return as_text(self._blocks(), width) + "\n"
        if format == "json":
            return _as_json(self.to_dict())
        if format == "csv":
            return _as_csv(self._sections()["rows"]())
        if format == "md":
            return as_markdown(self._blocks()) + "\n"
        if format == "html":
            return self._page()
        raise KernelmarkError(f"There is no format {format!r}. Choose one of: {', '.join(REPORT_FORMATS)}.")

    def save(self, path: StrPath, format: str | None = None) -> None:
        """Write the format that the suffix picks: .txt, .json, .csv, .md or .html."""
        check_output(path, self._inputs())
        text = self.render(report_format(path, format))
        with atomic_output(path) as file:
            file.write(text.encode(errors="backslashreplace"))

    def __str__(self) -> str:
        return self._for_terminal()

    def __repr__(self) -> str:
        return str(self)

    def _for_terminal(self, bold: Callable[[str], str] = str) -> str:
        return as_text(self._blocks(), terminal_width(), bold)


def terminal_width() -> int:
    """Return the width for a printed table: that of `COLUMNS`, or else of the terminal on stdout or on stderr.

    `kernelmark run` prints to stderr, and leaves stdout to the program."""
    columns = shutil.get_terminal_size((0, 0)).columns
    with contextlib.suppress(OSError):
        columns = columns or os.get_terminal_size(_STDERR).columns
    return max(columns or WIDTH_OF_FILES, _LEAST_WIDTH)


def file_name(trace: str) -> str:
    """Return a trace's name without its folder. A live profile's name is a description, and stays whole."""
    return os.path.basename(trace) if os.path.exists(trace) else trace


def _as_json(data: Record) -> str:
    """Encode a document with one line for each key, and one for each item of a list.

    That is easy to read and to grep, and far quicker than indenting everything."""
    encode = json.JSONEncoder(allow_nan=False).encode

    def encode_value(value: Any) -> str:
        if isinstance(value, list) and value:
            return "[\n  " + ",\n  ".join(map(encode, value)) + "\n ]"
        return encode(value)

    return "{\n" + ",\n".join(f" {encode(key)}: {encode_value(value)}" for key, value in data.items()) + "\n}\n"


def _as_csv(records: list[Record]) -> str:
    """Encode records as CSV, guarded against formula injection: a user's label must stay text in a spreadsheet."""

    def inert(value: object) -> object:
        if not isinstance(value, str):
            return value
        text = printable(value)
        # A spreadsheet would run these as formulas.
        return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text

    out = io.StringIO()
    header = list(records[0]) if records else ["label", "events", "sum_ns"]
    csv.writer(out, lineterminator="\n").writerow(map(inert, header))
    # Quoted, a name stays in one cell also where the spreadsheet splits at semicolons.
    writer = csv.writer(out, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows(map(inert, record.values()) for record in records)
    return out.getvalue()
