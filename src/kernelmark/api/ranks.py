"""Many ranks' traces: each is reduced to a small summary in a worker, here or on a Dask cluster."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from concurrent import futures
from dataclasses import dataclass

from kernelmark.analyse.analysis import Analysis
from kernelmark.analyse.spread import Summary, summarise
from kernelmark.api.loading import load
from kernelmark.api.survey import RankFile, Survey, rank_in_header, survey
from kernelmark.formats.output import StrPath
from kernelmark.formats.timelines import Written, write_merged
from kernelmark.formats.workers import cores, process_pool
from kernelmark.model.errors import KernelmarkError
from kernelmark.model.progress import Progress, silent
from kernelmark.render.ranks import LeftOut, RanksReport
from kernelmark.render.view import View, texts

_MOST_PROCESSES = 8
"""Unless asked for more: each holds a whole trace's columns."""
_CONNECT_SECONDS = 10
_STAGE = "Reading ranks"


@dataclass
class _Failure:
    reason: str
    harmless: bool = False
    """The file is sound, but no rank's trace."""


_Outcome = Summary | _Failure


def report_ranks(
    traces: StrPath | Sequence[StrPath],
    labels: StrPath | Sequence[StrPath] | None = None,
    by: str = "path",
    *,
    depth: int | None = None,
    top: int | None = None,
    filter: str | None = None,
    fold: bool | None = None,
    full: bool = False,
    collectives: str | Sequence[str] = (),
    jobs: int | None = None,
    scheduler: str | None = None,
) -> RanksReport:
    """Each label's spread across the ranks in some files or folders, and the straggler.

    labels: one file for all, one for each trace, or a name in which `{rank}` stands for the rank.
    jobs: how many processes read.
    scheduler: the address of a Dask scheduler, whose workers then do the reading.
    The other arguments are those of `Result.report`.
    """
    view = View(by, depth, top, filter, fold, None, full, texts(collectives))
    return summarise_ranks(survey(_listed(traces), _listed(labels)), view, jobs, scheduler)


def _listed(paths: StrPath | Sequence[StrPath] | None) -> list[str]:
    return [os.fspath(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths or [])]


def summarise_ranks(
    found: Survey, view: View, jobs: int | None = None, scheduler: str | None = None, progress: Progress = silent
) -> RanksReport:
    outcomes = {}
    work = _on_cluster(found.files, view, scheduler) if scheduler else _here(found.files, view, jobs)
    progress(_STAGE, 0, len(found.files))
    for index, outcome in work:
        outcomes[index] = outcome
        progress(_STAGE, len(outcomes), len(found.files))
    summaries, unreadable, skipped = [], list(found.unreadable), list(found.skipped)
    for index, file in enumerate(found.files):
        if isinstance(outcome := outcomes[index], Summary):
            summaries.append(outcome)
        else:
            (skipped if outcome.harmless else unreadable).append(LeftOut(file.trace, outcome.reason))
    if not summaries:
        reasons = "".join(f"\n{each.reason}" for each in (unreadable or skipped)[:5])
        raise KernelmarkError(f"No rank's trace could be read in {found.where}. Give the profiler's files.{reasons}")
    summaries.sort(key=lambda summary: summary.rank.rank)
    _name_apart(summaries)
    return RanksReport(summaries, view, unreadable, skipped)


def _name_apart(summaries: list[Summary]) -> None:
    ranks = [summary.rank for summary in summaries]
    numbers = [rank.rank for rank in ranks]
    for position, rank in enumerate(ranks):
        if numbers.count(rank.rank) > 1:
            rank.name += f" #{position - numbers.index(rank.rank) + 1}"


def merge_ranks(found: Survey, report: RanksReport, path: StrPath, progress: Progress = silent) -> Written:
    """Put the report's ranks on one timeline. They are read again, one at a time."""
    labels = {file.trace: file.labels for file in found.files}
    ranks = ((rank.name, load(rank.trace, labels[rank.trace], progress=progress)) for rank in report.ranks)
    return write_merged(ranks, path, progress=progress)


def _read(file: RankFile, view: View) -> _Outcome:
    try:
        labelled = load(file.trace, file.labels)
    except KernelmarkError as error:
        return _Failure(str(error)) if file.trace in str(error) else _Failure(f"{file.trace}: {error}")
    trace = labelled.trace
    if labelled.shows_only_a_capture:
        return _Failure(f"{file.trace} is the trace of a capture.", harmless=True)
    if not len(trace.gpu):
        return _Failure(" ".join(labelled.warnings) or f"{file.trace} has no GPU events.", not labelled.warnings)
    analysis, rank = Analysis(labelled, view.collectives), rank_in_header(trace.header)
    return summarise(analysis, file.rank if rank is None else rank, view.by, view.wanted(analysis))


def _died(file: RankFile, error: BaseException) -> _Failure:
    return _Failure(f"{file.trace} stopped its worker ({type(error).__name__}: {error}). It may need more memory.")


def _here(files: list[RankFile], view: View, jobs: int | None) -> Iterator[tuple[int, _Outcome]]:
    processes = min(jobs or min(cores(), _MOST_PROCESSES), len(files))
    if processes <= 1:
        yield from enumerate(_read(file, view) for file in files)
        return
    for index, outcome in _in_pool(dict(enumerate(files)), view, processes):
        # A worker that is killed takes the whole pool with it, so each rank that was lost gets a try of its own.
        if isinstance(outcome, futures.BrokenExecutor):
            [(_, outcome)] = _in_pool({index: files[index]}, view, 1)
        yield index, _died(files[index], outcome) if isinstance(outcome, BaseException) else outcome


def _in_pool(files: dict[int, RankFile], view: View, processes: int) -> Iterator[tuple[int, _Outcome | BaseException]]:
    pool = process_pool(processes)
    try:
        started = {pool.submit(_read, file, view): index for index, file in files.items()}
        for future in futures.as_completed(started):
            yield started[future], future.exception() or future.result()
    finally:
        pool.shutdown(cancel_futures=True)


def _read_in(folder: str, file: RankFile, view: View) -> _Outcome:
    """A worker on another machine has another working folder."""
    labels = file.labels and os.path.join(folder, file.labels)
    outcome = _read(RankFile(os.path.join(folder, file.trace), labels, file.rank), view)
    if isinstance(outcome, Summary):
        outcome.rank.trace = file.trace
    return outcome


def _on_cluster(files: list[RankFile], view: View, scheduler: str) -> Iterator[tuple[int, _Outcome]]:
    try:
        import distributed
    except ImportError as error:
        raise KernelmarkError("A scheduler needs Dask. Run `pip install 'kernelmark[dask]'`.") from error
    try:
        client = distributed.Client(scheduler, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise KernelmarkError(
            f"No Dask scheduler answered at {scheduler}: {error}. Give the address that `dask scheduler` prints."
        ) from error
    with client:
        started = {
            client.submit(_read_in, os.getcwd(), file, view, pure=False): index for index, file in enumerate(files)
        }
        for future in distributed.as_completed(started, loop=client.loop):
            try:
                outcome = future.result()
            except (Exception, futures.CancelledError) as error:
                outcome = _died(files[started[future]], error)
            yield started[future], outcome
