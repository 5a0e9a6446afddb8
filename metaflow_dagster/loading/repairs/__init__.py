"""What an operator does on a bad day: undo, reload and erase."""
