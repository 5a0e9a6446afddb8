"""`mfd migrate`: opens the origin and the destination. `repairs/migrate.py` does the copying."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from metaflow_dagster.errors import Refused, UsageError
from metaflow_dagster.frames.work_folder import work_folder, working_in
from metaflow_dagster.home.runs import open_loader, open_warehouse_or_empty, run_options
from metaflow_dagster.loading.results import OnProgress
from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.metadata.secrets import safe_url
from metaflow_dagster.metadata.urls import warehouse_url
from metaflow_dagster.metadata.variables import Variables
from metaflow_dagster.repairs.migrate import Migrated, Migration


def migrate(catalog: Catalog, to: str, dry_run: bool, progress: OnProgress | None) -> Migrated:
    """Copies the warehouse to the URL `to`, which may use `${VARIABLES}`."""
    old = catalog.settings
    try:
        new = replace(old, warehouse=warehouse_url(Variables(old.home).expand(to), old.home))
    except ValueError as error:
        raise UsageError(f"The destination cannot be used: {error}") from None
    if safe_url(new.warehouse) == safe_url(old.warehouse):
        raise UsageError("That is this home's warehouse already. Give the URL of an empty database to copy it to.")
    with open_loader(catalog, run_options({}, progress), create=False) as loader, working_in(old.home):
        if not loader.ledger.exists:
            raise Refused("Nothing has been loaded, so there is nothing to copy. Just set warehouse in settings.toml.")
        with (
            # A home's .mfd holds the lock and the spilled rows of one DuckDB file, so the destination gets its own.
            TemporaryDirectory(prefix="spool-", dir=work_folder(old.home)) as folder,
            open_warehouse_or_empty(replace(new, home=Path(folder)), progress, create=not dry_run) as destination,
        ):
            return Migration(loader, destination, new).run(dry_run)
