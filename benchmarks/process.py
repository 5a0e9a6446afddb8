"""Runs one process to its end, and measures it."""

import os
import subprocess
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import psutil

from benchmarks.specs import Failed

TIMEOUT_SECONDS = 900
_NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "RUNTIME__DLTHUB_TELEMETRY": "false",
    "DBT_SEND_ANONYMOUS_USAGE_STATS": "false",
    "SQLMESH__DISABLE_ANONYMIZED_ANALYTICS": "true",
    "DAGSTER_DISABLE_TELEMETRY": "1",
}


@dataclass(frozen=True)
class Measure:
    seconds: float
    peak_mb: float
    output: str


def measure(command: Sequence[str], folder: Path) -> Measure:
    env = os.environ | _NO_TELEMETRY | {"MFD_HOME": str(folder), "DAGSTER_HOME": str(folder)}
    samples, ended = [0], threading.Event()
    start = time.perf_counter()
    with subprocess.Popen(command, cwd=folder, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        threading.Thread(target=_sample, args=(psutil.Process(process.pid), samples, ended), daemon=True).start()
        try:
            output = process.communicate(timeout=TIMEOUT_SECONDS)[0].decode(errors="replace")
        except subprocess.TimeoutExpired:
            raise Failed(f"not done after {TIMEOUT_SECONDS} s") from None
        finally:
            seconds = time.perf_counter() - start
            ended.set()
            process.kill()
    if process.returncode:
        raise Failed(f"exit {process.returncode}\n{output[-3000:]}")
    return Measure(seconds, max(samples) / 1e6, output)


def _sample(process: psutil.Process, samples: list[int], ended: threading.Event) -> None:
    """Resident memory of the process and its children, every 20 ms. Finding children is dear, so it is done seldom."""
    family = [process]
    for tick in count(1):
        with suppress(psutil.Error):
            if tick % 25 == 0:
                family = [process, *process.children(recursive=True)]
            samples.append(sum(member.memory_info().rss for member in family if member.is_running()))
        if ended.wait(0.02):
            return
