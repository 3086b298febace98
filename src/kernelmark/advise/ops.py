"""The ops of one typical step, in order, for the rules that look at single ops."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from kernelmark.analyse.amounts import eager_op_calls
from kernelmark.analyse.analysis import Analysis
from kernelmark.analyse.devices import device_column
from kernelmark.analyse.peaks import MEMORY, Peaks
from kernelmark.analyse.tree import Path
from kernelmark.model import fields, xla
from kernelmark.model.arrays import concatenated
from kernelmark.model.kernel_traits import KernelTrait, kernel_traits
from kernelmark.model.labelled import Label
from kernelmark.model.labels import Fields
from kernelmark.model.ops import OpKind, is_lookup
from kernelmark.model.trace import Ints, Signature
from kernelmark.sizes.call import Operand, stored_bytes
from kernelmark.sizes.products import Product
from kernelmark.sizes.saved import computed_dtype, kind_in, op_of, product_in, tensors_in

Span = tuple[float, float]
"""The least and the most of an estimate."""

# What well-tuned library kernels reach, from a good day to a poor one.
OF_COMPUTE_PEAK = 0.8, 0.6
OF_MEMORY_PEAK = 0.9, 0.7
_START_NS = 2_000, 4_000
"""What a kernel needs to fill the GPU and to drain it, on top of its work."""


class Inputs(NamedTuple):
    """What a label says of its op's inputs. It is worked out once for all the calls that have that label."""

    tensors: list[Operand]
    product: Product | None
    dtype: str | None


@dataclass(eq=False)
class Op:
    """One call, with all its kernels. An event that has no op stands for itself."""

    path: Path
    known: Fields
    inputs: Inputs
    replay: int
    peaks: Peaks
    events: list[int] = field(default_factory=list)
    kernels: list[Signature] = field(default_factory=list)
    time_ns: int = 0
    gap_ns: int = 0
    """For how long nothing ran before its kernels."""
    flops: float = 0
    moved_bytes: float = 0

    @cached_property
    def name(self) -> str:
        return op_of(self.known)

    @property
    def kind(self) -> OpKind:
        return kind_in(self.known)

    @property
    def is_xlas(self) -> bool:
        return xla.HLO_OP in self.known

    @property
    def product(self) -> Product | None:
        return self.inputs.product

    @property
    def dtype(self) -> str | None:
        return self.inputs.dtype

    @property
    def tensors(self) -> list[Operand]:
        return self.inputs.tensors

    @cached_property
    def elements(self) -> int:
        """The number of elements in its largest input or in a lookup's result, or 0 where that is not known."""
        if is_lookup(self.name) and self.tensors:
            table = self.tensors[0]
            return max(int(self.moved_bytes - stored_bytes(self.tensors)) // table.item_bytes, table.elements)
        first = self.kernels[0]
        threads = math.prod((*first.grid, *first.block)) if first.grid and first.block else 0
        otherwise = threads if self.runs(KernelTrait.CUPYS_UFUNC) else 0
        return max((tensor.elements for tensor in self.tensors), default=otherwise)

    @property
    def images_and_weight(self) -> tuple[list[Operand], Operand] | None:
        """A convolution's images, of which the input is the last, and its weight. None if they are not known."""
        shapes = [tensor for tensor in self.tensors if len(tensor) > 2]
        return (shapes[:-1], shapes[-1]) if self.kind is OpKind.CONVOLUTION and len(shapes) >= 2 else None

    @property
    def is_depthwise(self) -> bool:
        """Whether it is a convolution with a filter for each channel, which is no work for the tensor cores."""
        if self.is_xlas or (operands := self.images_and_weight) is None:
            return False
        images, weight = operands
        return weight[1] == 1 and images[-1][1] > 1

    @property
    def is_backward(self) -> bool:
        return self.known.get(fields.PHASE) == fields.BACKWARD

    def runs(self, *traits: KernelTrait) -> bool:
        """Tell whether any of its kernels has any of the traits."""
        return any(not kernel_traits(kernel.name).isdisjoint(traits) for kernel in self.kernels)

    def attainable_ns(self, flops: float, moved_bytes: float, dtype: str) -> Span | None:
        """Estimate the time of one good kernel that does so much work on this op's GPU, if its peaks are known."""
        if dtype not in self.peaks or MEMORY not in self.peaks:
            return None
        compute, memory = 1e9 * flops / self.peaks[dtype], 1e9 * moved_bytes / self.peaks[MEMORY]
        least, most = (
            max(compute / of_compute, memory / of_memory) + start
            for of_compute, of_memory, start in zip(OF_COMPUTE_PEAK, OF_MEMORY_PEAK, _START_NS, strict=True)
        )
        return least, most


def gpu_time_ns(ops: Iterable[Op]) -> int:
    """Sum the time of some ops' kernels."""
    return sum(op.time_ns for op in ops)


def ops_in(analysis: Analysis, events: Ints) -> list[Op]:
    """Group the timed events of one GPU into ops, in the order in which they started."""
    labelled, gpu, amounts = analysis.labelled, analysis.gpu, analysis.amounts
    events = events[np.argsort(gpu.start[events], kind="stable")]
    start, duration = gpu.start[events].astype(np.int64), gpu.duration[events]
    gap = np.maximum(start - concatenated(start[0], np.maximum.accumulate(start + duration)[:-1]), 0)
    work = [
        np.zeros(len(events)) if each is None else each.value[events] for each in (amounts.flops, amounts.moved_bytes)
    ]
    columns = events, labelled.attribution.label[events], gpu.signature[events], labelled.replay[events], duration, gap
    calls = eager_op_calls(labelled, analysis.launch_calls, events)
    peaks, table = analysis.peaks[device_column(labelled.trace)[1][events[0]]], [*labelled.attribution.table, Label(())]

    @cache
    def inputs_of(label: int) -> Inputs:
        known = table[label].fields
        return Inputs(tensors_in(known), product_in(known), computed_dtype(known))

    ops: list[Op] = []
    last_call = last_label = -1
    for event, label, signature, replay, time, before, flops, moved, call in zip(
        *(each.tolist() for each in (*columns, *work, calls)), strict=True
    ):
        kernel = labelled.trace.signatures[signature]
        # An eager op has a range on the host. In a replay only the labels show where a call ends.
        if call >= 0:
            continues = (call, label) == (last_call, last_label)
        else:
            continues = bool(ops) and _continues(ops[-1], table[label], kernel)
        last_call, last_label = call, label
        if not continues:
            ops.append(Op(table[label].path, table[label].fields, inputs_of(label), replay, peaks))
        op = ops[-1]
        op.events.append(event)
        op.kernels.append(kernel)
        op.time_ns += time
        op.gap_ns += before
        op.flops += flops
        op.moved_bytes += moved
    return ops


def _continues(op: Op, label: Label, kernel: Signature) -> bool:
    """Tell whether a kernel in a replay belongs to the op before it.

    Only an op's first kernel carries its amounts. Without any, a kernel that comes again begins the next call."""
    known = label.fields
    # XLA may split a product's sums, and add the parts up in a second kernel that has the product's name.
    if op.is_xlas and op.flops and xla.stated_work(known, fields.FLOPS) == 0:
        return kind_in(known) is OpKind.PRODUCT and known.get(fields.SOURCE) == op.known.get(fields.SOURCE)
    if fields.OP not in known or label.path != op.path or known.get(fields.FLOPS) or known.get(fields.MOVED_BYTES):
        return False
    same = all(known.get(key) == op.known.get(key) for key in (fields.OP, fields.SHAPES, fields.SOURCE))
    return same and (fields.MOVED_BYTES in known or kernel not in op.kernels)
