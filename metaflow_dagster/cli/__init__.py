"""The `mfd` command. It reads arguments and prints results; `Home` does the work."""

from metaflow_dagster.cli.app import main

__all__ = ["main"]
