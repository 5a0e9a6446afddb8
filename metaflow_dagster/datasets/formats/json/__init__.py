"""Reads JSON and JSON Lines as columns of text, with every number as it was written. Start at `reader`."""
