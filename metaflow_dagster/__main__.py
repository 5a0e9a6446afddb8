"""`python -m metaflow_dagster` is `mfd`."""

import sys

from metaflow_dagster.cli import program

sys.exit(program())
