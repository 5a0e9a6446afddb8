"""PostgreSQL as the warehouse: its bulk copy, locks, catalog and schema changes."""
