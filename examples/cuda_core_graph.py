"""A graph built with cuda-python's cuda.core. `km.watch` takes a raw stream handle in the same way."""

import numpy as np
from cuda.core import Device, LaunchConfig, Program, ProgramOptions, launch

import kernelmark as km

SIZE = 1 << 22
SOURCE = """
extern "C" __global__ void shift(float *values, float amount) {
    values[blockIdx.x * blockDim.x + threadIdx.x] += amount;
}
"""

device = Device()
device.set_current()
stream = device.create_stream()
shift = Program(SOURCE, "c++", ProgramOptions(arch=f"sm_{device.arch}")).compile("cubin").get_kernel("shift")
values = device.allocate(4 * SIZE, stream=stream)
config = LaunchConfig(grid=SIZE // 256, block=256)

builder = stream.create_graph_builder().begin_building()
with km.watch(builder, name="there and back") as watched:
    for name, amount in ("up", 1), ("down", -1):
        with km.mark(name, amount=amount):
            launch(builder, config, shift, values, np.float32(amount))
graph = builder.end_building().complete()

with km.profile() as profile:
    for _ in range(10):
        with watched.replaying():
            graph.launch(stream)
print(profile.report())
profile.export("cuda_core.json.gz")
