"""Compares two definitions of a table, and gives each difference its class. Every command goes by this answer."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any, Literal

from metaflow_dagster.errors import Held, command
from metaflow_dagster.frames.names import named
from metaflow_dagster.ledger.records import Load
from metaflow_dagster.metadata.column_types import TEXT
from metaflow_dagster.metadata.relatives import reach
from metaflow_dagster.metadata.specs import ColumnSpec, DatasetSpec, TableSpec
from metaflow_dagster.metadata.type_names import parse_type
from metaflow_dagster.tables.definition import Definitions, Json, TableDefinition
from metaflow_dagster.tables.layout import FILE, StoredLayout

Kind = Literal["cosmetic", "migrated", "from now on", "breaking"]
# What brings the stored rows in line. A `reload` may leave out old deliveries with --from, and a `full reload` not.
Fix = Literal["none", "reload", "full reload", "rebuild"]


@dataclass(frozen=True)
class Change:
    """One difference between the table as it was loaded and as the seeds describe it."""

    kind: Kind
    text: str  # follows the table's name in a sentence, or stands alone in a list
    fix: Fix = "none"
    other_members: bool = False  # whether the same input now gives other members

    def __str__(self) -> str:
        return f"{self.kind}: {self.text}"


COSMETIC, MIGRATED = Change("cosmetic", ""), Change("migrated", "")
FROM_NOW_ON, BREAKING = Change("from now on", "", "reload"), Change("breaking", "", "reload")
MIGRATED_BUT_VALUES = Change("migrated", "", "reload")  # the column changes at once, and its values by a reload
REBUILD = Change("breaking", "", "rebuild")
OTHER_MEMBERS = replace(FROM_NOW_ON, other_members=True)
KEY_READ_DIFFERENTLY = replace(BREAKING, other_members=True)

# The class of an edit to each field of the specs. A field that is missing here counts as breaking, and fails a test.
# None: the field is compared by one of the functions below. What decides how a key is read is breaking there too.
CLASSES: Mapping[type, Mapping[str, Change | None]] = {
    TableSpec: {
        **dict.fromkeys(["description", "extras", "project", "stage", "active", "max_age"], COSMETIC),
        **dict.fromkeys(["max_deletes", "max_rejects", "on_rewrite", "lookback"], COSMETIC),
        **dict.fromkeys(["where", "deletes_missing", "deletes_where"], OTHER_MEMBERS),
        **dict.fromkeys(["changed_at", "sequence"], FROM_NOW_ON),
        "max_ahead": COSMETIC,
        **dict.fromkeys(["load", "watermark", "on_drift", "keeps_text"], None),
    },
    DatasetSpec: {
        **dict.fromkeys(["name", "description", "extras", "ready", "footer_count"], COSMETIC),
        **dict.fromkeys(["format", "delimiter", "quote", "encoding", "header", "sheet"], OTHER_MEMBERS),
        **dict.fromkeys(["skip_rows", "skip_footer", "null_values", "escape", "comment", "records"], OTHER_MEMBERS),
        **dict.fromkeys(["decimal", "timezone", "formulas"], FROM_NOW_ON),
    },
    ColumnSpec: {
        **dict.fromkeys(["description", "extras", "sensitive", "optional"], COSMETIC),
        **dict.fromkeys(["source", "expression", "formats", "normalize", "on_missing"], FROM_NOW_ON),
        **dict.fromkeys(["required", "allowed", "check"], FROM_NOW_ON),
        "as_of": MIGRATED,
        "from_source": REBUILD,  # what the earlier source said could outlast what the new one says
        **dict.fromkeys(["name", "type", "key", "hashed", "scd"], None),
    },
}
_READS_A_KEY = ("source", "expression", "formats", "normalize", "on_missing")
_KEY_TYPES_THAT_FOLLOW = {"decimal": ("int", "bigint", "decimal", "double"), "timezone": ("timestamp",)}
_SEED_NAMES = {"deletes_missing": "deletes=missing", "deletes_where": "deletes", "formats": "format", "extras": "x_*"}
_SHOWN_CHARACTERS = 60


def compare(old: TableDefinition, new: TableDefinition, spec: TableSpec, cyclic: bool = False) -> list[Change]:
    """Lists the differences. `old` has today's names; `cyclic` says that the table is among its own ancestors."""
    changes = list(_layout_changes(old, new, spec, cyclic))
    if old.settings is None:
        return [*changes, _as(OTHER_MEMBERS, "was loaded under another mapping")]
    if old.settings != new.settings:
        assert new.settings
        changes += _table_changes(old.settings, new.settings, spec, old.layout)
        changes += _source_changes(old.settings, new.settings, spec)
        changes += _reading_changes(old.settings["reading"], new.settings["reading"], new)
        changes += _column_changes(old, new, spec)
        changes += _later_source_changes(old, new, spec)
    if _reload_leaves_twins(new):
        return [_as(REBUILD, c.text) if c.kind == "breaking" and c.other_members else c for c in changes]
    return changes


def _reload_leaves_twins(table: TableDefinition) -> bool:
    """Whether the members of a key that was read differently would be in the way after a reload.

    Their hash keys would collide with the new ones. And nothing deletes what a later source cannot deliver again.
    """
    later = (table.settings or {}).get("later", {}).values()
    return table.layout.hashed or any(each["source"]["kind"] != "files" for each in later)


def _later_source_changes(old: TableDefinition, new: TableDefinition, spec: TableSpec) -> Iterator[Change]:
    assert old.settings and new.settings
    before, after = old.settings.get("later", {}), new.settings.get("later", {})
    for name in (name for name in before if name not in after):
        yield _as(REBUILD, f"no longer has '{name}' as a later source, and has members and values from it")
    for name, now in after.items():
        if (was := before.get(name)) is None:
            was_first = is_same_source(old.settings["source"], now["source"])
            moved = was_first and not is_same_source(old.settings["source"], new.settings["source"])
            yield (
                _as(REBUILD, f"'{name}' was its first source") if moved else _as(MIGRATED, f"gains the source '{name}'")
            )
            continue
        own = [
            *_source_changes(was, now, spec.for_source(name)),
            *_reading_changes(was["reading"], now["reading"], new),
        ]
        for field in (field for field in now["columns"] if field in was["columns"]):
            own += _edited_column(field, was["columns"][field], now["columns"][field], old, new)
        yield from (_as(change, f"{change.text} (from '{name}')") for change in own)


def _as(change: Change, text: str) -> Change:
    return replace(change, text=text)


def _layout_changes(old: TableDefinition, new: TableDefinition, spec: TableSpec, cyclic: bool) -> Iterator[Change]:
    """Finds what the stored table cannot be altered to."""
    was, now = old.layout, new.layout
    if was.load != now.load:
        yield _as(REBUILD, f"was loaded by {was.load} and is now {now.load}, which would lose or double stored rows")
    if FILE in (was.load, now.load):
        return
    if was.load == now.load == "merge" and set(was.key) != set(now.key):
        keys = f"had the business key {named(was.key)} and now has {named(now.key)}"
        yield _as(REBUILD, f"{keys}, which would mix up members")
    if was.surrogate and was.surrogate != now.surrogate:
        lost = f"no longer has the surrogate key {named([was.surrogate])}"
        yield _as(REBUILD, f"{lost}, which would strand references to it")
    elif was.surrogate and was.hashed != now.hashed:
        yield _as(REBUILD, f"its surrogate key is now a {'hash' if now.hashed else 'counter'}, which changes every key")
    elif now.surrogate and not was.surrogate:
        in_place = now.load == "merge" and now.surrogate not in was.types
        yield _as(MIGRATED if in_place else REBUILD, f"gains the surrogate key {named([now.surrogate])}")
    if dropped := [field for field in was.tracked if field not in now.tracked]:
        yield _as(REBUILD, f"kept the history of {named(dropped)} and no longer does, which would overwrite it")
    for role, name in was.audit.items():
        if now.audit.get(role, name) != name:
            yield _as(MIGRATED, f"the audit column '{name}' becomes '{now.audit[role]}'")
    for field in was.types:
        yield from _stored_column_changes(field, old, new, cyclic)


def _stored_column_changes(field: str, old: TableDefinition, new: TableDefinition, cyclic: bool) -> Iterator[Change]:
    was, now, name = old.layout, new.layout, named([field])
    parent, before, after = was.references.get(field), was.types[field], now.types[field]
    held_business, holds_business = (field in (each.business_key_references or ()) for each in (was, now))
    if parent != now.references.get(field):
        text = (
            f"what {name} refers to has changed, but its rows hold {f'keys of {parent}' if parent else 'plain values'}"
        )
        yield replace(BREAKING, text=text, fix="rebuild" if field in was.key else "full reload")
    elif held_business != holds_business:
        in_place = held_business and field not in was.key and not cyclic
        text = f"{name} now holds the {'business' if holds_business else 'surrogate'} key of {parent}"
        yield _as(MIGRATED if in_place else REBUILD, text)
        return
    declared = ((new.settings or {}).get("columns", {}).get(field) or {}).get("type")
    if declared and not _holds(after, before):
        yield _as(REBUILD, f"{name} is {before}, and changing it to {after} could lose stored values")


def _edits(old: Json, new: Json) -> list[str]:
    return [name for name in {**old, **new} if old.get(name) != new.get(name)]


def _edit(spec: type, name: str, old: Json, new: Json, of: str = "") -> Iterator[Change]:
    """Describes the edit of one field, with its class from `CLASSES`."""
    if change := CLASSES[spec].get(name, REBUILD):
        yield _as(change, _edit_text(name, old, new, of))


def _edit_text(name: str, old: Json, new: Json, of: str = "") -> str:
    return f"{_SEED_NAMES.get(name, name)}{of} was {_shown(old.get(name))} and is now {_shown(new.get(name))}"


def _shown(value: Any) -> str:
    if value is None:
        return "the default"
    if isinstance(value, list):
        nested = any(isinstance(item, list) for item in value)
        value = " + ".join("|".join(item) for item in value) if nested else "|".join(map(str, value))
    elif isinstance(value, dict):
        value = " ".join(f"{name}={item}" for name, item in value.items())
    text = " ".join(str(value).split(" ")) if isinstance(value, str) else str(value).lower()
    return f"'{text[:_SHOWN_CHARACTERS]}{'...' * (len(text) > _SHOWN_CHARACTERS)}'"


def _may_have_respelt(settings: Json, layout: StoredLayout) -> bool:
    """Whether a column has an inferred type that does not give back its text, as a decimal makes `5` into `5.00`."""
    inferred = (kind for field, kind in layout.types.items() if "type" not in settings["columns"].get(field, {}))
    return any(kind.startswith(("decimal", "double", "timestamp")) for kind in inferred)


def _table_changes(before: Json, after: Json, spec: TableSpec, layout: StoredLayout) -> Iterator[Change]:
    old, new = before["table"], after["table"]
    for name in _edits(old, new):
        text = _edit_text(name, old, new)
        if name == "load" and spec.target and before["target"]:
            yield _as(REBUILD, text)
        elif name == "watermark":
            yield _as(BREAKING if spec.load == "append" else MIGRATED, text)
        elif name == "on_drift":
            yield _as(FROM_NOW_ON if new.get(name) == "add" else COSMETIC, text)
        elif name == "keeps_text":
            gained = set(new.get(name, ())) - set(old.get(name, ()))
            text = "now keeps values as written, for the tables that it feeds"
            yield from [_as(FROM_NOW_ON, text)] if gained and _may_have_respelt(before, layout) else ()
        else:
            yield from _edit(TableSpec, name, old, new)
    if before["target"] and after["target"]:
        for name in _edits(before["target"], after["target"]):
            cosmetic = CLASSES[DatasetSpec].get(name) == COSMETIC
            text = _edit_text(name, before["target"], after["target"], " of the target")
            yield _as(COSMETIC if cosmetic else FROM_NOW_ON, text)


def is_same_source(old: Json, new: Json) -> bool:
    """Whether two `source` settings name the same rows, so that a watermark of one holds for the other."""
    if any(old.get(name) != new.get(name) for name in ("kind", "connection", "parameters", "tables")):
        return False
    if "query" not in old or "query" not in new:
        return str(old.get("path")).casefold() == str(new.get("path")).casefold()
    return old["query"] == new["query"] or _tables_named(old["query"]) == _tables_named(new["query"])


def _tables_named(query: str) -> set[tuple[str, str]] | None:
    from metaflow_dagster.metadata.placeholders import fill_sql, placeholder_names
    from metaflow_dagster.metadata.sql import tables_read

    filled = fill_sql(query, {name: f"_{name}" for name in placeholder_names(query)})
    for dialect in ("postgres", "tsql", "mysql", "oracle", "duckdb"):
        try:
            return {(schema.casefold(), name.casefold()) for schema, name in tables_read(filled, dialect)}
        except ValueError:
            continue
    return None


def _source_changes(before: Json, after: Json, spec: TableSpec) -> Iterator[Change]:
    old, new = before["source"], after["source"]
    text = f"its source was {_source_text(old)} and is now {_source_text(new)}"
    if old["kind"] == new["kind"] == "files":
        yield from _file_source_changes(old, new, text)
    elif not is_same_source(old, new):
        yield _other_source(spec, text, of_files="files" in (old["kind"], new["kind"]))
    elif old.get("query") != new.get("query"):
        yield _as(OTHER_MEMBERS, f"its query, {new['path']}, was edited")
    elif old != new:
        yield _as(COSMETIC, text)
    if old["kind"] == new["kind"] == "files" and old["parameters"] != new["parameters"]:
        moved = set(old["parameters"]) != set(new["parameters"])  # as when {table} gives way to its value
        yield _as(COSMETIC, text) if moved else _other_source(spec, text, of_files=True)


def _other_source(spec: TableSpec, text: str, of_files: bool) -> Change:
    if spec.load == "append" or spec.watermark:
        return _as(BREAKING, f"{text}, which could double or miss rows")
    return _as(REBUILD if of_files and spec.load != "merge" else OTHER_MEMBERS, text)


def _file_source_changes(old: Json, new: Json, text: str) -> Iterator[Change]:
    """Files are known by their content, so they can move, and staging can come and go, without loading twice."""
    if old["path_gives"] != new["path_gives"]:
        yield _as(REBUILD, f"{text}, which forms other deliveries")
    elif old.get("tables") != new.get("tables") and old["path"] != new["path"] and "{date}" not in new["path_gives"]:
        yield _as(REBUILD, f"{text}, and undated files cannot be followed through both at once")
    elif old.get("tables") != new.get("tables"):
        mapped = old.get("mapped_on_the_way") or new.get("mapped_on_the_way") or _scopes(new)
        yield _as(replace(MIGRATED_BUT_VALUES, other_members=True) if mapped else MIGRATED, text)
    elif (old["connection"], old["path"]) != (new["connection"], new["path"]):
        yield _as(MIGRATED, text)


def _scopes(source: Json) -> list[str]:
    return [name for name in source["path_gives"] if name != "{date}"]


def _source_text(source: Json) -> str:
    tables = ", ".join(source.get("tables", ()))
    if "path" not in source:
        return tables
    connection = "" if source["connection"] == "home" else f"{source['connection']}:"
    values = "".join(f" {name}={value}" for name, value in source["parameters"].items())
    return f"{connection}{source['path']}{values}{f' through {tables}' if tables else ''}"


def _reading_changes(old: Json, new: Json, table: TableDefinition) -> Iterator[Change]:
    key_kinds = {
        table.layout.types[field].partition("(")[0] for field in table.layout.key if field in table.layout.types
    }
    for name in _edits(old, new):
        if table.layout.load == "merge" and key_kinds & set(_KEY_TYPES_THAT_FOLLOW.get(name, ())):
            yield _as(KEY_READ_DIFFERENTLY, f"{_edit_text(name, old, new)}, so its key may be read differently")
        else:
            yield from _edit(DatasetSpec, name, old, new, " of the dataset")


def _column_changes(old: TableDefinition, new: TableDefinition, spec: TableSpec) -> Iterator[Change]:
    assert old.settings and new.settings
    before, after = old.settings["columns"], new.settings["columns"]
    for field, column in after.items():
        if field in before:
            yield from _edited_column(field, before[field], column, old, new)
        elif column.get("key") != "surrogate":
            of_a_new_source = column.get("from_source") not in (None, *old.settings.get("later", ()))
            yield _as(MIGRATED if of_a_new_source else MIGRATED_BUT_VALUES, f"gains the column '{column['name']}'")
    taken_by_a_rule = spec.rules or spec.on_drift == "add" or not spec.columns
    for field in (field for field in before if field not in after):
        text = f"no longer maps '{before[field]['name']}', which stays in the table"
        yield _as(MIGRATED_BUT_VALUES if taken_by_a_rule else MIGRATED, text)
    yield from _rule_changes(old, new)


def _rule_changes(was: TableDefinition, now: TableDefinition) -> Iterator[Change]:
    """Compares the `*` rows, with an eye on the columns that they have brought."""

    def telling(rules: Sequence[Json]) -> list[Json]:
        return [{n: v for n, v in rule.items() if CLASSES[ColumnSpec].get(n) != COSMETIC} for rule in rules]

    assert was.settings and now.settings
    old, new, declared = (
        was.settings["rules"],
        now.settings["rules"],
        {**was.settings["columns"], **now.settings["columns"]},
    )
    brought = {
        field: kind for field, kind in was.layout.types.items() if field not in declared and was.layout.load != FILE
    }
    edited = [rule for rule in new if rule not in old and "source" not in rule]
    untracked = any(rule.get("scd") != 2 for rule in edited) and set(brought) & set(was.layout.tracked)
    retyped = any(not _holds(rule["type"], kind) for rule in edited if "type" in rule for kind in brought.values())
    if untracked or retyped:
        yield _as(REBUILD, "its `*` rows no longer keep the history or the values of the columns that they bring")
    elif old != new:
        yield _as(COSMETIC if telling(old) == telling(new) else FROM_NOW_ON, "its `*` rows were edited")


def _holds(wider: str, kind: str) -> bool:
    return parse_type(wider).holds(parse_type(kind))


def _edited_column(field: str, old: Json, new: Json, was: TableDefinition, now: TableDefinition) -> Iterator[Change]:
    of, in_key = f" of '{new['name']}'", now.layout.load == "merge" and field in now.layout.key
    for name in _edits(old, new):
        text = _edit_text(name, old, new, of)
        if name == "name":
            same = old[name].casefold() == new[name].casefold()
            yield _as(COSMETIC if same else MIGRATED, f"'{old[name]}' is renamed to '{new[name]}'")
        elif name == "type":
            rekeyed = was.layout.business_key_references != now.layout.business_key_references and "parts" in new
            yield from () if rekeyed else _retyped(was.layout.types.get(field), new.get(name), text, in_key)
        elif name == "hash_of":
            if old.get("references") == new.get("references") and field not in (
                was.layout.business_key_references or ()
            ):
                yield _as(REBUILD, f"the keys in '{new['name']}' are now made in another way")
        elif name == "scd":
            if old.get(name) != 2:  # giving up history is found with the layout
                yield _as(MIGRATED_BUT_VALUES if new.get(name) == 2 else FROM_NOW_ON, text)
        elif _is_loosened(name, old.get(name), new.get(name)):
            yield _as(MIGRATED, f"lets more rows through: {text}")
        elif name == "key":
            yield _as(FROM_NOW_ON, text)
        elif name == "references" or (name == "source" and "parts" in old and "parts" in new):
            continue
        elif name == "parts":
            yield from _part_changes(old, new, in_key) if old.get("references") == new.get("references") else ()
        elif in_key and name in _READS_A_KEY and not _only_gains_alternatives(old.get(name), new.get(name), name):
            yield _as(KEY_READ_DIFFERENTLY, f"{text}, so its key may be read differently")
        else:
            yield from _edit(ColumnSpec, name, old, new, of)


def _is_loosened(name: str, old: Any, new: Any) -> bool:
    """Whether a quality rule has gone, or allows all that it did. The stored rows then keep to it as they are."""
    if name == "allowed" and old and new:
        return set(old) <= set(new)
    return name in ("required", "allowed", "check") and not new


def _only_gains_alternatives(old: Any, new: Any, name: str) -> bool:
    """Whether all that could be read before is still read in the same way: alternatives are tried in order."""
    if name == "source" and old and new and len(old) == len(new):
        return all(set(was) <= set(now) for was, now in zip(old, new, strict=True))
    return name == "formats" and bool(old and new) and new[: len(old)] == old


def _retyped(stored: str | None, declared: str | None, text: str, in_key: bool) -> Iterator[Change]:
    """A narrower type is found with the layout. Text is wider than all, but keeps `007` where a number made it 7."""
    if stored and declared and not _holds(declared, stored):
        return
    if not _becomes_text(stored, declared):
        yield _as(MIGRATED, text)
    elif in_key:
        yield _as(KEY_READ_DIFFERENTLY, f"{text}, so its key would be read differently")
    else:
        yield _as(MIGRATED_BUT_VALUES, text)


def _becomes_text(old: str | None, new: str | None) -> bool:
    return bool(old and new and parse_type(old).kind != TEXT.kind and parse_type(new).kind == TEXT.kind)


def _part_changes(old: Json, new: Json, in_key: bool) -> Iterator[Change]:
    """Compares how a reference finds its parent: which source column gives which part of the key, and as what."""
    before, after, name, parent = old["parts"], new["parts"], new["name"], new["references"]
    breaking = KEY_READ_DIFFERENTLY if in_key else BREAKING
    if set(before) != set(after):
        yield _as(breaking, f"'{name}' refers to {parent}, whose business key has changed")
        return
    if any(before[part]["source"] != after[part]["source"] for part in after):
        if old.get("source") == new.get("source"):
            yield _as(breaking, f"'{name}' gives the key of {parent} by position, and its parts are in another order")
        else:
            sources = [[each[part]["source"] or () for part in after] for each in (before, after)]
            kept = _only_gains_alternatives(sources[0], sources[1], "source")
            yield _as(breaking if in_key and not kept else FROM_NOW_ON, _edit_text("source", old, new, f" of '{name}'"))
    for was, now in ((before[part], after[part]) for part in after):
        stored, declared = was.get("type", was.get("stored_type")), now.get("type")
        for setting in set(_edits(was, now)) - {"source", "stored_type"}:
            harmless = setting == "type" and not (
                _becomes_text(stored, declared) or (stored and declared and not _holds(declared, stored))
            )
            if not (harmless or _only_gains_alternatives(was.get(setting), now.get(setting), setting)):
                yield _as(breaking, f"'{name}' refers to {parent}, whose key would be read differently")


@dataclass(frozen=True)
class Assessment:
    """How a table stands against today's seeds."""

    spec: TableSpec
    unapplied: Sequence[Change] = ()  # since the table was last migrated
    outdated: Sequence[Change] = ()  # what its loads were made without, and a reload or a rebuild would bring
    outdated_loads: int = 0
    needs_migration: bool = False

    @property
    def changes(self) -> list[Change]:
        return list(dict.fromkeys([*self.unapplied, *self.outdated]))

    @property
    def breaking(self) -> list[Change]:
        """The changes that hold the table. One that concerns only how rows are read needs a load to be held for."""
        in_its_columns = (change for change in self.unapplied if change.fix in ("full reload", "rebuild"))
        return [change for change in dict.fromkeys([*in_its_columns, *self.outdated]) if change.kind == "breaking"]

    @property
    def fix(self) -> Fix:
        fixes = {change.fix for change in (*self.breaking, *self.outdated)}
        order: tuple[Fix, ...] = ("rebuild", "full reload", "reload")
        return next((fix for fix in order if fix in fixes), "none")

    def why_held(self) -> str:
        return f"{self.spec.place}: {self.spec.name}: {'; '.join(change.text for change in self.breaking)}."

    def require_loadable(self, reloading: bool = False) -> None:
        """Holds the table if a change is breaking, unless it is being reloaded and that is enough."""
        if self.breaking and not (reloading and self.fix != "rebuild"):
            remedy = command("rebuild" if self.fix == "rebuild" else "reload", self.spec.name)
            raise Held(f"{self.why_held()} Change it back, or run `{remedy}`.")


def assess(definitions: Definitions, table: str) -> Assessment:
    """Compares today's definition with the stored one, and with those under which the table's rows were loaded."""
    catalog, history = definitions.catalog, definitions.history(table)
    spec, stored = catalog.table(table), definitions.stored(table)
    if stored is None:
        return Assessment(spec)
    today, cyclic = definitions.of(table), spec.name in reach(catalog.parents(table), catalog.parents)
    renamed = [_as(MIGRATED, f"is renamed from {former}") for former in filter(None, [definitions.former_name(table)])]
    unapplied = renamed + compare(stored, today, spec, cyclic)
    outdated: list[Change] = []
    count = 0
    for alike in history.by_definition(spec.load in ("replace", "consolidate")):
        then = definitions.stored(table, alike[0])
        changes = compare(then, today, spec, cyclic) if then and then.settings != today.settings else []
        changes += _looked_up_too_early(definitions, spec, alike[0])
        if found := _left_in_rows(changes, alike):
            outdated, count = outdated + found, count + sum(load.outcome == "loaded" for load in alike)
    current = history.records[-1].definition == today.settings and not unapplied
    return Assessment(spec, unapplied, list(dict.fromkeys(outdated)), count, not current)


def _looked_up_too_early(definitions: Definitions, spec: TableSpec, load: Load) -> Iterator[Change]:
    """Find the parents that have had other members since this load, which rejected the missing ones or made them -1."""
    for column in (column for column in spec.references if column.on_missing in ("unknown", "reject")):
        later = takewhile(
            lambda record: record.id > load.id, reversed(definitions.history(column.references or "").records)
        )
        if column.references != spec.name and any(record.other_members for record in later):
            yield _as(FROM_NOW_ON, f"'{column.name}' was looked up when {column.references} had other members")


def _left_in_rows(changes: list[Change], loads: list[Load]) -> list[Change]:
    """Picks the changes that these loads' rows have missed. Bad rows may fit once a column is wider or gone."""
    found = [change for change in changes if change.fix != "none"]
    if not found and any(load.counts.rejected for load in loads):
        may_fit = (
            change for change in changes if change.text.startswith(("type of", "no longer maps", "lets more rows"))
        )
        return [_as(MIGRATED_BUT_VALUES, f"{change.text}, so rows in quarantine may fit now") for change in may_fit]
    return found
