"""Two real NCCL ranks, which share one GPU."""

import json
from pathlib import Path

import pytest

import kernelmark as km
from kernelmark.model.fields import COLLECTIVE_FIELDS
from tests.support.live import events_of, python

pytestmark = pytest.mark.gpu

DDP = """
import gc, os, sys, torch, torch.distributed as dist

gc.disable()  # Or a collection could hide that kernelmark keeps the graph, for which the last line would wait.
os.environ |= {"NCCL_HOSTID": os.environ["RANK"], "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
dist.init_process_group("nccl")
stream, x = torch.cuda.Stream(), torch.ones(8, 64, device="cuda")
with torch.cuda.stream(stream):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(torch.nn.Linear(64, 64)).cuda())
    for _ in range(12):
        model(x).sum().backward()
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
    model(x).sum().backward()
for _ in range(int(sys.argv[1])):
    graph.replay()
torch.cuda.synchronize()
del graph
dist.destroy_process_group()
"""


def collectives_in(path):
    events = json.loads(path.read_text())["traceEvents"]
    kernels = [event["args"] for event in events if event.get("cat") == "kernel" and "nccl" in event["name"]]
    return {args["label"].partition("/")[0]: args for args in kernels}


def test_every_collective_has_the_fields_of_an_eager_trace(tmp_path, two_ranks):
    python(*two_ranks, Path(__file__).with_name("every_collective.py"), cwd=tmp_path)
    for rank in 0, 1:
        eager, graphed = (collectives_in(tmp_path / f"{kind}{rank}.json") for kind in ("eager", "graphed"))
        assert set(eager) == set(graphed) == set(json.loads((tmp_path / f"forms{rank}.json").read_text()))
        assert all({"Collective name", "Process Group Ranks"} <= set(args) for args in graphed.values())
        pairs = [
            (form, key, eager[form][key], graphed[form].get(key))
            for form in eager
            for key in COLLECTIVE_FIELDS
            if key in eager[form]
        ]
        assert len(pairs) >= 10 * len(COLLECTIVE_FIELDS)
        assert [pair for pair in pairs if pair[2] != pair[3]] == []


@pytest.mark.parametrize(("flags", "replays", "fewest"), [((), 60, 20), (("--skip", 0), 5, 5)], ids=["steps", "short"])
def test_run_under_torchrun_labels_ddps_all_reduce(tmp_path, two_ranks, flags, replays, fewest):
    (tmp_path / "ddp.py").write_text(DDP)
    python("-m", "kernelmark", "run", "-o", "t.json", *flags, *two_ranks, "ddp.py", replays, cwd=tmp_path)
    for rank in 0, 1:
        events = events_of(km.load(tmp_path / f"t.rank{rank}.json"))
        found = [
            (event.fields["Collective name"], event.fields["In msg nelems"]) for event in events if "nccl" in event.name
        ]
        assert found == [("allreduce", 64 * 65)] * len({event.order[0] for event in events})
        assert len(found) >= fewest
        assert "module.0" in {event.fields.get("module") for event in events}


LATE = """
import os, time, torch, torch.distributed as dist, kernelmark as km

os.environ |= {"NCCL_HOSTID": os.environ["RANK"], "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
dist.init_process_group("nccl")
rank, x = dist.get_rank(), torch.ones(1024, device="cuda")
dist.all_reduce(x)
with km.profile() as profile:
    for _ in range(12):
        time.sleep(0.05 * rank)
        with km.mark("scale"):
            x.mul_(0.5)
        with km.mark("sync"):
            dist.all_reduce(x)
        torch.cuda.synchronize()
profile.export(f"ranks/rank{rank}.json")
dist.destroy_process_group()
"""


def test_a_rank_whose_host_is_late_is_the_straggler(tmp_path, two_ranks):
    """This needs the GPU to itself."""
    (tmp_path / "late.py").write_text(LATE)
    python(*two_ranks, "late.py", cwd=tmp_path)
    late = km.report_ranks(tmp_path / "ranks", jobs=1).to_dict()["straggler"]
    line = LATE[: LATE.index("time.sleep")].count("\n") + 1
    assert (late["rank"], late["cause"], late["host"]) == (1, "host", f"<module> (late.py:{line})")
    # Starting a profile can take one rank 50 ms longer than the other, so either may be last at the first collective.
    assert late["last"] >= late["collectives"] - 1 >= 8
    assert late["peers_wait_ns"] == pytest.approx(50e6, rel=0.25)


def run_with_a_late_rank(folder, two_ranks, parallelism, steps, seconds):
    """Return the report on both ranks, and each rank's collectives. The traces and the table stay in `folder`."""
    program = Path(__file__).with_name("late_rank.py"), parallelism, steps
    window = "--skip", 4, "--seconds", seconds
    run = python("-m", "kernelmark", "run", "-o", "traces/t.json.gz", *window, *two_ranks, *program, cwd=folder)
    (folder / "stderr.txt").write_text(run.stderr)
    traces = [folder / f"traces/t.rank{rank}.json.gz" for rank in (0, 1)]
    report = km.report_ranks(traces, jobs=1)
    (folder / "report.txt").write_text(str(report))
    collectives = [km.load(trace).report().to_dict()["communication"]["collectives"] for trace in traces]
    return report.to_dict(), collectives


def sizes(collectives):
    return {(each["name"], each["bytes"], each["group_size"]) for each in collectives}


LINEAR_BYTES = 4 * 64 * 65


def test_ddp_with_a_late_host(tmp_path, two_ranks):
    report, collectives = run_with_a_late_rank(tmp_path, two_ranks, "ddp", steps=32, seconds=1.5)
    [late] = report["stragglers"]
    assert (late["rank"], late["cause"], report["bubble_ns"], report["missing_ranks"]) == (1, "host", None, [])
    assert late["peers_wait_ns"] == pytest.approx(100e6, rel=0.3)
    assert list(map(sizes, collectives)) == [{("allreduce", 2 * LINEAR_BYTES, 2)}] * 2
    assert "write_logs" in late["host"]


def test_fsdp2_with_a_slow_gpu(tmp_path, two_ranks):
    report, collectives = run_with_a_late_rank(tmp_path, two_ranks, "fsdp", steps=32, seconds=1.5)
    [late] = report["stragglers"]
    assert (late["rank"], late["cause"], report["bubble_ns"]) == (0, "computation", None)
    assert late["peers_wait_ns"] == pytest.approx(late["excess_ns"], rel=0.3)
    assert late["excess_ns"] > 60e6
    expected = {("_allgather_base", LINEAR_BYTES, 2), ("_reduce_scatter_base", LINEAR_BYTES, 2)}
    assert list(map(sizes, collectives)) == [expected] * 2
    assert "spin" in late["label"]


def test_a_pipeline_with_a_slow_stage(tmp_path, two_ranks):
    report, collectives = run_with_a_late_rank(tmp_path, two_ranks, "pipeline", steps=20, seconds=2.5)
    [late] = report["stragglers"]
    assert (late["rank"], late["cause"]) == (1, "computation")
    assert late["peers_wait_ns"] == pytest.approx(140e6, rel=0.4)
    assert report["bubble_ns"] == pytest.approx(50e6, rel=0.6)
    assert list(map(sizes, collectives)) == [{("send", 4 * 4 * 64, 2), ("recv", 4 * 4 * 64, 2)}] * 2
    assert "spin" in late["label"]
