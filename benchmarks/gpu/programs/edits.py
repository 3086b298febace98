"""Edits that many programs' variants share. Each maps a text of the program to what replaces it."""

from dataclasses import replace

from benchmarks.gpu.variant_runs import Variant


def before_the_loop(code):
    return {"clock.gate()\n": code.lstrip("\n") + "\n"}


def optimizer(rate, setting):
    return {f"lr={rate})": f"lr={rate}, {setting}=True)"}


def with_workers(variant, count):
    """Also raise a DataLoader's four workers to the number that the finding asks for."""
    return replace(variant, edits=variant.edits | {"num_workers=4": f"num_workers={count}"}, skip=2 * count + 1)


def under_autocast(function, *, gives_float32=False):
    """With `gives_float32`, the function's result is cast back, so that the loss is as precise as before."""
    in_bfloat16 = f"torch.autocast(clock.DEVICE, torch.bfloat16)({function})"
    if gives_float32:
        in_bfloat16 = f"lambda *args, _narrow={in_bfloat16}, **kwargs: _narrow(*args, **kwargs).float()"
    return Variant(before_the_loop(f"{function} = {in_bfloat16}"))


def pinned(last_argument, *tensors):
    uploads = {f"{name}.to(clock.DEVICE)": f"{name}.to(clock.DEVICE, non_blocking=True)" for name in tensors}
    return Variant({f"{last_argument})": f"{last_argument}, pin_memory=True)"} | uploads)


def workers(last_argument):
    return Variant({f"{last_argument})": f"{last_argument}, num_workers=4)"}, skip=9)


def larger_batches(size, factors=(2, 4, 8), before=""):
    """Multiply the batch by each factor. `before` is the text before its size, where the size alone is ambiguous."""
    return {
        f"batch_size {n}": Variant({f"{before}{size}": f"{before}{n} * {size}"}, says=rf"(by|them) {n}\b", work=n)
        for n in factors
    }


def capturable(rate):
    return {f"lr={rate})": f"lr={rate}, {CAPTURABLE})"}


CAPTURABLE = 'capturable=clock.DEVICE == "cuda"'
LONGER = {"clock.STEPS": "400"}
GRAPHED = "from benchmarks.gpu.programs.graphed import graphed\n"
GRAPHED_UPDATE = before_the_loop(GRAPHED + "update = graphed(update)")
TF32 = Variant({"clock.gate()": 'torch.set_float32_matmul_precision("high")'})
CHANNELS_LAST = Variant(
    before_the_loop("""
model.to(memory_format=torch.channels_last)
model.register_forward_pre_hook(lambda _, args: args[0].contiguous(memory_format=torch.channels_last))""")
)
# The trials would otherwise be free to take the memory that the other runs need.
CUDNN_BENCHMARK = Variant(
    before_the_loop("""
torch.backends.cudnn.benchmark = True
if clock.DEVICE == "cuda":
    torch.cuda.set_per_process_memory_fraction(8e9 / torch.cuda.get_device_properties(0).total_memory)""")
)
