"""What the sensor needs of the seeds: whether they have changed, and how to show that they are broken."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from hashlib import sha256

import dagster as dg

from metaflow_dagster.errors import MetadataError
from metaflow_dagster.home import markdown
from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.metadata.secrets import safe_url
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.orchestration.names import DagsterNames
from metaflow_dagster.orchestration.reporting.checks import Finding, evaluation
from metaflow_dagster.orchestration.source_polling import Listing

ADVICE = "The seeds have problems, and nothing loads until they are fixed."
_ASSET, _CHECK, _HEADLINE = "seeds_have_problems", "seeds", "The seeds have problems"


def digest(*parts: object) -> str:
    return sha256(repr(parts).encode()).hexdigest()[:12]


def version(seeds: Catalog | MetadataError) -> str:
    """Gives a digest that changes whenever the definitions would."""
    return digest(seeds.fingerprint, list(seeds.tables)) if isinstance(seeds, Catalog) else digest(str(seeds))


def table_digests(catalog: Catalog) -> dict[str, str]:
    """Gives, for each active table, a digest of all in the seeds that its load depends on."""
    shared = safe_url(catalog.settings.warehouse), dict(catalog.settings.audit_columns)
    return {table.name: digest(shared, _comparable(table)) for table in catalog.select(())}


def unharvested(catalog: Catalog, wildcards: Iterable[TableSpec], listings: Mapping[str, Listing]) -> list[str]:
    """Lists the tables of `schema.*` rows that have files, and that the catalog lacks or has in another case."""
    known = {name.casefold(): table for name, table in catalog.tables.items()}
    found: set[str] = set()
    for wildcard in wildcards:
        if not isinstance(files := listings.get(wildcard.name), list):
            continue
        names = {wildcard.name[:-1] + file.parameters["table"] for file in files}
        spellings = Counter(map(str.casefold, names))
        for name in names:
            table = known.get(name.casefold())
            if not table or (
                table.place == wildcard.place and spellings[name.casefold()] != (len(table.case_collisions) or 1)
            ):
                found.add(name)
    return sorted(found)


def problems_asset(error: MetadataError, names: DagsterNames) -> dg.AssetsDefinition:
    """Builds the asset that takes the place of the tables while the seeds are broken."""

    @dg.asset(
        key=names.key(_ASSET),
        description=f"{ADVICE}\n\n{markdown.block(str(error))}",
        check_specs=[dg.AssetCheckSpec(_CHECK, asset=names.key(_ASSET), description="Fails while they are broken.")],
    )
    def seeds() -> Iterator[dg.AssetCheckResult]:
        yield dg.AssetCheckResult(passed=False, description=_HEADLINE, metadata={_HEADLINE: str(error)})
        raise dg.Failure(str(error))

    return seeds


def problems_check(error: MetadataError, names: DagsterNames) -> dg.AssetCheckEvaluation:
    return evaluation(names.key(_ASSET), _CHECK, [Finding(_HEADLINE, str(error), is_error=True)])


def _comparable(value: object) -> object:
    """Gives a spec's values without secrets, and without line numbers, which move when another table is edited."""
    if is_dataclass(value):
        return [_comparable(getattr(value, each.name)) for each in fields(value) if each.compare and each.repr]
    return [_comparable(item) for item in value] if isinstance(value, tuple) else value
