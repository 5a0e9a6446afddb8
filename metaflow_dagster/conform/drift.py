"""Finds schema drift: how a source's columns differ from those of its last delivery."""

from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from metaflow_dagster.conform.column_names import SIMILAR, bare_name, similarity
from metaflow_dagster.frames.reading import SourceColumn

Columns = Sequence[SourceColumn]
Pairs = dict[int, int]  # a column's position before -> its position after

_MOST_COMPARISONS = 10_000  # past this, names are not compared each with each


@dataclass(frozen=True)
class Drift:
    """One change to a source's columns. `column` is the new name or, for a missing column, its last one."""

    kind: Literal["added", "missing", "renamed", "moved", "retyped"]
    column: str
    detail: str = ""

    def __str__(self) -> str:
        verb = "is" if self.kind == "missing" else "was"
        return f"column '{self.column}' {verb} {self.kind} {self.detail}".rstrip()


def find_drift(before: Columns, after: Columns) -> tuple[Drift, ...]:
    """Lists the changes, leaving out columns that come from the path. An empty file has no columns, and no drift.

    Old and new columns are paired by their exact names, then by their bare names, then by similar names, and last by
    their place. What stays unpaired is missing or added.
    """
    old, new = ([column for column in columns if column.origin == "data"] for columns in (before, after))
    if not old or not new or old == new:
        return ()
    pairs: Pairs = {}
    _pair_equal(old, new, pairs, str)
    _pair_equal(old, new, pairs, bare_name)
    _pair_similar(old, new, pairs)
    _pair_in_place(old, new, pairs)
    gone, added = _unpaired(old, new, pairs)
    return (
        *(Drift("missing", _label(old, position)) for position in gone),
        *(Drift("added", _label(new, position)) for position in added),
        *_changes(old, new, pairs),
    )


def _label(columns: Columns, position: int) -> str:
    return columns[position].name or f"#{position + 1}"


def _unpaired(old: Columns, new: Columns, pairs: Pairs) -> tuple[list[int], list[int]]:
    """Gives the positions of the old columns and of the new ones that have no partner yet."""
    return sorted(set(range(len(old))) - set(pairs)), sorted(set(range(len(new))) - set(pairs.values()))


def _pair_equal(old: Columns, new: Columns, pairs: Pairs, spelling: Callable[[str], str]) -> None:
    gone, added = _unpaired(old, new, pairs)
    waiting: dict[str, deque[int]] = defaultdict(deque)
    for position in added:
        waiting[spelling(new[position].name)].append(position)
    for position in gone:
        if namesakes := waiting[spelling(old[position].name)]:
            pairs[position] = namesakes.popleft()


def _pair_similar(old: Columns, new: Columns, pairs: Pairs) -> None:
    gone, added = _unpaired(old, new, pairs)
    if len(gone) * len(added) > _MOST_COMPARISONS:
        return
    scores = sorted(
        (-similarity(old[was].name, new[now].name), abs(was - now), was, now) for was in gone for now in added
    )
    for score, _, was, now in scores:
        if -score >= SIMILAR and was not in pairs and now not in pairs.values():
            pairs[was] = now


def _pair_in_place(old: Columns, new: Columns, pairs: Pairs) -> None:
    """Pairs a new column with the old one whose place it took, if both neighbours and the type are the same."""
    gone, added = _unpaired(old, new, pairs)
    edges = {**pairs, -1: -1, len(old): len(new)}
    for was in gone:
        now = edges.get(was - 1, -3) + 1
        if now in added and edges.get(was + 1) == now + 1 and old[was].type == new[now].type:
            pairs[was] = now


def _changes(old: Columns, new: Columns, pairs: Pairs) -> Iterator[Drift]:
    """Yields how the paired columns were renamed, moved or retyped."""
    in_order = _longest_rising([pairs[was] for was in sorted(pairs)])
    for was, now in sorted(pairs.items()):
        label = _label(new, now)
        if old[was].name != new[now].name:
            yield Drift("renamed", label, f"from '{_label(old, was)}'")
        if now not in in_order and was != now:
            yield Drift("moved", label, f"from position {was + 1} to {now + 1}")
        if old[was].type != new[now].type:
            yield Drift(
                "retyped", label, f"from {old[was].type or 'untyped text'} to {new[now].type or 'untyped text'}"
            )


def _longest_rising(positions: list[int]) -> set[int]:
    """Finds the longest rising subsequence: the most columns that kept their order. Only the others have moved."""
    ends: list[int] = []
    previous: dict[int, int | None] = {}
    for position in positions:
        length = bisect_left(ends, position)
        previous[position] = ends[length - 1] if length else None
        ends[length : length + 1] = [position]
    kept, last = set(), ends[-1] if ends else None
    while last is not None:
        kept.add(last)
        last = previous[last]
    return kept
