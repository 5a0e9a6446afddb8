"""Writes a delivery to a file target."""

from collections.abc import Collection, Mapping

from metaflow_dagster.errors import Held
from metaflow_dagster.loading.deliveries.delivery import Delivery
from metaflow_dagster.loading.outputs import Outputs
from metaflow_dagster.loading.tables.work import Work
from metaflow_dagster.loading.writing.adding import replaced_loads
from metaflow_dagster.loading.writing.deletes import guard_deletes
from metaflow_dagster.loading.writing.intake import Intake
from metaflow_dagster.loading.writing.tally import Tally
from metaflow_dagster.metadata.path_patterns import PathPattern


def write_target(
    work: Work,
    intake: Intake,
    delivery: Delivery,
    accepted: Collection[str],
    outputs: Outputs,
    run_parameters: Mapping[str, str],
) -> tuple[Tally, str | None]:
    """Also gives the path that was written."""
    from metaflow_dagster.datasets.writers import write_file

    table, spec, count = intake.table, intake.table.spec, intake.spool.rows
    target, replaced = spec.target, replaced_loads(table, delivery)
    assert target
    if spec.load == "append" and not count and not replaced:
        return Tally(), None
    parameters = {**run_parameters, **delivery.parameters, **spec.target_parameters}
    path = PathPattern(target.path).render(parameters, delivery.time or work.stamp.time)
    _refuse_overwriting(intake, delivery, path, outputs)
    before = sum(load.counts.inserted for load in replaced)
    if spec.load != "append" and not delivery.outdated:
        guard_deletes(spec, intake.reading.place, before - count, before, accepted)
    columns = {column.name: table.design.types[field] for field, column in table.columns.items()}
    chunks = (rows.select(table.columns.keys()) for rows in intake.rows())
    outputs.write(work.warehouse, spec, path, lambda local: write_file(local, path, target, columns, chunks))
    tally = Tally(inserted=count, changed=True)
    tally.show(table, None, next(intake.rows()))
    table.rows = (table.history.rows or 0) + (0 if delivery.outdated else count - before)
    return tally, path


def _refuse_overwriting(intake: Intake, delivery: Delivery, path: str, outputs: Outputs) -> None:
    table, spec = intake.table, intake.table.spec
    if spec.load == "append":
        taken = path not in {load.output for load in delivery.corrects} and outputs.exists(spec, path)
    else:
        others = (load for load in table.history.newest_by_scope() if load.parameters != delivery.parameters)
        taken = bool(delivery.parameters) and any(load.output == path for load in others)
    if taken:
        raise Held(
            f"{intake.reading.place} would overwrite {path}, which holds another delivery. Give each delivery a path "
            "of its own: put the source's parameters in the target's path, or a time, as in {date:%Y%m%dT%H%M%S%f}."
        )
