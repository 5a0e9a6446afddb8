"""Drafts seeds from real files or a database."""

from metaflow_dagster.home.discovery.discover import Drafted, DraftedTable, discover

__all__ = ["Drafted", "DraftedTable", "discover"]
