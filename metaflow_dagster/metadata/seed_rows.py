"""Reads one seed file into rows, and a row's cells into values. Also spots a seed saved under a wrong name."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from metaflow_dagster.delimited.dialect import count_lines
from metaflow_dagster.delimited.encodings import as_utf8
from metaflow_dagster.delimited.layout import LayoutOptions, find_layout
from metaflow_dagster.delimited.lines import line_blocks
from metaflow_dagster.delimited.table import read_table
from metaflow_dagster.errors import Held, suggestion
from metaflow_dagster.metadata.problems import Problems
from metaflow_dagster.metadata.seed_files import FOLDER, SEED_FILES, SeedFile

_SAVE_HINT = ". A seed is a CSV file; Excel calls the best form 'CSV UTF-8'."

_SEED_NAMES = (*SEED_FILES, "settings.toml")
_MIN_SIMILARITY = 0.82  # takes `tabels` for `tables`, but not `data_notes` for `data_types`

_FORMULA = re.compile(r"'*[=+\-@\t\r\uff1d\uff0b\uff0d\uff20]")


@dataclass(frozen=True)
class Row:
    """One row of a seed, as text. `place` is its `file:line`, and `extras` are the user's own `x_*` cells."""

    seed: SeedFile = field(repr=False)
    place: str
    cells: Mapping[str, str]  # those that are not empty, by field name
    extras: Mapping[str, str]

    def values(self, problems: Problems, **parsers: Callable[[str], object]) -> dict[str, Any]:
        """Parses the valid cells, and reports the others. `parsers` replace the seed's own, by field name."""
        values = {}
        for name, text in self.cells.items():
            try:
                values[name] = parsers.get(name, self.seed.by_name[name].parse)(text)
            except ValueError as error:
                problems.add(self.place, f"{name}: {error}")
        return values


def field_name(header: str) -> str:
    """Normalizes a header cell: `Max Age` gives `max_age`. The user's own `x_*` columns keep their spelling."""
    return f"x_{header[2:]}" if header[:2].lower() == "x_" else re.sub(r"[\s-]+", "_", header.casefold())


def seed_text(content: bytes, seed: SeedFile) -> str:
    """Decodes a seed file's bytes, in whatever encoding it was saved."""
    return b"".join(line_blocks(lambda: as_utf8([content]), seed.place)).decode() if content else ""


def read_rows(home: Path, seed: SeedFile, problems: Problems) -> list[Row] | None:
    """Reads a seed's rows. Returns None if the file as a whole is unusable, which is reported."""
    path = home / seed.place
    if not path.is_file():
        return _rows_of_missing_file(home, seed, problems)
    try:
        header, records = read_table(path, seed.place, seed.by_name)
    except (Held, OSError) as error:
        _report_unreadable(error, seed, problems)
        return None
    names = [field_name(cell) for cell in header]
    if not names:
        return []
    for message in _header_problems(seed, names):
        problems.add(_header_place(path, seed), message)
    if _missing_columns(seed, names):
        return None
    rows = (_row(seed, f"{seed.place}:{line}", names, cells, problems) for line, cells in records)
    return [row for row in rows if row]


def unique(rows: Iterable[Row], name: str, problems: Problems) -> list[Row]:
    """Keeps the first row for each value of the field `name`, ignoring case, and reports the others."""
    first: dict[str, Row] = {}
    for row in rows:
        earlier = first.setdefault(row.cells[name].casefold(), row)
        if earlier is not row:
            problems.add(
                row.place, f"'{row.cells[name]}' is already declared at {earlier.place}. Rename or remove one."
            )
    return list(first.values())


def _rows_of_missing_file(home: Path, seed: SeedFile, problems: Problems) -> list[Row] | None:
    """Returns no rows for an optional seed. Reports a required or misnamed one, and returns None."""
    if report_misnamed(home, seed.file, problems):
        return None
    if seed.required:
        problems.add(seed.place, "there is no such file. Write it, or let `mfd discover` draft it.")
    return None if seed.required else []


def _report_unreadable(error: Held | OSError, seed: SeedFile, problems: Problems) -> None:
    """Reports a read error, without the reader's advice on datasets.csv, which does not apply to a seed."""
    if isinstance(error, OSError):
        problems.add(seed.place, f"it cannot be read: {error.strerror}. Check its permissions.")
    else:
        place, _, message = str(error).partition(": ")
        problems.add(place, re.sub(r"(Set|, or set) [a-z ]+ in datasets\.csv\.", "", message).rstrip(". ") + _SAVE_HINT)


def _header_problems(seed: SeedFile, names: list[str]) -> Iterator[str]:
    unknown = [name for name in names if name and name not in seed.by_name and not name.startswith("x_")]
    for name in unknown:
        yield f"unknown column '{name}'.{suggestion(name, seed.by_name)} If it is your own, name it 'x_{name}'."
    for name in sorted({name for name in names if name and names.count(name) > 1}):
        yield f"the column '{name}' comes twice. Keep one."
    for name in _missing_columns(seed, names):
        if not suggestion(name, unknown):
            yield f"the column '{name}' is missing. Add it."


def _missing_columns(seed: SeedFile, names: list[str]) -> list[str]:
    return [field.name for field in seed.fields if field.required and field.name not in names]


def _header_place(path: Path, seed: SeedFile) -> str:
    """Returns the `file:line` of the header, which may be below a title."""
    text = seed_text(path.read_bytes(), seed)
    start = find_layout(text, seed.place, LayoutOptions(expected=seed.by_name)).start
    return f"{seed.place}:{count_lines(text[:start].rstrip()) + 1}"


def _row(seed: SeedFile, place: str, names: list[str], cells: list[str], problems: Problems) -> Row | None:
    """Makes a `Row` from a record's cells. Returns None if a required cell is empty."""
    known, extras = {}, {}
    for name, cell in zip([*names, *[""] * (len(cells) - len(names))], cells, strict=False):
        if "\0" in cell:
            problems.add(place, f"{cell!r} holds a NUL character. Type the cell again.")
        if cell and name in seed.by_name:
            known[name] = unescape_formula(cell, seed.by_name[name].sql)
        elif cell and name.startswith("x_"):
            extras[name] = unescape_formula(cell)
        elif cell and not name:
            problems.add(place, f"'{cell}' is under no header. Put a cell that holds the separator in double quotes.")
    empty = [field.name for field in seed.fields if field.required and field.name not in known]
    for name in empty:
        problems.add(place, f"'{name}' is empty. Fill it in, or remove the row.")
    return None if empty else Row(seed, place, known, extras)


def report_misnamed(home: Path, file: str, problems: Problems) -> bool:
    """Reports a file that seems meant as the absent seed `file`, such as `colums.csv`. Returns whether there is one."""
    files = sorted(
        path.name for path in (home / FOLDER).glob("[!.~]*") if path.is_file() and path.name not in _SEED_NAMES
    )
    stems = {_stem(name): name for name in files}
    if not (near := get_close_matches(Path(file).stem, stems, n=1, cutoff=_MIN_SIMILARITY)):
        return False
    kind = Path(file).suffix[1:].upper()
    problems.add(
        f"{FOLDER}/{file}",
        f"there is no such file, but there is '{stems[near[0]]}'. Did you mean '{file}'? "
        f"Save it as {kind} by that name, or move it out of the folder.",
    )
    return True


def _stem(name: str) -> str:
    """Drops the extension, and a second one that an editor added, as in `columns.csv.txt`."""
    name = name.casefold()
    if name.endswith((".txt", ".csv.csv", ".csv.xlsx", ".toml.toml")):
        name = Path(name).stem
    return Path(name).stem


def escape_formula(cell: str) -> str:
    """Puts an apostrophe before a cell that Excel would take for a formula."""
    return f"'{cell}" if _FORMULA.match(cell) else cell


def unescape_formula(cell: str, sql: bool = False) -> str:
    """The reverse of `escape_formula`. In SQL such as `'-'

    code` the apostrophe opens a string, and stays.
    """
    guarded = cell.startswith("'") and _FORMULA.match(cell) and not (sql and cell.count("'") % 2 == 0)
    return cell[1:] if guarded else cell
