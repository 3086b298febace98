"""Programs that know nothing of kernelmark. The weights are random, so nothing is downloaded.

kernelmark run examples/unedited.py llama-decode
kernelmark run examples/unedited.py resnet-train --compile
"""

import argparse

import torch

DEVICE = "cuda"


def _llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 16, "num_key_value_heads": 4}
    with torch.device(DEVICE):
        return LlamaForCausalLM(LlamaConfig(num_hidden_layers=4, **sizes)).bfloat16()


def _training(model, loss_of):
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)

    def step():
        optimizer.zero_grad()
        loss_of().backward()
        optimizer.step()

    return model, step


def llama_decode():
    from transformers import StaticCache

    model = _llama().eval()
    cache, tokens = StaticCache(config=model.config, max_cache_len=1024), torch.randint(1000, (8, 64), device=DEVICE)
    with torch.no_grad():
        token = model(tokens, past_key_values=cache).logits[:, -1:].argmax(-1)

    @torch.no_grad()
    def step():
        token.copy_(model(token, past_key_values=cache).logits.argmax(-1))

    return model, step


def llama_train():
    model, tokens = _llama(), torch.randint(1000, (4, 512), device=DEVICE)
    return _training(model, lambda: model(tokens, labels=tokens, use_cache=False).loss)


def resnet_train():
    from torchvision.models import resnet18

    model = resnet18().to(DEVICE)
    images, classes = torch.randn(32, 3, 224, 224, device=DEVICE), torch.randint(1000, (32,), device=DEVICE)
    return _training(model, lambda: torch.nn.functional.cross_entropy(model(images), classes))


WORKLOADS = {"llama-decode": llama_decode, "llama-train": llama_train, "resnet-train": resnet_train}


def warm_up(step):
    """Returns the stream to capture on."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    torch.cuda.synchronize()
    return stream


def graphed(step):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=warm_up(step)):
        step()
    return graph.replay


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--compile", action="store_true", help="let torch.compile's reduce-overhead make the graphs")
    options = parser.parse_args()
    model, step = WORKLOADS[options.workload]()
    if options.compile:
        model.compile(mode="reduce-overhead")
    run = step if options.compile else graphed(step)
    for _ in range(40):
        run()
    torch.cuda.synchronize()
    print("done")
