"""The changes to try on `frameworks/darcy_flow.py`."""

from benchmarks.gpu.programs.edits import CUDNN_BENCHMARK, GRAPHED, TF32, before_the_loop
from benchmarks.gpu.variant_runs import Plan, Variant

AUTOCAST = """
forward = torch.autocast(clock.DEVICE, torch.bfloat16)(model.forward)
model.forward = lambda *args, **kwargs: forward(*args, **kwargs).float()
"""

VARIANTS = {
    # The library's AdamW counts its steps on the host, so it stays outside the graph.
    "launch_bound": Variant(
        before_the_loop(f"""{GRAPHED}
@graphed
def gradients(x, y):
    optimizer.zero_grad()
    loss = criterion(model(x), y)
    loss.backward()
    return loss.detach()
for sample in loader:
    loss = gradients(sample["x"], sample["y"])
    optimizer.step()
    loss.item()""")
    ),
    # The Fourier transforms take no bfloat16.
    "mixed_precision": Variant(
        before_the_loop(f"""{AUTOCAST}
for convolution in model.fno_blocks.convs:
    convolution.register_forward_pre_hook(lambda _, args: args[0].float())""")
    ),
    "fp32_matmul": TF32,
    "batch_size": Variant({"else (16, 128,": "else (64, 128,"}, work=4),
    # The compiler makes no code for complex numbers, so this is what lies between the spectral convolutions.
    "elementwise_chain": Variant(
        before_the_loop("""
blocks, gelu = model.fno_blocks, torch.nn.functional.gelu
@torch.compile(dynamic=False)
def mix(spectral, x, skip, mlp, gate):
    return gelu(mlp(gelu(spectral + skip(x))) + gate(x))
def block(x, index, output_shape=None, whole=blocks.forward):
    if index == blocks.n_layers - 1:
        return whole(x, index)
    layers = blocks.fno_skips[index], blocks.channel_mlp[index], blocks.channel_mlp_skips[index]
    return mix(blocks.convs[index](x), x, *layers)
blocks.forward = block
model.lifting.compile(dynamic=False)
model.projection.compile(dynamic=False)""")
    ),
    # The fused kernel takes no complex numbers, so it updates real views of the weights.
    "unfused_optimizer": Variant(
        {
            "optimizer = AdamW(model.parameters(), lr=8e-3, weight_decay=1e-4)\n": """def real(tensor):
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
views = {weight: real(weight.detach()) for weight in model.parameters()}
def hand_over_gradients(*_):
    for weight, view in views.items():
        view.grad, weight.grad = real(weight.grad), None
optimizer = torch.optim.AdamW(views.values(), lr=8e-3, eps=1e-6, weight_decay=1e-4, fused=True)
optimizer.register_step_pre_hook(hand_over_gradients)
"""
        }
    ),
    # The Trainer reads the loss twice in each step, so its user has to write the loop anew.
    "synchronisation": Variant(
        before_the_loop("""
total = 0.0
for sample in loader:
    optimizer.zero_grad()
    x, y = sample["x"].to(clock.DEVICE), sample["y"].to(clock.DEVICE)
    loss = criterion(model(x), y)
    loss.backward()
    optimizer.step()
    total += loss.detach()""")
    ),
    "cudnn_benchmark": CUDNN_BENCHMARK,
}

PLANS = {"darcy_flow": Plan(VARIANTS, gigabytes=34)}
