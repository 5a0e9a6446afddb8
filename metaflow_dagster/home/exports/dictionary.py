"""Writes a data dictionary in Markdown: each table's grain, columns, rules, lineage and profile."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from metaflow_dagster.conform.sensitivity import Sensitivity
from metaflow_dagster.home import markdown
from metaflow_dagster.home.descriptions import audit_descriptions, grain
from metaflow_dagster.home.diagram import diagram
from metaflow_dagster.home.exports.files import GENERATED_NOTICE, Exported, write_export
from metaflow_dagster.home.profile import ColumnProfile, profile
from metaflow_dagster.ledger.ledger import Ledger
from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.metadata.name_checks import VIEW_SUFFIX, has_current_view
from metaflow_dagster.metadata.secrets import MASK
from metaflow_dagster.metadata.source_cells import format_source
from metaflow_dagster.metadata.specs import ColumnSpec, TableSpec
from metaflow_dagster.tables.sensitivity import sensitivity

_HISTORY = {0: "keeps its first value", 2: "keeps history"}


def export_dictionary(catalog: Catalog, ledger: Ledger, select: Sequence[str], path: Path) -> Exported:
    """Writes the dictionary of the selected tables. Those that are loaded are profiled."""
    tables, marks = catalog.select(select), sensitivity(catalog, ledger)
    audit = [(markdown.code(name), markdown.text(text)) for name, text in audit_descriptions(catalog.settings).items()]
    parts = [
        f"<!-- {GENERATED_NOTICE} -->",
        "# Data dictionary",
        "Solid arrows carry rows, and dotted ones are references.",
        markdown.block(diagram(catalog, select).rstrip(), "mermaid"),
        *(part for table in tables for part in _TableSection(catalog, ledger, marks, table).parts()),
        *_views(catalog, [table.name for table in tables]),
        "## Audit columns",
        "A table has those of these that its kind of load needs. The profiles cover old versions and deleted rows too.",
        markdown.table(["Column", "Meaning"], audit),
    ]
    write_export(path, "\n\n".join(filter(None, parts)) + "\n")
    return Exported(path, tuple(table.name for table in tables))


def _views(catalog: Catalog, tables: Sequence[str]) -> Iterator[str]:
    if views := [view for view in catalog.views if set(view.reads) <= set(tables)]:
        yield "## Views"
        rows = [
            (markdown.cell(v.name), markdown.text(v.description), ", ".join(map(markdown.cell, v.reads))) for v in views
        ]
        yield markdown.table(["View", "Description", "Reads"], rows)


class _TableSection:
    """One table's section of the dictionary."""

    def __init__(self, catalog: Catalog, ledger: Ledger, marks: Sensitivity, table: TableSpec) -> None:
        self._catalog, self._sensitivity, self._table = catalog, marks, table
        self._history = ledger.history(table.name)
        is_stored = not table.target and ledger.warehouse.describe(table.name) is not None
        profiles = profile(ledger.warehouse, catalog.settings, table, self._is_sensitive) if is_stored else ()
        self._profiles = {each.column.casefold(): each for each in profiles}

    def parts(self) -> Iterator[str]:
        """Yields the section's paragraphs."""
        table = self._table
        yield f"## {markdown.text(table.name)}"
        yield markdown.text(table.description)
        yield "\n".join(f"- **{label}:** {text}" for label, text in self._summary() if text)
        declared = {column.name.casefold(): column for column in table.columns}
        undeclared = [ColumnSpec(each.column) for name, each in self._profiles.items() if name not in declared]
        header = ["Column", "Type", "Description", "Rules", "From", "NULL", "Distinct", "Lowest", "Highest"]
        if rows := [self._row(column) for column in (*table.columns, *undeclared)]:
            yield markdown.table(header, rows)
        if checks := self._catalog.checks(table.name):
            rows = [
                [markdown.cell(c.name), markdown.text(c.description), c.severity, markdown.cell(c.sql)] for c in checks
            ]
            yield markdown.table(["Check", "Description", "Severity", "Query"], rows)

    def _summary(self) -> Iterator[tuple[str, str]]:
        """Yields the labels and texts of the list under the heading."""
        table, catalog, last = self._table, self._catalog, self._history.last
        yield "Grain", markdown.text(grain(table))
        yield (
            "Live, current rows",
            markdown.code(table.name + VIEW_SUFFIX) * (has_current_view(table) and not table.target),
        )
        yield "Written to", markdown.code(table.target.path) if table.target else ""
        yield (
            "Reads",
            _listed([*(f"{d.connection.name}: {d.path}" for d in table.datasets), *catalog.sources(table.name)]),
        )
        yield "Only rows where", markdown.code(table.where or "")
        yield "Refers to", _listed(catalog.parents(table.name))
        yield "Feeds", _listed(catalog.dependents(table.name))
        yield "Referred to by", _listed(catalog.children(table.name))
        rows = f"{self._history.rows:,} rows" if self._history.rows is not None else "rows"
        yield "Loaded", f"{rows}, last on {last.loaded_at:%Y-%m-%d at %H:%M} UTC" if last else "not yet"

    def _row(self, column: ColumnSpec) -> list[str]:
        measured = self._profiles.get(column.name.casefold())
        kind = str(column.type or (measured.type if measured else ""))
        origin = column.expression or format_source(column.source)
        described = [
            markdown.cell(column.name),
            kind,
            markdown.text(column.description),
            "; ".join(self._rules(column)),
        ]
        return [*described, markdown.cell(origin) if origin else "", *_profile_cells(measured)]

    def _rules(self, column: ColumnSpec) -> Iterator[str]:
        sensitive = self._is_sensitive(column.name)
        allowed = markdown.cell(MASK) if sensitive else ", ".join(map(markdown.cell, column.allowed))
        rules = [
            column.key and f"{'hash' if column.hashed else column.key} key",
            column.references and f"refers to {markdown.cell(column.references)}",
            column.as_of and f"as of {markdown.cell(column.as_of)}",
            _HISTORY.get(column.scd),
            column.required and "required",
            column.allowed and f"one of {allowed}",
            column.check and markdown.cell(column.check),
            column.normalize and f"normalized by {', '.join(column.normalize)}",
            sensitive and "sensitive",
        ]
        return (rule for rule in rules if isinstance(rule, str) and rule)

    def _is_sensitive(self, column: str) -> bool:
        return self._sensitivity.of_column(self._table.name, column)


def _profile_cells(measured: ColumnProfile | None) -> list[str]:
    if measured is None:
        return [""] * 4
    ends = ("" if value is None else markdown.cell(value) for value in (measured.low, measured.high))
    share = f"{measured.null_share:.0%}"
    if 0 < measured.nulls < measured.rows:  # 0% and 100% must mean none and all
        share = {"0%": "<1%", "100%": ">99%"}.get(share, share)
    return [share, f"{measured.distinct:,}", *ends]


def _listed(names: Iterable[str]) -> str:
    return ", ".join(map(markdown.code, names))
