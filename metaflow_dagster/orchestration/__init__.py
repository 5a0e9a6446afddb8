"""The catalog as Dagster definitions. No other package imports Dagster."""

from metaflow_dagster.orchestration.build import build_definitions
from metaflow_dagster.orchestration.component import HomeComponent
from metaflow_dagster.orchestration.steps import merge_op

__all__ = ["HomeComponent", "build_definitions", "merge_op"]
