"""What a kernel's name shows of how it works. Rules ask for a trait, and only this file knows the libraries' names."""

from __future__ import annotations

import enum
import functools
import re


class KernelTrait(enum.Enum):
    """Each value is the pattern that is searched for in a kernel's full name."""

    ELEMENTWISE = r"elementwise_kernel"
    """A framework's own loop over the elements of tensors, for one op."""
    CUPYS_UFUNC = r"^cupy_\w+__\w+$"
    """One of CuPy's elementwise functions, named with its dtypes. It has a thread for each element."""
    REDUCTION = r"::reduce_kernel"
    """A framework's own reduction, for one op."""
    SELECTS_BY_MASK = r"^cupy_getitem_mask|DeviceSelectSweepKernel"
    """Picks the elements for which a mask is true. The host waits for their number, which is the result's size."""
    COMPILED = r"triton_"
    """A compiler generated it, usually from several ops."""
    COMPILED_BY_PYTORCH = r"^triton_(poi|per|red|tem|for)_"
    COMPILED_POINTWISE = r"triton_poi"
    NUMBAS = r"\[abi:v\d+\]\[abi:|B2v\d+B\d+"
    """Numba compiled it. It tags each name with a number and with the compiler's options."""
    FUSED_OPTIMIZER = r"FusedAdam|FusedOptimizer"
    LAYOUT_CHANGE = r"nchwToNhwc|nhwcToNchw"
    """Turns an image's channels first into channels last, or back, around a convolution."""
    BLOCK_PER_CHANNEL = r"cudnn::bn_(fw_tr|bw)_1C11"
    """cuDNN's batch norm in training, for channels first. With few channels, most of the GPU has nothing to do."""

    # The rest are of matrix products and convolutions.
    ROUNDS_TO_TF32 = r"(?i)tf32|tensorop|nvjet|xf32|gemm_fusion"
    """It runs on the tensor cores, so inputs in float32 are rounded to TF32."""
    ON_CUDA_CORES = r"sgemm|simt|ffma|f32f32_f32f32|scudnn|winograd|dgrad|wgrad|convolve"
    """It does not use the tensor cores, unless it also has the trait above."""
    CUDNNS_CONVOLUTION = r"(fprop|dgrad|wgrad)_(implicit_gemm|optimized|analytic|engine|alg)|convolve|winograd|scudnn"
    """One of the many kernels among which cuDNN chooses."""
    UNALIGNED = r"align[124](?!\d)"
    """A fallback for rows that do not begin on 16-byte boundaries."""
    FOR_HOPPER_OR_LATER = r"nvjet|sm90_"
    FOR_TURING_OR_AMPERE = r"cutlass_(75|80)_"


@functools.lru_cache(4096)
def kernel_traits(name: str) -> frozenset[KernelTrait]:
    """Return all the traits that a kernel's name shows."""
    return frozenset(trait for trait in KernelTrait if re.search(trait.value, name))
