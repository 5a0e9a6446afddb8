"""Names the hardware that a figure was measured on."""

import platform
import re
from functools import cache
from pathlib import Path

import psutil


@cache
def describe_machine() -> str:
    details = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", details.read_text()) if details.exists() else None
    processor = model[1] if model else platform.processor() or platform.machine()
    memory = f"{psutil.virtual_memory().total / 2**30:.0f} GiB"
    return f"{processor}, {psutil.cpu_count()} cores, {memory}, {platform.system()}, Python {platform.python_version()}"
