"""The processor time of a DataLoader's workers, from a made-up /proc."""

import os

import pytest

from kernelmark.collect.loader_workers import WorkerClock
from kernelmark.model.run import LoaderWorkers

MS, PROGRAM = 1_000_000, 10


def write_process(proc, process, name="pt_data_worker", used_ms=0, children=()):
    folder = proc / f"{process}/task/{process}"
    folder.mkdir(parents=True, exist_ok=True)
    ticks = used_ms * os.sysconf("SC_CLK_TCK") // 1000
    times = f"{ticks - ticks // 4} {ticks // 4} 7 7"
    (folder / "stat").write_text(f"{process} ({name}) S 1 1 1 0 -1 0 0 0 0 0 {times} 20 0 1 0 5")
    (folder / "children").write_text(" ".join(map(str, children)))


@pytest.mark.parametrize("has_forkserver", [False, True])
def test_only_busy_workers_count_and_an_odd_reading_does_not(tmp_path, has_forkserver):
    # 14 is the evaluation's worker, 15 is no worker, and 16 has just ended.
    workers = 12, 13, 14, 15, 16
    write_process(tmp_path, PROGRAM, "python", children=[11] if has_forkserver else workers)
    write_process(tmp_path, 11, "python", children=workers)
    clock = WorkerClock(PROGRAM, tmp_path)
    for reading, used_ms in enumerate([500, 800, 1100, 9000, 9300], 1):
        for worker in 12, 13:
            write_process(tmp_path, worker, used_ms=used_ms)
        write_process(tmp_path, 14, used_ms=700)
        write_process(tmp_path, 15, "a (compiler)", used_ms=5 * used_ms)
        clock.poll(10 * reading, 400 * MS * reading)
    assert clock.workers == LoaderWorkers(2, 30 * MS)


@pytest.mark.parametrize(("steps", "elapsed_ms", "is_read"), [(10, 250, True), (9, 900, False), (90, 240, False)])
def test_a_reading_needs_enough_steps_and_time(tmp_path, steps, elapsed_ms, is_read):
    write_process(tmp_path, PROGRAM, "python", children=[12])
    clock = WorkerClock(PROGRAM, tmp_path)
    for number in range(2):
        write_process(tmp_path, 12, used_ms=100 * number)
        clock.poll(100 + number * steps, (1000 + number * elapsed_ms) * MS)
    assert (clock.workers is not None) == is_read


def test_a_process_without_workers_has_no_reading(tmp_path):
    clock = WorkerClock(PROGRAM, tmp_path)
    for number in 1, 2, 3:
        clock.poll(100 * number, 1000 * MS * number)
    assert clock.workers is None
