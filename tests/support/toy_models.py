"""Parts of the small models that several tests share."""

import torch


class AttentionLayer(torch.nn.Module):
    """A server's layer around some attention. It has only matrix products, so the CPU build needs no C++ compiler."""

    def __init__(self, width, attention):
        super().__init__()
        self.qkv, self.o = (torch.nn.Linear(width, width, bias=False) for _ in range(2))
        self.attn = attention

    def forward(self, x):
        return self.o(self.attn(self.qkv(x)))


def side_by_side(layers, first):
    """Return a `forward` that calls `first`, and then runs each layer on its result, on a stream of its own."""
    streams = [torch.cuda.Stream() for _ in layers]

    def run_branches(x):
        x, outputs, main = first(x), [], torch.cuda.current_stream()
        for layer, stream in zip(layers, streams, strict=True):
            stream.wait_stream(main)
            with torch.cuda.stream(stream):
                outputs.append(layer(x))
        for stream in streams:
            main.wait_stream(stream)
        return torch.stack(outputs)

    return run_branches
