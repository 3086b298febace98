"""Large exports of Nsight Systems, made by repeating a part of a real one, and the `nsys` that is their peer."""

import contextlib
import gzip
import shutil
import sqlite3
import subprocess
from pathlib import Path

from benchmarks.torch_wheel import PEERS

RECORDING = Path(__file__).parents[2] / "tests" / "data" / "other-profilers" / "nsys_torch.sqlite.gz"
PACKAGE = "nsight-compute=2025.3.1.4"
TABLES = ["NVTX_EVENTS", *(f"CUPTI_ACTIVITY_KIND_{kind}" for kind in ("RUNTIME", "KERNEL", "MEMCPY", "MEMSET"))]
CASES = {
    "graph replays": "SELECT start, end FROM NVTX_EVENTS WHERE text IN ('step', 'sample') ORDER BY start DESC LIMIT 2",
    "eager kernels": """SELECT start, end FROM NVTX_EVENTS WHERE text = 'layer1'
        AND end < (SELECT start FROM NVTX_EVENTS WHERE text = 'capture2') ORDER BY start DESC LIMIT 1""",
}
"""The ranges whose calls, inner ranges and GPU work are repeated."""


def write_export(path, case, kernels):
    """Gives the number of GPU events."""
    path.write_bytes(gzip.decompress(RECORDING.read_bytes()))
    with contextlib.closing(sqlite3.connect(path)) as database, database:

        def one(query):
            return database.execute(query).fetchone()[0]

        first, last = database.execute(f"SELECT min(start), max(end) FROM ({CASES[case]})").fetchone()
        for index, table in enumerate(TABLES):
            launched = "correlationId IN (SELECT correlationId FROM part1)"
            wanted = f"start BETWEEN {first} AND {last}" if index < 2 else launched
            database.execute(f"CREATE TEMP TABLE part{index} AS SELECT * FROM {table} WHERE {wanted}")
        period = max(last, one("SELECT max(end) FROM part2")) - first + 10_000
        later = max(one(f"SELECT max(end) FROM {table}") for table in TABLES) - first + 10_000
        ids = one("SELECT max(correlationId) - min(correlationId) + 1 FROM part1")
        shifts = dict.fromkeys(("start", "end"), f"{later} + turn * {period}")
        shifts["correlationId"] = f"100000 + turn * {ids}"
        count = kernels // one("SELECT count(*) FROM part2")
        turns = f"WITH turns(turn) AS (SELECT 0 UNION ALL SELECT turn + 1 FROM turns LIMIT {count})"
        for index, table in enumerate(TABLES):
            names = [row[1] for row in database.execute(f"PRAGMA table_info({table})")]
            columns = ", ".join(f'"{name}" + {shifts[name]}' if name in shifts else name for name in names)
            database.execute(f"INSERT INTO {table} {turns} SELECT {columns} FROM turns CROSS JOIN part{index}")
        return sum(one(f"SELECT count(*) FROM {table}") for table in TABLES[2:])


def nsys():
    """From the PATH, or else from conda-forge's Nsight Compute. None if there is no way to get it."""
    home = PEERS / "nsight-compute"
    if found := shutil.which("nsys"):
        return found
    if not home.exists() and (conda := shutil.which("micromamba")):
        subprocess.run([conda, "create", "-qy", "-p", home, "-c", "conda-forge", "--no-deps", PACKAGE], check=True)
    return next(home.glob("*/host/target-linux-*/nsys"), None)
