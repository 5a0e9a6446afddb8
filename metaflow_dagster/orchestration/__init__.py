"""Turns a home's tables into Dagster definitions. No other package imports Dagster.

`build` puts the definitions together. Every job and asset loads through `runs`, which calls the same load as `mfd run`.
Afterwards `reporting` compares Dagster's records with the ledger and writes what is missing. The sensor in `sensing`
does the same for what happens outside Dagster, and asks for a run when something can load.
"""

from metaflow_dagster.orchestration.assets import merge_op
from metaflow_dagster.orchestration.build import HomeComponent, build_definitions

__all__ = ["HomeComponent", "build_definitions", "merge_op"]
