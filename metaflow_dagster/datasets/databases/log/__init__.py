"""Reads a PostgreSQL table's changes from the server's log, through a replication slot and wal2json."""
