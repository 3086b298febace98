"""Small programs with one planted fault each, in the scope `planted`. With `fixed`, each follows the advice.

`n` scales the sizes. A program returns its step, which is captured in a graph unless the program is eager."""

import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F

import kernelmark as km


class Program(NamedTuple):
    kind: str
    """Of the finding that should come first."""
    eager: bool
    build: Callable


PROGRAMS = {}


def program(kind, *, eager=False):
    return lambda build: PROGRAMS.setdefault(build.__name__, Program(kind, eager, build))


def tensor(*shape, dtype=torch.bfloat16):
    return torch.randn(*shape, device="cuda", dtype=dtype) / math.sqrt(shape[-1])


def beside_sound_work(planted, rows=4096):
    """So that the fault is not simply the only thing there is to name."""
    x, weight = tensor(rows, 4096), tensor(4096, 4096)

    def step():
        with km.mark("sound"):
            F.linear(x, weight)
        with km.mark("planted"):
            planted()

    return step


@program("misaligned_gemm")
def odd_vocabulary(fixed, n):
    x, weight = tensor(1024 * n, 768), tensor(50304 if fixed else 50257, 768)
    return beside_sound_work(lambda: F.linear(x, weight))


@program("misaligned_gemm")
def odd_hidden_size(fixed, n):
    hidden = 2752 if fixed else 2730
    x, up, down = tensor(4096 * n, 1024), tensor(hidden, 1024), tensor(1024, hidden)
    return beside_sound_work(lambda: F.linear(F.linear(x, up), down))


@program("fp32_matmul")
def fp32_gemm(fixed, n):
    x, weight = tensor(2048 * n, 2048, dtype=torch.float32), tensor(2048, 2048, dtype=torch.float32)

    def planted():
        torch.backends.cuda.matmul.allow_tf32 = fixed
        F.linear(x, weight)
        torch.backends.cuda.matmul.allow_tf32 = False

    return beside_sound_work(planted)


@program("fp32_matmul")
def fp32_convolution(fixed, n):
    x, weight = (
        tensor(*shape, dtype=torch.float32).to(memory_format=torch.channels_last)
        for shape in ((16 * n, 256, 28, 28), (256, 256, 3, 3))
    )

    def planted():
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=fixed):
            F.conv2d(x, weight, padding=1)

    return beside_sound_work(planted)


@program("elementwise_chain")
def gelu_by_hand(fixed, n):
    x = tensor(4096 * n, 4096)
    if fixed:
        return beside_sound_work(lambda: F.gelu(x, approximate="tanh"))
    return beside_sound_work(lambda: 0.5 * x * (1 + torch.tanh(0.79788 * (x + 0.044715 * x**3))))


@program("elementwise_chain")
def rms_norm_by_hand(fixed, n):
    x, weight = tensor(4096 * n, 4096), tensor(4096)

    def by_hand():
        wide = x.float()
        return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)

    return beside_sound_work((lambda: F.rms_norm(x, (4096,), weight, 1e-6)) if fixed else by_hand)


@program("tiny_kernels")
def loop_over_small_tensors(fixed, n):
    tensors = [tensor(256 + 8 * at) for at in range(100 * n)]
    return beside_sound_work(lambda: torch._foreach_mul_(tensors, 1.0) if fixed else [t.mul_(1.0) for t in tensors])


def siblings(fixed, names, rows, width, outputs):
    x = tensor(rows, width)
    shapes = {"merged": outputs * len(names)} if fixed else dict.fromkeys(names, outputs)
    layers = [{name: tensor(size, width) for name, size in shapes.items()} for _ in range(16)]

    def planted():
        for at, layer in enumerate(layers):
            for name, weight in layer.items():
                with km.mark(f"layers.{at}/{name}"):
                    F.linear(x, weight)

    return beside_sound_work(planted, rows=2048)


@program("sibling_gemms")
def q_k_and_v(fixed, n):
    return siblings(fixed, ("q_proj", "k_proj", "v_proj"), 16, 1024 * n, 1024)


@program("sibling_gemms")
def gate_and_up(fixed, n):
    return siblings(fixed, ("gate_proj", "up_proj"), 4 * n, 1024, 2048)


@program("small_gemms")
def loop_over_experts(fixed, n):
    x, weights = tensor(32 * n, 64, 512), tensor(32 * n, 512, 512)
    return beside_sound_work(lambda: x @ weights if fixed else [a @ b for a, b in zip(x, weights, strict=True)])


@program("unfused_attention")
def attention_by_hand(fixed, n):
    q, k, v = (tensor(4, 16, 512 + 512 * n, 64) for _ in range(3))
    if fixed:
        return beside_sound_work(lambda: F.scaled_dot_product_attention(q, k, v))
    return beside_sound_work(lambda: (q @ k.transpose(-1, -2) / 8).softmax(-1) @ v)


def adam(sizes, **options):
    parameters = [tensor(size, dtype=torch.float32).requires_grad_() for size in sizes]
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    return torch.optim.AdamW(parameters, **options).step


@program("unfused_optimizer")
def adam_with_foreach(fixed, n):
    return beside_sound_work(adam([2**21] * 16 * n, capturable=True, fused=fixed or None))


@program("unfused_optimizer", eager=True)
def adam_in_a_loop(fixed, n):
    return beside_sound_work(adam([2**18] * 24 * n, **({"fused": True} if fixed else {"foreach": False})), rows=16384)


@program("copies")
def convolution_in_nchw(fixed, n):
    layout = torch.channels_last if fixed else torch.contiguous_format
    x, weight = (tensor(*shape).to(memory_format=layout) for shape in ((64 * n, 128, 56, 56), (128, 128, 3, 3)))
    return beside_sound_work(lambda: F.conv2d(x, weight, padding=1))


@program("copies")
def weights_cast_each_step(fixed, n):
    x, weight = tensor(256, 4096), tensor(8192 * n, 4096, dtype=torch.bfloat16 if fixed else torch.float32)
    return beside_sound_work(lambda: F.linear(x, weight.to(x.dtype)))


@program("copies")
def transposed_before_a_gemm(fixed, n):
    x, weight = tensor(4096, 4096 * n), tensor(4096, 1024)
    return beside_sound_work(lambda: (x.T if fixed else x.T.contiguous()) @ weight)


@program("launch_bound", eager=True)
def small_eager_model(fixed, n):
    x, weights = tensor(256, 1024), [tensor(1024, 1024) for _ in range(30 * n)]

    def step():
        with km.mark("planted"):
            y = x
            for weight in weights:
                y = F.relu(F.linear(y, weight))

    return captured(step) if fixed else step


@program("synchronisation", eager=True)
def item_in_each_step(fixed, n):
    loss = tensor(1)

    def step():
        spin(0.001 * n)
        steady_work(2 * n)
        return loss if fixed else loss.item()  # planted

    return step


@program("pageable_copy", eager=True)
def pageable_batch(fixed, n):
    batch = torch.zeros(2**23 * n, pin_memory=fixed)
    return beside_sound_work(lambda: batch.to("cuda", non_blocking=True))


class SlowData(torch.utils.data.Dataset):
    def __init__(self, seconds):
        self.seconds = seconds

    def __len__(self):
        return 10**5

    def __getitem__(self, index):
        time.sleep(self.seconds)  # planted
        return index


@program("host_wait", eager=True)
def loading_without_workers(fixed, n):
    batches = iter(torch.utils.data.DataLoader(SlowData(0.004 * n), None, num_workers=4 if fixed else 0))

    def step():
        next(batches)  # planted
        steady_work(2 * n)

    return step


def planted_lines():
    """A fault of the host is in a line, and in no scope."""
    lines = Path(__file__).read_text().splitlines()
    return [str(number) for number, line in enumerate(lines, 1) if line.endswith("# planted")]


def steady_work(milliseconds):
    """A GPU that is never idle slows its clock under large GEMMs, which would hide part of a saving on the host."""
    torch.cuda._sleep(milliseconds * 2_000_000)


def spin(seconds):
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass


def captured(step):
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step()
    torch.cuda.synchronize()
    with km.graph(graph, name="step", stream=stream, modules=True, ops=True):
        step()

    def replay(keep_tensors_alive=step):
        graph.replay()

    return replay
