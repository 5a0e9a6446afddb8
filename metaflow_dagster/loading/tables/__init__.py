"""Warehouse tables as one load sees them: their layout, keys, members and journal."""
