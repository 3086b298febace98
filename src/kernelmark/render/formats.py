"""The formats of reports, and which one a file's name asks for."""

from __future__ import annotations

from pathlib import Path

from kernelmark.formats.output import StrPath
from kernelmark.model.errors import KernelmarkError

FORMATS = ("table", "json", "csv", "md", "html")

_BY_SUFFIX = {".txt": "table", ".json": "json", ".csv": "csv", ".md": "md", ".html": "html", ".htm": "html"}


def format_for(path: StrPath, asked: str | None = None) -> str:
    """The format that the suffix picks. `asked` decides where it picks none, and must not contradict it."""
    name = Path(path).name.lower().removesuffix(".gz").removesuffix(".zst")
    picked = _BY_SUFFIX.get(Path(name).suffix)
    if picked and asked and picked not in (asked, "table"):
        raise KernelmarkError(f"{path} is named as {picked}, but the format asked for is {asked}. Change one of them.")
    if chosen := asked or picked:
        return chosen
    raise KernelmarkError(
        f"{path} has no suffix that picks a report's format. End it in .txt, .json, .csv, .md or .html."
    )
