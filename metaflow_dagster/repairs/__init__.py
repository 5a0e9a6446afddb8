"""The commands that mend or move a warehouse: skip, undo, reload, rebuild, erase, drop and migrate."""
