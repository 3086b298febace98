"""Two projections on forked streams, and a join. Their kernels are the same, and each still gets its own name."""

import torch

import kernelmark as km

x, *weights = (torch.randn(rows, 1024, device="cuda", dtype=torch.half) for rows in (256, 1024, 1024))
streams = torch.cuda.Stream(), torch.cuda.Stream()


def step():
    main, projected = torch.cuda.current_stream(), []
    for name, weight, stream in zip(("proj_a", "proj_b"), weights, streams, strict=True):
        stream.wait_stream(main)
        with torch.cuda.stream(stream), km.mark(name):
            projected.append((x @ weight).relu())
    for stream in streams:
        main.wait_stream(stream)
    with km.mark("combine"):
        return projected[0] + projected[1]


step()
graph = torch.cuda.CUDAGraph()
with km.graph(graph, name="fork and join"):
    step()

with km.profile() as profile:
    for _ in range(10):
        graph.replay()
print(profile.report())
profile.export("forked.json.gz")
