"""How torch.profiler spells host ranges, to and from the model's kinds and field names."""

from __future__ import annotations

import functools
import re
from importlib import resources

from kernelmark.model import fields
from kernelmark.model.kinds import MODULE_PREFIX, OP_KINDS, RangeKind, annotation_kind
from kernelmark.model.labels import Fields

ACTIVITY = "host_activity"
"""The category of stack samples and garbage collection, for which the profiler has none."""
ACTIVITY_KINDS = RangeKind.PYTHON, RangeKind.GC

_ARGS = {fields.SHAPES: "Input Dims", fields.DTYPES: "Input type", fields.STRIDES: "Input Strides"}
_WHOLE_VALUE = re.compile(r"-?\d{1,18}|True|False")
_OPERATOR = re.compile(r"\w+::\w+(\.\w+)?")


def range_kind(category: str, name: str) -> RangeKind:
    """Tell a range's kind from its category, in lower case, and its name. Only modules' Python frames are ranges."""
    if category == "python_function":
        return RangeKind.MODULE
    if category == ACTIVITY:
        return RangeKind.PYTHON
    return annotation_kind(name) if category == "user_annotation" else op_kind(name)


def op_kind(name: str) -> RangeKind:
    """Tell the kind of a range that PyTorch's RecordFunction opened. Old releases write annotations that way too."""
    if (kind := annotation_kind(name)) != RangeKind.ANNOTATION:
        return kind
    if name.startswith("autograd::engine::evaluate_function"):
        return RangeKind.BACKWARD
    if re.search(r"Backward\d*$", name):
        return RangeKind.BACKWARD_NODE
    if _OPERATOR.fullmatch(name):
        return RangeKind.COMPOSITE_OP if fields.op_name(name) in _composite_ops() else RangeKind.OP
    return RangeKind.FUNCTION


def broadcasting_strides(strides: object) -> object:
    """Keep an op's "Input Strides" if an input is broadcast, which is all that they add to its shapes."""
    is_broadcast = isinstance(strides, list) and any(
        isinstance(of_input, list) and 0 in of_input for of_input in strides
    )
    return strides if is_broadcast else None


def whole_values(spelled: object) -> list[object] | None:
    """Read the whole numbers, flags and lists of them in an op's "Concrete Inputs", and give None for the others.

    Fractions say nothing of an op's size, and a learning rate would give each step labels of its own."""
    return [_whole_value(str(value)) for value in spelled] if isinstance(spelled, list) else None


def _whole_value(text: str) -> object:
    is_list = text.startswith("[") and text.endswith("]")
    words = text[1:-1].replace(",", " ").split() if is_list else [text]
    if not all(map(_WHOLE_VALUE.fullmatch, words)):
        return None
    values = [word == "True" if word.isalpha() else int(word) for word in words]
    return values if is_list else values[0]


def spell_range(kind: int, name: str, own: Fields) -> tuple[str, str, Fields]:
    """Return the category, name and args that torch.profiler would give a range."""
    args = {_ARGS.get(key, key): value for key, value in own.items()}
    if kind == RangeKind.MODULE:
        return "python_function", MODULE_PREFIX + name.removeprefix(MODULE_PREFIX), args
    if kind in ACTIVITY_KINDS:
        return ACTIVITY, name, args
    is_op = kind in OP_KINDS or kind in (RangeKind.BACKWARD, RangeKind.REPLAY_MARKER)
    return "cpu_op" if is_op else "user_annotation", name, args


@functools.cache
def _composite_ops() -> frozenset[str]:
    """Read the names of the ops that PyTorch breaks into others before autograd sees them."""
    lines = resources.files(__package__).joinpath("composite_ops.txt").read_text("utf-8").splitlines()
    return frozenset(f"aten.{name}" for line in lines if not line.startswith("#") for name in line.split())
