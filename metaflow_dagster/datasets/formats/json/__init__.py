"""JSON and JSON Lines as columns of text, with every number spelt as it was written."""
