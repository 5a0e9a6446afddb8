"""The code location that workspace.yaml names: the home in MFD_HOME, or else in the current folder."""

import atexit
import gc

# Searching the objects of imported modules for garbage, now and at exit, is a quarter of a short job.
gc.set_threshold(100_000)
atexit.register(gc.freeze)

from metaflow_dagster.orchestration.build import code_location  # noqa: E402

defs = code_location()
