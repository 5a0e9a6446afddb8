"""History the plain way: keep every file, and play them all in date order."""

from dataclasses import dataclass, field, replace

BAD = "bad"  # in `size`, which is an integer


@dataclass(frozen=True)
class Rules:
    versioned: bool
    deletes: str  # "", "missing" or "feed"
    timing: str  # "dated", "undated" or "changed_at"
    has_origin: bool = False  # a type 0 column
    has_boss: bool = False  # a reference to the table itself
    scoped: bool = False  # the path's division is part of the key

    @property
    def tracked(self):
        return ["colour", "size", *["boss"] * self.has_boss]

    @property
    def columns(self):
        return [*self.tracked, "name", *["origin"] * self.has_origin]


@dataclass(frozen=True)
class File:
    day: int
    name: str
    division: str
    rows: tuple  # dicts with `code`, the columns that the file has, and perhaps `deleted` and `day`


@dataclass
class Version:
    values: dict
    start: int
    end: int | None = None
    deleted: bool = False


@dataclass
class Member:
    values: dict
    alive: bool = False
    states: dict = field(default_factory=dict)  # day: its values at the end of that day, or None if it was deleted


def members(rules, files):
    found = {}
    for day, key, what in sorted(_events(rules, files), key=lambda event: event[0]):
        if what == "missing":
            scope, present = key
            for other, member in found.items():
                if other[0] == scope and other not in present:
                    _set(member, day, alive=False)
        elif isinstance(what, dict):
            member = found.setdefault(key, Member(dict.fromkeys(rules.columns)))
            first = member.values.get("origin")
            member.values |= {name: what[name] for name in rules.columns if name in what}
            member.values |= {"origin": first} if first else {}
            _set(member, day, alive=True)
        elif key in found:
            _set(found[key], day, alive=what == "present")
    return found


def _set(member, day, alive):
    member.alive = alive
    member.states[day] = dict(member.values) if alive else None


def _events(rules, files):
    for file in sorted(files, key=lambda file: (file.day, file.name)):
        good = [row for row in file.rows if row.get("size") != BAD or row.get("deleted")]
        for row in good:
            yield row.get("day", file.day), (file.division, row["code"]), "delete" if row.get("deleted") else row
        if rules.deletes == "missing":
            yield from ((file.day, (file.division, row["code"]), "present") for row in good)
            yield file.day, (file.division, {(file.division, row["code"]) for row in file.rows}), "missing"


def versions(rules, member):
    if not rules.versioned:
        return [Version(member.values, 0, None, not member.alive)]
    result = []
    for day, values in sorted(member.states.items()):
        last = result[-1] if result and result[-1].end is None else None
        tracked = values and {name: values[name] for name in rules.tracked}
        if last and last.values != tracked:
            last.end, last.deleted = day, values is None
        if tracked and not (last and last.end is None):
            result.append(Version(tracked, day))
    return [replace(version, values=member.values | version.values) for version in result]
