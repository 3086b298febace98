"""Damaged inputs for every reader, made from any bytes. To search with atheris, which must be installed:

python -m tests.formats.fuzzing chrome -max_total_time=300
"""

import contextlib
import functools
import gzip
import pickle
import sqlite3
import struct
import sys
import tempfile
import warnings
from pathlib import Path

DATA = Path(__file__).parents[1] / "data"
TRACE, LABELS = (DATA / "recordings" / f"twin_branches.{kind}.json.gz" for kind in ("trace", "labels"))
SQL_VALUES = ["NULL", "0", "-1", "1", "59", "1 << 32", "1 << 62", "-(1 << 63)", "1.5", "1e300", "''", "'x'", "x'ff00'"]
SQL_VALUES += ["{} + 1", "{} - 1", "{} + (1 << 32)", "{} + (1 << 24)", "{} + 1000000", "{} * 2", "-{}"]
NVTX_TEXT = b"Thunk:#name=jit(f)/transpose(jvp(a))/b,hlo_op=c.1#", b"aten::mm, seq = 1, op_id = 2, sizes = [[1], []]"


@functools.cache
def unpacked(name):
    return gzip.decompress((DATA / name).read_bytes())


def edits(data, form):
    return struct.iter_unpack(form, data[: len(data) - len(data) % struct.calcsize(form)])


def patched(content, data):
    """With some bytes replaced, which leaves the lengths in a binary format as they are."""
    content = bytearray(content)
    for at, value in edits(data, "<IB"):
        content[at % len(content)] = value
    return bytes(content)


def as_trace(path, data):
    path.write_bytes(data)
    return (path,)


def as_labels(path, data):
    path.write_bytes(data)
    return TRACE, path


def with_other_values(path, data):
    """An Nsight export in which some cells have changed."""
    path.write_bytes(unpacked("other-profilers/nsys_cpp.sqlite.gz"))
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.execute("PRAGMA synchronous=OFF")
        columns = database.execute(
            "SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c WHERE t.name NOT LIKE 'ENUM%'"
        ).fetchall()
        columns = [pair for pair in columns if database.execute(f"SELECT 1 FROM {pair[0]}").fetchone()]
        for which, value, step, row in edits(data, "<HBBB"):
            table, column = columns[which % len(columns)]
            new = SQL_VALUES[value % len(SQL_VALUES)].format(f'"{column}"')
            with contextlib.suppress(sqlite3.IntegrityError):
                database.execute(f'UPDATE {table} SET "{column}" = {new} WHERE (rowid + {row}) % {step % 16 + 1} = 0')
    return (path,)


def with_range_text(path, data):
    path.write_bytes(unpacked("other-profilers/nsys_cpp.sqlite.gz"))
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.execute("UPDATE NVTX_EVENTS SET text = CAST(? AS TEXT) WHERE rowid % 2", [data])
    return (path,)


def patching(name):
    return lambda path, data: as_trace(path, patched(unpacked(name), data))


TARGETS = {
    "chrome": (as_trace, lambda: [path.read_bytes() for path in (DATA / "damaged").iterdir()]),
    "labelled": (patching("format1/recorded.json.gz"), list),
    "labels": (as_labels, lambda: [gzip.decompress(LABELS.read_bytes())]),
    "pickle": (as_labels, lambda: [pickle.dumps({2 << 32: [{"name": "a", "stream": 61}]}, n) for n in range(6)]),
    "sqlite-bytes": (patching("other-profilers/nsys_cpp.sqlite.gz"), list),
    "sqlite-values": (with_other_values, list),
    "nvtx": (with_range_text, lambda: NVTX_TEXT),
    "xplane": (patching("other-profilers/jax_loops.xplane.pb.gz"), list),
    "xla-json": (patching("other-profilers/jax_train.trace.json.gz"), list),
}
"""By name: what makes the arguments of `load` from some bytes, and the bytes from which to begin."""


def opens(target, folder, data):
    """Anything but a result or a refusal is raised."""
    import kernelmark as km

    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        try:
            result = km.load(*TARGETS[target][0](folder / "input", data))
            result.report(full=True).render("json" if len(data) % 2 else "table")
            result.export(folder / ("out.json" if len(data) % 3 else "out.pftrace"))
        except km.KernelmarkError:
            return False
    return True


def main(target, *options):
    import atheris

    with tempfile.TemporaryDirectory() as name:
        (corpus := (folder := Path(name)) / "corpus").mkdir()
        for number, seed in enumerate(TARGETS[target][1]() or [bytes(range(20))]):
            (corpus / str(number)).write_bytes(seed)
        with atheris.instrument_imports(include=["kernelmark"]):
            opens(target, folder, (corpus / "0").read_bytes())

        def run(data):
            opens(target, folder, data)

        atheris.Setup([sys.argv[0], str(corpus), *options], run)
        atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
