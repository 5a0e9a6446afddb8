"""Delta Lake tables. `deltalake` is imported only when a table has to be opened."""
