"""Every form of collective, for one rank on the fake driver and for two real ones."""

import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional


def forms(device, later_group):
    """By name, a function that issues one collective and waits for it."""
    size, peer = dist.get_world_size(), (dist.get_rank() + 1) % dist.get_world_size()
    one, other = (torch.ones(1024, device=device) for _ in range(2))
    many, received = (torch.ones(1024 * size, device=device) for _ in range(2))
    half = torch.ones(512, device=device, dtype=torch.bfloat16)

    def coalesced():
        with dist._coalescing_manager():
            dist.all_reduce(one)
            dist.all_reduce(other)

    def exchange():
        for work in dist.batch_isend_irecv([dist.P2POp(dist.isend, one, peer), dist.P2POp(dist.irecv, other, peer)]):
            work.wait()

    alone = {
        "all_reduce": lambda: dist.all_reduce(one),
        "asynchronous": lambda: dist.all_reduce(half, async_op=True).wait(),
        "later group": lambda: dist.all_reduce(one, group=later_group),
        "all_gather": lambda: dist.all_gather(list(many.chunk(size)), one),
        "all_gather_into_tensor": lambda: dist.all_gather_into_tensor(many, one),
        "reduce_scatter_tensor": lambda: dist.reduce_scatter_tensor(one, many),
        "all_to_all_single": lambda: dist.all_to_all_single(received, many),
        "broadcast": lambda: dist.broadcast(one, 0),
        "coalesced": coalesced,
        "functional": lambda: functional.all_reduce(one, "sum", dist.group.WORLD) + 0,
    }
    with_a_peer = {
        "send or receive": lambda: (dist.recv if dist.get_rank() else dist.send)(one, peer),
        "batch_isend_irecv": exchange,
    }
    return alone | (with_a_peer if size > 1 else {})
