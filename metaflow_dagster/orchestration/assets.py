"""A table as an asset that can be materialized, and as a plain op."""

from collections.abc import Iterator, Sequence

import dagster as dg

from metaflow_dagster.home import scheduling
from metaflow_dagster.home.runs import with_hooks
from metaflow_dagster.loading.results import RunResult
from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.orchestration.asset_specs import table_spec
from metaflow_dagster.orchestration.names import DagsterNames
from metaflow_dagster.orchestration.reporting.checks import DELIVERIES_CHECK, check_specs
from metaflow_dagster.orchestration.reporting.materializations import Metadata
from metaflow_dagster.orchestration.runs import OpRun, combine_results, op_run


def table_asset(table: TableSpec, catalog: Catalog, names: DagsterNames) -> dg.AssetsDefinition:
    """Builds the asset whose materialization loads the table.

    The op is wired by hand, since `@asset` would name its inputs after keys that may hold any character.
    """
    spec = table_spec(table, catalog, names)
    inputs = {f"after_{number}": dep.asset_key for number, dep in enumerate(spec.deps)}
    checks = {f"check_{number}": check for number, check in enumerate(check_specs(table, catalog, names))}

    @dg.op(
        name=names.step(table.name),
        ins={name: dg.In(dg.Nothing) for name in inputs},
        out={name: dg.Out(dg.Nothing, is_required=False) for name in ("result", *checks)},
        required_resource_keys={names.namespaced("warehouse")},
    )
    def materialize(context: dg.OpExecutionContext) -> Iterator[dg.MaterializeResult[None]]:
        """Loads what is pending for the table, whichever partitions were picked."""
        with op_run(context, getattr(context.resources, names.namespaced("warehouse")).home, names) as run:
            if context.selected_asset_keys:
                yield from _materialize(run, dg.AssetExecutionContext(context), table.name)
            else:  # only its checks were asked for
                if any(key.name != DELIVERIES_CHECK for key in context.selected_asset_check_keys):
                    run.home.check(table.name, record=True)
                run.report(run.home.catalog(), [table.name])

    return dg.AssetsDefinition(
        node_def=materialize,
        specs=[spec],
        keys_by_input_name=inputs,
        keys_by_output_name={"result": spec.key},
        check_specs_by_output_name=checks,
        can_subset=True,
        backfill_policy=dg.BackfillPolicy.single_run(),
    )


def merge_op(table: str, prefix: str = "") -> dg.OpDefinition:
    """Builds an op that loads `table`, for a job of one's own. Its input `after` and its output only order steps."""
    names = DagsterNames(prefix)

    @dg.op(
        name=names.op(table),
        ins={"after": dg.In(dg.Nothing)},
        out=dg.Out(dg.Nothing),
        required_resource_keys={names.namespaced("warehouse")},
    )
    def merge(context: dg.OpExecutionContext) -> None:
        """Loads the deliveries that the ledger says are next for one table."""
        with op_run(context, getattr(context.resources, names.namespaced("warehouse")).home, names) as run:
            catalog = run.home.catalog()
            tables = [catalog.table(table).name]

            def load() -> RunResult:
                result = run.load(catalog, tables, {})
                run.report(catalog, scheduling.tables_touched(catalog, tables), result)
                return result

            run.finish(catalog, with_hooks(catalog.settings, tables, load))

    return merge


def _materialize(run: OpRun, context: dg.AssetExecutionContext, table: str) -> Iterator[dg.MaterializeResult[None]]:
    """Loads what is pending for the table, and reports it.

    The partitions that the user picked are reported again only where Dagster would otherwise show them as failed.
    """
    catalog = run.home.catalog()
    picked = context.partition_keys if context.has_partition_key or context.has_partition_key_range else []
    has_later_steps = len(context.job_def.nodes) > 1

    def load() -> RunResult:
        result = _load_all_pending(run, catalog, table)
        touched = scheduling.tables_touched(catalog, [each.table for each in result.tables])
        again = picked if "dagster/backfill" in context.run.tags or has_later_steps or not result.ok else []
        run.report(catalog, touched, result, {table: again})
        return result

    run.finish(catalog, with_hooks(catalog.settings, [table], load))
    if has_later_steps:  # Dagster skips the steps downstream of an asset that gives no result
        yield _repeat_last_result(context, run.names.table_key(table), picked)
        run.report(catalog, [table], again={table: ()})  # which puts the last load back on show


def _load_all_pending(run: OpRun, catalog: Catalog, table: str) -> RunResult:
    """Loads the table, and the tables around it if it needs them to reach its last delivery.

    A staged table takes its next date only after other tables have moved on.
    """
    result = run.load(catalog, [table], {})
    if not result.tables[0].pending_until:
        return result
    return combine_results(result, run.load(catalog, scheduling.tables_in_step(catalog, [table]), {}))


def _repeat_last_result(
    context: dg.AssetExecutionContext, asset: dg.AssetKey, picked: Sequence[str]
) -> dg.MaterializeResult[None]:
    """Builds a result that changes nothing on show: each picked partition keeps the metadata that it had."""

    def last_shown(keys: Sequence[str] | None) -> Metadata:
        found = context.instance.fetch_materializations(dg.AssetRecordsFilter(asset, asset_partitions=keys), limit=1)
        events = filter(None, (record.asset_materialization for record in found.records))
        return next((dict(event.metadata) for event in events), {})

    for key in picked:
        context.add_asset_metadata(last_shown([key]), asset, key)
    return dg.MaterializeResult(asset_key=asset, metadata=None if picked else last_shown(None))
