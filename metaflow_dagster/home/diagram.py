"""Draws tables, references and lineage as a Mermaid flowchart."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.metadata.specs import TableSpec

# All but letters, digits, and one of `_. ` between two of them: Mermaid and its Markdown read the rest as marks.
_MARKS = re.compile(r"(?<![^\W_])[_. ]|[_. ](?![^\W_])|[^\w. ]")


def diagram(catalog: Catalog, select: Sequence[str] = ()) -> str:
    """Draws the selected tables with what they read and refer to. Solid arrows carry rows; dotted ones refer."""
    tables = catalog.select(select)
    neighbours = (name for table in tables for name in (*catalog.sources(table.name), *catalog.parents(table.name)))
    names = dict.fromkeys([*(table.name for table in tables), *neighbours])
    nodes = {name: f"t{n}" for n, name in enumerate(names)}
    read = dict.fromkeys(dataset.name for table in tables for dataset in table.datasets)
    datasets = {name: f"d{n}" for n, name in enumerate(read)}
    lines = [
        *(f'{node}[/"{_label(name)}"/]' for name, node in datasets.items()),
        *_schemas(catalog, nodes),
        *(line for table in tables for line in _arrows(catalog, table, nodes, datasets)),
    ]
    return "flowchart LR\n" + "".join(f"  {line}\n" for line in lines)


def _schemas(catalog: Catalog, nodes: dict[str, str]) -> Iterator[str]:
    by_schema: dict[str, list[TableSpec]] = defaultdict(list)
    for name in nodes:
        by_schema[name.partition(".")[0]].append(catalog.tables[name])
    for n, (schema, tables) in enumerate(by_schema.items()):
        yield f'subgraph s{n}["{_label(schema)}"]'
        for table in tables:
            label = f'"{_label(table.name)}<br>{"versioned" if table.versioned else table.load}"'
            yield f"  {nodes[table.name]}" + (f"[/{label}/]" if table.target else f"[{label}]")
        yield "end"


def _arrows(catalog: Catalog, table: TableSpec, nodes: dict[str, str], datasets: dict[str, str]) -> Iterator[str]:
    node = nodes[table.name]
    for dataset in table.datasets:
        yield f"{datasets[dataset.name]} --> {node}"
    for source in catalog.sources(table.name):
        yield f"{nodes[source]} --> {node}"
    for column in table.references:
        label = _label(column.name + (f" as of {column.as_of}" if column.as_of else ""))
        yield f'{node} -. "{label}" .-> {nodes[str(column.references)]}'


def _label(text: str) -> str:
    """Escapes text for a Mermaid label."""
    return _MARKS.sub(lambda mark: f"#{ord(mark[0])};", text)
