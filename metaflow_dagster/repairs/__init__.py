"""What an operator does on a bad day: skip, undo, reload and erase."""
