"""The folder, outside the checkout, that keeps inputs, the peers' environments and set-up states."""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path


def root() -> Path:
    return Path(os.environ.get("MFD_BENCHMARK_CACHE") or user_cache_path("mfd-benchmarks")).resolve()


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def cached(name: str, stamp: str, build: Callable[[Path], object]) -> Path:
    """The folder `name`, which `build` fills unless it has already done so, to the end, under the same stamp."""
    folder, mark = root() / name, root() / f"{name}.stamp"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(root() / f"{name}.lock"):
        if not (folder.is_dir() and mark.exists() and mark.read_text() == stamp):
            mark.unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            build(folder)
            mark.write_text(stamp)
    return folder


@contextmanager
def scratch(name: str) -> Iterator[Path]:
    """An empty folder that has the same path each time, since the peers' own caches go by path."""
    folder = root() / "scratch" / name
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)
