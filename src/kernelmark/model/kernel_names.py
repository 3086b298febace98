"""Kernel names, shortened for people. Data keeps them whole."""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

_LONGEST = 60
"""In characters. It leaves half of a table's 120 columns for the numbers."""

# These kernels are named for how they loop, or only for being kernels. Their template arguments say what they compute.
_LOOPS = re.compile(r"elementwise_kernel|^reduce_kernel|^multi_tensor_apply")
_WRAPPERS = re.compile(r"Kernel\d?|kentry|device_kernel")
_PLUMBING = re.compile(
    r"gpu_kernel_impl\w*|[AB]?(Un|Bin)aryFunctor|ReduceOp|func_wrapper_t|TensorList\w*|FusedOptimizerTensorList\w*"
    r"|\w*OpListAlphaFunctor|\w*OpScalar\w*Functor|enable_sm\w+|TensorIterator\w*|\w*OffsetCalculator|\w+WithoutCast"
    r"|BFloat16|Half|Scalar|Tensor|[Aa]rray|lambda|operator|const|unsigned|signed|long|int|short|char|float|double"
    r"|bool|true|false|void|complex|__\w+|_GLOBAL__N\w*"
)
"""The words in template arguments that say nothing of what a kernel computes."""
_SERIAL_NUMBER = re.compile(r"(triton_\w+)_\d+")
_UNQUALIFIED = re.compile(r"\b[A-Za-z_]\w*\b(?!::)")
_NO_NAMES = re.compile(r"\(anonymous namespace\)::|<unnamed>::|\[abi:\w*\]")
_FUNCTION = re.compile(r"(?:[\w:*& ]+ )?(?:(\w+)::)*(\w+)(\(\))?")
"""A name whose brackets have been emptied, with the type that it returns and its innermost namespace."""
_LAMBDA = re.compile(r"::[{\[]lambda")
_EXTENDED_LAMBDA = re.compile(r"__nv_\w*tag<.*?, &\(?(?:void )?(?:\w+::)*(\w+)")
"""How nvcc names a lambda that is marked `__device__`, with the address of the function around it."""
_MANGLED_PART = re.compile(r"L[a-z]n?\d+E|[ST][0-9A-Z]?_|(\d{1,3})|.", re.DOTALL)
"""A number as a template argument, a reference to an earlier part, or the length of a name."""


@functools.lru_cache(maxsize=4096)
def short_kernel(name: str) -> str:
    """Shorten a kernel's name to what tells most: `elementwise<CUDAFunctor_add>`, from the trace's 200 characters."""
    short = _short_mangled(name) or _short_demangled(_NO_NAMES.sub("", name)) or name
    return short if len(short) <= _LONGEST else short[: _LONGEST - 1] + "…"


def _short_demangled(name: str) -> str | None:
    """Shorten a C++ name to its function, with the functor or the lambda that it runs. None if it is no such name."""
    parts = _FUNCTION.fullmatch(_outline(name))
    # A copy's name has a space before its bracket, and so does not fit.
    if parts is None:
        return None
    namespace, function = parts[1], parts[2]
    at = re.search(rf"\b{function}[<(]", name)
    inside = name[at.end() :] if at else ""
    if function == "kernel" and namespace:
        function = namespace
    if by_functor := _name_by_functor(function, _UNQUALIFIED.findall(inside)):
        return by_functor
    owner = _owner_of_lambda(inside)
    return f"{function.removesuffix('_kernel')}<{owner}>" if owner else function


def _outline(name: str) -> str:
    """Drop the template arguments, and empty the round brackets."""
    kept, depth = [], 0
    for letter in name:
        depth -= letter in ">)" and depth > 0
        if depth == 0 and letter not in "<>":
            kept.append(letter)
        depth += letter in "<("
    return "".join(kept)


def _name_by_functor(function: str, words: Iterable[str]) -> str | None:
    """Name a generic kernel after the first word in its template arguments that says what it computes, if any does."""
    is_wrapper = _WRAPPERS.fullmatch(function)
    if not is_wrapper and not _LOOPS.search(function):
        return None
    functor = next((word for word in words if not _PLUMBING.fullmatch(word)), None)
    if functor is None or is_wrapper:
        return functor
    return f"{'elementwise' if 'elementwise' in function else function.removesuffix('_kernel')}<{functor}>"


def _owner_of_lambda(arguments: str) -> str | None:
    """Find the function in which the first lambda among a kernel's template arguments was written."""
    if extended := _EXTENDED_LAMBDA.search(arguments):
        return extended[1]
    if (first_lambda := _LAMBDA.search(arguments)) is None:
        return None
    # Before it stands that function's name, with any template arguments and parameters.
    before, depth = arguments[: first_lambda.start()].removesuffix(" const"), 0
    while before and (depth or before[-1] in ">)"):
        depth += (before[-1] in ">)") - (before[-1] in "<(")
        before = before[:-1]
    names = re.findall(r"\w+", before[-200:])
    return next((name for name in reversed(names) if name != "operator"), None)


def _short_mangled(name: str) -> str | None:
    """Shorten a symbol that nothing demangled, as in ROCm's traces. None if it is not mangled.

    In the Itanium C++ ABI, a symbol opens with names that each follow their length."""
    if (opening := re.match(r"_ZN?L?", name)) is None:
        return None
    position, function = opening.end(), None
    while digits := re.match(r"L?(\d{1,3})", name[position : position + 4]):
        position += digits.end() + int(digits[1])
        function = name[position - int(digits[1]) : position]
    if not function:
        return None
    # Nothing here marks a namespace, but those are mostly single words in lower case.
    words = (word for word in _mangled_names(name, position) if not (word.isalnum() and word.islower()))
    return _name_by_functor(function, words) or function


def _mangled_names(symbol: str, position: int) -> Iterator[str]:
    """Yield the names in a mangled symbol, from a position on."""
    while part := _MANGLED_PART.match(symbol, position):
        position = part.end() + int(part[1] or 0)
        if position > part.end():
            yield symbol[part.end() : position]


def short_kernels(names: Sequence[str]) -> list[str]:
    """Shorten the names for the rows of one table. Kernels that differ only in what is cut are numbered."""
    shorts = list(map(short_kernel, names))
    total, seen = Counter(shorts), Counter[str]()
    for position, short in enumerate(shorts):
        if total[short] > 1:
            seen[short] += 1
            shorts[position] = f"{short} #{seen[short]}"
    return shorts


def without_serial_number(name: str) -> str:
    """Drop the number with which Inductor ends a kernel's name. It counts the kernels before it, so it shifts."""
    numbered = _SERIAL_NUMBER.fullmatch(name)
    return numbered[1] if numbered else name
