"""Plants NaNs and freed memory in the programs of `planted_programs`, and in some that are there to raise no alarm.

python -m tests.support.planted_values PROGRAM [freed:LAYER] [nan:LAYER[:backward]]
"""

import sys

import torch

from tests.support import planted_programs, planting
from tests.support.planted_programs import captured, net


def rebind_a_weight(module):
    weight = next(module.parameters())
    weight.data = weight.data.clone()  # The line that frees it.


def compiled_in_a_graph():
    """Unlike `reduce-overhead`, the program's own graph does not notice a weight that has moved."""
    model, x, mlps = net()
    model = torch.compile(model.requires_grad_(False))
    return captured(lambda: model(x)), mlps


def compiled_training():
    model, x, mlps = net()
    optimizer, model = torch.optim.SGD(model.parameters()), torch.compile(model, mode="reduce-overhead")

    def step():
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step, mlps


def scaled():
    """Training in float16 in one graph, with a scale that starts so high that the first dozen steps overflow."""
    model, x, mlps = net()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, capturable=True)
    scaler = torch.amp.GradScaler(init_scale=2.0**40)

    def work():
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.float16, cache_enabled=False):
            loss = model(x).square().mean()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        return norm

    step = captured(work)
    overflows = sum(not step().isfinite() for _ in range(40))
    assert 5 < overflows < 30, overflows
    return step, mlps


PROGRAMS = planted_programs.PROGRAMS | {
    each.__name__: each for each in (compiled_in_a_graph, compiled_training, scaled)
}


def plant(mlp, kind, *, is_backward):
    if kind == "freed":
        rebind_a_weight(mlp)
    else:
        planting.switch_on(mlp, kind, is_backward=is_backward)


if __name__ == "__main__":
    planted_programs.run(PROGRAMS[sys.argv[1]], sys.argv[2:], plant)
