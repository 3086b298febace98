"""The work of attention in one op.

It is counted by the pairs of a query and a key that the mask lets through, since kernels skip the others. A mask that
is given as a tensor skips nothing. The heads are those of the queries, so grouped-query attention needs no more.
"""

from __future__ import annotations

from dataclasses import dataclass

from kernelmark.sizes.call import Call, Formula, Operand, UnknownSizeError, Work, stored_bytes

_FROM_THE_END = 2
"""Of the efficient kernel's `custom_mask_type`. 1 is a causal mask from the start."""


@dataclass(frozen=True)
class _Attention:
    """The formula for one op. The numbers are the positions of its arguments."""

    causal: int
    is_backward: bool = False
    """Then the output's gradient comes before the query, the key and the value."""
    ends_align: bool = False
    """Under a causal mask, the last query sees the last key. Otherwise the first query sees only the first key."""
    heads_first: bool = True
    """The shape is batch, heads, length, features. Otherwise the length comes before the heads."""
    offsets: int | None = None
    """Where sequences of several lengths are packed, their offsets for the queries and then for the keys."""
    window: int | None = None
    """How many keys before its own a query sees, and then how many after."""
    unsupported: tuple[int, ...] = ()
    """With any of these arguments, the work depends on what a tensor holds, as with a paged cache."""

    def __call__(self, call: Call) -> Work:
        query, key, value = (call.tensor(self.is_backward + number) for number in range(3))
        if any(call.value(position) is not None for position in self.unsupported):
            raise UnknownSizeError
        sequences, heads, queries, keys = self._dimensions(call, query, key)
        pairs = sequences * heads * self._visible_pairs(call, queries, keys)
        inputs = query.dense_bytes + stored_bytes([key, value])
        output = query.dense_bytes // query[-1] * value[-1]
        if not self.is_backward:
            return Work(inputs + output, 2 * pairs * (query[-1] + value[-1]))
        # It computes the scores again, and then the gradients of the values, the scores, the queries and the keys.
        return Work(2 * (inputs + output), 2 * pairs * (3 * query[-1] + 2 * value[-1]))

    def _dimensions(self, call: Call, query: Operand, key: Operand) -> tuple[int, int, int, int]:
        """Return the number of sequences and of heads, and each sequence's number of queries and of keys."""
        offsets = None if self.offsets is None else call.value(self.offsets)
        if self.offsets is None or not isinstance(offsets, Operand) or offsets.elements < 2:
            if not len(query) == len(key) == 4:
                raise UnknownSizeError
            heads, length = (1, 2) if self.heads_first else (2, 1)
            return query[0], query[heads], query[length], key[length]
        # The lengths lie on the GPU. Where a sequence attends to itself, equal ones give the least work there can be.
        sequences, queries, keys = offsets.elements - 1, query[-3], key[-3]
        longest = call.number(self.offsets + 2), call.number(self.offsets + 3)
        if queries != keys and (queries, keys) != (sequences * longest[0], sequences * longest[1]):
            raise UnknownSizeError
        return sequences, query[-2], queries // sequences, keys // sequences

    def _visible_pairs(self, call: Call, queries: int, keys: int) -> int:
        """Count the pairs of one sequence and one head that the causal mask and the window let through."""
        mask = call.number(self.causal)
        before, after = (None, None) if self.window is None else (call.value(self.window), call.value(self.window + 1))
        after = 0 if mask else after
        shift = keys - queries if self.ends_align or mask == _FROM_THE_END else 0
        # A side with no limit is given as None or as -1.
        seen = queries * keys if after is None or after < 0 else _pairs_up_to(shift + after, queries, keys)
        return seen if before is None or before < 0 else seen - _pairs_up_to(shift - before - 1, queries, keys)


def _pairs_up_to(distance: int, queries: int, keys: int) -> int:
    """Count the pairs in which the key's position is at most `distance` after the query's."""

    def triangle(side: int) -> int:
        return max(side, 0) * (side + 1) // 2

    def pairs_of_rows_up_to(length: int) -> int:
        """Count the pairs in rows of 1, 2, ... `length` keys, each cut to the keys that there are."""
        return triangle(length) - triangle(length - keys)

    return pairs_of_rows_up_to(distance + queries) - pairs_of_rows_up_to(distance)


FORMULAS: dict[str, Formula] = {
    "_scaled_dot_product_flash_attention": _Attention(4, ends_align=True),
    "_scaled_dot_product_flash_attention_backward": _Attention(11, is_backward=True, ends_align=True),
    "_scaled_dot_product_flash_attention_for_cpu": _Attention(4),
    "_scaled_dot_product_flash_attention_for_cpu_backward": _Attention(7, is_backward=True),
    "_scaled_dot_product_efficient_attention": _Attention(6),
    "_scaled_dot_product_efficient_attention_backward": _Attention(11, is_backward=True),
    "_scaled_dot_product_cudnn_attention": _Attention(6),
    "_scaled_dot_product_cudnn_attention_backward": _Attention(14, is_backward=True),
    "_cudnn_attention_forward": _Attention(10, offsets=4),
    "_cudnn_attention_backward": _Attention(14, is_backward=True, offsets=9),
    "_flash_attention_forward": _Attention(
        8, ends_align=True, heads_first=False, offsets=3, window=11, unsupported=(13, 15)
    ),
    "_flash_attention_backward": _Attention(
        11, is_backward=True, ends_align=True, heads_first=False, offsets=6, window=15
    ),
    "_efficient_attention_forward": _Attention(9, heads_first=False, offsets=4, unsupported=(12, 13)),
    "_efficient_attention_backward": _Attention(14, is_backward=True, heads_first=False, offsets=6, unsupported=(18,)),
}
