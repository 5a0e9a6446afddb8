"""Writes the sample home, which the build copies into the `metaflow_dagster_sample` package."""

import shutil
from importlib.resources import files
from pathlib import Path

from metaflow_dagster.errors import Unavailable, UsageError

_GITIGNORE = ".env\n.mfd/\nwarehouse.duckdb*\n/lake/\n"


def write_sample(path: Path) -> None:
    """Writes nothing at all if a file is in the way, or the folder already has seeds."""
    sample = Path(str(files("metaflow_dagster_sample").joinpath("workspace.yaml"))).parent
    names = sorted(file.relative_to(sample) for file in sample.rglob("*") if file.is_file())
    if taken := sorted({*path.glob("metadata_seeds/*"), *(path / name for name in names if (path / name).exists())}):
        raise UsageError(f"{taken[0]} already exists, so nothing was written. Give `mfd init` a new folder.")
    try:
        _copy(sample, names, path)
    except OSError as error:
        raise Unavailable(f"{path}: cannot write the sample home: {error.strerror}. Give another folder.") from error


def _copy(sample: Path, names: list[Path], path: Path) -> None:
    for name in names:
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(sample / name, path / name)
    if not (path / ".gitignore").exists():
        (path / ".gitignore").write_text(_GITIGNORE, encoding="utf-8")
