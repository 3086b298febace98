"""One of two ranks on one GPU. Each times launches of its own choosing, so timed graphs meet untimed ones."""

import os
import sys

import torch
import torch.distributed as dist

import kernelmark as km

rank = int(sys.argv[1])
os.environ.update(NCCL_HOSTID=f"host{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
dist.init_process_group("nccl", init_method=f"file://{sys.argv[2]}", rank=rank, world_size=2)
x = torch.ones(1024, device="cuda")
dist.all_reduce(x.clone())
torch.cuda.synchronize()
with km.monitor(every=2 + rank) as monitor:
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        with km.mark("before"):
            y = x * 2
        with km.mark("reduce"):
            dist.all_reduce(y)
        with km.mark("after"):
            x.copy_(y / 4 + 1)
    for _ in range(30):
        graph.replay()
        torch.cuda.synchronize()
    assert x.unique().tolist() == [31]
    assert {"before", "reduce", "after"} <= {row.label for row in monitor.report().rows}, monitor.report()
    del graph
    # This would hang if the timed executable outlived the graph.
    dist.destroy_process_group()
