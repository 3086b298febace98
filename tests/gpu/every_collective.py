"""One rank's program: every form of collective, eager under torch.profiler and then in a graph."""

import json
import os

import torch
import torch.distributed as dist

import kernelmark as km
from tests.support.collectives import forms

rank = int(os.environ["RANK"])
os.environ |= {"NCCL_HOSTID": f"rank{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
torch.cuda.set_device(0)
dist.init_process_group("nccl")
with km.enable():
    calls = forms("cuda", dist.new_group(group_desc="later"))

    def step():
        for name, issue in calls.items():
            with km.mark(name):
                issue()

    step()
    with torch.profiler.profile(record_shapes=True) as profiler:
        step()
        torch.cuda.synchronize()
    km.export_chrome_trace(profiler, f"eager{rank}.json")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        step()
with km.profile() as profile:
    graph.replay()
profile.export(f"graphed{rank}.json")
with open(f"forms{rank}.json", "w") as file:
    json.dump(list(calls), file)
del graph
dist.destroy_process_group()
