"""The folder of journals, which injected processes share with their collector. This imports nothing heavy."""

from __future__ import annotations

from pathlib import Path

POLL_SECONDS = 0.02
STOP_SECONDS = 10.0
"""How long a process gets to finish its journal."""


def journals_in(folder: Path, process: int | None = None) -> list[Path]:
    return sorted(folder.glob(f"{process or '*'}-*"))


def process_of(journal: Path) -> int:
    return int(journal.name.partition("-")[0])


def has_finished(journal: Path) -> bool:
    return (journal / "finished").exists()


def request_stop(journal: Path) -> None:
    (journal / "stop").touch()


def is_running(process: int) -> bool:
    try:
        state, *fields = Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")[2].split()
    except (OSError, ValueError):
        return False
    # A process whose first thread has ended is a zombie too, but has other threads.
    return state not in (b"Z", b"X") or int(fields[16]) > 1
