"""What people read of a failure, on stderr as it happens and in a report afterwards."""

from __future__ import annotations

import os
from collections.abc import Callable
from itertools import groupby, takewhile

from kernelmark.model.failure import Candidate, Check, Failure, RankPosition
from kernelmark.model.kernel_names import short_kernel
from kernelmark.model.text import counted, listed
from kernelmark.render.blocks import Block, Grid, GridLine, Heading, Sentence, capitalised, more
from kernelmark.render.columns import COUNT, Column
from kernelmark.render.document import terminal_width
from kernelmark.render.text import as_text

_MOST_CANDIDATES = 8
_TITLES = {"fault": "fault", "hang": "hang", "nan": "first NaN", "freed_memory": "freed memory"}
_STATES = {
    "in_collective": "in a collective",
    "in_graph": "in a replay",
    "outside": "outside the graphs",
    "ended": "its process has ended",
}


def failure_text(failure: Failure) -> str:
    """Say what failed and where, in a few lines for the terminal, with no newline at the end."""
    return as_text([Heading(f"kernelmark: {headline(failure)}"), *_details(failure, full=False)], terminal_width())


def headline(failure: Failure) -> str:
    """Say what failed and where, as in "fault in layers.11/mlp"."""
    return f"{_TITLES[failure.kind]} {place_of(failure)}"


def place_of(failure: Failure) -> str:
    """Say where a failure lies, as in "in layers.11/mlp, backward, on rank 2"."""
    rank = "" if failure.rank is None else f" on rank {failure.rank}"
    if failure.graph is None:
        return f"outside the checked graphs{rank}"
    backward = f", backward{rank and ','}" if failure.is_backward else ""
    return f"in {failure.label or 'a graph'}{backward}{rank}"


def summary_of_check(check: Check) -> str:
    """Say in one sentence how much was checked, and whether anything failed."""
    if check.replays is None or check.graphs is None:
        return "Whether anything failed is not known."
    found = counted(len(check.failures), "failure") if check.failures else "no failure"
    return f"{counted(check.replays, 'replay')} of {counted(check.graphs, 'graph')} checked, and {found} found."


def check_blocks(check: Check | None, *, full: bool = False) -> list[Block]:
    """Describe each failure under a heading of its own. With `full`, list all the candidates."""
    if check is None:
        return []
    blocks: list[Block] = []
    for failure in check.failures:
        blocks += [Heading(capitalised(headline(failure))), *_details(failure, full=full)]
    return [*blocks, Heading("Checks"), *map(Sentence, (summary_of_check(check), *check.notes))]


def _details(failure: Failure, *, full: bool) -> list[Block]:
    sentences = [failure.description, _graph_sentence(failure)]
    if failure.freed_at:
        sentences.append(f"It was freed at {_short_source(failure.freed_at)}.")
    blocks: list[Block] = [Sentence(" ".join(filter(None, sentences)))]
    if len(failure.candidates) > 1:
        blocks += _candidate_blocks(failure, None if full else _MOST_CANDIDATES)
    else:
        blocks += map(Sentence, _kernel_lines(failure))
    if failure.ranks:
        blocks += _rank_blocks(failure.ranks)
    return [*blocks, *map(Sentence, failure.notes)]


def _graph_sentence(failure: Failure) -> str:
    if failure.graph is None:
        return ""
    replay = "" if failure.replay is None else f"replay {failure.replay:,} of "
    return f'This was in {replay}the graph "{failure.graph}".'


def _kernel_lines(failure: Failure) -> list[str]:
    shapes = "" if failure.shapes is None else f"with shapes {failure.shapes}"
    lines = {
        "Kernel": failure.kernel and short_kernel(failure.kernel),
        "Op": ", ".join(filter(None, (failure.op, shapes))),
        "Line": failure.source and _short_source(failure.source),
    }
    return [f"{name}: {value}" for name, value in lines.items() if value]


def _candidate_blocks(failure: Failure, most: int | None) -> list[Block]:
    """Make the table of the kernels in which a failure may lie, with at most `most` lines."""

    def names(kernels: list[Candidate]) -> str:
        return listed(list(dict.fromkeys(short_kernel(kernel.kernel) for kernel in kernels)), 1)

    groups = _grouped_candidates(failure, most)
    lines = [GridLine(names(kernels), kernels) for kernels in groups[:most]]
    columns: list[Column[list[Candidate]]] = [
        Column("count", lambda kernels: len(kernels) if len(kernels) > 1 else None, COUNT, optional=1),
        Column("scope", lambda kernels: _shared_scope(failure, kernels)),
        Column("first line", _first_line),
    ]
    verb = "may have been running" if failure.kind in ("fault", "hang") else "are involved"
    title = f"{counted(len(failure.candidates), 'kernel')} {verb}"
    return [Grid(title, lines, columns), *more(sum(map(len, groups[len(lines) :])))]


def _grouped_candidates(failure: Failure, most: int | None) -> list[list[Candidate]]:
    """Group neighbouring candidates by their source line, or if that makes too many groups, by ever outer scopes."""

    def in_runs(key: Callable[[Candidate], object]) -> list[list[Candidate]]:
        return [list(run) for _, run in groupby(failure.candidates, key)]

    def by_scope(depth: int) -> list[list[Candidate]]:
        return in_runs(lambda candidate: _inner_path(failure, candidate)[:depth])

    groups = in_runs(lambda candidate: (candidate.label, candidate.source))
    for depth in range(max(len(_inner_path(failure, candidate)) for candidate in failure.candidates), 0, -1):
        if most is None or len(groups) <= most or not any(_shared_scope(failure, group) for group in groups):
            break
        groups = by_scope(depth)
    return groups


def _inner_path(failure: Failure, candidate: Candidate) -> list[str]:
    """Return a candidate's scopes below the one that the failure's headline names."""
    return (candidate.label or "").removeprefix(failure.label or "").lstrip("/").split("/")


def _shared_scope(failure: Failure, kernels: list[Candidate]) -> str | None:
    """Return the part of their inner paths that some candidates have in common, if any."""
    levels = zip(*(_inner_path(failure, kernel) for kernel in kernels), strict=False)
    return "/".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels)) or None


def _first_line(kernels: list[Candidate]) -> str | None:
    return next((os.path.basename(each.source) for each in kernels if each.source), None)


def _short_source(source: str) -> str:
    """Shorten the path of an installed package's file, so that it begins with the package."""
    return source.rpartition("-packages/")[2]


def _rank_blocks(ranks: list[RankPosition]) -> list[Block]:
    """Make the table of where each rank stands in a hang. Ranks that stand in the same place share a line."""
    places: dict[object, list[RankPosition]] = {}
    for each in ranks:
        places.setdefault((each.state, each.graph, each.replay, each.label), []).append(each)
    lines = [GridLine(listed([str(each.rank) for each in same]), same[0]) for same in places.values()]
    columns: list[Column[RankPosition]] = [
        Column("stands", lambda each: _STATES[each.state]),
        Column("graph", lambda each: each.graph, optional=1),
        Column("replays begun", lambda each: each.replay, COUNT),
        Column("scope", lambda each: each.label),
    ]
    blocks: list[Block] = [Grid("rank", lines, columns)]
    if late := [str(each.rank) for each in ranks if each.has_reached_collective is False]:
        blocks.append(Sentence(f"{'Ranks' if len(late) > 1 else 'Rank'} {listed(late)} never reached the collective."))
    return blocks
