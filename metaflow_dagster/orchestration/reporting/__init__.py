"""Keeps what Dagster shows of each table equal to what the ledger says."""
