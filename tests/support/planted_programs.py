"""Programs with graphs, in which failures can be planted. They know nothing of kernelmark.

    python -m tests.support.planted_programs PROGRAM [KIND:LAYER[:backward] ...]

It makes some healthy steps and prints a hash of their result. Then it makes one step for each plant.
"""

import hashlib
import os
import sys

import torch

from tests.support import planting, toy_models

LAYERS, HEALTHY_STEPS, WIDTH = 6, 5, 256


def captured(work, *, keep_graph=False, **options):
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda.synchronize()
        for _ in range(2):
            work()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(keep_graph=keep_graph), stream=stream, **options):
        result = work()

    def step():
        graph.replay()
        return result

    # The graph reads the model and the inputs that `work` holds.
    step.work = work
    return step


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM
    from transformers.models.llama.modeling_llama import LlamaMLP

    mlps = planting.plant_in(LlamaMLP)
    sizes = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "num_attention_heads": 4, "vocab_size": 1024}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=LAYERS, use_cache=False, **sizes)).cuda().bfloat16(), mlps


def decode():
    """One token for each of 2 and of 8 sequences, in a graph each. The second is replayed."""
    model, mlps = llama()
    model.eval().requires_grad_(False)

    def of_size(size):
        tokens = torch.randint(1024, (size, 1), device="cuda")
        positions = torch.zeros_like(tokens)
        return captured(lambda: model(tokens, position_ids=positions).logits)

    steps = [of_size(size) for size in (2, 8)]
    return lambda: steps[1](), mlps


class Mlp(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = torch.nn.Linear(WIDTH, 2 * WIDTH), torch.nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return self.down(torch.nn.functional.gelu(self.up(x)))


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mlp = torch.nn.LayerNorm(WIDTH), Mlp()

    def forward(self, x):
        return x + self.mlp(self.norm(x))


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(Layer() for _ in range(LAYERS))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def net():
    mlps = planting.plant_in(Mlp)
    return Net().cuda(), torch.randn(32, WIDTH, device="cuda"), mlps


def training():
    """Forward, backward and the update in one graph, with dropout, which needs the generator's state at each replay."""
    model, x, mlps = net()
    optimizer = torch.optim.AdamW(model.parameters(), capturable=True)

    def work():
        optimizer.zero_grad()
        loss = model(torch.nn.functional.dropout(x)).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return captured(work), mlps


def compiled():
    model, x, mlps = net()
    model = torch.compile(model.requires_grad_(False), mode="reduce-overhead")
    return lambda: model(x), mlps


def branches():
    """Each layer runs on a stream of its own, beside the others."""
    model, x, mlps = net()
    model.requires_grad_(False).forward = toy_models.side_by_side(model.layers, lambda x: x * 2)
    return captured(lambda: model(x)), mlps


def pieces():
    """The even layers are a graph each, and the odd ones run eagerly between them."""
    model, x, mlps = net()
    model.requires_grad_(False)

    def layer_alone(number):
        model.forward = lambda x: x.copy_(model.layers[number](x))
        return model(x)

    graphs = {number: captured(lambda number=number: layer_alone(number)) for number in range(0, LAYERS, 2)}
    return lambda: [graphs[at]() if at in graphs else layer_alone(at) for at in range(LAYERS)][-1], mlps


def kept():
    model, x, mlps = net()
    return captured(lambda: model.requires_grad_(False)(x), keep_graph=True), mlps


def ranks():
    """Under torchrun, with an all-reduce after each layer. The ranks share a GPU, and only the last has the plants."""
    os.environ |= {"NCCL_HOSTID": os.environ["RANK"], "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    torch.distributed.init_process_group("nccl")
    model, x, mlps = net()
    for layer in model.requires_grad_(False).layers:
        layer.register_forward_hook(lambda module, inputs, output: torch.distributed.all_reduce(output))
    is_last = torch.distributed.get_rank() == torch.distributed.get_world_size() - 1
    return captured(lambda: model(x), capture_error_mode="thread_local"), mlps if is_last else []


PROGRAMS = {program.__name__: program for program in (decode, training, compiled, branches, pieces, kept, ranks)}


def run(program, plants, plant=planting.switch_on):
    """Make the healthy steps, and then one step after each call of `plant`."""
    torch.manual_seed(0)
    step, mlps = program()
    for _ in range(HEALTHY_STEPS):
        result = step()
    print(hashlib.sha256(result.float().cpu().numpy().tobytes()).hexdigest(), flush=True)
    for text in plants:
        kind, layer, *backward = text.split(":")
        if mlps:
            plant(mlps[int(layer)], kind, is_backward=bool(backward))
        step()
        torch.cuda.synchronize()


if __name__ == "__main__":
    run(PROGRAMS[sys.argv[1]], sys.argv[2:])
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
