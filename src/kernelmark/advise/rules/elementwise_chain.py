"""Elementwise ops in a row on tensors of one size.

Each reads its input from memory and writes its result back: a GELU written as a formula makes eight such trips. One
fused kernel makes one. Compile the code, or call the op that does it all.
"""

from dataclasses import replace

from kernelmark.advise import remedies
from kernelmark.advise.finding import Finding
from kernelmark.advise.ops import Op, gpu_time_ns
from kernelmark.advise.savings import BEST, WORST, Replacement
from kernelmark.advise.subject import Subject
from kernelmark.analyse.limits import TINY_NS
from kernelmark.analyse.tree import Path
from kernelmark.model.facts import PYTORCH
from kernelmark.model.kernel_traits import KernelTrait
from kernelmark.model.kinds import is_optimizers_scope
from kernelmark.model.ops import OpKind, as_called, is_plain_transfer, short_op
from kernelmark.model.transfers import is_download, is_upload
from kernelmark.model.units import time

_FEWEST = 3
"""A trace does not show which tensor an op reads, and two of one size may well have nothing to do with each other."""
_BYTES_OF_A_NUMBER = 8
_MUCH_SMALLER = 64
"""A norm's statistics are at least this many times as small as its input, and fuse with the rest."""
_SLOWEST_FUSED = 1.5
"""In times the chain's longest op. The fused kernel may read more inputs, and write what the backward pass needs."""
_FUSED_CALL = 1, 3
"""The host's time for a fused call, counted in plain ops. It first checks its arguments against what it compiled."""
_COMPILED_CALL_NS = 150_000
"""The host's time for the guards and wrappers of a call to torch.compile's code. The benchmark `costs` measures it."""


def check(subject: Subject) -> Finding | None:
    work, broken = subject.work, _scopes_that_read_back(subject)

    def pass_of(op: Op) -> str | None:
        # No compiler fuses the end of the forward pass with the start of the backward one.
        return ("backward" if op.is_backward else "forward") if is_fusable(op) and op.path not in broken else None

    chains = [ops for run in work.runs(pass_of, 2) for ops in _of_one_size(run)]
    changes = [change for ops in chains if (change := _fused(ops))]
    if not changes or not work.is_much_of_the_gpu_time(changes):
        return None
    by_the_way: list[Replacement] = []
    if PYTORCH in subject.dialect.names:
        changes, by_the_way = _with_torch_compile(subject, chains, changes)

    def say(chain: Replacement) -> str:
        how = remedies.FUSE_ACROSS_FUNCTIONS if chain.ops[0].is_xlas else subject.how_to_fuse
        return f"{_say(chain)} {how}.{_say_what_to_leave_out(broken)}"

    return work.advise("elementwise_chain", changes, say, by_the_way=by_the_way)


def _with_torch_compile(
    subject: Subject, chains: list[list[Op]], fused: list[Replacement]
) -> tuple[list[Replacement], list[Replacement]]:
    """Choose the chains that are worth compiling, and list what compiling may do for the others.

    At best whole modules compile, which saves the launches of the small chains too. At worst the compiler's graph
    breaks around each chain, which then costs the host more than before. So perhaps only the large ones pay."""
    all_chains = [
        replace(change, new_ops=(1, len(change.ops)), host_gain_ns=(0, -_COMPILED_CALL_NS)) for change in fused
    ]
    large = [change for change in all_chains if change.gain_ns(WORST) > _COMPILED_CALL_NS]
    chosen = all_chains
    if 0 < len(large) < len(all_chains):
        chosen = max(all_chains, large, key=lambda changes: subject.work.savings.of(changes).least_ns)
    best_ns = {change.ops[0]: change.new_ns[BEST] for change in fused}
    first_ops = {change.ops[0] for change in chosen}
    return chosen, [
        Replacement(ops, (best_ns.get(ops[0], gpu_time_ns(ops)), gpu_time_ns(ops)), (1, len(ops)))
        for ops in chains
        if ops[0] not in first_ops
    ]


def _fused(ops: list[Op]) -> Replacement | None:
    """Describe a chain as one kernel, if it is long enough and bound by memory."""
    large = [op for op in ops if _is_as_large(op, ops[0])]
    kinds, times = {op.kind for op in large}, sorted(op.time_ns for op in large)
    # A cast serves the op beside it, as where a loss takes the softmax of its logits in float32.
    fewest = 2 if OpKind.CAST in kinds and len(kinds) > 1 else _FEWEST
    # Smaller ones are bound by their launches, and not by memory.
    if len(times) < fewest or times[len(times) // 2] <= TINY_NS or _is_in_one_jit(ops):
        return None
    new_ns = times[len(times) // 2], _SLOWEST_FUSED * times[-1]
    return Replacement(ops, new_ns, (_FUSED_CALL[BEST], min(_FUSED_CALL[WORST], len(ops))))


def _scopes_that_read_back(subject: Subject) -> dict[Path, Op]:
    """Find the scopes with an op that reads a value back for its own use. A compiler breaks its graph at such an op."""
    reading = (op for op in subject.work.all_ops if op.name and any(map(is_download, op.kernels)))
    return {op.path: op for op in reading if op.path and not op.is_backward and not is_plain_transfer(op.name)}


def _say_what_to_leave_out(broken: dict[Path, Op]) -> str:
    first = next(iter(broken.values()), None)
    return f" Leave out {first.path[-1]}, where {as_called(first.name)} would break its graph." if first else ""


def is_fusable(op: Op) -> bool:
    """Tell whether a compiler would fuse an op with its neighbours."""
    if _is_a_numbers_upload(op):
        return True
    if op.is_xlas:
        return op.elements > 0 and op.moved_bytes > 0 and not op.flops and op.replay < 0
    if op.runs(KernelTrait.CUPYS_UFUNC):
        # cupy.fuse takes an expression. A copy of an array, or an assignment to a slice of one, stays outside it.
        return op.elements > 0 and not op.kernels[0].name.startswith("cupy_copy__")
    is_simple = op.runs(KernelTrait.ELEMENTWISE, KernelTrait.REDUCTION) or op.kind is OpKind.SOFTMAX
    # An op of many kernels, such as multinomial, is more than its elementwise parts.
    fusable = len(op.kernels) <= 2 and is_simple and not op.runs(KernelTrait.COMPILED)
    return fusable and op.elements > 0 and not any(map(is_optimizers_scope, op.path))


def _is_a_numbers_upload(op: Op) -> bool:
    """Tell whether an op copies one number to the GPU, as JAX does with the 2 of `x * 2` outside `jax.jit`."""
    return not op.name and is_upload(op.kernels[0]) and 0 < (op.kernels[0].bytes or 0) <= _BYTES_OF_A_NUMBER


def _is_in_one_jit(ops: list[Op]) -> bool:
    """Tell whether XLA has fused all it can already. Outside `jax.jit`, each op is a function of its own name."""
    return ops[0].is_xlas and len({op.path[:1] for op in ops if op.path}) < _FEWEST


def _is_as_large(op: Op, first: Op) -> bool:
    """Tell whether two ops are about as large. A stencil's slices leave out only the edges of an array."""
    return abs(op.elements - first.elements) * _MUCH_SMALLER < first.elements


def _of_one_size(run: list[Op]) -> list[list[Op]]:
    """Cut a run of ops wherever the size of its tensors changes."""
    chains = [[run[0]]]
    for op in run[1:]:
        if _is_as_large(op, chains[-1][0]) or op.elements * _MUCH_SMALLER <= chains[-1][0].elements:
            chains[-1].append(op)
        else:
            chains.append([op])
    return chains


def _say(found: Replacement) -> str:
    ops = [op for op in found.ops if op.elements]
    names = list(dict.fromkeys(short_op(op.name) or op.kernels[0].name.partition("__")[0] for op in ops))
    return (
        f"runs {len(ops):,} elementwise ops in a row ({', '.join(names[:5])}; {time(found.old_ns)}), each a trip "
        "through memory."
    )
