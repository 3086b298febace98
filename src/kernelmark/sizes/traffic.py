"""The bytes of ops that do little but move data: elementwise ops, norms, copies, lookups and optimizers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from itertools import zip_longest

from kernelmark.sizes.call import Call, Formula, Operand, UnknownSizeError, Work, operands_in, stored_bytes

_UNARY = (
    r"abs|neg|exp|expm1|log|log1p|log2|r?sqrt|reciprocal|sin|cos|tanh|erf|sigmoid|floor|ceil|round|sign"
    r"|relu|leaky_relu|elu|gelu|silu|mish|hardtanh|hardswish|hardsigmoid|softplus|bitwise_not|nan_to_num"
)
_BINARY = (
    r"add|sub|rsub|mul|div|pow|maximum|minimum|clamp_min|clamp_max|remainder|masked_fill|bitwise_(and|or|xor)"
    r"|(threshold|leaky_relu|elu|gelu|silu|mish|hardtanh|hardswish|hardsigmoid|softplus|tanh|sigmoid)_backward"
    r"|native_dropout_backward"
)
_TERNARY = r"where|lerp|addcmul|addcdiv|clamp"
_LOSSES = r"binary_cross_entropy|(mse|smooth_l1|huber|soft_margin)_loss"
_COMPARISONS = r"eq|ne|lt|le|gt|ge|logical_(and|or|not)|isnan"
_BYTES_OF_SCALAR_TYPE = {0: 1, 1: 1, 2: 2, 3: 4, 4: 8, 5: 2, 6: 4, 7: 8, 9: 8, 10: 16, 11: 1, 15: 2, 23: 1, 24: 1}
"""By the number that PyTorch passes for a dtype."""


def pointwise(call: Call, inputs: int | None = None, result_item_bytes: int | None = None) -> Work:
    """Count an elementwise op, which reads each input once. A tensor beyond the first `inputs` is for the result."""
    read = call.tensors[:inputs]

    def result_bytes() -> int:
        if call.op.endswith("_"):
            return call.tensor(0).dense_bytes
        sizes = zip_longest(*(reversed(each) for each in read), fillvalue=1)
        # A tensor with no dimensions does not widen the result's dtype.
        widest = max(each.item_bytes for each in [each for each in read if each] or read)
        return math.prod(max(size) if min(size) else 0 for size in sizes) * (result_item_bytes or widest)

    return Work(stored_bytes(read) + call.written_bytes(result_bytes))


def reads_and_writes_all(call: Call) -> Work:
    """Count an op that reads each of its tensors once, and writes each of its results."""
    return Work(stored_bytes(call.tensors) + call.written_bytes())


def _like_first(call: Call) -> Work:
    """Count an op that reads all, and writes one tensor like the first. A norm's statistics are too small to matter."""
    return Work(stored_bytes(call.tensors) + call.written_bytes(lambda: call.tensor(0).dense_bytes))


def _dropout(call: Call) -> Work:
    values = call.tensor(0)
    mask_bytes = values.elements
    return Work(values.stored_bytes + values.dense_bytes + mask_bytes)


def _reduction(call: Call) -> Work:
    values = call.tensor(0)

    def result_bytes() -> int:
        axes = call.value(1) if call.has_values else None
        if type(axes) is not list or not axes or not values:
            return values.item_bytes
        reduced = {axis % len(values) for axis in call.numbers(1)}
        return values.item_bytes * math.prod(size for axis, size in enumerate(values) if axis not in reduced)

    return Work(values.stored_bytes + call.written_bytes(result_bytes))


def _loss(call: Call) -> Work:
    """Count a loss over pairs of elements. Where its result was not seen, it is taken to be reduced to one number."""
    return Work(stored_bytes(call.tensors) + call.written_bytes(lambda: call.tensor(0).item_bytes))


def _loss_backward(call: Call) -> Work:
    return Work(stored_bytes(call.tensors) + call.tensor(1).dense_bytes)


def _cast(call: Call) -> Work:
    values = call.tensor(0)

    def result_bytes() -> int:
        same_dtype = call.value(1) is None
        return values.dense_bytes if same_dtype else values.elements * _BYTES_OF_SCALAR_TYPE[call.number(1)]

    return Work(values.stored_bytes + call.written_bytes(result_bytes))


def _copy(call: Call) -> Work:
    return Work(call.tensor(0).stored_bytes + stored_bytes(call.tensors[1:2]))


def _concatenation(call: Call) -> Work:
    parts = _list_at(call, 0)
    return Work(stored_bytes(parts) + sum(part.dense_bytes for part in parts))


def _fill(call: Call) -> Work:
    return Work(call.tensor(0).stored_bytes)


def _only_writes(call: Call) -> Work:
    return Work(call.written_bytes())


def _lookup(call: Call) -> Work:
    """Count picks from a table. An entry that is picked twice may be cached, so the table is read once at most."""
    table, indices = call.tensor(0), call.tensors[1:]

    def result_bytes() -> int:
        picks = call.tensor(1).elements
        if call.op == "aten.gather":
            return picks * table.item_bytes
        if call.op == "aten.index":
            raise UnknownSizeError
        return picks * table.dense_bytes // table[0 if call.op == "aten.embedding" else call.number(1)]

    written = call.written_bytes(result_bytes)
    return Work(min(table.stored_bytes, written) + _index_bytes(indices) + written)


def _scatter(call: Call, *, adds: bool) -> Work:
    target, index, source = call.tensor(0), call.tensor(1), call.tensor(2)
    touched = min(target.stored_bytes, source.dense_bytes)
    # Out of place, the whole target is copied.
    on_target = (1 + adds) * touched if call.op.endswith("_") else target.stored_bytes + target.dense_bytes
    return Work(source.stored_bytes + _index_bytes([index]) + on_target)


def _put(call: Call) -> Work:
    """Count a write at indices. The values come last, and may be broadcast, so this is the least that it moves."""
    target, *indices, values = call.tensors
    return Work(values.stored_bytes + _index_bytes(indices) + min(target.stored_bytes, values.dense_bytes))


def _index_bytes(indices: Sequence[Operand]) -> int:
    """Sum the bytes of indices. One of several dimensions is often a broadcast, which only its strides show."""
    return stored_bytes(index for index in indices if index.has_strides or len(index) < 2)


def _embedding_backward(call: Call) -> Work:
    gradient = call.tensor(0)
    written = call.written_bytes(lambda: call.number(2) * gradient[-1] * gradient.item_bytes)
    return Work(stored_bytes(call.tensors) + written)


def _view_backward(call: Call) -> Work:
    """Count the writing of a gradient into zeros of the shape that the view was taken from."""
    gradient = call.tensor(0)
    return Work(gradient.stored_bytes + call.written_bytes(lambda: math.prod(call.numbers(1)) * gradient.item_bytes))


def _backward_without_input(call: Call) -> Work:
    """Count a backward op whose second tensor, the forward pass's input, only gives the result its shape."""
    return Work(stored_bytes([call.tensor(0), *call.tensors[2:]]) + call.tensor(1).dense_bytes)


def _list_at(call: Call, position: int) -> list[Operand]:
    value = call.value(position)
    if type(value) is not list or not (found := operands_in(value)):
        raise UnknownSizeError
    return found


def _for_each(call: Call, *, reads_first: bool = True, writes: bool = True) -> Work:
    """Count an elementwise op on lists of tensors."""
    first = _list_at(call, 0)
    read = stored_bytes(call.tensors[0 if reads_first else len(first) :])
    return Work(read + writes * sum(each.dense_bytes for each in first))


def _fused_optimizer(call: Call) -> Work:
    """Count an update, which reads the parameters, their gradients and their state, and writes all but gradients."""
    return Work(2 * stored_bytes(call.tensors) - stored_bytes(_list_at(call, 1)))


FORMULAS: dict[str, Formula] = {
    rf"({_UNARY})_?": partial(pointwise, inputs=1),
    rf"({_BINARY})_?": partial(pointwise, inputs=2),
    rf"({_TERNARY})_?": partial(pointwise, inputs=3),
    rf"({_COMPARISONS})_?": partial(pointwise, inputs=2, result_item_bytes=1),
    r"_?(native_|cudnn_|miopen_|fused_)?(batch|layer|group|rms)_norm(_backward|_legit\w*|_with_update|_no_update)?": (
        _like_first
    ),
    r"_(log_|safe_)?softmax(_backward_data)?|clone|cumsum|flip|roll|tril|triu": _like_first,
    r"native_dropout": _dropout,
    r"sum|mean|amax|amin|max|min|argmax|argmin|any|all|var|std|var_mean|linalg_vector_norm": _reduction,
    rf"{_LOSSES}|binary_cross_entropy_with_logits": _loss,
    rf"({_LOSSES})_backward": _loss_backward,
    r"_to_copy": _cast,
    r"copy_": _copy,
    r"cat|stack": _concatenation,
    r"fill_|zero_|normal_|uniform_": _fill,
    r"(new_)?(zeros|ones|full)|(zeros|ones|full|randn?)_like|randn?|arange": _only_writes,
    r"embedding|index_select|gather|index": _lookup,
    r"(index_add|scatter_add|scatter_reduce)_?": partial(_scatter, adds=True),
    r"(index_copy|scatter)_?": partial(_scatter, adds=False),
    r"_index_put_impl_|index_put_": _put,
    r"embedding_dense_backward": _embedding_backward,
    r"(select|slice)_backward": _view_backward,
    r"(max_pool\dd_with_indices|(_adaptive_)?avg_pool\dd|nll_loss(2d)?)_backward": _backward_without_input,
    r"max_pool\dd_with_indices|(_adaptive_)?avg_pool\dd|upsample_\w+|constant_pad_nd|repeat": reads_and_writes_all,
    r"_fft_(r2c|c2c|c2r)|_thnn_fused_(lstm|gru)_cell(_backward(_impl)?)?": reads_and_writes_all,
    r"_foreach_(copy|zero)_": partial(_for_each, reads_first=False),
    r"_foreach_(norm|max)": partial(_for_each, writes=False),
    rf"_foreach_({_UNARY}|{_BINARY}|{_TERNARY})_?|_amp_foreach_non_finite_check_and_unscale_": _for_each,
    r"_fused_(adam|adamw|sgd|adagrad)_": _fused_optimizer,
}
