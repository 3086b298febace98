"""Which module of a model holds a tensor as a parameter or a buffer."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from kernelmark.adapters.torch.module_tree import Module


class Owner(NamedTuple):
    """The module that holds a weight, by its path from the model."""

    path: tuple[str, ...]
    classes: tuple[str, ...]
    """The names of the classes along the path, from the model's to the owner's."""


_Owners = dict[int | None, Owner | None]
"""By address, the one module that holds each parameter or buffer. None where several do."""
_owners_by_model: dict[int, _Owners] = {}
"""By the `id` of a live model. A server calls its pieces thousands of times, and each would walk all its modules."""


def owners_of(model: Module | None, values: Sequence[Any]) -> tuple[Owner | None, ...]:
    """Find the owner of each value. All the weights are looked at again if one of the answers is out of date."""
    if model is None:
        return (None,) * len(values)
    owners, addresses = _owners_by_model.get(id(model)), list(map(_address, values))
    if owners is None:
        weakref.finalize(model, _owners_by_model.pop, id(model), None).atexit = False
    if owners is None or not all(_is_up_to_date(owners, model, *pair) for pair in zip(values, addresses, strict=True)):
        owners = _owners_by_model[id(model)] = _all_owners(model)
    return tuple(map(owners.get, addresses))


def _address(value: Any) -> int | None:
    """Return a tensor's address, which its views share. Other values have none, and nor have some tensor subclasses."""
    try:
        return int(value.data_ptr()) or None
    except (AttributeError, RuntimeError):
        return None


def _is_up_to_date(owners: _Owners, model: Module, value: Any, address: int | None) -> bool:
    """Whether what `owners` says of a value still holds, judging by the one module that it names."""
    if address not in owners:
        # Activations have no owner. A buffer that has moved is taken for one, and then tells nothing.
        return not isinstance(value, torch.nn.Parameter)
    if (owner := owners[address]) is None:
        return True
    module = model
    for name, class_name in zip(owner.path, owner.classes[1:], strict=True):
        if name not in module._modules or type(module := module._modules[name]).__name__ != class_name:
            return False
    return any(weight is value or _address(weight) == address for weight in _weights(module))


def _weights(module: Module) -> Iterator[Any]:
    """Yield a module's own parameters and buffers. The public way takes ten times as long."""
    for weights in module._parameters, module._buffers:
        for _, weight in weights.items():
            yield weight


def _all_owners(model: Module) -> _Owners:
    """Walk a model, and map each weight's address to its owner."""
    owners: _Owners = {}
    class_names: dict[tuple[str, ...], str] = {}
    for dotted, module in model.named_modules(remove_duplicate=False):
        path = tuple(filter(None, dotted.split(".")))
        class_names[path] = type(module).__name__
        owner = Owner(path, tuple(class_names.get(path[:depth], "") for depth in range(len(path) + 1)))
        for address in map(_address, _weights(module)):
            owners[address] = owner if owners.get(address, owner) == owner else None
    return owners | {None: None}
