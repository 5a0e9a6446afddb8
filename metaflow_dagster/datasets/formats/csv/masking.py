"""Rewrites text that has escapes or a long separator into the plain dialect, and restores the values afterwards.

With `~|~` as the separator and a backslash as the escape, and with <1> and <2> for masks:

    as written    A~|~"5\\" wide"~|~\\N
    as parsed     A\\x1e"5<1> wide"\\x1e<2>
    as values     A, 5" wide, NULL

So every dialect takes the same fast path.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import polars as pl

from metaflow_dagster.datasets.formats.base import NOT_VALUES
from metaflow_dagster.datasets.formats.csv.trimming import trimmed
from metaflow_dagster.delimited.dialect import LINE_END, MASK, MASKED_LINE_END, MASKED_LINE_ENDS, SPACES
from metaflow_dagster.delimited.limits import MAX_RECORD_BYTES, too_long_error
from metaflow_dagster.frames.names import UNPARSED
from metaflow_dagster.metadata.specs import DatasetSpec

QUOTED = f"{MASK}\ufdd4"  # stands before a value that its quotes keep from being one of the `null_values`
_NULL = f"{MASK}\ufdd5"
_FIRST_FREE = 0xFDD6
_SEPARATOR = "\x1e"  # stands in for a separator of several characters
_FIELDS = pl.exclude(NOT_VALUES)


@dataclass(frozen=True)
class Masking:
    """The masks that a dataset needs. Most need none.

    Its `repr` is part of the fingerprints' salt, so renaming it or an attribute makes stored fingerprints stop
    matching.
    """

    masks: Mapping[str, str]  # by what is written
    values: Mapping[str, str]  # by mask, what it means in a value

    @classmethod
    def of(cls, dataset: DatasetSpec, delimiter: str | None) -> "Masking":
        """Works out the masks from the dataset's options. With no `delimiter`, any of the usual ones may be escaped."""
        escape, long = dataset.escape, len(delimiter or "") > 1
        if not (escape or long or dataset.null_values):
            return cls({}, {})
        meanings = {MASK: MASK} | ({_SEPARATOR: _SEPARATOR} if long else {})
        if escape:
            separators = ",;\t|" if delimiter is None else delimiter[:1]
            meanings |= {escape + each: each for each in escape + dataset.quote + separators}
        masks = {written: MASK + chr(code) for code, written in enumerate(meanings, _FIRST_FREE)}
        values = {masks[written]: meaning for written, meaning in meanings.items()} | {QUOTED: ""}
        if escape:
            masks |= {escape + end: mask for end, mask in MASKED_LINE_ENDS.items()} | {f"{escape}N": _NULL}
            masks[f"\r{escape}\n"] = MASKED_LINE_ENDS["\r\n"]  # as MySQL writes a CRLF inside a value
            values |= {mask: end for end, mask in MASKED_LINE_ENDS.items()} | {_NULL: f"{escape}N"}
        if delimiter and long:
            masks[delimiter], values[_SEPARATOR] = _SEPARATOR, delimiter
        return cls(masks, values)

    def hide(self, data: bytes) -> bytes:
        """Puts masks in place of escapes and long separators."""
        if not any(first in data for first in {written.encode()[0] for written in self.masks}):
            return data
        text = _replaced(pl.lit(pl.Series([data])).cast(pl.String), self.masks)
        return bytes(pl.select(text.cast(pl.Binary)).item())

    def hide_text(self, text: str) -> str:
        return self.hide(text.encode()).decode()

    def hide_blocks(self, blocks: Iterable[bytes], place: str) -> Iterator[bytes]:
        """Masks each block, which still ends with a line end: a last line whose end is escaped waits for the next."""
        rest = b""
        for block in map(self.hide, blocks):
            block, rest = rest + block, b""
            if not block.endswith((b"\n", b"\r")):
                cut = max(block.rfind(b"\n"), block.rfind(b"\r")) + 1
                block, rest = block[:cut], block[cut:]
            if len(rest) > MAX_RECORD_BYTES:
                raise too_long_error(place)
            yield from filter(None, [block])
        if rest:
            yield rest + b"\n"

    def escapes_lines(self, data: bytes) -> bool:
        """Whether masked text has a line end that was escaped."""
        return any(mask in self.values and mask.encode() in data for mask in MASKED_LINE_ENDS.values())

    def file_lines(self, data: bytes) -> pl.Series | None:
        """Maps each line of masked text, and its end, to the line in the file, from 0. None if they are the same."""
        if not self.escapes_lines(data):
            return None
        lines = pl.Series([data]).cast(pl.String).str.extract_all(rf"[^\r\n]*{LINE_END}")[0]
        return pl.concat([pl.Series([0]), lines.str.count_matches(MASKED_LINE_END).cast(pl.Int64) + 1]).cum_sum()

    def reveal(self, frame: pl.DataFrame, data: bytes) -> pl.DataFrame:
        """Restores the values that were parsed from `data`, and each bad record to how it was written."""
        if not self.masks or not (MASK.encode() in data or _SEPARATOR in self.values):
            return frame
        masked = frame.select(_FIELDS.str.contains_any([MASK, _SEPARATOR]).any()).row(0, named=True)
        if names := [name for name, has_masks in masked.items() if has_masks]:
            values = pl.when(pl.col(names) != _NULL).then(pl.col(names))
            frame = frame.with_columns(_replaced(values, self.values)).with_columns(trimmed(pl.col(names)))
        if UNPARSED not in frame.columns:
            return frame
        written = {mask: written for written, mask in self.masks.items()} | {QUOTED: ""}
        return frame.with_columns(_replaced(pl.col(UNPARSED), written))

    def reveal_text(self, text: str) -> str:
        if not self.masks or (MASK not in text and _SEPARATOR not in text):
            return text
        return str(pl.select(_replaced(pl.lit(text), self.values)).item()).strip(SPACES)


def _replaced(text: pl.Expr, replacements: Mapping[str, str]) -> pl.Expr:
    """Replaces in one pass from the left, taking the longest match at each place."""
    longest_first = sorted(replacements, key=len, reverse=True)
    return text.str.replace_many(longest_first, [replacements[each] for each in longest_first], leftmost=True)
