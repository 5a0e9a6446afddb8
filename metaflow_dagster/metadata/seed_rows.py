"""Reads one seed file into rows, and a row's cells into values."""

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

_SAVE = ". A seed is a CSV file; Excel calls the best form 'CSV UTF-8'."

_SEED_NAMES = (*SEED_FILES, "settings.toml")
_ALIKE = 0.82  # takes `tabels` for `tables`, but not `data_notes` for `data_types`

_FORMULA = re.compile(r"'*[=+\-@\t\r\uff1d\uff0b\uff0d\uff20]")


@dataclass(frozen=True)
class Row:
    layout: SeedFile = field(repr=False)
    place: str
    cells: Mapping[str, str]  # those that are not empty, by field name
    extras: Mapping[str, str]

    def values(self, problems: Problems, **parsers: Callable[[str], object]) -> dict[str, Any]:
        """The value of each cell that can be read. `parsers` stand in for the layout's, by field name."""
        values = {}
        for name, text in self.cells.items():
            try:
                values[name] = parsers.get(name, self.layout.by_name[name].parse)(text)
            except ValueError as error:
                problems.add(self.place, f"{name}: {error}")
        return values


def field_name(header: str) -> str:
    """The name that a header cell stands for. The user's own `x_*` columns keep their spelling."""
    return f"x_{header[2:]}" if header[:2].lower() == "x_" else re.sub(r"[\s-]+", "_", header.casefold())


def seed_text(content: bytes, layout: SeedFile) -> str:
    return b"".join(line_blocks(lambda: as_utf8([content]), layout.place)).decode() if content else ""


def read_rows(home: Path, layout: SeedFile, problems: Problems) -> list[Row] | None:
    """The file's rows, or None if the file as a whole is at fault."""
    path = home / layout.place
    if not path.is_file():
        return _absent(home, layout, problems)
    try:
        header, records = read_table(path, layout.place, layout.by_name)
    except (Held, OSError) as error:
        _report(error, layout, problems)
        return None
    names = [field_name(cell) for cell in header]
    if not names:
        return []
    for fault in _header_faults(layout, names):
        problems.add(_header_place(path, layout), fault)
    if _missing(layout, names):
        return None
    rows = (_row(layout, f"{layout.place}:{line}", names, cells, problems) for line, cells in records)
    return [row for row in rows if row]


def unique(rows: Iterable[Row], name: str, problems: Problems) -> list[Row]:
    """The first row for each value of the field `name`, ignoring case. Later ones are problems."""
    first: dict[str, Row] = {}
    for row in rows:
        earlier = first.setdefault(row.cells[name].casefold(), row)
        if earlier is not row:
            problems.add(
                row.place, f"'{row.cells[name]}' is already declared at {earlier.place}. Rename or remove one."
            )
    return list(first.values())


def _absent(home: Path, layout: SeedFile, problems: Problems) -> list[Row] | None:
    if report_misnamed(home, layout.file, problems):
        return None
    if layout.required:
        problems.add(layout.place, "there is no such file. Write it, or let `mfd discover` draft it.")
    return None if layout.required else []


def _report(error: Held | OSError, layout: SeedFile, problems: Problems) -> None:
    if isinstance(error, OSError):
        problems.add(layout.place, f"it cannot be read: {error.strerror}. Check its permissions.")
    else:
        place, _, message = str(error).partition(": ")
        problems.add(place, re.sub(r"(Set|, or set) [a-z ]+ in datasets\.csv\.", "", message).rstrip(". ") + _SAVE)


def _header_faults(layout: SeedFile, names: list[str]) -> Iterator[str]:
    unknown = [name for name in names if name and name not in layout.by_name and not name.startswith("x_")]
    for name in unknown:
        yield f"unknown column '{name}'.{suggestion(name, layout.by_name)} If it is your own, name it 'x_{name}'."
    for name in sorted({name for name in names if name and names.count(name) > 1}):
        yield f"the column '{name}' comes twice. Keep one."
    for name in _missing(layout, names):
        if not suggestion(name, unknown):
            yield f"the column '{name}' is missing. Add it."


def _missing(layout: SeedFile, names: list[str]) -> list[str]:
    return [field.name for field in layout.fields if field.required and field.name not in names]


def _header_place(path: Path, layout: SeedFile) -> str:
    text = seed_text(path.read_bytes(), layout)
    start = find_layout(text, layout.place, LayoutOptions(expected=layout.by_name)).start
    return f"{layout.place}:{count_lines(text[:start].rstrip()) + 1}"


def _row(layout: SeedFile, place: str, names: list[str], cells: list[str], problems: Problems) -> Row | None:
    known, extras = {}, {}
    for name, cell in zip([*names, *[""] * (len(cells) - len(names))], cells, strict=False):
        if "\0" in cell:
            problems.add(place, f"{cell!r} holds a NUL character. Type the cell again.")
        if cell and name in layout.by_name:
            known[name] = unescape_formula(cell, layout.by_name[name].sql)
        elif cell and name.startswith("x_"):
            extras[name] = unescape_formula(cell)
        elif cell and not name:
            problems.add(place, f"'{cell}' is under no header. Put a cell that holds the separator in double quotes.")
    empty = [field.name for field in layout.fields if field.required and field.name not in known]
    for name in empty:
        problems.add(place, f"'{name}' is empty. Fill it in, or remove the row.")
    return None if empty else Row(layout, place, known, extras)


def report_misnamed(home: Path, seed: str, problems: Problems) -> bool:
    """Report a file that seems meant as the absent `seed`, such as `colums.csv`. Returns whether there is one."""
    files = sorted(
        path.name for path in (home / FOLDER).glob("[!.~]*") if path.is_file() and path.name not in _SEED_NAMES
    )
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


def escape_formula(cell: str) -> str:
    return f"'{cell}" if _FORMULA.match(cell) else cell


def unescape_formula(cell: str, sql: bool = False) -> str:
    """In SQL such as `'-' || code` the apostrophe has a partner, and stays."""
    guarded = cell.startswith("'") and _FORMULA.match(cell) and not (sql and cell.count("'") % 2 == 0)
    return cell[1:] if guarded else cell
