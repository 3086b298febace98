"""Turning one damaged JSON value into strict JSON.

Profilers paste names and metadata into their output without escaping them, and print numbers with C's `printf`.
No library reads that, so this is a small parser that expects it. It only sees what msgspec has rejected.
"""

from __future__ import annotations

import enum
import json
import math
import re
from collections import Counter
from typing import Any

import msgspec

from kernelmark.formats.chrome import limits
from kernelmark.formats.labels.check import nests_deeper
from kernelmark.model.text import counted


class Repair(enum.Enum):
    """A kind of damage that was repaired. The value is the noun for one, then for several."""

    QUOTES = "string with unescaped quotes", "strings with unescaped quotes"
    ESCAPES = "string with bad escapes", "strings with bad escapes"
    CONTROL = "string with control characters", "strings with control characters"
    UTF8 = "string with invalid UTF-8", "strings with invalid UTF-8"
    BARE_WORD = "bare word such as inf or nan", "bare words such as inf or nan"
    MISSING_VALUE = "missing value", "missing values"
    COMMA = "missing or extra comma", "missing or extra commas"
    DROPPED = "unreadable stretch left out", "unreadable stretches left out"
    HEADER = "unreadable part of the header left out", "unreadable parts of the header left out"


Repairs = Counter[Repair]


def repairs_warning(name: str, repairs: Repairs) -> list[str]:
    """Word the warning about a file's repairs, as a list that is empty if there were none."""
    if not (total := sum(repairs.values())):
        return []
    kinds = ", ".join(counted(repairs[repair], *repair.value) for repair in Repair if repairs[repair])
    return [f"{name} is not valid JSON, and was read with {counted(total, 'repair')}: {kinds}."]


class Incomplete(Exception):
    """The data ends inside the value."""


class Unreadable(Exception):
    """No reading of the text gives a value."""


SPACE = re.compile(rb"[ \t\r\n]*")
_CLEAN = rb'"[ !#-\[\]-~]*"'
_NUMBER = rb"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?"
_SCALAR = re.compile(_NUMBER + rb"|true|false|null")
_PLAIN = rb"(?:%s|%s|\[[1-9][0-9]*(?:, ?[1-9][0-9]*){0,8}\])" % (_NUMBER, _CLEAN)
_SOUND_MEMBERS = re.compile(rb"(?:%s: ?%s,[ \t\r\n]*(?=%s:)){1,64}" % (_CLEAN, _PLAIN, _CLEAN))
_WORD = re.compile(rb'[^\s,:\[\]{}"\0]+')
_KEY = re.compile(rb'("[^"\\]*(?:\\.[^"\\]*){0,256}")[ \t\r\n]*:[ \t\r\n]*', re.DOTALL)
_KEY_SO_FAR = re.compile(rb'"[^"]*(?:\\"[^"]*){0,256}(?:"\s*)?\Z')
_NEXT_KEY = rb'"(?:[^"\\\n]|\\.){0,256}"\s*:'
# What may come after the quote that ends a string.
_BEFORE_EVENT_KEY = re.compile(rb'\s*,\s*"(?:pid|tid|ts|dur|ph|cat|args)"\s*:')
_CLOSERS = rb'(?:\s*[\]}]){1,%d}\s*(?:,\s*(?:["\[\]{}\d-]|true|false|null|\Z)|\{\s*"|\Z|\0)' % (limits.MAX_DEPTH + 2)
_IN_OBJECT = re.compile(rb"\s*(?:,\s*){0,4}%s|(?:\s*,)?(?=\s*\})%s" % (_NEXT_KEY, _CLOSERS))
_IN_LIST = re.compile(rb"\s*,|(?=\s*\])" + _CLOSERS)
_LEFT_THE_EVENT = re.compile(rb'\n[ \t]*\{\s*"ph"\s*:|\}[ \t\r]*\n[ \t]*\]')
"""A string that runs over the start of another event, or over the end of the list, has lost its closing quote."""
_ESCAPES = re.compile(rb'\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4})')
_CONTROL = re.compile(rb"[\x00-\x1f]")
_TRAILING = re.compile(r"trailing characters \(byte (\d+)\)")
_LOOKAHEAD_BYTES = 1024
"""This near to the end of the data, a quote may only seem not to end its string, so more data is awaited."""
_MAX_INNER_QUOTES = 4096
"""A string with more unescaped quotes is given up as unreadable."""

_skim = msgspec.json.Decoder(msgspec.Raw).decode


def skip_space(data: bytes, position: int) -> int:
    space = SPACE.match(data, position)
    return space.end() if space else position


def strict_value(
    data: bytes, start: int, follows: re.Pattern[bytes], repairs: Repairs, *, final: bool
) -> tuple[bytes, int]:
    """Return the value at `start` as strict JSON, and where it ends. Repairs are counted in `repairs`.

    `follows` matches what may come after a sound value, and `final` says that no more data will come. Raises
    `Incomplete` or `Unreadable`."""
    end = _sound_end(data, start, final)
    if end is not None and follows.match(data, end) and is_utf8(text := data[start:end].rstrip()):
        return text, start + len(text)
    repairer = _Repairer(data, final)
    text, end = repairer.value(start, _IN_OBJECT, 1)
    repairs.update(repairer.repairs)
    return text, end


def without_duplicates(text: bytes) -> bytes:
    """Rewrite JSON with only the last of each object's equal keys, which is the one that parsers keep."""
    if b"{" not in text:
        return text
    return msgspec.json.encode(_deduplicated(msgspec.Raw(text.strip())))


def _deduplicated(value: msgspec.Raw) -> object:
    text = bytes(value)
    if text.startswith(b"{"):
        return {
            key: _deduplicated(item) for key, item in msgspec.json.decode(text, type=dict[str, msgspec.Raw]).items()
        }
    if text.startswith(b"[") and b"{" in text:
        return [_deduplicated(item) for item in msgspec.json.decode(text, type=list[msgspec.Raw])]
    return value


def loads(text: bytes | msgspec.Raw) -> Any:
    """Decode strict JSON. A number that Python cannot hold stays text."""
    try:
        value = msgspec.json.decode(text)
    except msgspec.DecodeError:
        value = json.loads(bytes(text), parse_float=_float_or_text, parse_int=_int_or_text)
    # Counting brackets is far quicker than walking the value, and nearly always settles it.
    brackets = sum(map(bytes(text).count, b"[{")) if len(text) > 2 * limits.MAX_DEPTH else 0
    if brackets > limits.MAX_DEPTH and nests_deeper([value], limits.MAX_DEPTH):
        raise limits.too_deep()
    return value


def _float_or_text(text: str) -> float | str:
    return float(text) if math.isfinite(float(text)) else text


def _int_or_text(text: str) -> int | str:
    return int(text) if len(text) < 20 else text


def is_utf8(data: bytes) -> bool:
    try:
        if not data.isascii():
            data.decode()
    except UnicodeDecodeError:
        return False
    return True


def _sound_end(data: bytes, start: int, final: bool) -> int | None:
    """Return where the value at `start` ends if it is valid JSON, and else None."""
    # msgspec cannot stop after one value, but its error says where the next begins. Were that message to change,
    # the repairer would get sound values too, and give the same result more slowly.
    try:
        _skim(memoryview(data)[start:])
    except msgspec.DecodeError as error:
        if trailing := _TRAILING.search(str(error)):
            return start + int(trailing[1]) - 1
        if "truncated" in str(error) and not final:
            raise Incomplete from None
        return None
    return len(data)


class _Repairer:
    """A recursive-descent parser that writes strict JSON as it reads, and counts what it had to repair."""

    def __init__(self, data: bytes, final: bool) -> None:
        self.data = data
        self.final = final
        self.repairs: Repairs = Counter()
        self._steps = 0

    def _step(self, count: int = 1) -> None:
        self._steps += count
        if self._steps > limits.MAX_REPAIRED_VALUES:
            raise limits.LimitError(f"has damage in an event of more than {limits.MAX_REPAIRED_VALUES:,} values")

    def value(self, position: int, after_string: re.Pattern[bytes], depth: int) -> tuple[bytes, int]:
        """Read any value, and return its strict text and its end. `after_string` matches what may follow a string."""
        first = self._byte(position)
        if first in b"[{":
            if depth > limits.MAX_DEPTH:
                raise limits.too_deep()
            return (self._object if first == b"{" else self._list)(position + 1, depth)
        if first == b'"':
            end = self._string_end(position, after_string)
            return self._string(self.data[position + 1 : end]), end + 1
        word = _WORD.match(self.data, position)
        if not word:
            raise Unreadable
        if word.end() == len(self.data):
            raise Incomplete
        if _SCALAR.fullmatch(word[0]):
            return word[0], word.end()
        self.repairs[Repair.BARE_WORD] += 1
        return msgspec.json.encode(word[0].decode(errors="replace")), word.end()

    def _byte(self, position: int) -> bytes:
        if position >= len(self.data):
            raise Incomplete
        return self.data[position : position + 1]

    def _next_item(self, position: int, closer: bytes, *, first: bool) -> tuple[int, bool]:
        """Pass the commas. Gives the position after them, and whether the container ends there."""
        commas = 0
        while (byte := self._byte(position := skip_space(self.data, position))) == b",":
            self._step()
            commas += 1
            position += 1
        if commas != (0 if first or byte == closer else 1):
            self._step()
            self.repairs[Repair.COMMA] += 1
        return position, byte == closer

    def _object(self, position: int, depth: int) -> tuple[bytes, int]:
        """Read an object's members, from just after its opening brace. Runs of sound ones are copied at once."""
        members: list[bytes] = []
        while True:
            position, closed = self._next_item(position, b"}", first=not members)
            if closed:
                return b"{%s}" % b", ".join(members), position + 1
            sound = run[0] if (run := _SOUND_MEMBERS.match(self.data, position)) else b""
            position += len(sound)
            self._step(sound.count(b","))
            key = _KEY.match(self.data, position)
            if not key:
                raise Incomplete if _KEY_SO_FAR.match(self.data, position) else Unreadable
            position = key.end()
            if self._byte(position) in b",}":
                self.repairs[Repair.MISSING_VALUE] += 1
                text = b"null"
            else:
                text, position = self.value(position, _IN_OBJECT, depth + 1)
            members.append(b"%s%s: %s" % (sound, self._string(key[1][1:-1]), text))

    def _list(self, position: int, depth: int) -> tuple[bytes, int]:
        items: list[bytes] = []
        while True:
            position, closed = self._next_item(position, b"]", first=not items)
            if closed:
                return b"[%s]" % b", ".join(items), position + 1
            text, position = self.value(position, _IN_LIST, depth + 1)
            items.append(text)

    def _string_end(self, start: int, follows: re.Pattern[bytes]) -> int:
        """Find the first quote after which the text goes on as JSON, unless it lies in JSON that the string holds."""
        data, end, unclosed, inner_quotes = self.data, start, 0, 0
        while inner_quotes < _MAX_INNER_QUOTES:
            self._step()
            previous, end = end, data.find(b'"', end + 1)
            if end < 0:
                raise Incomplete
            part = data[previous + 1 : end]
            unclosed += part.count(b"{") + part.count(b"[") - part.count(b"}") - part.count(b"]")
            if b"\n" in part and _LEFT_THE_EVENT.search(data, previous, end + len(b'"ph" :')):
                raise Unreadable
            if _BEFORE_EVENT_KEY.match(data, end + 1):
                return end
            if (len(part) - len(part.rstrip(b"\\"))) % 2:
                continue
            if (not inner_quotes or unclosed <= 0) and follows.match(data, end + 1):
                return end
            if not self.final and len(data) - end < _LOOKAHEAD_BYTES and not data.rstrip().endswith(b","):
                raise Incomplete
            inner_quotes += 1
        raise Unreadable

    def _string(self, content: bytes) -> bytes:
        try:
            msgspec.json.decode(quoted := b'"%s"' % content)
        except (msgspec.DecodeError, UnicodeDecodeError):
            return msgspec.json.encode(self._text(content))
        return quoted

    def _text(self, content: bytes) -> str:
        """Work out what a damaged string was meant to say, and count its kinds of damage."""
        bare = _ESCAPES.sub(b"", content)
        damage = {
            Repair.QUOTES: b'"' in bare,
            Repair.ESCAPES: b"\\" in bare,
            Repair.CONTROL: bool(_CONTROL.search(bare)),
            Repair.UTF8: not is_utf8(content),
        }
        self.repairs.update([repair for repair, present in damage.items() if present] or [Repair.ESCAPES])
        text = content.decode(errors="replace")
        if damage[Repair.ESCAPES]:
            # One bad escape shows that nothing was escaped: the \n in C:\code\net.py is no line break.
            return text
        escaped = re.sub(r'\\.|"', lambda token: '\\"' if token[0] == '"' else token[0], text)
        unescaped: str = json.loads(f'"{escaped}"', strict=False)
        return unescaped.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
