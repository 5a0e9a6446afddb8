"""The four classes of change, and the class of each field of the seeds. `comparison.py` finds the changes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from metaflow_dagster.metadata.specs import ColumnSpec, DatasetSpec, TableSpec
from metaflow_dagster.tables.definition import Json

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
# None: a function in comparison.py or column_changes.py decides. So it does for what changes how a key is read.
CLASSES: Mapping[type, Mapping[str, Change | None]] = {
    TableSpec: {
        **dict.fromkeys(["description", "extras", "project", "stage", "active", "max_age"], COSMETIC),
        **dict.fromkeys(["max_deletes", "max_rejects", "on_rewrite", "lookback"], COSMETIC),
        **dict.fromkeys(["where", "deletes_missing", "deletes_where"], OTHER_MEMBERS),
        **dict.fromkeys(["changed_at", "sequence"], FROM_NOW_ON),
        "max_ahead": COSMETIC,
        "changes": MIGRATED,  # the next load is a whole copy
        **dict.fromkeys(["load", "watermark", "on_drift", "keeps_text"], None),
    },
    DatasetSpec: {
        **dict.fromkeys(["name", "description", "extras", "ready", "footer_count", "asset"], COSMETIC),
        "retention": COSMETIC,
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
_SEED_NAMES = {"deletes_missing": "deletes=missing", "deletes_where": "deletes", "formats": "format", "extras": "x_*"}
_SHOWN_CHARACTERS = 60


def worded(change: Change, text: str) -> Change:
    """Gives a change of this class with its description."""
    return replace(change, text=text)


def edited_names(old: Json, new: Json) -> list[str]:
    """Lists the settings that differ."""
    return [name for name in {**old, **new} if old.get(name) != new.get(name)]


def edit_of(spec: type, name: str, old: Json, new: Json, of: str = "") -> Iterator[Change]:
    """Describes the edit of one field, with its class from `CLASSES`."""
    if change := CLASSES[spec].get(name, REBUILD):
        yield worded(change, edit_text(name, old, new, of))


def edit_text(name: str, old: Json, new: Json, of: str = "") -> str:
    """Words an edit: "NAME was ... and is now ..."."""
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
