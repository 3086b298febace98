"""What a formula is given, and what it returns."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

_PYTHON_NUMBERS = frozenset({"bool", "int64", "float64", "complex128"})


class Operand(tuple[int, ...]):
    """What is known of a tensor. Being its shape, it can stand in for it in the FLOP formula of a custom op."""

    dtype: str | None = None
    """None for a tensor with no plain sizes, such as a sparse or nested one."""
    item_bytes = 0
    stored_bytes = 0
    """A dimension that is broadcast counts once. Without strides, none is taken to be."""
    has_strides = False
    is_number = False
    """The 2 of `x * 2` reaches the op as a tensor on the CPU."""

    @classmethod
    def of(
        cls, shape: Sequence[int], strides: Sequence[int] | None, dtype: str, item_bytes: int, *, on_cpu: bool = False
    ) -> Operand:
        operand = cls(shape)
        operand.dtype, operand.item_bytes, operand.has_strides = dtype, item_bytes, strides is not None
        steps = [1] * len(shape) if strides is None else strides
        stored = (size if step else min(size, 1) for size, step in zip(shape, steps, strict=True))
        operand.stored_bytes = item_bytes * math.prod(stored)
        operand.is_number = on_cpu and not shape and dtype in _PYTHON_NUMBERS
        return operand

    @property
    def shape(self) -> Operand:
        return self

    @property
    def elements(self) -> int:
        return math.prod(self)

    @property
    def dense_bytes(self) -> int:
        """The size of a new tensor like this one."""
        return self.elements * self.item_bytes


def operands_in(values: Iterable[Any]) -> list[Operand]:
    """List the tensors among some values, those in lists too."""
    found = []
    for value in values:
        if type(value) is list:
            found += operands_in(value)
        elif type(value) is Operand:
            found.append(value)
    return found


def stored_bytes(operands: Iterable[Operand]) -> int:
    """Sum the bytes that a kernel must read of some tensors. A number is passed to it as an argument."""
    return sum(operand.stored_bytes for operand in operands if not operand.is_number)


class UnknownSizeError(Exception):
    """A formula needs something that the call does not show."""


@dataclass
class Call:
    """One call of an op. Each method raises `UnknownSizeError` if the call does not show what it asks for."""

    op: str
    """As `fields.op_name` spells it."""
    arguments: Sequence[Any]
    """In the order of the op's schema: operands, whole numbers, flags, lists of those, and None for all else."""
    results: Sequence[Operand] = ()
    """A saved trace has none."""
    has_values: bool = True
    """False where only the tensors are known, so that None says nothing and positions cannot be trusted."""

    @cached_property
    def tensors(self) -> list[Operand]:
        return operands_in(self.arguments)

    def tensor(self, number: int) -> Operand:
        """Return a tensor by its place among the tensors alone."""
        if number >= len(self.tensors):
            raise UnknownSizeError
        return self.tensors[number]

    def value(self, position: int) -> Any:
        """Return an argument. One that an older release of the op lacks is None."""
        if not self.has_values:
            raise UnknownSizeError
        return self.arguments[position] if position < len(self.arguments) else None

    def number(self, position: int) -> int:
        """Return a whole number or a flag."""
        if not isinstance(value := self.value(position), int):
            raise UnknownSizeError
        return value

    def numbers(self, position: int) -> list[int]:
        """Return a list of whole numbers or flags."""
        value = self.value(position)
        if type(value) is not list or not all(isinstance(each, int) for each in value):
            raise UnknownSizeError
        return value

    def written_bytes(self, otherwise: Callable[[], int] | None = None) -> int:
        """Return the size of the results. Where they were not seen, `otherwise` works it out from the arguments."""
        if self.results:
            return stored_bytes(self.results)
        if otherwise is None:
            raise UnknownSizeError
        return otherwise()


class Work(NamedTuple):
    """The least that a call must do."""

    moved_bytes: int
    flops: int | None = None
    """Only products, convolutions, attention, RNNs and solvers have them. A multiply-add counts as two."""


Formula = Callable[[Call], Work]
