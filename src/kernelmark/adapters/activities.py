"""Sorts stack samples by the functions that compile, save checkpoints, load data or are our own hooks."""

from __future__ import annotations

from kernelmark.record.samples import Activity

_PATTERNS = {
    Activity.COMPILING: (
        "*/torch/_dynamo/convert_frame.py:_compile",
        # The backward graph is compiled later, on autograd's thread.
        "*/torch/_inductor/compile_fx.py:*compile_fx_inner",
        "*/torch/_inductor/runtime/triton_heuristics.py:*autotune_to_one_config",
        "*/torch/utils/cpp_extension.py:_jit_compile",
        "*/triton/compiler/compiler.py:compile",
        "*/triton/runtime/autotuner.py:*_bench",
        "*/cupy/cuda/compiler.py:*",
        "*/numba*/dispatcher.py:*compile",
    ),
    Activity.CHECKPOINT: (
        "*/torch/serialization.py:save",
        "*/torch/distributed/checkpoint/state_dict_saver.py:save",
        "*/safetensors/*:save_file",
        "*:*save_checkpoint",
        "*:*save_pretrained",
    ),
    Activity.DATA_LOADER: ("*/torch/utils/data/dataloader.py:*",),
    # A function that wraps one of the program's calls is left out, since it is on the stack for all of that call.
    Activity.OWN_HOOKS: (
        "*/kernelmark/runtime/run/job.py:*",
        "*/kernelmark/adapters/profilers.py:*_before_replay",
        "*/kernelmark/adapters/profilers.py:*_after_replay",
        "*/kernelmark/adapters/torch/steps.py:*override",
        "*/kernelmark/adapters/torch/steps.py:*_report_model_call",
        "*/kernelmark/adapters/torch/steps.py:*_leave_outermost",
        "*/kernelmark/adapters/torch/steps.py:*_after_update",
    ),
}

ACTIVITIES = tuple((pattern, int(activity)) for activity, patterns in _PATTERNS.items() for pattern in patterns)
"""Shell patterns for "file:function". Python 3.10 gives a method's name without its class."""
