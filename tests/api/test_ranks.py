import json
import os
import shutil

import pytest

from kernelmark.analyse.spread import Spread, summarise
from kernelmark.api import ranks as reduce
from kernelmark.api.ranks import report_ranks
from tests.support.altered import GPU_CATEGORIES, altered, recorded
from tests.support.environment import need_module, public_trace
from tests.support.made import Made, by_label

SLOW = "net/model/layers.3/self_attn"
LABELS = recorded("llama_infer", "labels")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Three ranks, of which rank 10 is slow and has a shorter window; one that is unreadable; and other files."""
    folder = tmp_path_factory.mktemp("ranks")
    altered("llama_infer", folder / "a.json", rank=2)
    altered("llama_infer", folder / "b.json", rank=10, slow=SLOW, factor=3, replays=slice(2))
    altered("llama_infer", folder / "run_rank0.json")
    (folder / "run_rank1.json.gz").write_bytes(b"")
    (folder / "notes.txt").write_text("traces of run 7")
    (folder / "config.json").write_text('{"lr": 0.1}')
    shutil.copy(LABELS, folder)
    shutil.copy(recorded("llama_infer", "truth"), folder)
    return folder


@pytest.fixture(scope="module")
def expected(folder):
    return report_ranks(folder, LABELS, jobs=1).to_dict()


def test_a_folder_gives_its_ranks_and_reports_the_rest(expected):
    assert [rank["rank"] for rank in expected["ranks"]] == [0, 2, 10]
    assert [os.path.basename(each["trace"]) for each in expected["unreadable"]] == ["run_rank1.json.gz"]
    assert len(expected["skipped"]) == 4
    assert "run_rank1.json.gz is empty" in expected["warnings"][0]
    assert (expected["gpu"]["events"], expected["graphs"]["launches"]) == (8 * 397, 8)
    assert expected["rows"][0]["sum_ns"] == expected["gpu"]["sum_ns"]


def test_the_straggler_and_its_cause(expected):
    straggler = expected["straggler"]
    assert (straggler["rank"], straggler["cause"], straggler["label"]) == (10, "computation", SLOW)
    row = next(row for row in expected["rows"] if row["label"] == SLOW)
    assert (row["slowest"], row["max_ns"] / row["median_ns"]) == ("rank 10", pytest.approx(3, rel=0.02))


def test_the_command_with_a_process_pool_gives_the_same(cli, folder, expected):
    done = cli("report", folder, "-a", LABELS, "-j", 2, "--format", "json")
    assert (done.status, json.loads(done.out)) == (0, expected)
    assert "run_rank1.json.gz" in done.err


def test_a_dask_cluster_gives_the_same(folder, expected):
    distributed = need_module("distributed")
    options = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None, "processes": False}
    with distributed.LocalCluster(
        n_workers=2, threads_per_worker=1, scheduler_kwargs={"dashboard_address": "127.0.0.1:0"}, **options
    ) as cluster:
        assert report_ranks(folder, LABELS, scheduler=cluster.scheduler_address).to_dict() == expected
        assert sum(worker.state.executed_count for worker in cluster.workers.values()) == 4


def test_a_scheduler_address_that_is_none_is_refused(cli, folder):
    need_module("distributed")
    done = cli("report", folder, "--scheduler", "nonsense://127.0.0.1")
    assert (done.status, "No Dask scheduler" in done.err) == (2, True)


class Fatal(str):
    """Ends the worker that unpickles it, as a lack of memory would."""

    def __reduce__(self):
        return os._exit, (1,)


def test_a_worker_that_dies_costs_only_its_own_rank():
    files = [
        reduce.RankFile(Fatal("huge.json"), None, 0),
        reduce.RankFile(str(recorded("nccl_rank1", "trace")), None, 1),
    ]
    report = reduce.summarise_ranks(reduce.Survey("here", files), reduce.View(), jobs=2)
    assert ([rank.rank for rank in report.ranks], [each.trace for each in report.unreadable]) == ([1], ["huge.json"])


@pytest.mark.parametrize("form", ["table", "csv", "md"])
def test_a_label_file_for_each_rank(cli, form):
    traces = [recorded(f"nccl_rank{rank}", "trace") for rank in (1, 0)]
    each = [arg for rank in (1, 0) for arg in ("-a", recorded(f"nccl_rank{rank}", "labels"))]
    listed = cli("report", *traces, *each, "-j", 1, "--format", form)
    assert (
        listed.out == cli("report", *traces, "-a", recorded("nccl_rank{rank}", "labels"), "-j", 1, "--format", form).out
    )
    assert "all_reduce" in listed.out


def test_ranks_merge_into_one_timeline_which_is_then_no_rank(cli, tmp_path):
    for rank in 0, 1:
        shutil.copy(recorded(f"nccl_rank{rank}", "trace"), tmp_path)
    args = "report", tmp_path, "-a", recorded("nccl_rank{rank}", "labels"), "-j", 1, "--format", "json"
    assert cli(*args, "--merge", tmp_path / "all.json").status == 0
    events = [
        e for e in json.loads((tmp_path / "all.json").read_text())["traceEvents"] if e.get("cat") in GPU_CATEGORIES
    ]
    assert (len(events), len({event["pid"] for event in events})) == (42, 2)
    assert len(json.loads(cli(*args).out)["ranks"]) == 2


def test_a_folder_with_no_trace_is_refused(cli, tmp_path):
    (tmp_path / "notes.txt").write_text("nothing")
    done = cli("report", tmp_path)
    assert (done.status, str(tmp_path) in done.err) == (2, True)


def test_public_ranks_add_up():
    totals = json.loads(public_trace("expected.json").read_text())
    names = [f"hta_multirank_rank{rank}.json.gz" for rank in (0, 1)]
    ranks = report_ranks([public_trace(name) for name in names], jobs=1).to_dict()["ranks"]
    assert [rank["gpu"] for rank in ranks] == [totals[name] for name in names]


def in_step(computing, dawdling):
    """Ranks that meet in an all-reduce, which ends for all when the last has arrived."""
    summaries, last = [], max(map(sum, zip(computing, dawdling, strict=True)))
    for rank, (compute, delay) in enumerate(zip(computing, dawdling, strict=True)):
        made = Made()
        made.eager("load", 0, 1)
        made.eager("mlp", 1 + delay, compute)
        made.eager("sync", 1 + delay + compute, last - compute - delay + 50, kernel="ncclDevKernel_AllReduce")
        summaries.append(summarise(made.result()._analysis, rank, "path", None))
    return Spread(summaries)


def test_the_straggler_is_the_rank_that_the_others_wait_for():
    spread = in_step([1000, 1400, 1000, 1010], [0] * 4)
    late = spread.straggler()
    assert (late.rank, late.cause, late.excess_ns, late.peers_wait_ns, late.label) == (
        1,
        "computation",
        400,
        400,
        "mlp",
    )
    assert by_label(spread.rows())["sync"].by_rank_ns == [450, 50, 450, 440]


def test_a_rank_held_up_by_its_host_is_the_straggler_though_another_computes_longer():
    late = in_step([1000, 1070, 1000], [0, 0, 900]).straggler()
    assert (late.rank, late.cause, late.excess_ns) == (2, "host", 900)


def test_even_ranks_have_no_straggler():
    assert in_step([1000, 1010, 990], [5, 0, 12]).straggler() is None


def test_a_rank_whose_peer_waits_in_the_all_reduce_is_the_straggler():
    late = report_ranks([recorded(f"nccl_rank{rank}", "trace") for rank in (0, 1)], jobs=1).straggler
    assert (late.rank, late.cause) == (1, "unknown")
