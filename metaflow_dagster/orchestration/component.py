"""A home as a component of a `dg` project."""

import dagster as dg
from pydantic import Field

from metaflow_dagster.orchestration.build import build_definitions


class HomeComponent(dg.Component, dg.Model, dg.Resolvable):
    """The tables of a metaflow_dagster home, with their jobs, sensor and schedule."""

    home: str = Field(".", description="The folder that holds metadata_seeds, from the project's root.")
    prefix: str = Field("", description="Goes before every asset key and name. Needed for a second home.")

    def build_defs(self, context: dg.ComponentLoadContext) -> dg.Definitions:
        return build_definitions(context.project_root / self.home, self.prefix)
