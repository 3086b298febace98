"""What it saves to follow each of the first three findings, on other people's frameworks.

Each program has variants that follow its findings, and others with changes that no finding may name. This times them
against the unedited program, and judges the findings of the recordings that `benchmarks.gpu.frameworks --keep` made.
Savings are compared as shares of the step, since the host's speed drifts between the recording and the turns.
"""

import argparse
import contextlib
import json
import math
import re
import runpy
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks.gpu.common import python_files, target
from benchmarks.gpu.variant_runs import UNEDITED, Program

PROGRAMS = Path(__file__).with_name("programs")
FOLLOWED = 3
TOLERANCE = 0.25
LAST_CALL_S = 40
"""So long before the limit, a slow variant no longer holds up the others of its program."""
NANOSECONDS = {"ns": 1, "µs": 1e3, "ms": 1e6, "s": 1e9}


def measure(files, plans, options, kept):
    """Warm up as many programs as fit, in their order. Each takes its turns once it is warm, with the others paused."""
    started = time.monotonic()
    waiting, warming = [Program(file, plans[file.stem], kept) for file in files], []
    try:
        while (waiting or warming) and (elapsed_s := time.monotonic() - started) < options.limit:
            for program in list(waiting):
                if not warming or fit([*warming, program], options):
                    waiting.remove(program), warming.append(program), program.warm_up()
            program = next_to_time(warming, is_late=elapsed_s > options.limit - LAST_CALL_S)
            if program is None or (options.wait_for and not options.wait_for.exists()):
                time.sleep(0.1)
                continue
            with paused(other for other in waiting + warming if other is not program):
                time_variants(program, kept)
            print(f"{program.name}: turns from {elapsed_s:.0f} to {time.monotonic() - started:.0f} s", flush=True)
            warming.remove(program)
            # A process that ends would slow the next program's turns.
            program.end(patience_s=5)
    finally:
        for program in waiting + warming:
            print(f"{program.name}: not timed", flush=True)
            program.end()


def fit(programs, options):
    """Tell whether programs can run together. One that is warm has emptied its cache, and holds under half."""
    gigabytes = sum(program.plan.gigabytes / (2 if program.is_warm() else 1) for program in programs)
    return sum(len(program.runs) for program in programs) <= options.at_once and gigabytes <= options.gigabytes


def next_to_time(programs, is_late):
    """Pick the first program whose runs are all warm. Late on, its unedited run and one other will do."""
    whole = [program for program in programs if program.is_warm()]
    warm = ((program, program.warm_runs()) for program in programs if is_late)
    partly = [program for program, runs in warm if len(runs) > 1 and runs[0].name == UNEDITED]
    return next(iter(whole + partly), None)


@contextlib.contextmanager
def paused(programs):
    programs = list(programs)
    for program in programs:
        program.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        for program in programs:
            program.send_signal(signal.SIGCONT)


def time_variants(program, kept):
    runs = program.warm_runs()
    for run in runs:
        run.answer()
    take_turns(runs, program.plan)
    results = {
        run.name: {"turns_ms": run.turns_ms, "long_turn_ms": run.long_turn_ms, "error": run.error} for run in runs
    }
    (kept / f"{program.name}.turns.json").write_text(json.dumps(results, indent=1))


def take_turns(runs, plan):
    for number in range(plan.turns):
        # Every second round goes the other way, so that a steady drift cancels.
        for run in runs[:: (-1) ** number]:
            run.turns_ms.append(run.take_turn(plan.skip, plan.steps))
    for run in runs if plan.long_turn else ():
        if run.variant.is_about_run:
            run.long_turn_ms = run.take_turn(plan.skip, plan.long_turn)


def saved_shares(results, plan):
    """By variant, the share of the unedited time that it saves. None for one that failed."""
    unedited, shares = results[UNEDITED], {}
    for name, variant in plan.variants.items():
        if (own := results.get(name)) is None:
            continue
        if own["error"]:
            shares[name] = None
        elif variant.is_about_run:
            shares[name] = 1 - own["long_turn_ms"] / unedited["long_turn_ms"]
        else:
            pairs = zip(own["turns_ms"], unedited["turns_ms"], strict=True)
            shares[name] = 1 - statistics.median(after / before for after, before in pairs)
    return shares


def standard_error(results, name, plan):
    """Estimate the error of a variant's saved share from its turns' scatter. It is None with under three turns."""
    ratios = [
        after / before for after, before in zip(results[name]["turns_ms"], results[UNEDITED]["turns_ms"], strict=True)
    ]
    if len(ratios) < 3 or plan.variants[name].is_about_run:
        return None
    # The error of a median is 1.25 times that of a mean.
    return 1.25 * statistics.stdev(ratios) / math.sqrt(len(ratios))


def predicted_shares(finding, report):
    """The finding's figure, and the two ends of its range if it gives one. It is empty if it claims no saving."""
    if not finding.claims_saving:
        return []
    if finding.is_about_run:
        return [int(re.search(r"(\d+)% of the loop's time", finding.text)[1]) / 100]
    ends = re.search(r"save ([\d.,]+) (\w?s) to ([\d.,]+) (\w?s)", finding.text)
    ends_ns = [float(ends[at].replace(",", "")) * NANOSECONDS[ends[at + 1]] for at in (1, 3)] if ends else []
    return [ns / report.steps.mean_ns for ns in (finding.stake_ns / report.steps.count, *ends_ns)]


def is_close(predicted, measured):
    figure, *ends = predicted
    return abs(figure - measured) <= TOLERANCE * measured or (bool(ends) and ends[0] <= measured <= ends[1])


def unknown_share(result):
    """The share of the steps' GPU time that is in kernels of unknown size."""
    analysis = result.report()._analysis
    events = analysis.steps.events
    times = analysis.gpu.duration[events]
    return times[analysis.limits.bound[events] < 0].sum() / times.sum()


@dataclass
class Outcome:
    """A finding, and what following it saved."""

    name: str
    predicted: list[float]
    """It is empty if the finding claims no saving."""
    variant: str | None
    measured: float | None
    """None if the variant failed, or if there is none."""

    @property
    def is_close(self):
        return self.measured is not None and is_close(self.predicted, self.measured)

    @property
    def width(self):
        """How far the ends of its range lie from its figure, as a share of that. None if it gives no range."""
        figure, *ends = self.predicted
        return (ends[1] - ends[0]) / 2 / figure if ends else None


def judge_program(name, plan, report, results):
    """Print a program's rows. Return its outcomes, and the variant that saves most if any saves."""
    shares, outcomes = saved_shares(results, plan), []

    def measured(variant):
        if variant is None or shares[variant] is None:
            return "not tried" if variant is None else "failed"
        error = standard_error(results, variant, plan)
        return f"{shares[variant]:.0%}" + ("" if error is None else f" ±{error:.0%}")

    # A share depends on the host's speed, so the two steps show how far the shares can be compared.
    turns_ms = statistics.median(results[UNEDITED]["turns_ms"])
    print(f"{name:22}{'the unedited step':22}{report.steps.mean_ns / 1e6:11.1f} ms{turns_ms:9.1f} ms")
    for number, finding in enumerate(report.findings[:FOLLOWED], 1):
        fitting = (
            it for it in shares if finding.kind in it.split() and re.search(plan.variants[it].says, finding.text)
        )
        variant, predicted = next(fitting, None), predicted_shares(finding, report)
        outcomes.append(outcome := Outcome(f"{name}'s {finding.kind}", predicted, variant, shares.get(variant)))
        figure = " to ".join(f"{share:.0%}" for share in predicted[1:] or predicted) or "no claim"
        mark = "" if variant is None or not predicted or outcome.is_close else "  (!)"
        print(f"{name:22}{f'{number}. {finding.kind}':22}{figure:>14}{measured(variant):>12}{mark}")
    for other in shares:
        if other not in (outcome.variant for outcome in outcomes):
            print(f"{name:22}   {other:33}{measured(other):>12}")
    paying = [variant for variant, share in shares.items() if share is not None and share > 0]
    return outcomes, max(paying, key=shares.get, default=None)


def judge(plans, recordings, kept):
    import kernelmark as km

    best_is_named, outcomes, unknown = [], [], {}
    print(f"{'program':22}{'finding':22}{'predicted':>14}{'measured':>12}")
    for name, plan in plans.items():
        files = sorted(recordings.glob(f"{name}.0.*json.gz"))
        if not files or not (kept / f"{name}.turns.json").exists():
            continue
        results, result = json.loads((kept / f"{name}.turns.json").read_text()), km.load(files[0])
        if results[UNEDITED]["error"]:
            target(False, f"{name} does not run: {results[UNEDITED]['error'].strip()[-400:]}")
            continue
        if result._labelled.framework == "pytorch":
            unknown[name] = unknown_share(result)
        own, best = judge_program(name, plan, result.report(), results)
        outcomes += own
        if best is not None:
            best_is_named.append(best in [outcome.variant for outcome in own[:2]])
    summarise(best_is_named, outcomes, unknown)


def summarise(best_is_named, outcomes, unknown):
    def most(held, text):
        target(held and sum(held) >= 0.8 * len(held), f"{text} {sum(held)} of {len(held)} (80%)")

    def none(named, text):
        target(not named, f"{text}: {', '.join(outcome.name for outcome in named) or 'none'}")

    claims = [outcome for outcome in outcomes if outcome.predicted]
    followed = [outcome for outcome in claims if outcome.variant]
    most(best_is_named, "the change that pays most is among the first two findings in")
    close = [outcome.is_close for outcome in followed]
    most(close, "the predicted saving is within 25% of the measured one, or its range holds that, in")
    if widths := [outcome.width for outcome in followed if outcome.width is not None]:
        by_figure = sum(is_close(outcome.predicted[:1], outcome.measured or 0) for outcome in followed)
        print(
            f"          {len(widths)} give a range, of ±{statistics.median(widths):.0%} at the median and "
            f"±{max(widths):.0%} at most. By their figures alone, {by_figure} of the {len(followed)} are within 25%"
        )
    unclaimed = ", ".join(outcome.name for outcome in outcomes if not outcome.predicted) or "none"
    print(f"          {len(outcomes) - len(claims)} of the {len(outcomes)} findings claim no saving: {unclaimed}")
    tried = [outcome for outcome in outcomes if outcome.variant]
    none([outcome for outcome in tried if (outcome.measured or 0) <= 0], "advice that fails or saves nothing")
    none([outcome for outcome in claims if not outcome.variant], "savings that no variant follows")
    if unknown:
        worst = max(unknown, key=unknown.get)
        target(unknown[worst] < 0.1, f"at most {unknown[worst]:.1%} of the GPU time has no size, in {worst} (10%)")


def plans_in(paths):
    """Gather, by program, the plans that some files define."""
    files = (file for file in python_files(paths) if file.stem != "__init__")
    return {name: plan for file in files for name, plan in runpy.run_path(file)["PLANS"].items()}


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.gpu.following", description=__doc__)
    add = parser.add_argument
    add("--programs", type=Path, nargs="+", default=[PROGRAMS / "frameworks"], help="programs, or their folders")
    add("--variants", type=Path, nargs="+", default=[PROGRAMS / "variants"], help="files with PLANS, or their folders")
    add("--only", metavar="NAME", nargs="+", help="run only the variants with one of these words in their names")
    add("--recordings", type=Path, metavar="FOLDER", help="without it, the programs are recorded first")
    add("--keep", type=Path, metavar="FOLDER", help="keep the turns there, beside those of other programs")
    add("--judge", action="store_true", help="only go over the turns that were kept, with no GPU")
    add("--no-verdict", action="store_true", help="only take the turns")
    add("--at-once", type=int, default=12, help="processes that hold GPU memory at a time")
    add("--gigabytes", type=float, default=70, help="the GPU memory that they may hold together")
    add("--limit", type=float, default=math.inf, metavar="SECONDS", help="begin no program's turns after this")
    add("--wait-for", type=Path, metavar="FILE", help="take no turn until this file exists")
    options = parser.parse_args()
    # The programs have process groups of their own, so they must be ended from here.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    plans = plans_in(options.variants)
    for plan in plans.values() if options.only else ():
        plan.variants = {name: each for name, each in plan.variants.items() if {*name.split()} & {*options.only}}
    programs = [file.resolve() for file in python_files(options.programs) if file.stem in plans]
    with tempfile.TemporaryDirectory() as scratch:
        kept = (options.keep or Path(scratch)).resolve()
        kept.mkdir(parents=True, exist_ok=True)
        if not (options.judge or options.no_verdict or options.recordings):
            recording = ["-m", "benchmarks.gpu.frameworks", "--pairs", "1", "--keep", kept, "--programs", *programs]
            subprocess.run([sys.executable, *recording], check=True)
        if not options.judge:
            measure(programs, plans, options, kept)
        if not options.no_verdict:
            judge(plans, options.recordings or kept, kept)


if __name__ == "__main__":
    main()
