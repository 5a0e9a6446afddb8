"""Describes the warehouse for others: as dbt sources, and as a data dictionary."""
