"""Every other database, through its SQLAlchemy dialect."""
