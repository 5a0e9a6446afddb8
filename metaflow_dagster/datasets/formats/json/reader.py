"""Reads a JSON or JSON Lines file. Any record may bring a new key, so the columns are known only at its end."""

from collections.abc import Collection, Iterable, Iterator

import polars as pl

from metaflow_dagster.datasets.formats.base import CHUNK_CELLS, LINES_PER_FILE, ORIGIN
from metaflow_dagster.datasets.formats.content import FileContent
from metaflow_dagster.datasets.formats.json.records import document_records, line_records
from metaflow_dagster.datasets.formats.json.values import BadRecord, RecordPattern, flat_values
from metaflow_dagster.datasets.formats.spooling import DeliverySpool, SpooledReader
from metaflow_dagster.delimited.limits import MAX_RECORD_BYTES, check_columns, too_long_error
from metaflow_dagster.frames.names import PROBLEM, UNPARSED, source_field
from metaflow_dagster.frames.prefetch import prefetched
from metaflow_dagster.frames.reading import SourceColumn
from metaflow_dagster.metadata.specs import DatasetSpec, FileFormat

FEW_RECORDS = 500  # not worth compiling a pattern for
_SLOW_PATH_ROWS = 20_000
_FAILED_PATTERNS = 3


def open_json(
    content: FileContent, format: FileFormat, dataset: DatasetSpec, expected: Collection[str], spool: DeliverySpool
) -> SpooledReader:
    """Reads the whole file into the spool, and gives a reader of that."""
    by_line = format == "jsonl" and dataset.records is None
    records = line_records(content) if by_line else document_records(content, dataset.records, expected)
    if by_line:  # a line that is only `null`, such as Kafka's tombstone, says as little as a blank one
        records = (block.filter(~pl.col(UNPARSED).str.contains(r"^\s*null\s*$")) for block in records)
    keys = _JsonColumns(content)
    places = spool.put(keys.frames(prefetched(records) if content.size > 2**22 else records))
    keys.add_under_null(expected)
    kept = keys.columns()
    columns = tuple(SourceColumn(name.strip(), canonical=True) for name in kept)
    fields = {source_field(place): field for place, field in enumerate(kept.values())}
    return SpooledReader([content], columns, spool, places, fields)


class _JsonColumns:
    """Parses records into frames, and gives each key a field, in the order in which the file first uses them."""

    def __init__(self, content: FileContent) -> None:
        self._content = content
        self._fields: dict[str, str] = {}
        self._first: dict[str, tuple[int, int]] = {}  # each key's first record, and its place there
        self._filled: set[str] = set()

    def add_under_null(self, expected: Collection[str]) -> None:
        """Gives the file a column `a.b` that the seeds name, if its `a` is null in every record."""
        parents = self._parents()
        nulls = {name.casefold(): name for name, field in self._fields.items() if field not in self._filled}
        for name in expected:
            above = (nulls.get(name[:at].casefold()) for at, mark in enumerate(name) if mark == ".")
            if parent := next((each for each in above if each and each not in parents), None):
                self._note_keys([parent + name[len(parent) :]], self._first[parent][0])

    def _parents(self) -> set[str]:
        return {name[:at] for name in self._fields for at, mark in enumerate(name) if mark == "."}

    def columns(self) -> dict[str, str]:
        """Gives each column's field. A key that is only ever null or an object is no column: its nested keys are."""
        parents, names = self._parents(), sorted(self._fields, key=self._first.__getitem__)
        return {name: self._fields[name] for name in names if name not in parents or self._fields[name] in self._filled}

    def frames(self, blocks: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
        rows = 1000
        for records in blocks:
            self._check_lengths(records)
            # The slices grow, so that a file with thousands of sparse keys shows this before it fills the memory.
            while records.height:
                rows = min(4 * rows, CHUNK_CELLS // max(len(self._fields), 16))
                frame = self._frame(records.head(rows))
                self._filled.update(values.name for values in frame if values.null_count() < frame.height)
                yield frame
                records = records.slice(rows)

    def _check_lengths(self, records: pl.DataFrame) -> None:
        long = records[UNPARSED].str.len_bytes() > MAX_RECORD_BYTES
        if long.any():
            raise too_long_error(f"{self._content.place}:{records[ORIGIN].filter(long)[0] % LINES_PER_FILE}")

    def _frame(self, records: pl.DataFrame) -> pl.DataFrame:
        frames, rest = self._parse_by_patterns(records)
        for start in range(0, rest.height, _SLOW_PATH_ROWS):
            frames.append(self._parse_one_by_one(rest.slice(start, _SLOW_PATH_ROWS)))
        if len(frames) == 1:
            return frames[0]
        return pl.concat(frames, how="diagonal").sort(ORIGIN)

    def _parse_by_patterns(self, records: pl.DataFrame) -> tuple[list[pl.DataFrame], pl.DataFrame]:
        """Parses the records that fit a pattern, taking examples until three have done little. Also gives the rest."""
        frames, failures = [], 0
        while records.height > FEW_RECORDS and failures < _FAILED_PATTERNS:
            before = records.height
            if pattern := RecordPattern.of(records[UNPARSED][failures * before // _FAILED_PATTERNS]):
                fits = pattern.fits(records[UNPARSED])
                if fits.any():
                    frames.append(self._parse_by_pattern(records.filter(fits), pattern))
                records = records.filter(~fits)
            failures += records.height > before * 0.9
        return frames, records

    def _parse_by_pattern(self, records: pl.DataFrame, pattern: RecordPattern) -> pl.DataFrame:
        self._note_keys(pattern.names, records[ORIGIN][0])
        values = pattern.extract(records[UNPARSED])
        values.columns = [self._fields[name] for name in pattern.names]
        return values.with_columns(records[ORIGIN])

    def _parse_one_by_one(self, records: pl.DataFrame) -> pl.DataFrame:
        """Parses each record in Python. One that is not valid gets a PROBLEM."""
        rows: list[dict[str, str | None]] = []
        problems: list[str | None] = [None] * records.height
        seen: dict[str, None] = {}
        for text, origin in records.iter_rows():
            try:
                row = flat_values(text)
            except BadRecord as fault:
                row, problems[len(rows)] = {}, str(fault)
            if not row.keys() <= seen.keys():
                self._note_keys(row, origin)
                seen.update(dict.fromkeys(row))
            rows.append(row)
        columns = [pl.Series(self._fields[name], [row.get(name) for row in rows], pl.String) for name in seen]
        frame = pl.DataFrame([*columns, records[ORIGIN]])
        if any(problems):
            problem = pl.Series(PROBLEM, problems, pl.String)
            frame = frame.with_columns(problem, pl.when(problem.is_not_null()).then(records[UNPARSED]).alias(UNPARSED))
        return frame

    def _note_keys(self, names: Iterable[str], origin: int) -> None:
        for place, name in enumerate(names):
            self._fields.setdefault(name, f"k{len(self._fields)}")
            self._first[name] = min(self._first.get(name, (origin, place)), (origin, place))
        check_columns(len(self._fields), f"{self._content.place}:{origin % LINES_PER_FILE}")
