"""The bytes of torchvision's ops on boxes."""

from __future__ import annotations

import math

from kernelmark.sizes.call import Call, Formula, Work, stored_bytes

_BOXES_IN_A_WORD, _WORD_BYTES = 64, 8


def _suppression(call: Call) -> Work:
    """Count non-maximum suppression, which writes a bit for each pair of boxes and reads those bits again."""
    boxes = call.tensor(0)[0]
    half_of_the_matrix = boxes * math.ceil(boxes / _BOXES_IN_A_WORD) * _WORD_BYTES // 2
    return Work(stored_bytes(call.tensors) + 2 * half_of_the_matrix)


def _pooling(call: Call) -> Work:
    """Count the pooling of regions. They may cover little of the feature map, so no more is read than is written."""
    features, regions = call.tensor(0), call.tensor(1)
    written = call.written_bytes(
        lambda: regions[0] * features[1] * call.number(3) * call.number(4) * features.item_bytes
    )
    return Work(min(features.stored_bytes, written) + regions.stored_bytes + written)


def _pooling_backward(call: Call) -> Work:
    """Count the gradient of that, which is as large as the feature map. Its four sizes follow the pooled ones."""
    written = call.written_bytes(lambda: math.prod(map(call.number, range(5, 9))) * call.tensor(0).item_bytes)
    return Work(stored_bytes(call.tensors) + written)


FORMULAS: dict[str, Formula] = {"nms": _suppression, "roi_align": _pooling, "_roi_align_backward": _pooling_backward}
