"""How the records of a census relate to a pattern's nodes, before their order is looked at."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from kernelmark.match.dag import CONDITIONAL
from kernelmark.match.launches import Census
from kernelmark.match.pattern import Pattern, work_type
from kernelmark.model.labels import UNKNOWN_ID
from kernelmark.model.trace import Bools, Ints, Trace


class Records:
    """What the comparison needs to know of a trace's signatures."""

    def __init__(self, trace: Trace, censuses: list[Census]) -> None:
        self.signatures = trace.signatures
        self.work = [work_type(signature) for signature in trace.signatures]
        self.is_copy = np.array([work == "memcpy" for work in self.work], bool)
        self.is_kernel = np.array([work == "kernel" for work in self.work], bool)
        self.recorded_types = {signature.type for signature in trace.signatures}
        self.recorded_types.update(self.work[index] for census in censuses for index in census.signature.tolist())


@dataclass
class Fit:
    """Vertices of one *kind* cannot be told apart by any record. A *family* joins the kinds that one record fits."""

    pattern: Pattern
    census: Census
    records: Records
    kind: Ints
    """Per vertex."""
    kinds: list[tuple[int, ...]]
    """Per symbol, the kinds that it fits."""
    claimed: Ints
    """Per symbol, the vertex that its node id names and its signature confirms; else -1."""
    contradicted: bool = False
    """A node id names a node with another signature."""

    @cached_property
    def _families(self) -> tuple[Ints, Ints]:
        leader: dict[int, int] = {}

        def root(kind: int) -> int:
            while kind in leader:
                kind = leader[kind]
            return kind

        for kinds in self.kinds:
            if len(kinds) > 1:
                lowest, *others = sorted({root(kind) for kind in kinds})
                leader.update(dict.fromkeys(others, lowest))
        roots = [root(kind) for kind in self.kind.tolist()] + [root(kinds[0]) if kinds else -1 for kinds in self.kinds]
        # Family 0 has the records that fit nothing, whether or not there are any.
        number = np.unique([*roots, -1], return_inverse=True)[1]
        return number[: len(self.kind)], number[len(self.kind) : -1]

    @property
    def vertex_family(self) -> Ints:
        return self._families[0]

    @property
    def symbol_family(self) -> Ints:
        return self._families[1]

    @cached_property
    def is_body(self) -> Bools:
        """Per vertex, whether it is a conditional node, whose body leaves any records."""
        return np.array([look.type == CONDITIONAL for look in self.pattern.looks])[self.pattern.look]

    @cached_property
    def members(self) -> Ints:
        """The vertices, family by family."""
        return np.argsort(self.vertex_family, kind="stable")

    @cached_property
    def vertex_count(self) -> Ints:
        return self._per_family(self.vertex_family, ~self.is_body)

    @cached_property
    def timed_count(self) -> Ints:
        return self._per_family(self.symbol_family, self.census.counts * self.census.timed)

    @cached_property
    def record_count(self) -> Ints:
        return self._per_family(self.symbol_family, self.census.counts)

    def _per_family(self, family: Ints, weights: Ints | Bools) -> Ints:
        return np.bincount(family, weights, int(self.vertex_family.max()) + 1).astype(np.int64)

    @cached_property
    def by_id_alone(self) -> bool:
        """Node ids say all that there is to say, so the order of the records does not matter."""
        open_question = any(
            kinds and vertex < 0 for kinds, vertex in zip(self.kinds, self.claimed.tolist(), strict=True)
        )
        return not open_question and not self.pattern.conditional

    @cached_property
    def matched(self) -> int:
        return int(np.minimum(self.vertex_count, self.record_count).sum())

    @cached_property
    def missing(self) -> int:
        """Nodes without a record, less the copies and memsets that may be empty or were not being recorded."""
        optional = np.array(
            [
                look.type in ("memcpy", "memset") and (not look.bytes or look.type not in self.records.recorded_types)
                for look in self.pattern.looks
            ]
        )
        needed = self.vertex_count - self._per_family(self.vertex_family, optional[self.pattern.look])
        return int(np.maximum(needed - self.record_count, 0).sum())

    @cached_property
    def extra(self) -> int:
        """Records without a node, less those that are expected: a conditional's body, and a copy's second record."""
        if self.pattern.conditional:
            return 0
        surplus = np.maximum(self.record_count - self.vertex_count, 0)
        copies = self._per_family(self.symbol_family, self.census.counts * self.records.is_copy[self.census.signature])
        return int(surplus.sum()) - min(int(np.minimum(surplus, copies).sum()), self.pattern.copies)

    @property
    def perfect(self) -> bool:
        """One record for each node, and nothing else."""
        return bool((self.record_count == self.vertex_count).all()) and not self.pattern.conditional

    @property
    def excused(self) -> bool:
        """An exact fit only thanks to second records, unrecorded types, or a body that is most of the replay."""
        if self.pattern.conditional:
            return 2 * self.matched < int(self.census.counts.sum())
        unsized = any(look.type in ("memcpy", "memset") and not look.bytes for look in self.pattern.looks)
        return not (self.perfect or unsized)

    @cached_property
    def _pairs(self) -> Ints:
        return np.array([symbol << 32 | kind for symbol, kinds in enumerate(self.kinds) for kind in sorted(kinds)])

    def allows(self, symbols: Ints, vertices: Ints) -> Bools:
        """Element by element, whether the vertex could have left the record."""
        wanted = symbols.astype(np.int64) << 32 | self.kind[vertices]
        allowed: Bools = self._pairs.take(np.searchsorted(self._pairs, wanted), mode="clip") == wanted
        return allowed

    def vertices_of(self, symbol: int) -> Ints:
        return np.flatnonzero(np.isin(self.kind, self.kinds[symbol]))


def compare(pattern: Pattern, census: Census, records: Records, *, use_ids: bool) -> Fit:
    signatures = census.signature.tolist()
    looks = [pattern.fitting(signature) for signature in signatures]
    if census.counts[records.is_copy[census.signature]].sum() > pattern.copies:
        _admit_split_copies(pattern, records, signatures, looks)
    if not use_ids:
        return Fit(pattern, census, records, pattern.look, looks, np.full(len(looks), -1))
    return _pin_by_id(pattern, census, records, looks)


def _admit_split_copies(
    pattern: Pattern, records: Records, signatures: list[int], looks: list[tuple[int, ...]]
) -> None:
    """Let a copy that has no record of its full size account for smaller ones."""
    seen = {look for fitting in looks for look in fitting}
    unseen = [(n, look.bytes or 0) for n, look in enumerate(pattern.looks) if look.type == "memcpy" and n not in seen]
    for symbol, signature in enumerate(signatures):
        size = records.signatures[signature].bytes
        if not looks[symbol] and records.work[signature] == "memcpy" and size is not None:
            looks[symbol] = tuple(look for look, full in unseen if size < full)


def _pin_by_id(pattern: Pattern, census: Census, records: Records, looks: list[tuple[int, ...]]) -> Fit:
    """Make each vertex that an id names a kind of its own. The others stay open to records with no id that we know."""
    look = pattern.look.tolist()
    ids = census.node_id.tolist()
    named = [pattern.vertex_by_id.get(node_id, -1) for node_id in ids]
    claimed = np.array([v if v >= 0 and look[v] in fitting else -1 for v, fitting in zip(named, looks, strict=True)])
    unclaimed, unnumbered = len(look), len(look) + len(pattern.looks)
    kind = pattern.look + np.where(np.array(pattern.ids) == UNKNOWN_ID, unnumbered, unclaimed)
    kind[claimed[claimed >= 0]] = claimed[claimed >= 0]
    present = set(kind.tolist())
    kinds: list[tuple[int, ...]] = []
    types = [records.signatures[signature].type for signature in census.signature.tolist()]
    # A profiler gives ids to all the records of a type or to none, so a lone record without one is not a node's.
    with_ids = {kind for kind, node_id in zip(types, ids, strict=True) if node_id >= 0}
    for record_type, vertex, confirmed, fitting in zip(types, named, claimed.tolist(), looks, strict=True):
        if vertex >= 0:
            kinds.append((vertex,) if confirmed >= 0 else ())
        else:
            bases = (unnumbered,) if record_type in with_ids else (unclaimed, unnumbered)
            kinds.append(tuple(base + look for base in bases for look in fitting if base + look in present))
    contradicted = not pattern.conditional and bool((claimed != named).any())
    return Fit(pattern, census, records, kind, kinds, claimed, contradicted)
