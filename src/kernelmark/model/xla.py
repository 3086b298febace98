"""XLA's op names, such as `jit(step)/transpose(jvp(Net))/block0/attn/dot_general`, as scopes and fields."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from itertools import groupby, takewhile

from kernelmark.model import fields
from kernelmark.model.labels import Fields
from kernelmark.model.text import scope_name

HLO_OP = "hlo_op"
"""The field for the name of the compiled instruction."""
HLO_FLOPS, HLO_BYTES = "hlo_flops", "hlo_bytes"
"""The work of that instruction. Each of its kernels carries all of it."""
WHILE = "while"
"""The op of a loop. Unless its number of turns is fixed, the host reads its condition from the GPU in each."""

_FUNCTION = re.compile(r"^(p?jit|pmap)\([^/]*\)(/jit\(main\))?(/|$)")
_TRANSFORM = re.compile(r"(\w+)\((.*)\)", re.DOTALL)
_TRANSFORMS = re.compile(r"p?jit|jvp|transpose|[vp]map|remat|custom_(jvp|vjp)")
_NO_SCOPE = re.compile(
    r"|checkpoint|rematted_computation|closed_call|eval_jaxpr|branch_\d+_fun|core_call|p?jit|shard_map|body|_\w*|.*->.*"
)
"""What JAX adds for its own machinery, its private functions, and the formula of an einsum."""
_COMMON_OPS = re.compile(r"dot_general|conv_general_dilated|reduce_\w+|broadcast_in_dim|convert_element_type|add_any")


def function_name(module: str) -> str:
    """Name the outermost scope of all that a compiled module runs: `step` for `jit_step`."""
    return scope_name(re.sub(r"^(p?jit|pmap)_", "", module))


def instruction_kind(instruction: str) -> str:
    """Drop the number from an instruction's name. The rest stands in for an op that has no name."""
    return re.sub(r"(\.\d+)+$", "", instruction)


@functools.lru_cache(1 << 14)
def op_fields(op_name: str, *, whole: bool = True) -> Fields:
    """Read an op's name as fields: its scopes inside the compiled function, its op, and its pass.

    A name that is not `whole` is what the ops of a fusion have in common, and so may end in a scope."""
    if ";" in op_name:
        return shared_fields([op_fields(name, whole=whole) for name in op_name.split(";")])
    steps = _split(_FUNCTION.sub("", op_name))
    known: Fields = {}
    if steps and not _TRANSFORM.fullmatch(steps[-1]) and (whole or _COMMON_OPS.fullmatch(steps[-1])):
        known[fields.OP] = steps.pop().partition("[")[0]
    scopes = []
    for step in steps:
        while (wrapped := _TRANSFORM.fullmatch(step)) and _TRANSFORMS.fullmatch(wrapped[1]):
            step = wrapped[2]
            if wrapped[1] == "transpose":
                known[fields.PHASE] = fields.BACKWARD
        scopes += [part for part in _split(step) if not _NO_SCOPE.fullmatch(part)]
    # A Flax module that calls its base class is named twice.
    return {fields.SCOPES: [scope_name(name) for name, _ in groupby(scopes)]} | known


def stated_work(known: Fields, amount: str) -> int | None:
    """Return the `FLOPS` or `MOVED_BYTES` that the compiler states for an instruction, if the fields are of one."""
    work = known.get(HLO_FLOPS if amount == fields.FLOPS else HLO_BYTES) if HLO_OP in known else None
    return work if type(work) is int and 0 <= work < 2**63 else None


def shared_fields(ops: Sequence[Fields]) -> Fields:
    """Keep the fields that several ops share, and the outer scopes that they all lie in."""
    steps = zip(*(op.get(fields.SCOPES, ()) for op in ops), strict=False)
    shared = {key: value for key, value in ops[0].items() if all(op.get(key) == value for op in ops)}
    return shared | {fields.SCOPES: [same[0] for same in takewhile(lambda same: len(set(same)) == 1, steps)]}


def _split(name: str) -> list[str]:
    """Split a name at the slashes that lie outside brackets."""
    steps: list[str] = []
    depth = 0
    for part in name.split("/") if name else ():
        if depth > 0:
            steps[-1] += f"/{part}"
        else:
            steps.append(part)
        depth += part.count("(") + part.count("[") - part.count(")") - part.count("]")
    return steps
