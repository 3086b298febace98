import multiprocessing
import subprocess
import sys
import threading
from concurrent import futures
from types import SimpleNamespace

import pytest

from kernelmark.formats import workers
from kernelmark.formats.chrome import reader
from kernelmark.formats.timelines import write_timeline
from kernelmark.match.join import label_trace
from kernelmark.model.errors import KernelmarkError
from tests.formats.test_damage import ARGS, LOOKALIKE
from tests.formats.test_refusals import nested
from tests.formats.traces import document, event, saved, totals
from tests.support.environment import OTHER_PROFILERS

EVENTS = [event(b"k%d" % (n % 5), n, [*ARGS, LOOKALIKE, *[b""] * 30][n % 43]) for n in range(500)]


@pytest.fixture
def pools(monkeypatch):
    """Makes any trace large, waits for each job, and lists the jobs. After `lifetime` jobs, the workers are killed."""
    seen = SimpleNamespace(jobs=[], lifetime=None)
    real_pool, others = workers.process_pool, set(multiprocessing.active_children())

    def watched(count):
        pool = real_pool(1)

        def submit(*call, real_submit=pool.submit):
            futures.wait([job := real_submit(*call)])
            seen.jobs.append(job)
            if len(seen.jobs) == seen.lifetime:
                for process in set(multiprocessing.active_children()) - others:
                    process.kill()
            return job

        pool.submit = submit
        return pool

    monkeypatch.setattr(workers, "LARGE_BYTES", 0)
    monkeypatch.setattr(workers, "_worker_count", lambda: 2)
    monkeypatch.setattr(workers, "cores", lambda: 3)
    monkeypatch.setattr(workers, "process_pool", watched)
    yield seen
    assert set(multiprocessing.active_children()) <= others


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


@pytest.mark.parametrize("fate", ["work", "die", "never start"])
def test_workers_change_nothing_even_if_they_fail(tmp_path, request, monkeypatch, fate):
    def no_semaphores(count):
        raise OSError

    path = saved(tmp_path, document(EVENTS, after=b', "more": [%s]' % b",".join([event()] * 20)))
    alone = summary(path)
    seen = request.getfixturevalue("pools")
    seen.lifetime = 5 if fate == "die" else None
    if fate == "never start":
        monkeypatch.setattr(workers, "process_pool", no_semaphores)
    assert summary(path) == alone
    assert (sum(not job.exception() for job in seen.jobs) >= 5) == (fate != "never start")


def test_a_refusal_stops_the_workers(tmp_path, pools):
    with pytest.raises(KernelmarkError, match="deep"):
        summary(saved(tmp_path, document([*EVENTS, nested(100_000), *EVENTS])))
    assert pools.jobs


def test_an_interrupted_write_stops_the_threads(tmp_path, request):
    def interrupt(stage, done, total):
        if set(threading.enumerate()) - before:
            raise KeyboardInterrupt

    labelled = label_trace(reader.read_trace(saved(tmp_path, document(EVENTS)), block_bytes=1500), None)
    request.getfixturevalue("pools")
    before = set(threading.enumerate())
    with pytest.raises(KeyboardInterrupt):
        write_timeline(labelled, tmp_path / "out.json", progress=interrupt)
    assert set(threading.enumerate()) <= before
    assert not (tmp_path / "out.json").exists()


def test_threads_keep_the_order_and_take_few_jobs_ahead(pools):
    jobs = iter(range(100))
    results = workers.map_on_threads(str, jobs, threads=2)
    assert next(results) == "0"
    assert next(jobs) == 5
    assert list(results) == [str(job) for job in range(1, 100) if job != 5]


@pytest.mark.parametrize("accepted", [0, 3])
def test_no_job_is_lost_when_threads_cannot_start(pools, monkeypatch, accepted):
    def submit(pool, work, job, real_submit=futures.ThreadPoolExecutor.submit):
        if job >= accepted:
            raise RuntimeError("can't start new thread")
        return real_submit(pool, work, job)

    monkeypatch.setattr(futures.ThreadPoolExecutor, "submit", submit)
    assert list(workers.map_on_threads(str, range(10), threads=2)) == list("0123456789")


LATE_EXPORT = """
import atexit, multiprocessing, sys

def export():
    import kernelmark
    from kernelmark.formats import workers

    workers.LARGE_BYTES = 0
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
    assert (done.stdout, done.stderr) == ("500\n", "")
    assert totals(reader.read_trace(f"{source}.json.zst")) == totals(reader.read_trace(source))


def test_an_nsight_export_can_be_read_at_exit(tmp_path):
    source = saved(tmp_path, (OTHER_PROFILERS / "nsys_cpp_whole_graphs.sqlite.gz").read_bytes(), "report.sqlite.gz")
    script = saved(tmp_path, LATE_EXPORT.encode(), "train.py")
    done = subprocess.run([sys.executable, script, "atexit", source], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("19\n", "")


USERS_SCRIPT = """
import multiprocessing, os
from kernelmark.formats.workers import process_pool

with process_pool(1) as pool:
    print(pool.submit(os.getppid).result() == os.getpid(), __spec__)
multiprocessing.set_start_method("fork")
"""


def test_the_users_script_runs_once_and_keeps_its_settings(tmp_path):
    script = saved(tmp_path, USERS_SCRIPT.encode(), "train.py")
    done = subprocess.run([sys.executable, "-W", "error", script], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("True None\n", "")


KILLED_PARENT = """
import os, signal
from kernelmark.formats.workers import process_pool

pool = process_pool(1)
pool.submit(int).result()
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_workers_end_with_their_parent():
    # The output ends only when every process that holds it has.
    assert subprocess.run([sys.executable, "-c", KILLED_PARENT], capture_output=True, timeout=60).returncode == -9
