"""What the end of a file's name means."""

from __future__ import annotations

import os
from typing import NamedTuple

from kernelmark.model.errors import KernelmarkError

StrPath = str | os.PathLike[str]

REPORT_FORMATS = ("table", "json", "csv", "md", "html")

_FORMATS = {
    ".txt": "table",
    ".json": "json",
    ".csv": "csv",
    ".md": "md",
    ".html": "html",
    ".htm": "html",
    ".pftrace": "pftrace",
}
_COMPRESSIONS = {".gz": "gzip", ".zst": "zstd"}
_TIMELINES = {("json", None), ("json", "gzip"), ("json", "zstd"), ("pftrace", None), ("pftrace", "gzip")}


class FileName(NamedTuple):
    """A path in parts: `out/run.json.gz` is the stem `out/run` and the suffix `.json.gz`, which means JSON in gzip."""

    stem: str
    suffix: str
    format: str | None
    compression: str | None

    @property
    def is_timeline(self) -> bool:
        return (self.format, self.compression) in _TIMELINES

    @property
    def is_page(self) -> bool:
        return self.format == "html" and self.compression is None


def split_name(path: StrPath) -> FileName:
    """Split a path at its suffix, in any letter case. A suffix that names no format stays in the stem."""
    whole = os.fspath(path)
    rest, compression = _without(whole, _COMPRESSIONS)
    stem, format = _without(rest, _FORMATS)
    return FileName(stem, whole[len(stem) :], format, compression)


def _without(name: str, meanings: dict[str, str]) -> tuple[str, str | None]:
    """Take a known suffix off a name, and return the rest with the suffix's meaning."""
    stem, dot, end = name.rpartition(".")
    meaning = meanings.get(dot + end.lower())
    return stem if meaning else name, meaning


def report_format(path: StrPath, asked: str | None = None) -> str:
    """Return the format that the suffix picks. `asked` decides where it picks none, and must not contradict it."""
    named = split_name(path).format
    picked = named if named in REPORT_FORMATS else None
    if picked and asked and picked not in (asked, "table"):
        raise KernelmarkError(f"{path} is named as {picked}, but the format asked for is {asked}. Change one of them.")
    if chosen := asked or picked:
        return chosen
    raise KernelmarkError(
        f"{path} has no suffix that picks a report's format. End it in .txt, .json, .csv, .md or .html."
    )


def check_timeline_name(path: StrPath, *, or_page: bool = False) -> None:
    """Refuse a path whose suffix names no timeline format, nor with `or_page` an HTML page."""
    name = split_name(path)
    if not (name.is_timeline or (or_page and name.is_page)):
        page = ", or in .html for the report's page" if or_page else ""
        raise KernelmarkError(
            f"{path} has no suffix that names a timeline format. "
            f"End it in .json, .json.gz, .json.zst or .pftrace{page}."
        )


def how_to_open(path: StrPath) -> str:
    """Say in a sentence how to open a timeline or a page."""
    name = split_name(path)
    if name.is_page:
        return "Open it in a browser."
    first = "Unpack it with `zstd -d` and open" if name.compression == "zstd" else "Open"
    return f"{first} it at https://ui.perfetto.dev"
