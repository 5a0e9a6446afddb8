"""The merge as a Dagster op: one table's step of one batch."""

from collections.abc import Callable, Iterator
from time import monotonic

import dagster as dg

from metaflow_dagster.errors import MetaflowError
from metaflow_dagster.loading.results import OnProgress, Progress, TableResult
from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.orchestration import checks
from metaflow_dagster.orchestration.lifecycle import begin
from metaflow_dagster.orchestration.materializations import load_metadata
from metaflow_dagster.orchestration.names import Names
from metaflow_dagster.orchestration.resources import WarehouseResource
from metaflow_dagster.orchestration.runs import Run

_SECONDS_BETWEEN_PROGRESS = 10
Events = Iterator[dg.Output[None] | dg.AssetCheckResult]


def merge_op(table: str, prefix: str = "") -> dg.OpDefinition:
    """The op that loads `table`, for a job of one's own. Its input `after` and its output only order steps."""
    names = Names(prefix)

    def body(context: dg.OpExecutionContext) -> Events:
        warehouse = getattr(context.resources, names.own("warehouse"))
        spec = warehouse.home.catalog().table(table)
        result = _load(context, warehouse, names, spec.name, lambda: [spec.name])
        warehouse.close()
        _fail_unless_ok(result)
        yield dg.Output(None, metadata=load_metadata(spec, result))

    return _op(names.own(names.step(table)), names, body, ins={"after": dg.In(dg.Nothing)}, out=dg.Out(dg.Nothing))


def table_asset(
    table: TableSpec, spec: dg.AssetSpec, priority: int, catalog: Catalog, names: Names
) -> dg.AssetsDefinition:
    """The same op, with the table's key and check. In one process, `priority` gives the order of `mfd run`."""
    check = checks.check_spec(spec.key)
    inputs = {f"after_{number}": dep.asset_key for number, dep in enumerate(spec.deps)}
    op = _op(
        names.step(table.name),
        names,
        lambda context: _asset_events(context, table, catalog, names),
        ins={name: dg.In(dg.Nothing) for name in inputs},
        out={"result": dg.Out(dg.Nothing), "check": dg.Out(dg.Nothing, is_required=False)},
        tags={"dagster/priority": str(priority)} if catalog.settings.executor == "local" else {},
    )
    return dg.AssetsDefinition(
        node_def=op,
        specs=[spec],
        keys_by_input_name=inputs,
        keys_by_output_name={"result": spec.key},
        check_specs_by_output_name={"check": check},
        backfill_policy=dg.BackfillPolicy.single_run(),  # any number of keys loads the same: what is next
    )


def _op(name: str, names: Names, body: Callable[[dg.OpExecutionContext], Events], **wiring: object) -> dg.OpDefinition:
    def merge(context: dg.OpExecutionContext) -> Events:
        """Loads the deliveries that the ledger says are next for one table."""
        yield from body(context)

    return dg.op(name=name, required_resource_keys={names.own("warehouse")}, **wiring)(merge)  # type: ignore


def _asset_events(context: dg.OpExecutionContext, table: TableSpec, catalog: Catalog, names: Names) -> Events:
    warehouse: WarehouseResource = getattr(context.resources, names.own("warehouse"))

    def selected() -> list[str]:
        return [name for name in catalog.tables if context.job_def.has_node_named(names.step(name))]

    result = _load(context, warehouse, names, table.name, selected)
    if table.name == warehouse.last_table:
        warehouse.close()  # the steps of other projects' assets come next, and may want the file
    if result.ok:
        # A run for many keys materializes each of them, and its rows must be counted once.
        dg.AssetExecutionContext(context).add_asset_metadata(
            load_metadata(table, result), names.table_key(table.name), _last_key(context)
        )
        yield dg.Output(None)
    if result.ok or result.hold:
        yield checks.verdict(table, result, names.table_key(table.name), context.instance)
    _fail_unless_ok(result)


def _load(
    context: dg.OpExecutionContext,
    warehouse: WarehouseResource,
    names: Names,
    table: str,
    selected: Callable[[], list[str]],
) -> TableResult:
    run = Run(context.instance, context.run, names)
    try:
        if not warehouse.is_open:
            tables = selected()
            begin(run, warehouse.home, tables)
            warehouse.open(run.params, _progress(run), run.read_after, last_table=tables[-1])
        result = warehouse.load(table)
    except MetaflowError as error:
        result = TableResult(table, failure=str(error))
    run.record(result, context.get_step_execution_context().step.key)
    return result


def _last_key(context: dg.OpExecutionContext) -> str | None:
    return context.partition_key_range.end if context.has_partitions else None


def _fail_unless_ok(result: TableResult) -> None:
    if hold := result.hold:
        raise dg.Failure(f"{result.table} is held. {hold.reason}\n{checks.remedy(hold)}", allow_retries=False)
    if result.failure:
        raise dg.Failure(f"{result.table} failed. {result.failure}")
    if result.waits_for:
        raise dg.Failure(f"{result.table} waits for {result.waits_for}, which is held or failed.", allow_retries=False)


def _progress(run: Run) -> OnProgress:
    """Logs every wait, and how far a long load has come."""
    last = monotonic()

    def log(progress: Progress) -> None:
        nonlocal last
        if progress.kind == "waiting":
            run.instance.report_engine_event(progress.text, run.run)
        elif progress.kind == "working" and monotonic() - last < _SECONDS_BETWEEN_PROGRESS:
            return
        elif progress.kind == "working":
            run.instance.report_engine_event(f"{progress.table}: {progress.text}, {progress.rows:,} rows", run.run)
        last = monotonic()

    return log
