"""Finds a seed that was saved under a wrong name, and would otherwise be ignored in silence."""

from difflib import get_close_matches
from pathlib import Path

from metaflow_dagster.metadata.problems import Problems
from metaflow_dagster.metadata.seed_layouts import FOLDER, LAYOUTS

_SEEDS = (*LAYOUTS, "settings.toml")
_ALIKE = 0.82  # takes `tabels` for `tables`, but not `data_notes` for `data_types`


def report_misnamed(home: Path, seed: str, problems: Problems) -> bool:
    """Report a file that seems meant as the absent `seed`, such as `colums.csv`. Returns whether there is one."""
    files = sorted(path.name for path in (home / FOLDER).glob("[!.~]*") if path.is_file() and path.name not in _SEEDS)
    stems = {_stem(name): name for name in files}
    if not (near := get_close_matches(Path(seed).stem, stems, n=1, cutoff=_ALIKE)):
        return False
    kind = Path(seed).suffix[1:].upper()
    problems.add(
        f"{FOLDER}/{seed}",
        f"there is no such file, but there is '{stems[near[0]]}'. Did you mean '{seed}'? "
        f"Save it as {kind} by that name, or move it out of the folder.",
    )
    return True


def _stem(name: str) -> str:
    """Drop the extension, and a second one that an editor added, as in `columns.csv.txt`."""
    name = name.casefold()
    return (
        Path(Path(name).stem).stem
        if name.endswith((".txt", ".csv.csv", ".csv.xlsx", ".toml.toml"))
        else Path(name).stem
    )
