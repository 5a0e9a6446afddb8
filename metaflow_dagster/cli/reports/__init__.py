"""Prints the commands' results as text. `--json` does not use these."""
