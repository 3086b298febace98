"""Running torch.profiler for a profile, and taking turns with one that the user runs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from kernelmark.adapters.patches import Function, Patches
from kernelmark.adapters.torch import private


def start() -> Any:
    profiler = torch.profiler.profile(record_shapes=True)
    profiler.start()
    return profiler


def before_any_start(action: Callable[[], None]) -> Patches:
    """Until the result is closed, run `action` before torch.profiler takes over CUPTI's buffers."""

    def announcing(prepare: Function) -> Function:
        def act_and_prepare(*args: object, **kwargs: object) -> object:
            action()
            return prepare(*args, **kwargs)

        return act_and_prepare

    patches = Patches()
    private.PREPARE_PROFILER.wrap(patches, announcing)
    return patches
