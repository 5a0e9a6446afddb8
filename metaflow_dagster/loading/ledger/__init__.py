"""The bookkeeping in the warehouse, which commits with the data."""
