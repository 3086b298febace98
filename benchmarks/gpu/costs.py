"""Measures the costs that the advice assumes for a change, beside the figures that its rules use."""

import statistics
import time

import torch

from kernelmark.advise.ops import OF_MEMORY_PEAK
from kernelmark.advise.rules import copies, elementwise_chain, host_wait
from kernelmark.advise.savings import WORST
from kernelmark.analyse.peaks import MEMORY, published_peaks

SHAPES = (32, 128, 128, 128), (32, 256, 32, 32), (16, 64, 160, 160), (128, 512, 7, 7), (64, 320, 64, 64)
BATCHES, WARM_UP, REPEATS = 50, 12, 3


def gpu_ns(work, calls=10):
    work()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    # The launches get ahead meanwhile, so that their cost is not timed.
    torch.cuda._sleep(2_000_000)
    start.record()
    for _ in range(calls):
        work()
    end.record()
    end.synchronize()
    return 1e6 * start.elapsed_time(end) / calls


def host_ns(work, turns):
    """Time a loop that the host bounds, after its first turns."""
    times = [(work(), time.perf_counter_ns())[1] for _ in turns]
    return (times[-1] - times[WARM_UP]) / (len(times) - 1 - WARM_UP)


def changes_of_layout():
    bytes_per_ns = OF_MEMORY_PEAK[WORST] * published_peaks(torch.cuda.get_device_name())[MEMORY] / 1e9
    for dtype in torch.float16, torch.float32:
        ratios = []
        for shape in SHAPES:
            first = torch.ones(shape, device="cuda", dtype=dtype)
            last = first.contiguous(memory_format=torch.channels_last)
            for copy in last.contiguous, lambda first=first: first.contiguous(memory_format=torch.channels_last):
                ratios.append(gpu_ns(copy) / (2 * first.nbytes / bytes_per_ns))
        span = f"{min(ratios):.1f} to {max(ratios):.1f}"
        print(f"  a change of layout in {dtype}: {span} times a plain copy (at most {copies._STRIDED_COPY})")


class Batches(torch.utils.data.Dataset):
    def __init__(self, tensors):
        self._batch = [torch.ones(100_000) for _ in range(tensors)]

    def __len__(self):
        return WARM_UP + BATCHES

    def __getitem__(self, _):
        return [tensor.clone() for tensor in self._batch]


def hand_over():
    small = torch.ones(8, device="cuda")

    def step():
        for _ in range(600):
            small.add_(1)

    for tensors, is_pinned in (1, False), (1, True), (4, False), (4, True):
        loader = torch.utils.data.DataLoader(Batches(tensors), None, num_workers=4, pin_memory=is_pinned)
        lost_ns = statistics.median(host_ns(step, loader) - host_ns(step, range(len(loader))) for _ in range(REPEATS))
        batch = f"a batch of {tensors} from a worker{', pinned' if is_pinned else ''}"
        print(f"  {batch}: {lost_ns / 1e6:.1f} ms (at most {host_wait._HAND_OVER_NS / 1e6:.0f})")


def compiled_call():
    """Ten calls of a chain of three ops, with their backward passes. What counts is the host's time beyond eager."""
    weight = torch.ones(64, 64, device="cuda", requires_grad=True)

    def chain(x, weight):
        return (x * weight + 1).relu()

    def pass_ns(function):
        def step():
            x = weight.clone()
            for _ in range(10):
                x = function(x, weight)
            x.sum().backward()

        return min(host_ns(step, range(WARM_UP + BATCHES)) for _ in range(REPEATS)) / 20

    for dynamic in False, True:
        torch.compiler.reset()
        added_us = (pass_ns(torch.compile(chain, dynamic=dynamic)) - pass_ns(chain)) / 1e3
        assumed_us = elementwise_chain._COMPILED_CALL_NS / 1e3
        print(f"  a compiled call with dynamic={dynamic}: {added_us:+.0f} µs a pass (at most {assumed_us:.0f})")


if __name__ == "__main__":
    changes_of_layout()
    hand_over()
    compiled_call()
