"""The warehouse on PostgreSQL, through psycopg. Start at server.py."""
