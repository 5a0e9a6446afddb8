"""Compares a table's columns: their settings in columns.csv, the `*` rows, and what each stored column holds."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from metaflow_dagster.frames.names import named
from metaflow_dagster.metadata.column_types import TEXT, parse_type
from metaflow_dagster.metadata.specs import ColumnSpec, TableSpec
from metaflow_dagster.tables.changes import (
    BREAKING,
    CLASSES,
    COSMETIC,
    FROM_NOW_ON,
    KEY_READ_DIFFERENTLY,
    MIGRATED,
    MIGRATED_BUT_VALUES,
    REBUILD,
    Change,
    edit_of,
    edit_text,
    edited_names,
    worded,
)
from metaflow_dagster.tables.definition import Json, TableDefinition
from metaflow_dagster.tables.layout import FILE

_READS_A_KEY = ("source", "expression", "formats", "normalize", "on_missing")


def column_changes(old: TableDefinition, new: TableDefinition, spec: TableSpec) -> Iterator[Change]:
    """Finds the columns that were added, edited or taken out."""
    assert old.settings and new.settings
    before, after = old.settings["columns"], new.settings["columns"]
    for field, column in after.items():
        if field in before:
            yield from edited_column(field, before[field], column, old, new)
        elif column.get("key") != "surrogate":
            of_a_new_source = column.get("from_source") not in (None, *old.settings.get("later", ()))
            yield worded(MIGRATED if of_a_new_source else MIGRATED_BUT_VALUES, f"gains the column '{column['name']}'")
    taken_by_a_rule = spec.rules or spec.on_drift == "add" or not spec.columns
    for field in (field for field in before if field not in after):
        text = f"no longer maps '{before[field]['name']}', which stays in the table"
        yield worded(MIGRATED_BUT_VALUES if taken_by_a_rule else MIGRATED, text)
    unmapped = [field for field in old.layout.tracked if field not in after]
    if taken_by_a_rule and unmapped and not any(rule.scd == 2 for rule in spec.rules):
        text = f"kept the history of {named(unmapped)} and no longer does, since `*` or on_drift=add now takes it"
        yield worded(REBUILD, text)
    yield from _rule_changes(old, new)


def stored_column_changes(field: str, old: TableDefinition, new: TableDefinition, cyclic: bool) -> Iterator[Change]:
    """Finds whether the values in a stored column still mean what the seeds say, and fit their type."""
    was, now, name = old.layout, new.layout, named([field])
    parent, before, after = was.references.get(field), was.types[field], now.types[field]
    held_business, holds_business = (field in (each.business_key_references or ()) for each in (was, now))
    if parent != now.references.get(field):
        text = (
            f"what {name} refers to has changed, but its rows hold {f'keys of {parent}' if parent else 'plain values'}"
        )
        if parent and field in now.references:
            text += f" (if that is now called {now.references[field]}, say so with renamed_from in tables.csv)"
        # A reload of a `merge` table keeps a deleted row, with its old values, for each member that it no longer gives.
        yield replace(BREAKING, text=text, fix="rebuild" if was.load == "merge" else "full reload")
    elif held_business != holds_business:
        in_place = held_business and field not in was.key and not cyclic
        text = f"{name} now holds the {'business' if holds_business else 'surrogate'} key of {parent}"
        yield worded(MIGRATED if in_place else REBUILD, text)
        return
    declared = ((new.settings or {}).get("columns", {}).get(field) or {}).get("type")
    if declared and not _holds(after, before):
        yield worded(REBUILD, f"{name} is {before}, and changing it to {after} could lose stored values")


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
        yield worded(REBUILD, "its `*` rows no longer keep the history or the values of the columns that they bring")
    elif old != new:
        yield worded(COSMETIC if telling(old) == telling(new) else FROM_NOW_ON, "its `*` rows were edited")


def _holds(wider: str, kind: str) -> bool:
    return parse_type(wider).holds(parse_type(kind))


def edited_column(field: str, old: Json, new: Json, was: TableDefinition, now: TableDefinition) -> Iterator[Change]:
    """Compares the settings of one column."""
    of, in_key = f" of '{new['name']}'", now.layout.load == "merge" and field in now.layout.key
    for name in edited_names(old, new):
        text = edit_text(name, old, new, of)
        if name == "name":
            same = old[name].casefold() == new[name].casefold()
            yield worded(COSMETIC if same else MIGRATED, f"'{old[name]}' is renamed to '{new[name]}'")
        elif name == "type":
            rekeyed = was.layout.business_key_references != now.layout.business_key_references and "parts" in new
            yield from () if rekeyed else _retyped(was.layout.types.get(field), new.get(name), text, in_key)
        elif name == "hash_of":
            if old.get("references") == new.get("references") and field not in (
                was.layout.business_key_references or ()
            ):
                yield worded(REBUILD, f"the keys in '{new['name']}' are now made in another way")
        elif name == "scd":
            if old.get(name) != 2:  # giving up history is found with the layout
                yield worded(MIGRATED_BUT_VALUES if new.get(name) == 2 else FROM_NOW_ON, text)
        elif _is_loosened(name, old.get(name), new.get(name)):
            yield worded(MIGRATED, f"lets more rows through: {text}")
        elif name == "key":
            yield worded(FROM_NOW_ON, text)
        elif name == "references" or (name == "source" and "parts" in old and "parts" in new):
            continue
        elif name == "parts":
            yield from _part_changes(old, new, in_key) if old.get("references") == new.get("references") else ()
        elif in_key and name in _READS_A_KEY and not _only_gains_alternatives(old.get(name), new.get(name), name):
            yield worded(KEY_READ_DIFFERENTLY, f"{text}, so its key may be read differently")
        else:
            yield from edit_of(ColumnSpec, name, old, new, of)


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
    """Gives the class of a change to a column's type.

    A narrower type is found with the layout. Text is wider than all, but keeps `007` where a number made it 7.
    """
    if stored and declared and not _holds(declared, stored):
        return
    if not _becomes_text(stored, declared):
        yield worded(MIGRATED, text)
    elif in_key:
        yield worded(KEY_READ_DIFFERENTLY, f"{text}, so its key would be read differently")
    else:
        yield worded(MIGRATED_BUT_VALUES, text)


def _becomes_text(old: str | None, new: str | None) -> bool:
    return bool(old and new and parse_type(old).kind != TEXT.kind and parse_type(new).kind == TEXT.kind)


def _part_changes(old: Json, new: Json, in_key: bool) -> Iterator[Change]:
    """Compares how a reference finds its parent: which source column gives which part of the key, and as what."""
    before, after, name, parent = old["parts"], new["parts"], new["name"], new["references"]
    breaking = KEY_READ_DIFFERENTLY if in_key else BREAKING
    if set(before) != set(after):
        yield worded(breaking, f"'{name}' refers to {parent}, whose business key has changed")
        return
    if any(before[part]["source"] != after[part]["source"] for part in after):
        if old.get("source") == new.get("source"):
            yield worded(
                breaking, f"'{name}' gives the key of {parent} by position, and its parts are in another order"
            )
        else:
            sources = [[each[part]["source"] or () for part in after] for each in (before, after)]
            kept = _only_gains_alternatives(sources[0], sources[1], "source")
            yield worded(
                breaking if in_key and not kept else FROM_NOW_ON, edit_text("source", old, new, f" of '{name}'")
            )
    for was, now in ((before[part], after[part]) for part in after):
        stored, declared = was.get("type", was.get("stored_type")), now.get("type")
        for setting in set(edited_names(was, now)) - {"source", "stored_type"}:
            harmless = setting == "type" and not (
                _becomes_text(stored, declared) or (stored and declared and not _holds(declared, stored))
            )
            if not (harmless or _only_gains_alternatives(was.get(setting), now.get(setting), setting)):
                yield worded(breaking, f"'{name}' refers to {parent}, whose key would be read differently")
