import gc
import weakref

import pytest

from kernelmark.api.loading import load
from kernelmark.formats.timelines import write_merged
from kernelmark.model.errors import KernelmarkError
from tests.support.environment import RECORDINGS
from tests.support.perfetto import in_perfetto
from tests.support.timelines import Kernel, labelled_from

both_formats = pytest.mark.parametrize("suffix", [".json", ".pftrace"])
EPOCH_NS = 1_790_857_026_000_000_000
GPU_OF_SLICE = {
    ".json": "(select p.name from thread_track t join thread using (utid) join process p using (upid) where t.id = {})",
    ".pftrace": "(select p.name from track t join track p on p.id = t.parent_id where t.id = {})",
}


def rank(name, base_ns, origin_ns):
    kernels = [Kernel(10, 5, "a", name=name)]
    return name, labelled_from(kernels, origin_ns=origin_ns, header={"baseTimeNanoseconds": base_ns})


@both_formats
def test_recorded_ranks_keep_their_own_gpus_and_arrows(suffix, tmp_path):
    def ranks():
        for number in 0, 1:
            files = (RECORDINGS / f"nccl_rank{number}.{kind}.json.gz" for kind in ("trace", "labels"))
            yield f"rank {number}", load(*files)

    written = write_merged(ranks(), tmp_path / f"all{suffix}")
    expected = {f"{title}: GPU 0": len(labelled.trace.gpu) for title, labelled in ranks()}
    assert written == (sum(expected.values()), [])
    perfetto = in_perfetto(tmp_path / f"all{suffix}")
    assert perfetto.errors() == {}
    gpu = GPU_OF_SLICE[suffix].format("slice.track_id")
    assert dict(perfetto.query(f"select {gpu}, count(*) from slice where category = 'kernel' group by 1")) == expected
    arrows = perfetto.query(
        f"select process.name, {gpu} from flow join slice on slice.id = slice_in join slice a on a.id = slice_out "
        "join thread_track on thread_track.id = a.track_id join thread using (utid) join process using (upid)"
    )
    assert sorted((host[:6], device[:6]) for host, device in arrows) == [("rank 0",) * 2] * 21 + [("rank 1",) * 2] * 21


@both_formats
def test_clocks_are_aligned_across_bases_and_a_far_one_is_reported(suffix, tmp_path):
    ranks = [rank("first", EPOCH_NS, 5000), rank("earlier", EPOCH_NS - 10**12, 10**12 + 4001), rank("far", 0, 77)]
    (warning,) = write_merged(ranks, tmp_path / f"all{suffix}").warnings
    assert warning.startswith("far (made) starts")
    starts = dict(in_perfetto(tmp_path / f"all{suffix}").query("select name, ts from slice where category = 'kernel'"))
    assert {name: ts - starts["first"] for name, ts in starts.items()} == {"first": 0, "earlier": -999, "far": 0}


@both_formats
def test_a_rank_is_let_go_before_the_next_is_read(suffix, tmp_path):
    earlier = []

    def read(name):
        assert not any(reference() for reference in earlier)
        made = rank(name, EPOCH_NS, 0)
        earlier.append(weakref.ref(made[1].trace))
        return made

    gc.disable()
    try:
        assert write_merged(map(read, "abc"), tmp_path / f"all{suffix}").events == 3
    finally:
        gc.enable()


def test_no_rank_gives_no_file(tmp_path):
    with pytest.raises(KernelmarkError, match="no trace"):
        write_merged([], tmp_path / "all.json")
    assert list(tmp_path.iterdir()) == []
