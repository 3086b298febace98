"""How each change is made, in the words of the framework that ran.

Each table goes by framework, and `ANY` serves the others. A library that drives PyTorch's loop has PyTorch's words
where it has none of its own.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from kernelmark.model.facts import CUPY, JAX, NUMBA, PYTORCH
from kernelmark.model.fields import SOURCE
from kernelmark.model.frameworks import ACCELERATE, LIGHTNING, TRAINER, trainer_shown_by
from kernelmark.model.kernel_traits import KernelTrait, kernel_traits
from kernelmark.model.labelled import Labelled

ANY = "any"
Remedy = Mapping[str, str]

USE_16_BITS: Mapping[str, Remedy] = {
    "bfloat16": {
        TRAINER: "set bf16=True in TrainingArguments",
        LIGHTNING: 'give the Trainer precision="bf16-mixed"',
        ACCELERATE: 'give the Accelerator mixed_precision="bf16"',
        PYTORCH: 'run the model under torch.autocast("cuda", torch.bfloat16)',
        JAX: "give the layers dtype=jnp.bfloat16",
        ANY: "compute in bfloat16",
    },
    "float16": {
        TRAINER: "set fp16=True in TrainingArguments",
        LIGHTNING: 'give the Trainer precision="16-mixed"',
        ACCELERATE: 'give the Accelerator mixed_precision="fp16"',
        PYTORCH: 'run the model under torch.autocast("cuda", torch.float16), with a GradScaler if it trains',
        JAX: "give the layers dtype=jnp.float16, and scale the loss if it trains",
        ANY: "compute in float16",
    },
}
ALLOW_TF32 = {
    TRAINER: "allow TF32 (tf32=True in TrainingArguments)",
    PYTORCH: 'allow TF32 (torch.set_float32_matmul_precision("high"))',
    JAX: 'allow TF32 (precision="high" in place of "highest")',
    CUPY: "allow TF32 (CUPY_TF32=1)",
    ANY: "allow TF32",
}
ALLOW_TF32_IN_CONVOLUTIONS = {
    PYTORCH: "leave torch.backends.cudnn.allow_tf32 on, as it is by default",
    JAX: ALLOW_TF32[JAX],
    ANY: ALLOW_TF32[ANY],
}
FUSE = {
    TRAINER: "Fuse them with torch_compile=True in TrainingArguments",
    PYTORCH: "Fuse them with torch.compile",
    JAX: "Replace Python loops with jax.vmap, so that XLA can fuse them",
    CUPY: "Fuse them with cupy.fuse",
    ANY: "Fuse them into fewer kernels",
}
FUSE_WITH_A_COMPILER_ON = {
    PYTORCH: "Since torch.compile is on, bring more of them into the compiled code",
}
FUSE_ACROSS_FUNCTIONS = "Put them in one function under jax.jit"
BATCH = {JAX: "batch them with jax.vmap", ANY: "batch them"}
SUM_ALL_GROUPS = {
    PYTORCH: "sum all at once, with index_add_ or a product with their one-hot matrix",
    CUPY: "sum all at once, with cupy.add.at or a product with their one-hot matrix",
    ANY: "sum all at once, with a scatter-add or a product with their one-hot matrix",
}
FUSED_ATTENTION = {
    PYTORCH: "Use a fused kernel, such as scaled_dot_product_attention",
    JAX: 'Use jax.nn.dot_product_attention with implementation="cudnn"',
    ANY: "Use a fused kernel, such as cuDNN's",
}
FUSED_OPTIMIZER = {
    TRAINER: 'Set optim="adamw_torch_fused" in TrainingArguments',
    ANY: "Give the optimizer fused=True",
}
PYTORCHS_OPTIMIZER = "It is not PyTorch's own. If torch.optim.{name} does the same, use that with fused=True"
CHANNELS_LAST = {
    PYTORCH: "Give the model and its input memory_format=torch.channels_last",
    ANY: "Keep the images in NHWC",
}
MORE_WORKERS = {
    TRAINER: "Raise dataloader_num_workers in TrainingArguments",
    ANY: "Give it more workers (num_workers)",
}
COLLECT_LESS = "Call gc.freeze() after the set-up, or make fewer objects"
WORK_AHEAD = {
    PYTORCH: "Do that beforehand, or in a DataLoader's workers while the GPU is busy",
    ANY: "Do that beforehand, or while the GPU is busy",
}
PIN = {
    PYTORCH: "Keep it pinned, with Tensor.pin_memory() or a DataLoader's pin_memory=True, and copy it with "
    "non_blocking=True",
    JAX: 'Keep it in pinned memory (memory_kind="pinned_host")',
    CUPY: "Pin it (cupyx.empty_pinned)",
    NUMBA: "Pin it (cuda.pinned_array)",
    ANY: "Use pinned memory",
}
PIN_OUTSIDE_THE_LOADER = {PYTORCH: "Keep it pinned (Tensor.pin_memory()), and copy it with non_blocking=True"}
PIN_THE_TARGET = {PYTORCH: "Copy it into a tensor in pinned memory (Tensor.pin_memory())"}
KEEP_ON_THE_GPU = {
    NUMBA: "keep it on the GPU (cuda.to_device)",
    ANY: "keep it on the GPU",
}
CAPTURE = {
    TRAINER: 'A CUDA graph{of} (torch_compile_mode="reduce-overhead" in TrainingArguments)',
    PYTORCH: 'A CUDA graph{of} (torch.cuda.graph, or torch.compile with mode="reduce-overhead")',
    JAX: "Fewer and larger jitted functions",
    ANY: "A CUDA graph{of}",
}
CAPTURE_BY_HAND = {PYTORCH: "A CUDA graph{of} (torch.cuda.graph)"}
CAPTURE_MORE = {JAX: CAPTURE[JAX], ANY: "Putting them in a CUDA graph too"}
KEEP_THE_LOSS = "set logging_nan_inf_filter=False in TrainingArguments"
STATIC_CACHE = 'Give generate() cache_implementation="static", with which it compiles and captures each token\'s work'
ALLOCATE_ONCE = {
    PYTORCH: "The allocator empties its cache when memory is nearly full, or when the program calls empty_cache(). "
    "Drop that call, set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or use a smaller batch",
    ANY: "Allocate once, or from a pool. If a pool is in use, it is running out of memory and retrying: use less",
}
PLAN_LESS = {
    PYTORCH: "Pad the inputs to a few shapes, or call torch.backends.cuda.enable_cudnn_sdp(False)",
    ANY: "Pad the inputs to a few shapes",
}


@dataclass(frozen=True)
class Dialect:
    """What ran, from the most specific to `ANY`."""

    names: tuple[str, ...]

    @classmethod
    def of(cls, labelled: Labelled) -> Dialect:
        trace, framework = labelled.trace, labelled.framework
        # A PyTorch program may launch Numba's kernels too, so these count only where nothing else is known.
        if framework is None and any(KernelTrait.NUMBAS in kernel_traits(each.name) for each in trace.signatures):
            framework = NUMBA
        known = *trace.field_sets, *(label.fields for label in labelled.attribution.table)
        lines = {str(each[SOURCE]) for each in known if SOURCE in each} | {loop.source for loop in trace.loops}
        trainer = trainer_shown_by([*lines, *trace.names]) if framework == PYTORCH else None
        return cls(tuple(filter(None, (trainer, framework, ANY))))

    def say(self, *remedies: Remedy) -> str:
        """Pick the words from the first of the remedies that has any for what ran."""
        return next(remedy[name] for remedy in remedies for name in self.names if name in remedy)
