"""Sharing samples of 1,000 ns out among events, and saving them."""

import numpy as np
import pytest

import kernelmark as km
from kernelmark.analyse.counters import measured, row_counters
from kernelmark.api.loading import load
from kernelmark.api.result import Result
from kernelmark.formats.timelines import write_timeline
from kernelmark.model.counters import METRICS, CounterSamples
from tests.support.environment import DATA
from tests.support.made import Made
from tests.support.perfetto import in_perfetto


def sampled(events, reads, origin_ns=0):
    """`events` has each one's path, start and duration; `reads` has each sample's bytes, by its start."""
    made = Made()
    for event in events:
        made.eager(*event)
    labelled, start, read = made.labelled(), np.array(list(reads)), np.array(list(reads.values()))
    length = np.full(len(start), 1000)
    labelled.trace.counters = [CounterSamples(0, start, length, read, read * 2, length // 2, length // 4)]
    labelled.trace.origin_ns = origin_ns
    return labelled


def rows(labelled):
    """One for each event."""
    duration = labelled.trace.gpu.duration
    return row_counters(measured(labelled), np.arange(len(duration)), duration, lambda values: values)


def test_a_real_recording_gives_the_known_sizes():
    """Of 20 replays on an H200, the first five were sampled."""
    found = {row["label"]: row for row in km.load(DATA / "steps" / "counters.json.gz").report().to_dict()["rows"]}
    for label in "copy", "sum64":
        assert found[label]["dram_read_bytes"] == pytest.approx(20 * (256 << 20), rel=0.001)
    assert (found["gemm"]["bound"], round(found["gemm"]["tensor_active"], 1)) == ("compute", 0.9)


def test_a_samples_idle_part_gets_nothing():
    found = measured(sampled([("a", 1800, 1400)], {1000: 20, 2000: 100, 3000: 20}))
    assert (found.dram_read_bytes.tolist(), found.dram_write_bytes.tolist()) == ([140], [280])


def test_events_in_one_sample_share_it_by_their_time():
    found = measured(sampled([("a", 1000, 1250), ("b", 2250, 750)], {1000: 100, 2000: 400}))
    assert found.dram_read_bytes.tolist() == [200, 300]


def test_scopes_that_overlap_or_are_too_short_are_rough_and_still_add_up():
    events = [("long", 1000, 8000), ("x", 9000, 500), ("y", 9500, 500), ("p", 10_000, 3000), ("q", 10_000, 3000)]
    found = rows(sampled(events, dict.fromkeys(range(1000, 13_000, 1000), 100)))
    assert [(row.dram_read_bytes, row.rough) for row in found] == [(800, False), *[(50, True)] * 2, *[(150, True)] * 2]
    assert (found[0].sm_active, found[0].tensor_active) == (0.5, 0.25)


def test_short_kernels_of_one_scope_are_not_rough():
    assert not any(row.rough for row in rows(sampled([("a", 1000, 500), ("a", 1500, 500)], {1000: 100})))


def test_an_event_outside_the_samples_gets_the_mean_of_its_kind_or_nothing():
    events = [("a", 1000, 1000), ("b", 2000, 1000), ("a", 5000, 1000), ("a", 6000, 1000)]
    found = rows(sampled(events, {5000: 100, 6000: 300}))
    assert [row and row.dram_read_bytes for row in found] == [200, None, 100, 300]


@pytest.mark.parametrize("origin_ns", [0, 1_800_000_000 * 10**9])
def test_counters_survive_saving_twice_and_are_drawn_once(tmp_path, origin_ns):
    labelled = sampled([("a", 1000, 2000), ("b", 5000, 1000)], {1000: 3000, 2000: 4000, 5000: 5000}, origin_ns)
    write_timeline(labelled, tmp_path / "one.json")
    for name in "two.json", "two.pftrace":
        write_timeline(load(tmp_path / "one.json"), tmp_path / name)
    again = measured(load(tmp_path / "two.json"))
    assert all((getattr(again, name) == getattr(measured(labelled), name)).all() for name in METRICS)
    query = (
        "SELECT value FROM counter JOIN counter_track t ON t.id = track_id WHERE name = 'DRAM read GB/s' ORDER BY ts"
    )
    for name in "two.json", "two.pftrace":
        assert [value for (value,) in in_perfetto(tmp_path / name).query(query)] == [3, 4, 0, 5, 0]


@pytest.mark.parametrize(("read", "bound", "of_peak"), [(300_000, "memory", 0.9), (10_000, None, None)])
def test_a_kernel_of_unknown_size_gets_its_measured_bandwidth(read, bound, of_peak):
    labelled = sampled([("custom", 1000, 20_000)], dict.fromkeys(range(1000, 21_000, 1000), read))
    report = Result(labelled).report(peaks={"memory": 1e12})
    [row] = report.to_dict()["rows"]
    assert (row["dram_read_bytes"], row["dram_write_bytes"]) == (20 * read, 40 * read)
    assert (row["sm_active"], row["tensor_active"], row["counters_rough"]) == (0.5, 0.25, False)
    assert (row["bound"], row["of_peak"]) == (bound, of_peak)
    assert "DRAM GB/s" in report.render(width=120)
