"""The work of convolutions.

Each weight meets each position of one image once. That image is the output, or for a transposed convolution the input.
The weight's shape already allows for groups, so they need no factor of their own.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

from kernelmark.sizes.call import Call, Formula, Operand, UnknownSizeError, Work, stored_bytes


def convolution_flops(image_elements: int, weight_elements: int, image_channels: int) -> int:
    """Count one pass: forward, or backward to the input, or backward to the weight."""
    return 2 * image_elements * weight_elements // image_channels if image_channels else 0


def _forward(call: Call, *, stride: int, padding: int, dilation: int, transposed: int | None = None) -> Work:
    """Count a forward pass. The keywords give the positions of those arguments."""
    image, weight = call.tensor(0), call.tensor(1)
    is_transposed = transposed is not None and bool(call.number(transposed))
    if call.results:
        output: Sequence[int] = call.results[0]
    else:
        settings = [_for_each_axis(call.numbers(at), weight) for at in (stride, padding, dilation)]
        if transposed is not None and is_transposed:
            extra = _for_each_axis(call.numbers(transposed + 1), weight)
            axes = zip(image[2:], weight[2:], *settings, extra, strict=True)
            output = image[0], weight[1] * call.number(transposed + 2), *(_widened(*axis) for axis in axes)
        else:
            axes = zip(image[2:], weight[2:], *settings, strict=True)
            output = image[0], weight[0], *(_narrowed(*axis) for axis in axes)
    elements = math.prod(output)
    flops = convolution_flops(image.elements if is_transposed else elements, weight.elements, weight[0])
    return Work(stored_bytes(call.tensors) + elements * image.item_bytes, flops)


def _for_each_axis(values: list[int], weight: Operand) -> list[int]:
    return values * (len(weight) - 2) if len(values) == 1 else values


def _narrowed(size: int, kernel: int, stride: int, padding: int, dilation: int) -> int:
    """Compute the output's size on one axis of a convolution."""
    return (size + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1


def _widened(size: int, kernel: int, stride: int, padding: int, dilation: int, extra: int) -> int:
    """Compute the output's size on one axis of a transposed convolution."""
    return (size - 1) * stride - 2 * padding + dilation * (kernel - 1) + extra + 1


def _backward(call: Call) -> Work:
    """Count the gradients that `convolution_backward` was asked for."""
    gradient, image, weight = call.tensor(0), call.tensor(1), call.tensor(2)
    # Its output_mask has a flag each for the input, the weight and the bias.
    wanted = call.numbers(10)
    if len(wanted) != 3:
        raise UnknownSizeError
    # The input's gradient reads the weight and writes an image. The weight's reads the image and writes a weight.
    passes = wanted[0] + wanted[1]
    is_transposed = call.number(7)
    one_pass = convolution_flops((image if is_transposed else gradient).elements, weight.elements, weight[0])
    return Work(gradient.stored_bytes + passes * (image.dense_bytes + weight.dense_bytes), passes * one_pass)


FORMULAS: dict[str, Formula] = {
    r"_?convolution|convolution_overrideable": partial(_forward, stride=3, padding=4, dilation=5, transposed=6),
    r"cudnn_convolution": partial(_forward, padding=2, stride=3, dilation=4),
    r"miopen_(depthwise_)?convolution": partial(_forward, padding=3, stride=4, dilation=5),
    r"(cudnn|miopen)_convolution_relu": partial(_forward, stride=3, padding=4, dilation=5),
    r"(cudnn|miopen)_convolution_add_relu": partial(_forward, stride=5, padding=6, dilation=7),
    r"convolution_backward": _backward,
}
