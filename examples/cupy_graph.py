"""A CuPy graph, with no PyTorch in the process."""

import cupy

import kernelmark as km

field = cupy.random.rand(2048, 2048, dtype=cupy.float32)
smoothed = cupy.zeros_like(field)


def step():
    with km.mark("smooth"):
        cupy.add(field[:-2], field[2:], out=smoothed[1:-1])
    with km.mark("damp", factor=0.5):
        cupy.multiply(smoothed, 0.5, out=field)


km.enable()
with cupy.cuda.Stream() as stream:
    step()
    stream.begin_capture()
    step()
    graph = stream.end_capture()

    with km.profile() as profile:
        for _ in range(10):
            graph.launch(stream)
print(profile.report())
profile.export("cupy.json.gz")
