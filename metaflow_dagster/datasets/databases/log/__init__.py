"""Reads a PostgreSQL table's changes from the server's log, through a replication slot and wal2json.

`server` fetches the log's lines, `backlog` keeps those that each table lacks, `decoding` parses them, and `rows` makes
a change feed of them. `sources.log` drives all that.
"""
