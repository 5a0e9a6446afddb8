"""The repository: an insert-only Data Vault that remembers the metadata and what the sources looked like."""

from metaflow_dagster.repository.repository import Repository

__all__ = ["Repository"]
