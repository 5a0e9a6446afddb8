"""Writes the reference tables of docs/seeds.md: `python -m metaflow_dagster.metadata.manual docs/seeds.md`."""

import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from metaflow_dagster.metadata.column_types import TYPE_NAMES
from metaflow_dagster.metadata.seed_files import SEED_FILES, Field
from metaflow_dagster.metadata.settings import SETTINGS

_REGION = re.compile(r"(<!-- generated: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)


def sections() -> dict[str, str]:
    """Returns the Markdown of each generated region, by the name in its `<!-- generated: NAME -->` marker."""
    seeds = {file: f"{seed.purpose}\n\n{_fields('Column', seed.fields)}" for file, seed in SEED_FILES.items()}
    return seeds | {"settings.toml": _fields("Setting", SETTINGS), "types": _types()}


def refreshed(page: str) -> str:
    """Returns the page with each generated region rewritten."""
    return _REGION.sub(lambda region: f"{region[1]}{sections()[region[2]]}{region[3]}", page)


def _fields(kind: str, fields: Iterable[Field]) -> str:
    rows = [(f"`{field.name}`{' (required)' if field.required else ''}", field.meaning) for field in fields]
    return _table((kind, "Meaning"), rows)


def _types() -> str:
    spellings: dict[str, list[str]] = defaultdict(list)
    for name, type_ in TYPE_NAMES.items():
        others = spellings["decimal(p,s)" if type_.kind == "decimal" and not type_.precision else str(type_)]
        others += [f"`{name}`"] if name != type_.kind else []
    return _table(("Type", "Also spelt"), [(f"`{name}`", ", ".join(others)) for name, others in spellings.items()])


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = ([cell.replace("|", "\\|") for cell in row] for row in (header, ["---"] * len(header), *rows))
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(refreshed(path.read_text(encoding="utf-8")), encoding="utf-8", newline="\n")
