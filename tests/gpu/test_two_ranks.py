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
    report = km.report_ranks(tmp_path / "ranks", jobs=1)
    late = report.straggler
    line = LATE[: LATE.index("time.sleep")].count("\n") + 1
    assert (late.rank, late.cause, late.host) == (1, "host", f"<module> (late.py:{line})")
    # The ranks take turns on their one GPU, so a collective can end far apart on them, and then does not line up.
    assert late.last == late.collectives >= 8
    assert report.collectives[0].wait_ns / late.last == pytest.approx(50e6, rel=0.25)
