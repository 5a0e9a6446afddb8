"""Every workload, by group."""

from benchmarks.specs import Workload
from benchmarks.workloads import backfills, compared, logged, overheads, publishing, shapes, variants

Groups = dict[str, list[Workload]]


def all_workloads(scale: float) -> Groups:
    million = max(2000, round(1_000_000 * scale))
    return {
        "core": compared.core(million),
        "large": compared.large(million),
        "snapshots": compared.snapshots(million),
        "size": compared.size(million),
        "sources": compared.sources(million),
        "postgres": compared.postgres(million),
        "publishing": publishing.publishing(million),
        "log": logged.logged(million),
        "formats": variants.formats(million),
        "history": variants.history(million),
        "backfills": backfills.backfills(million),
        "memory": variants.memory(million),
        "dagster": overheads.dagster(million),
        "startup": overheads.startup(million),
        "shapes": shapes.shapes(million),
    }
