"""Finds the models that a captured graph is part of."""

from __future__ import annotations

import inspect
from types import CodeType

from kernelmark.adapters.torch.modules import place_of
from kernelmark.capture.registry import Captured


def forward_methods(captured: Captured) -> dict[CodeType, str]:
    """Return the code of each outermost model's `forward`, with the name of its class.

    PyTorch's own classes are left out, because all that is built of `nn.Sequential` shares one `forward`.
    """
    places = (place_of(frame) for frame in captured.frames if frame is not None)
    roots = (root() for root in dict.fromkeys(place.root for place in places if place is not None))
    methods = {}
    for model in dict.fromkeys(type(root) for root in roots if root is not None):
        forward = inspect.unwrap(model.forward)
        if inspect.isfunction(forward) and not (forward.__module__ or "").startswith("torch."):
            methods[forward.__code__] = model.__name__
    return methods
