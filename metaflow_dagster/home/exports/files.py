"""Writes an export without overwriting a file of the user's own."""

from dataclasses import dataclass
from pathlib import Path

from metaflow_dagster.errors import Refused
from metaflow_dagster.home.seed_edits import write_atomically

GENERATED_NOTICE = "Written by `mfd export`, which overwrites it. Edit the seeds instead."


@dataclass(frozen=True)
class Exported:
    """The result of `mfd export`."""

    path: Path
    tables: tuple[str, ...]
    notes: tuple[str, ...] = ()


def write_export(path: Path, text: str) -> None:
    """Writes the file, unless it exists and is not an earlier export. The first line of `text` has the notice."""
    if (
        path.is_file()
        and path.stat().st_size
        and GENERATED_NOTICE.encode() not in path.read_bytes().partition(b"\n")[0]
    ):
        raise Refused(f"{path} was not written by `mfd export`, and was left as it is. Name another file with --to.")
    write_atomically(path, text.encode())
