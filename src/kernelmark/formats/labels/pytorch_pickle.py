"""Reading a pickle of plain containers without running anything.

Python's unpickler can be denied its classes, but a small file can still make it allocate gigabytes (a huge memo index
or length), or crash it (hashing a deeply nested tuple). So this interprets the few opcodes that plain data needs."""

from __future__ import annotations

import pickletools
import re
from typing import Any

from kernelmark.model.errors import KernelmarkError

MAX_OPCODES = 20_000_000

_VALUES = frozenset(
    opcode.name
    for opcode in pickletools.opcodes
    if re.fullmatch(r"(SHORT_)?(BIN)?(INT[12]?|LONG1?|FLOAT|UNICODE8?|BYTES|NONE)", opcode.name)
)
_TUPLE_SIZES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_CLASSES = {
    ("collections", "defaultdict"): dict,
    ("collections", "OrderedDict"): dict,
    ("builtins", "dict"): dict,
    ("builtins", "list"): list,
    ("__builtin__", "dict"): dict,
    ("__builtin__", "list"): list,
}
_HEAD = re.compile(rb"\x80[\x02-\x05]|\(dp?\d*\n|\}q|c\w+\n\w+\n")


class _NotPlainError(Exception):
    pass


def is_pickle(head: bytes) -> bool:
    return _HEAD.match(head) is not None


def load(data: bytes, source: str) -> Any:
    """The pickled value, with every mapping as a dict, and every tuple and set as a list. Parts may be shared."""
    try:
        return _Machine().run(data)
    except _NotPlainError as error:
        raise KernelmarkError(
            f"{source} is a pickle that holds {error}, and only plain dicts, lists, text and numbers are loaded, "
            "because anything else could run code. Save the annotations as plain values."
        ) from None
    except (ValueError, IndexError, KeyError, TypeError, AttributeError, OverflowError):
        raise KernelmarkError(f"{source} is a damaged or cut pickle. Save the annotations again.") from None


class _Machine:
    def __init__(self) -> None:
        self.stack: list[Any] = []
        self.outer: list[list[Any]] = []
        self.memo: dict[Any, Any] = {}

    def run(self, data: bytes) -> Any:
        for count, (opcode, argument, _) in enumerate(pickletools.genops(data)):
            if count > MAX_OPCODES:
                raise _NotPlainError(f"more than {MAX_OPCODES:,} items")
            self._step(opcode.name, argument)
        return self.stack.pop()

    def _step(self, name: str, argument: Any) -> None:
        stack = self.stack
        if name in _VALUES:
            stack.append(argument)
        elif name in ("MEMOIZE", "PUT", "BINPUT", "LONG_BINPUT"):
            self.memo[len(self.memo) if argument is None else argument] = stack[-1]
        elif name in ("GET", "BINGET", "LONG_BINGET"):
            stack.append(self.memo[argument])
        elif name == "MARK":
            self.outer.append(stack)
            self.stack = []
        elif name in ("EMPTY_LIST", "EMPTY_SET", "EMPTY_DICT"):
            stack.append({} if name == "EMPTY_DICT" else [])
        elif name in ("NEWTRUE", "NEWFALSE"):
            stack.append(name == "NEWTRUE")
        elif name in _TUPLE_SIZES:
            stack.append(self._pop(_TUPLE_SIZES[name]))
        elif name in ("LIST", "TUPLE", "FROZENSET", "DICT"):
            items = self._pop_marked()
            self.stack.append(_pairs(items) if name == "DICT" else items)
        elif name in ("APPEND", "APPENDS", "ADDITEMS"):
            items = self._pop(1) if name == "APPEND" else self._pop_marked()
            self.stack[-1].extend(items)
        elif name in ("SETITEM", "SETITEMS"):
            items = self._pop(2) if name == "SETITEM" else self._pop_marked()
            dict.update(self.stack[-1], _pairs(items))
        elif name in ("GLOBAL", "STACK_GLOBAL"):
            module, member = argument.split(" ", 1) if name == "GLOBAL" else self._pop(2)
            if (module, member) not in _CLASSES:
                raise _NotPlainError(".".join((module, member))[:100])
            stack.append(_CLASSES[module, member])
        elif name == "REDUCE":
            kind, arguments = self._pop(2)
            # The only argument allowed is a defaultdict's factory, which is of no use here.
            if not isinstance(kind, type) or not all(item is None or isinstance(item, type) for item in arguments):
                raise _NotPlainError("a call")
            stack.append(kind())
        elif name not in ("PROTO", "FRAME", "STOP"):
            raise _NotPlainError(f"the instruction {name}")

    def _pop(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _pop_marked(self) -> list[Any]:
        items, self.stack = self.stack, self.outer.pop()
        return items


def _pairs(items: list[Any]) -> dict[Any, Any]:
    for key in items[::2]:
        # Larger numbers can be chosen to share one hash, which makes filling a dict quadratic.
        if isinstance(key, list | dict) or (isinstance(key, int) and key.bit_length() > 64):
            raise _NotPlainError("a key that is neither text nor a 64-bit number")
    return dict(zip(items[::2], items[1::2], strict=True))
