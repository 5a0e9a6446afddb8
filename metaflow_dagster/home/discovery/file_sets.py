"""Sorts files into the sets that look like deliveries of one table, and finds the path that matches each set."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from itertools import pairwise

from metaflow_dagster.conform.column_names import bare_name

Headers = Mapping[str, Sequence[str]]  # by path
Matching = Callable[[str], set[str]]  # the paths that a pattern finds
Fits = Callable[[str, Sequence[str]], bool]  # whether a pattern finds just these paths, and their columns are alike

_DATE = re.compile(r"(?<!\d)((?:19|20)\d\d)([-/_.]?)(\d\d)\2(\d\d)(?!\d)")
_PIECE = re.compile(r"\[.\]|(?:[^\W\d]\w*=)?\{[^}]*\}|\d+")
_FOLDER = "{folder}"
_HIVE_FOLDER = re.compile(r"(?<![^/])([^\W\d]\w*)=([^/]*)(?=/)")
_SPARK_PART = re.compile(
    r"(?<![^/])part-\d+-[^/]*?(?=(\.(gz|snappy|zstd|lz4))?\.[a-z]+(\.gz)?$)(\.(gz|snappy|zstd|lz4))?"
)
_NOT_PARAMETERS = ("date", "schema", "table")


@dataclass(frozen=True)
class FileSet:
    """The files of one future table, and the path pattern that matches them."""

    pattern: str
    paths: tuple[str, ...]

    @property
    def name(self) -> str:
        """A name for the table: the last fixed part of the path, above any folder that varies."""
        fixed = self.pattern.partition(_FOLDER)[0] or self.pattern
        parts = re.sub(
            r"\.\w+(\.gz|\.zip)?$|\w+=\{[^}]*\}|\{[^}]*\}|\[0-9\]\*|part-\*", "", fixed, flags=re.IGNORECASE
        ).split("/")
        return next((part.strip("_-. ") for part in reversed(parts) if bare_name(part)), "")


def escaped(path: str) -> str:
    """Returns the pattern that matches exactly this path."""
    return re.sub(r"[*?\[{}]|^\s|\s$", r"[\g<0>]", path)


def file_sets(root: str, headers: Headers, matching: Matching) -> list[FileSet]:
    """Groups the files into sets. `headers` has each one's column names.

    Only what lies below the folder `root` may vary. Files are joined only if the pattern finds no others.
    """

    def fits(pattern: str, paths: Sequence[str]) -> bool:
        return matching(pattern) == set(paths) and alike([headers[path] for path in paths])

    sets = list(_by_name(root, list(headers), fits, matching))
    return _across_folders(root, sets, headers, fits)


def _by_name(root: str, paths: Sequence[str], fits: Fits, matching: Matching) -> Iterator[FileSet]:
    """Groups files whose names differ only in a date. If a number differs too, their columns must be alike."""
    groups: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for path in paths:
        dated = _partitioned(_dated(_SPARK_PART.sub("part-*", escaped(path.removeprefix(root)))))
        numbered = _PIECE.sub(lambda piece: "[0-9]*" if piece[0].isdigit() else piece[0], dated)
        groups[escaped(root) + numbered][escaped(root) + dated].append(path)
    for numbered, by_date in groups.items():
        every = [path for some in by_date.values() for path in some]
        if len(by_date) > 1 and fits(numbered, every):
            yield FileSet(numbered, tuple(every))
            continue
        for dated, some in by_date.items():
            together = matching(dated) == set(some)
            yield from [FileSet(dated, tuple(some))] if together else (FileSet(escaped(p), (p,)) for p in some)


def _dated(pattern: str) -> str:
    """Replaces the first date in a path with `{date}`."""
    for found in _DATE.finditer(pattern):
        try:
            date(int(found[1]), int(found[3]), int(found[4]))
        except ValueError:
            continue
        layout = "{date}" if found[2] in ("", "-") else f"{{date:%Y{found[2]}%m{found[2]}%d}}"
        return pattern[: found.start()] + layout + pattern[found.end() :]
    return pattern


def _partitioned(pattern: str) -> str:
    """Turns each Hive folder, such as `country=DE`, into a parameter. One that holds the date stays the date."""

    def parameter(folder: re.Match[str]) -> str:
        name = f"{folder[1]}_value" if folder[1].lower() in _NOT_PARAMETERS else folder[1]
        return folder[0] if "{date" in folder[2] else f"{folder[1]}={{{name}}}"

    return _HIVE_FOLDER.sub(parameter, pattern)


def _across_folders(root: str, sets: Sequence[FileSet], headers: Headers, fits: Fits) -> list[FileSet]:
    """Joins subject/north/... and subject/south/...; the folder's name becomes a column, so nothing is lost."""
    rivals: dict[str, list[FileSet]] = defaultdict(list)
    for each in sets:
        parts = re.split(r"/(?![^{]*\})", each.pattern)
        for n in range(root.count("/") + 1, len(parts) - 1):
            if "{" not in parts[n]:
                rivals["/".join([*parts[:n], _FOLDER, *parts[n + 1 :]])].append(each)
    left = dict.fromkeys(sets)
    for pattern, group in rivals.items():
        paths = [path for each in group for path in each.paths]
        has_column = any(bare_name(name) == "folder" for path in paths for name in headers[path])
        if len(group) > 1 and all(each in left for each in group) and not has_column and fits(pattern, paths):
            left = dict.fromkeys([*(each for each in left if each not in group), FileSet(pattern, tuple(paths))])
    return list(left)


def alike(headers: Sequence[Sequence[str]]) -> bool:
    """Whether the files look like one table: each shares more than half of its columns with the one before."""
    names = [set(map(bare_name, header)) for header in headers if header]
    return all(2 * len(one & other) > max(len(one), len(other)) for one, other in pairwise(names))
