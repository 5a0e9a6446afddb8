"""The code location that workspace.yaml names: the home in MFD_HOME, or else in the current folder."""

from metaflow_dagster.orchestration.build import code_location

defs = code_location()
