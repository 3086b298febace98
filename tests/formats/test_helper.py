import subprocess
import sys
from types import SimpleNamespace

import pytest

from kernelmark.formats.chrome import helper, reader
from kernelmark.formats.timelines import write_timeline
from kernelmark.match.join import label_trace
from kernelmark.model.errors import KernelmarkError
from tests.formats.test_damage import ARGS, LOOKALIKE
from tests.formats.test_refusals import nested
from tests.formats.traces import document, event, saved, totals

EVENTS = [event(b"k%d" % (n % 5), n, [*ARGS, LOOKALIKE, *[b""] * 30][n % 43]) for n in range(200)]


@pytest.fixture
def helpers(monkeypatch):
    """Makes any trace large, waits for each helper to be ready, and lists the helpers and the jobs that they took."""
    seen = SimpleNamespace(started=[], taken=[], lifetime=None)

    class Watched(helper._Helper):
        def __init__(self, work):
            super().__init__(work)
            seen.started.append(self.process)
            self.collect(wait=True)

        def take(self, job):
            if taken := super().take(job):
                seen.taken.append(job)
                if len(seen.taken) == seen.lifetime:
                    self.process.kill()
            return taken

    monkeypatch.setattr(helper, "LARGE_BYTES", 0)
    monkeypatch.setattr(helper, "helper_count", lambda: 2)
    monkeypatch.setattr(helper, "_Helper", Watched)
    yield seen
    assert seen.started
    assert all(process.returncode is not None for process in seen.started)


def summary(path):
    trace = reader.read_trace(path, block_bytes=1500)
    write_timeline(label_trace(trace, None), path.with_name("out.json"))
    return (
        path.with_name("out.json").read_bytes(),
        totals(trace),
        trace.warnings,
        trace.header,
        trace.gpu.signature.tolist(),
        trace.source.extents,
    )


@pytest.mark.parametrize("fate", ["works", "dies", "never starts"])
def test_helpers_change_nothing_even_if_they_fail(tmp_path, request, monkeypatch, fate):
    path = saved(tmp_path, document(EVENTS, after=b', "more": [%s]' % b",".join([event()] * 20)))
    alone = summary(path)
    seen = request.getfixturevalue("helpers")
    seen.lifetime = 3 if fate == "dies" else None
    if fate == "never starts":
        monkeypatch.setattr(helper, "_START", "raise SystemExit")
    assert summary(path) == alone
    answered = {type(job.result).__name__ for job in seen.taken if job.result is not None}
    assert answered == (set() if fate == "never starts" else {"Batch", "Offsets"})


def test_a_refusal_stops_the_helpers(tmp_path, helpers):
    with pytest.raises(KernelmarkError, match="deep"):
        summary(saved(tmp_path, document([*EVENTS, nested(200), *EVENTS])))


def test_an_interrupted_write_stops_the_helpers(tmp_path, request):
    def interrupt(stage, done, total):
        if len(seen.taken) > 5:
            raise KeyboardInterrupt

    labelled = label_trace(reader.read_trace(saved(tmp_path, document(EVENTS)), block_bytes=1500), None)
    seen = request.getfixturevalue("helpers")
    with pytest.raises(KeyboardInterrupt):
        write_timeline(labelled, tmp_path / "out.json", progress=interrupt)
    assert not (tmp_path / "out.json").exists()


LATE_EXPORT = """
import atexit, multiprocessing, sys

def export():
    import kernelmark
    from kernelmark.formats.chrome import helper

    helper.LARGE_BYTES = 0
    result = kernelmark.load(sys.argv[2])
    for suffix in ".json.gz", ".json.zst", ".pftrace", ".html":
        result.export(sys.argv[2] + suffix)
    print(result.report().to_dict()["gpu"]["events"], flush=True)

if __name__ == "__main__" and sys.argv[1] == "atexit":
    import threading  # Once it has shut down, `concurrent.futures` can no longer be used.

    atexit.register(export)
elif __name__ == "__main__":
    worker = multiprocessing.get_context(sys.argv[1]).Process(target=export, daemon=True)
    worker.start()
    worker.join()
"""


@pytest.mark.parametrize("where", ["atexit", "spawn", "fork"])
def test_reading_and_writing_work_at_exit_and_in_a_daemonic_worker(tmp_path, where):
    script, source = saved(tmp_path, LATE_EXPORT.encode(), "train.py"), saved(tmp_path, document(EVENTS))
    done = subprocess.run([sys.executable, script, where, source], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("200\n", "")
    assert totals(reader.read_trace(f"{source}.json.zst")) == totals(reader.read_trace(source))


def test_the_users_script_runs_once(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "from kernelmark.formats.chrome import helper, reader as trace\n"
        "helper.LARGE_BYTES = 0\n"
        f"print(len(trace.read_trace({str(saved(tmp_path, document(EVENTS)))!r}, block_bytes=1500).gpu))\n"
    )
    done = subprocess.run([sys.executable, "-W", "error", script], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("200\n", "")
