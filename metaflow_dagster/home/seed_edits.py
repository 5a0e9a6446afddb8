"""Edits a seed file in place. Other rows, the separator, the line ends and the encoding all stay as they are."""

import codecs
import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from metaflow_dagster.delimited.dialect import LINE_END, Dialect
from metaflow_dagster.delimited.layout import LayoutOptions, find_layout
from metaflow_dagster.errors import Unavailable
from metaflow_dagster.metadata.seed_files import SEED_FILES, SeedFile
from metaflow_dagster.metadata.seed_rows import escape_formula, field_name, seed_text

Cells = Mapping[str, str]
_BOMS = {codecs.BOM_UTF8: "utf-8", codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}


def add_rows(home: Path, file: str, rows: Sequence[Cells]) -> None:
    """Appends rows to a seed such as `columns.csv`. Creates the file and any column that they need."""
    edit_rows(home, file, {}, rows)


def edit_rows(home: Path, file: str, changes: Mapping[int, Cells], added: Sequence[Cells] = ()) -> None:
    """Changes rows of a seed, and appends the `added` ones. `changes` has the cells to set, by the row's first line."""
    if not changes and not added:
        return
    seed = SEED_FILES[Path(file).name]
    path = home / seed.place
    before = path.read_bytes() if path.exists() else b""
    sheet = _SeedText.of(seed_text(before, seed), seed, [*changes.values(), *added])
    lines = [sheet.head, *sheet.edited(changes), *(sheet.line([], cells) for cells in added)]
    write_atomically(path, _encode_like(before, "".join(lines)))


def write_atomically(path: Path, content: bytes) -> None:
    """Replaces a file through a temporary one, so that a failure leaves the old content whole."""
    path = path.resolve()
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    except OSError as error:
        with suppress(OSError):
            draft.unlink()
        raise Unavailable(f"{path} was not changed: {error.strerror}. Close it if Excel has it open.") from None


@dataclass(frozen=True)
class _SeedText:
    """A seed file's text, split into the lines above the header, the header and the body."""

    dialect: Dialect
    line_end: str
    titles: str  # whatever stands above the header
    header: tuple[str, ...]
    widened: bool  # whether the header has gained columns
    body: str
    first_line: int

    @classmethod
    def of(cls, text: str, seed: SeedFile, rows: Sequence[Cells]) -> "_SeedText":
        """Splits the text, and adds to the header any column that `rows` need."""
        found = find_layout(text, seed.place, LayoutOptions(expected=seed.by_name))
        wanted = dict.fromkeys(field.name for field in seed.fields if field.required)
        wanted |= dict.fromkeys(name for row in rows for name, cell in row.items() if cell)
        known = set(map(field_name, found.names))
        new = [name for name in dict.fromkeys([*seed.by_name, *wanted]) if name in wanted and name not in known]
        above = [0, *(record.end for record in found.dialect.records(text[: found.start]))]
        titles = text[: above[-2]] if found.names else ""
        line_end = next(iter(re.findall(LINE_END, text[len(titles) : found.start])), "\n")
        return cls(found.dialect, line_end, titles, (*found.names, *new), bool(new), text[found.start :], found.line)

    @property
    def head(self) -> str:
        return self.titles + self.line(self.header, {})

    def edited(self, changes: Mapping[int, Cells]) -> Iterator[str]:
        """Yields the body's lines. A row without changes keeps its text."""
        start = 0
        for record in self.dialect.records(self.body):
            cells = changes.get(self.first_line + record.line - 1, {})
            if cells:
                yield self.line(record.cells, cells)
            else:
                spare = len(self.header) - len(record.cells) if self.widened and any(record.cells) else 0
                yield self.body[start : record.end].rstrip("\r\n") + self.dialect.delimiter * spare + self.line_end
            start = record.end

    def line(self, written: Sequence[str], changes: Cells) -> str:
        """Writes one row: the cells that were `written`, with `changes` made."""
        cells = [*written, *[""] * (len(self.header) - len(written))]
        for position, name in enumerate(map(field_name, self.header)):
            if name in changes:
                cells[position] = escape_formula(changes[name].strip())
        return self.dialect.delimiter.join(map(self._quoted, cells)) + self.line_end

    def _quoted(self, cell: str) -> str:
        """Quotes a cell that holds any likely separator, since Excel picks its own by the country."""
        special = set(cell) & {self.dialect.delimiter, *',;\t"\r\n'}
        return '"{}"'.format(cell.replace('"', '""')) if special else cell


def _encode_like(before: bytes, text: str) -> bytes:
    """Encodes text as the file was `before`. If that encoding cannot hold it, uses UTF-8 with a BOM, for Excel."""
    for mark, encoding in _BOMS.items():
        if before.startswith(mark):
            return mark + text.encode(encoding)
    was_utf8 = before.decode(errors="ignore").encode() == before
    with suppress(UnicodeEncodeError):
        return text.encode("ascii" if before.isascii() else "utf-8" if was_utf8 else "cp1252")
    return text.encode("utf-8-sig")
