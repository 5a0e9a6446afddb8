"""Holds a delivery that would delete too much."""

from collections.abc import Collection
from shlex import quote

from metaflow_dagster.errors import Held
from metaflow_dagster.metadata.specs import TableSpec

GUARD = "max_deletes"
_USUAL_COUNT, _USUAL_SHARE = 10, 0.3


def guard_deletes(spec: TableSpec, place: str, deleted: int, live: int, accepted: Collection[str]) -> None:
    if spec.max_deletes:
        too_many = not spec.max_deletes.allows(deleted, live)
    elif spec.deletes_missing:
        too_many = deleted >= live or deleted > max(_USUAL_COUNT, _USUAL_SHARE * live)
    else:
        too_many = spec.load != "merge" and deleted >= live
    if deleted > 0 and too_many and GUARD not in accepted:
        what = "delete" if spec.load == "merge" else "remove"
        raise Held(
            f"{place} would {what} {deleted:,} of the {live:,} rows that it speaks for in {spec.name}. If it is "
            f"complete, run `mfd accept {quote(spec.name)}` or raise max_deletes; if not, mend it or "
            f"`mfd skip {quote(spec.name)}`.",
            GUARD,
        )
