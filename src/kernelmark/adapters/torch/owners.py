"""Finds the program's models and optimizers, and the addresses of their tensors. It keeps none of them alive."""

from __future__ import annotations

import contextlib
import gc
import itertools
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from kernelmark.adapters.patches import Function, Patches
from kernelmark.model.allocations import Owners
from kernelmark.model.errors import warn_on_failure

_OWNERS = torch.nn.Module, torch.optim.Optimizer


def _with_subclasses(bases: Iterable[type]) -> Iterator[type]:
    for base in bases:
        yield base
        yield from _with_subclasses(type.__subclasses__(base))


def instances_of(*bases: type) -> list[Any]:
    """List the live instances that the garbage collector knows. A million objects take some tens of milliseconds."""
    classes = set(_with_subclasses(bases))
    objects: list[Any] = []
    # A thread that is building a tuple fails if it finds that someone else refers to it. So all three steps are lazy,
    # and run inside the one call of `list`, where no other thread can. `isinstance` could run the code of a proxy.
    # Python's half-built tuples are discussed in https://github.com/python/cpython/pull/107183.
    fill: Iterator[Any] = filter(None, map(objects.extend, itertools.starmap(gc.get_objects, [()])))
    pick = itertools.compress(objects, map(classes.__contains__, map(type, objects)))
    empty: Iterator[Any] = filter(None, map(list.clear, [objects]))
    return list(itertools.chain(fill, pick, empty))


def own_tensors(module: Any) -> list[Any]:
    """List a module's own parameters and buffers without running any of its code. Its `__init__` may not have run
    yet."""
    tables = (vars(module).get(name) for name in ("_parameters", "_buffers"))
    return [tensor for table in tables if isinstance(table, dict) for tensor in list(table.values())]


def plain_tensors(value: object) -> Iterator[Any]:
    """Give a tensor, or those inside a wrapper such as a DTensor. Give nothing for other values."""
    kind: Any = type(value)
    if not issubclass(kind, torch.Tensor):
        return
    if hasattr(kind, "__tensor_flatten__"):
        for name in kind.__tensor_flatten__(value)[0]:
            yield from plain_tensors(getattr(value, name))
    # The compiler's fake tensors have no memory, and warn when they are asked for it.
    elif kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        yield value


def addresses_of(values: Iterable[object]) -> list[int]:
    """List the addresses of the tensors among some values."""
    addresses = []
    for tensor in itertools.chain.from_iterable(map(plain_tensors, values)):
        # Sparse tensors have no address of their own, and nor have lazy modules' before their first call.
        with contextlib.suppress(RuntimeError, ValueError):
            addresses.append(tensor.data_ptr())
    return addresses


class OwnerFinder:
    """Finds the live models and optimizers, those that `gc.freeze` has hidden included."""

    def __init__(self) -> None:
        self._frozen: list[weakref.ref[Any]] = []

    def look_before_freezes(self, patches: Patches) -> None:
        """Hook `gc.freeze`, to note the models first. Servers call it once theirs is loaded, which hides it from the
        search."""

        def looking_first(freeze: Function) -> Function:
            def look_and_freeze() -> None:
                with warn_on_failure("Finding the program's models"):
                    self._frozen = list(map(weakref.ref, self.models_and_optimizers()))
                freeze()

            return look_and_freeze

        patches.wrap(gc, "freeze", looking_first)

    def models_and_optimizers(self) -> list[Any]:
        frozen = [owner for reference in self._frozen if (owner := reference()) is not None]
        return list({id(owner): owner for owner in frozen + instances_of(*_OWNERS)}.values())


def owners_among(models_and_optimizers: Iterable[Any]) -> Owners:
    """Collect the addresses of weights, gradients and optimizer state. Call it under `DisableTorchFunction`."""
    weights: list[Any] = []
    state: list[object] = []
    for owner in models_and_optimizers:
        if isinstance(owner, torch.nn.Module):
            weights += own_tensors(owner)
        else:
            weights += (weight for group in vars(owner).get("param_groups", ()) for weight in group["params"])
            for values in list(vars(owner).get("state", {}).values()):
                state += values.values() if isinstance(values, dict) else [values]
    trained = [
        weight for weight in weights if isinstance(weight, torch.Tensor) and weight.is_leaf and weight.requires_grad
    ]
    sizes = {part.numel() * part.element_size() for weight in trained for part in plain_tensors(weight)}
    return Owners(addresses_of(weights), addresses_of(weight.grad for weight in trained), addresses_of(state), sizes)
