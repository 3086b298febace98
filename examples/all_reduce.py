"""An all-reduce that overlaps with a matrix product. The report says how much of it is exposed.

torchrun --nproc-per-node 2 examples/all_reduce.py
"""

import os

import torch
import torch.distributed as dist

import kernelmark as km

rank, gpus = int(os.environ["LOCAL_RANK"]), torch.cuda.device_count()
if gpus < int(os.environ["LOCAL_WORLD_SIZE"]):
    # NCCL lets ranks share a GPU only if it takes them for separate hosts. The times are then far from typical.
    os.environ |= {"NCCL_HOSTID": f"rank{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
torch.cuda.set_device(rank % gpus)
dist.init_process_group("nccl")
x, gradients = torch.randn(4096, 4096, device="cuda", dtype=torch.half), torch.zeros(1 << 20, device="cuda")


def step():
    with km.mark("reduce_gradients"):
        pending = dist.all_reduce(gradients, async_op=True)
    with km.mark("compute"):
        x @ x
    pending.wait()
    with km.mark("update"):
        gradients.mul_(0.5)


step()
graph = torch.cuda.CUDAGraph()
# NCCL's watchdog thread makes CUDA calls, which the default mode forbids during a capture.
with km.graph(graph, name="step", capture_error_mode="thread_local"):
    step()

with km.profile() as profile:
    for _ in range(10):
        graph.replay()
profile.export(f"all_reduce/rank{dist.get_rank()}.json.gz")
if dist.get_rank() == 0:
    print(profile.report())

# NCCL cannot shut down while a graph that uses it is alive.
del graph
dist.destroy_process_group()
