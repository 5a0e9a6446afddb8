"""Repeats a workload's trials, the tools taking turns so that a slow minute falls on all alike."""

import sys
from collections.abc import Sequence
from dataclasses import replace

from benchmarks.machine import describe_machine
from benchmarks.specs import Failed, Result
from benchmarks.trial import Trial


def run_trials(trials: Sequence[Trial], repeat: int) -> dict[str, Result]:
    """The first repeat's result is checked. With no repeat, the trials are only prepared."""
    results: dict[str, Result] = {}
    for turn in range(repeat + 1):
        for trial in trials:
            earlier = results.get(trial.tool.name)
            if not (earlier and earlier.error) and (result := _take_turn(trial, turn)):
                results[trial.tool.name] = _together(earlier, result) if earlier and not result.error else result
    return results


def _take_turn(trial: Trial, turn: int) -> Result | None:
    label = f"{trial.workload.name:22} {trial.tool.name:8}"
    try:
        if turn == 0:
            trial.prepare()
            return None
        result = trial.run(check=turn == 1)
    except Failed as failure:
        print(f"{label} FAILED: {failure}", file=sys.stderr)
        return Result("", describe_machine(), error=str(failure).splitlines()[0])
    print(f"{label} {result.seconds[0]:7.2f} s {result.peak_mb:6.0f} MB", file=sys.stderr)
    return result


def _together(earlier: Result, later: Result) -> Result:
    return replace(later, seconds=[*earlier.seconds, *later.seconds], peak_mb=max(earlier.peak_mb, later.peak_mb))
