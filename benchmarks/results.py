"""The JSON file of results, by workload and tool. A run replaces only what it measured."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

from benchmarks import cache
from benchmarks.specs import Result

Results = dict[str, dict[str, Result]]


def results_file(scale: float) -> Path:
    """Only full-size results belong to the project."""
    return Path(__file__).with_name("results.json") if scale == 1 else cache.root() / f"results-{scale:g}.json"


def read_results(file: Path) -> Results:
    stored = json.loads(file.read_text(encoding="utf-8")) if file.exists() else {}
    return {name: {tool: Result(**result) for tool, result in tools.items()} for name, tools in stored.items()}


def merge_results(file: Path, workload: str, measured: Mapping[str, Result]) -> None:
    results = read_results(file)
    results.setdefault(workload, {}).update(measured)
    file.write_text(json.dumps(results, default=asdict, indent=1, sort_keys=True) + "\n", encoding="utf-8")
