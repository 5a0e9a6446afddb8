"""The commands. Their docstrings are the help, and docs/commands.md is generated from them."""
