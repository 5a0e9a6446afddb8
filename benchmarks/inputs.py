"""Writes a step's files, once."""

import shutil
import time
from pathlib import Path

import duckdb

from benchmarks import cache
from benchmarks.specs import Files

SETTLED_SECONDS = 2.1  # mfd takes more care over a younger file, which is not the ordinary case


def input_folder(files: tuple[Files, ...]) -> Path:
    def write(folder: Path) -> None:
        for each in files:
            (_write_parts if "{}" in each.name else _write_one)(each, folder)

    return cache.cached(f"inputs/{cache.digest(files)}", duckdb.__version__, write)


def let_settle(folder: Path) -> None:
    newest = max((path.stat().st_mtime for path in folder.rglob("*")), default=0)
    time.sleep(max(0, newest + SETTLED_SECONDS - time.time()))


def megabytes(folder: Path, pattern: str = "**/*") -> float:
    return sum(path.stat().st_size for path in folder.glob(pattern) if path.is_file()) / 1e6


def _write_one(files: Files, folder: Path) -> None:
    path = folder / files.name
    path.parent.mkdir(parents=True, exist_ok=True)
    with duckdb.connect(config={"temp_directory": str(cache.root() / "spill")}) as db:
        if path.suffix == ".xlsx":
            db.sql(files.query).pl().write_excel(path)
        else:
            db.execute(f"copy ({files.query}) to ? {files.options}", [str(path)])
    if files.encoding != "utf-8":
        _recode(path, files.encoding)


def _recode(path: Path, encoding: str) -> None:
    original = path.rename(path.with_suffix(".tmp"))
    with original.open(encoding="utf-8", newline="") as source, path.open("w", encoding=encoding, newline="") as target:
        shutil.copyfileobj(source, target)
    original.unlink()


def _write_parts(files: Files, folder: Path) -> None:
    with duckdb.connect() as db:
        parts = db.sql(files.query).pl().partition_by("part", as_dict=True, include_key=False)
    for (part,), rows in parts.items():
        path = folder / files.name.format(part)
        path.parent.mkdir(parents=True, exist_ok=True)
        rows.write_csv(path)
