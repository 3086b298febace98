"""Running torch.profiler for a profile, and taking turns with one that the user runs."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable
from typing import Any

import torch

from kernelmark.adapters import host
from kernelmark.adapters.patches import Function, Patches, SharedPatches
from kernelmark.adapters.torch import private


def start() -> Any:
    profiler = torch.profiler.profile(record_shapes=True)
    profiler.start()
    return profiler


class ProfilerHooks:
    def __init__(self) -> None:
        self.before_start: list[Callable[[], None]] = []
        """While the hooks are held, these run before torch.profiler takes over CUPTI's buffers."""
        self.has_run = False
        self._profiles: weakref.WeakSet[Any] = weakref.WeakSet()
        self.hooks = SharedPatches(self._install)

    def holds_cupti(self) -> bool:
        """Also while a scheduled torch.profiler warms up, which sets no flag. Hold the hooks first."""
        states = map(vars, self._profiles)
        return host.torch_is_profiling() or any(
            state.get("entered") and state.get("kineto_results", True) is None for state in states
        )

    def _install(self, patches: Patches) -> None:
        # Searching the heap takes tens of milliseconds, which is why later profilers are noted as they start.
        profile = torch.autograd.profiler.profile
        self._profiles.update(each for each in gc.get_referrers(profile) if type(each) is profile)
        private.PREPARE_PROFILER.wrap(patches, self._announcing)

    def _announcing(self, prepare: Function) -> Function:
        def announce_and_prepare(profile: object, *args: object, **kwargs: object) -> object:
            for action in list(self.before_start):
                action()
            self.has_run = True
            self._profiles.add(profile)
            return prepare(profile, *args, **kwargs)

        return announce_and_prepare
