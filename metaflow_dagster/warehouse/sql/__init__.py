"""A warehouse on any database server, in SQLAlchemy Core. `Server` is what each kind of server must add."""
